"""Users can write whatever the built-in aggregators, analytics, statistics and models of tables
do."""

import ast
import functools
import importlib
import math
import statistics
from pathlib import Path

import numpy as np
import pytest

import covey
from covey import aggregators, analytics

PACKAGE = Path(covey.__file__).parent
BUILT_ON_IT = ("aggregators", "analytics", "stats", "tabular")
SOURCES = [path for name in BUILT_ON_IT for path in (PACKAGE / name).rglob("*.py")]
FOR_ALL = ("covey.core.checks", "covey.core.errors")


@functools.cache
def methods_of(package):
    paths = (PACKAGE / package).rglob("*.py")
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    return {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def private_uses(source, own):
    """The names of other packages of covey that are in no `__all__`, and private attributes."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module, names, level):
                yield from [f"a relative import of {module}"] * bool(level)
                for alias in names:
                    if not level and not is_open(module, alias.name, own):
                        yield f"{module}.{alias.name}"
            case ast.Import(names):
                yield from (alias.name for alias in names if alias.name.startswith("covey."))
            case ast.Attribute(ast.Name("covey"), name) if name not in covey.__all__:
                yield f"covey.{name}"
            case ast.Attribute(owner, name) if name[0] == "_" and name[-2:] != "__":
                if ast.unparse(owner) != "self" and name not in (
                    "_fields",
                    "_make",
                    "_replace",
                    *methods_of(own),
                ):
                    yield ast.unparse(node)


def is_open(module, name, own):
    path = module.split(".")
    if path[0] != "covey" or path[1:2] == [own] or module in FOR_ALL:
        return True
    return name in getattr(importlib.import_module(module), "__all__", ())


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_built_ins_use_only_public_names(path):
    own = path.relative_to(PACKAGE).parts[0]
    assert list(private_uses(path.read_text(encoding="utf-8"), own)) == []


@pytest.mark.parametrize(
    "line",
    [
        "from covey.core.types import unplaced",
        "from covey import core",
        "from covey.aggregators.common import conclude",
        "from ..core import ir",
        "import covey.core.ir",
        "covey.core.ir",
        "dataset._table",
    ],
)
def test_a_private_use_is_noticed(line):
    assert list(private_uses(line, "analytics"))


def test_an_aggregator_from_public_names():
    def update(state, value, weight):
        vectors = aggregators.Vectors(value.type_signature.member)
        flat = covey.federated_map(vectors.vector, value)
        ends = covey.federated_min(flat), covey.federated_max(flat)
        middle = covey.federated_map(lambda a, b: vectors.from_vector((a + b) / 2), ends)
        return covey.templates.MeasuredProcessOutput(state, middle, {})

    folding = aggregators.Aggregator(lambda _: covey.federated_value((), covey.SERVER), update)
    holding = aggregators.gathering("midrange", lambda rows: (rows.min(0) + rows.max(0)) / 2)
    values = [{"w": [0, 8], "b": 1}, {"w": [1, 2], "b": 2}, {"w": [4, 3], "b": 9}]
    for own in (folding, holding):
        process = aggregators.clipped(own, 100.0).create("<w=float32[2],b=float16>")
        result = process.next(process.initialize(), values, [1.0] * 3).result
        assert (result["w"].tolist(), result["b"], result["b"].dtype) == ([2, 5], 5, np.float16)


def test_a_gathering_rule_must_give_one_row():
    process = aggregators.gathering("across", lambda rows: rows.mean(1)).create("float32[2]")
    with pytest.raises(covey.InputError, match=r"across must give one row, not the shape \(3,\)"):
        process.next(process.initialize(), np.ones((3, 2)), [1.0] * 3)


def sums_of_logs(codes, size, values, weight):
    terms = np.ones(len(values)), np.log(values.astype(float))
    return weight * np.column_stack([np.bincount(codes, term, size) for term in terms])


GEOMETRIC_MEAN = analytics.Statistic(
    "geometric_mean", "float64", sums_of_logs, lambda row: math.exp(row[1] / row[0])
)


def test_a_statistic_from_public_names():
    rng = np.random.default_rng(0)
    x, arm, site = rng.uniform(1, 9, 60), rng.choice(["a", "b"], 60), rng.choice(list("pqrs"), 60)
    table = {"x": x, "arm": arm.tolist(), "site": site.tolist()}
    clients = covey.data.read_table(table, client="site")
    assert GEOMETRIC_MEAN(clients) == pytest.approx(statistics.geometric_mean(x))
    by_arm = {name: statistics.geometric_mean(x[arm == name]) for name in "ab"}
    assert GEOMETRIC_MEAN(clients, column="x", by="arm") == pytest.approx(by_arm)


def test_a_statistic_is_private_only_with_a_sensitivity():
    privacy = analytics.Privacy(epsilon=1.0, delta=1e-6, per_client=1)
    with pytest.raises(covey.InputError, match="geometric_mean needs a sensitivity="):
        GEOMETRIC_MEAN([[1.0]], privacy=privacy)


def by_key(pairs, type_="<str,int64[?]>"):
    total = covey.federated_computation(
        lambda pairs: analytics.aggregate_by_key(pairs), f"{{{type_}}}@CLIENTS"
    )
    keys, rows = total(pairs)
    return dict(zip(keys.splitlines(), rows.tolist(), strict=True))


def test_rows_are_added_by_key():
    assert by_key([("a\nb\n", [1, 2]), ("", []), ("b\nc\n", [3, 4])]) == {"a": 1, "b": 5, "c": 4}


@pytest.mark.parametrize("keys", ["a\nb\n", "a", "a\nb", ""])
def test_keys_that_do_not_match_the_rows_are_refused(keys):
    with pytest.raises(covey.InputError, match="one key for each row"):
        by_key([(keys, [1]), ("c\n", [2])])


@pytest.mark.parametrize("type_", ["int64[?]", "<str[?],int64[?]>", "<str,int64[?,?]>"])
def test_other_types_than_keys_and_rows_are_refused(type_):
    with pytest.raises(covey.FederatedTypeError, match="Expected keys and rows"):
        by_key([], type_)


def test_sums_by_key_are_exact_or_refused():
    with pytest.raises(covey.FederatedTypeError, match="int64 or float64"):
        by_key([("a\n", [100]), ("a\n", [100])], "<str,int8[?]>")


@pytest.mark.parametrize("data", [{"x": [1.0]}, "text", 3])
def test_a_client_that_is_no_sequence_is_refused(data):
    with pytest.raises(covey.FederatedTypeError, match="Expected a sequence but got"):
        GEOMETRIC_MEAN([data])
