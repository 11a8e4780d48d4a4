"""Rules for the source's imports. Those in functions and under TYPE_CHECKING count too."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import covey

UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}


def import_graph(root):
    """For each module of the package in the folder `root`, the modules that it imports."""
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        imported = graph[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                written = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(written, name.rpartition(".")[0])
                targets = (f"{source}.{alias.name}" for alias in node.names)
                imported |= {target if target in graph else source for target in targets}
    return graph


def circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.fixture(scope="module")
def graph():
    return import_graph(Path(covey.__file__).parent)


def test_no_modules_import_each_other_in_a_circle(graph):
    assert "covey.core.types" in graph["covey.core.ir"]
    # `covey` names these for type checkers and loads them on first use, so they may import it.
    lazy = {f"covey.{name}" for name in covey.__all__} - {"covey.compiler", "covey.runtime"}
    assert not circle(graph | {"covey": graph["covey"] - lazy})


@pytest.mark.parametrize(
    "text",
    ["import top.a", "def f():\n    from top import a", "if TYPE_CHECKING:\n    from .a import A"],
)
def test_a_circle_is_found_however_it_is_written(tmp_path, text):
    (root := tmp_path / "top").mkdir()
    (root / "a.py").write_text("from top.b import B")
    (root / "b.py").write_text(text)
    assert set(circle(import_graph(root))) == {"top.a", "top.b"}


def test_the_source_imports_nothing_that_only_unix_has(graph):
    imported = set().union(*graph.values())
    assert "numpy" in imported
    assert not imported & UNIX_ONLY
