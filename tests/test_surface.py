"""The public API and the command's flags are promises. `surface.txt` lists them.

It has the modules' `__all__`, and the members of classes that are meant for users. Every call that
a listed line allows must go on working, so a signature may gain optional parameters and no more.
"""

import ast
import importlib
import inspect
import re
from inspect import Parameter
from pathlib import Path

import pytest
import typer.main

from covey.cli.commands import app

LISTING = Path(__file__).with_name("surface.txt")
MODULES = """
    aggregators analytics compiler data frame frame.summaries learning learning.kit learning.metrics
    plans privacy program program.attacks queries report report.wording runtime sites stats tabular
"""
MADE_FOR_YOU = {"ClientData", "Dataset", "Local", "MapReduceForm", "Model", "Run", "Value"}
MADE_FOR_YOU |= {"Client", "ClientResult", "Server", "Sites", "Study", "Comparison", "Table"}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters(function):
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=plain, return_annotation=signature.empty))
    return re.sub(r" at 0x\w+", "", text)


def describe(name, value, members):
    if inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("covey")]
        built = any(method in vars(base) for base in own for method in ("__init__", "__new__"))
        yield name + (parameters(value) if built and value.__name__ not in MADE_FOR_YOU else "")
        for member in sorted({key for base in own for key in vars(base) if key[0] != "_"}):
            found = getattr(value, member, None)
            is_method = inspect.isfunction(found) or inspect.ismethod(found)
            if members:
                yield f"{name}.{member}" + (parameters(found) if is_method else "")
    else:
        yield name + (parameters(value) if inspect.isfunction(value) else "")


def surface(members):
    for path in ["covey", *(f"covey.{name}" for name in MODULES.split()), "covey.templates"]:
        module = importlib.import_module(path)
        for name in module.__all__:
            yield from describe(f"{path}.{name}", getattr(module, name), members)
    root = typer.main.get_command(app)
    study = {f"study {name}": each for name, each in root.commands["study"].commands.items()}
    for name, command in {"": root, **root.commands, **study}.items():
        for parameter in command.params:
            yield " ".join(["covey", *name.split(), *parameter.opts, *parameter.secondary_opts])


def by_name(lines):
    """Each line's name, and its signature or None."""
    split = (line.partition("(") for line in lines)
    return {name: bracket + rest or None for name, bracket, rest in split}


def parse(signature):
    """The parameters in a signature's text, by name. Their defaults stay text."""
    quoted = re.sub(r"(?<==)<.*?>(?=,|\)$)", lambda found: repr(found[0]), signature)  # <class ...>
    args = ast.parse(f"def f{quoted}: ...").body[0].args
    positional = [(arg, Parameter.POSITIONAL_ONLY) for arg in args.posonlyargs]
    positional += [(arg, Parameter.POSITIONAL_OR_KEYWORD) for arg in args.args]
    found = [*positional, *((arg, Parameter.KEYWORD_ONLY) for arg in args.kwonlyargs)]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    named = {
        arg.arg: Parameter(arg.arg, kind, default=ast.unparse(node) if node else Parameter.empty)
        for (arg, kind), node in zip(found, defaults, strict=True)
    }
    stars = zip(("*", "**"), (args.vararg, args.kwarg), VARIADIC, strict=True)
    return named | {star: Parameter(arg.arg, kind) for star, arg, kind in stars if arg}


def signature_breaks(promised, found):
    """Yields each way in which a call that suits `promised` would fail, or differ, with `found`."""
    old, new = parse(promised), parse(found)
    before, after = ([n for n, p in each.items() if p.kind in POSITIONAL] for each in (old, new))
    if after[: len(before)] != before or ("*" in old and after != before):
        yield f"its positional parameters were {before}, and are {after}"
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif was.default not in (was.empty, new[name].default):
            yield f"the default of {name} was {was.default}"
        elif new[name].kind is Parameter.POSITIONAL_ONLY is not was.kind:
            yield f"{name} cannot be given by keyword"
    for name in new.keys() - old.keys():
        if new[name].default is Parameter.empty and new[name].kind not in VARIADIC:
            yield f"{name} is new, and required"


def breaks(listed, current):
    """Yields each promise in the lines `listed` that the lines `current` do not keep."""
    found = by_name(current)
    for line in listed:
        [(name, promised)] = by_name([line]).items()
        if name not in found:
            yield f"{name} is gone"
        elif promised and not found[name]:
            yield f"{name} has lost its signature {promised}"
        elif promised:
            yield from (f"{name}: {why}" for why in signature_breaks(promised, found[name]))


def test_every_listed_promise_is_kept():
    assert not list(breaks(LISTING.read_text().splitlines(), surface(members=True)))


def test_every_public_name_is_listed():
    listed = by_name(LISTING.read_text().splitlines())
    new = [line for line in surface(members=False) if line.partition("(")[0] not in listed]
    assert not new, "these are new: list them, or make them private"


@pytest.mark.parametrize(
    ("listed", "current"),
    [
        ("f(a, b=1)", "f(a, b=1)"),
        ("f(a, b=1)", "f(a, b=1, c=None)"),
        ("f(a, *, b=1, c=2)", "f(a, *, c=2, d=3, b=1)"),
        ("f(a, *, b=1)", "f(a, b=1)"),
        ("f(a)", "f(a=0, *rest, **options)"),
        ("f(*types)", "f(*specs, pure=True)"),
        ("f(kind=<class 'dict'>, a=(1, 2))", "f(kind=<class 'dict'>, a=(1, 2), b=<class 'int'>)"),
        ("C", "C(a)"),
        ("covey train --seed", "covey train --seed"),
    ],
)
def test_a_compatible_change_passes(listed, current):
    assert not list(breaks([listed], [current, "g(new)"]))


@pytest.mark.parametrize(
    ("listed", "current", "why"),
    [
        ("f(a, *, b=1)", "f(a)", "b is gone"),
        ("f(a, b)", "f(a, c)", "b is gone"),
        ("f(a, b)", "f(b, a)", "positional parameters"),
        ("f(a, b=1)", "f(a, c=0, b=1)", "positional parameters"),
        ("f(a, b=1)", "f(a, *, b=1)", "positional parameters"),
        ("f(*types)", "f(first=None, *types)", "positional parameters"),
        ("f(*types)", "f()", "* is gone"),
        ("f(a)", "f(a, b)", "b is new, and required"),
        ("f(a)", "f(a, *, b)", "b is new, and required"),
        ("f(a)", "f(a, /)", "a cannot be given by keyword"),
        ("f(a=1)", "f(a=2)", "the default of a was 1"),
        ("f(a=1)", "f(a)", "the default of a was 1"),
        ("f(a=<class 'dict'>)", "f(a=<class 'list'>)", "the default of a"),
        ("f(a)", "f", "lost its signature"),
        ("f(a)", "g(a)", "f is gone"),
        ("covey train --seed", "covey train --random-seed", "covey train --seed is gone"),
    ],
)
def test_an_incompatible_change_fails(listed, current, why):
    assert why in "\n".join(breaks([listed], [current]))
