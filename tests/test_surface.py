"""The public API and the command's flags are promises. `surface.txt` lists them.

It has the modules' `__all__`, and the members of classes that are meant for users. A line that
disappears or changes breaks someone's program.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import typer.main

import covey
from covey.cli.commands import app

LISTING = Path(__file__).with_name("surface.txt")
MODULES = "aggregators analytics compiler data learning learning.metrics privacy program runtime"
MADE_FOR_YOU = {"ClientData", "Dataset", "Local", "MapReduceForm", "Run"}
UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}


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
            found = getattr(value, member)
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
    for name, command in {"": root, **root.commands}.items():
        for parameter in command.params:
            yield " ".join(["covey", *name.split(), *parameter.opts, *parameter.secondary_opts])


def test_the_surface_is_the_one_listed():
    listed = set(LISTING.read_text().splitlines())
    assert not listed - set(surface(members=True)), "these were promised, and are gone or changed"
    assert not set(surface(members=False)) - listed, (
        "these are new: list them, or make them private"
    )


def test_the_source_imports_nothing_that_only_unix_has():
    imported = set()
    for path in Path(covey.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert "numpy" in imported
    assert not imported & UNIX_ONLY
