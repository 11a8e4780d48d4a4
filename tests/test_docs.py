"""Runs the examples in the manual and in the docstrings."""

import doctest
import importlib
import re
import sys
import types
from pathlib import Path

import pytest

import covey

ROOT = Path(__file__).parents[1]
PACKAGE = Path(covey.__file__).parent
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)

# What in an example shows that it needs an optional package.
EXTRAS = {
    name: rf"^[> ]*(import|from) {name}\b"
    for name in ("flax", "keras", "pandas", "ray", "sklearn", "tensorflow", "torch")
} | {"dp_accounting": r"\bprivacy\b|\bepsilon\b", "PIL": r"\bPIL\b"}


def case(path, code, root):
    extras = [name for name, sign in EXTRAS.items() if re.search(sign, code, re.MULTILINE)]
    marks = [pytest.mark.slow] if extras else []
    return pytest.param(path, extras, marks=marks, id=str(path.relative_to(root)))


def read(path):
    return path.read_text(encoding="utf-8")


def code_of(page):
    """A page's Python blocks, each on its own lines, so that a traceback points into the page."""
    text, lines = read(page), []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(block[1]) for line in block[2].splitlines()]
    return "\n".join(lines)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")


@pytest.mark.parametrize(
    ("page", "extras"), [case(p, code_of(p), ROOT) for p in PAGES if code_of(p)]
)
def test_page(page, extras, need, monkeypatch):
    for name in extras:
        need(name)
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look their module up
    exec(compile(code_of(page), str(page), "exec"), vars(module))


@pytest.mark.parametrize(
    ("source", "extras"),
    [
        case(path, "\n".join(examples), PACKAGE)
        for path in sorted(PACKAGE.rglob("*.py"))
        if (examples := re.findall(r">>> .*", read(path)))
    ],
)
def test_docstrings(source, extras, need):
    for name in extras:
        need(name)
    name = ".".join(source.relative_to(PACKAGE.parent).with_suffix("").parts)
    module = importlib.import_module(name.removesuffix(".__init__"))
    failed, attempted = doctest.testmod(module, optionflags=doctest.ELLIPSIS)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
