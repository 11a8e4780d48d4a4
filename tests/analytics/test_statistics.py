import math
import statistics
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import covey
from covey import Dataset, analytics
from covey.analytics import by_sums, histograms, summary

NAN = math.nan
NUMBER_FIELDS = ("count", "missing", "sum", "mean", "variance", "min", "max", "quartiles")
NUMBER_FIELDS += ("histogram", "edges")


def dealt(columns, clients=7):
    """The rows in consecutive runs of random lengths, the first of them empty."""
    rows = Dataset.from_tensor_slices(columns)
    cuts = [
        0,
        0,
        *sorted(np.random.default_rng(0).integers(len(rows), size=clients - 2)),
        len(rows),
    ]
    return [rows.take(cuts[i + 1]).skip(cuts[i]) for i in range(clients)]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(1)
    x = np.where(rng.random(900) < 0.1, NAN, rng.lognormal(size=900))
    return {
        "x": x,
        "n": rng.integers(-5, 50, 900),
        "g": rng.choice(["b", "a\nline", "", 'é"'], 900).astype(object),
    }


def test_moments_by_group(table):
    found = analytics.moments(dealt(table), column="x", by="g")
    assert list(found) == sorted(set(table["g"]))
    for group, moments in found.items():
        x = table["x"][table["g"] == group]
        exact = [f(x) for f in (np.nansum, np.nanmean, np.nanvar, np.nanmin, np.nanmax)]
        assert moments[:2] == ((~np.isnan(x)).sum(), np.isnan(x).sum())
        assert moments[2:] == pytest.approx(exact, rel=1e-12)


@pytest.mark.parametrize(
    "values",
    [
        1.7e9 + np.random.default_rng(0).random(500) / 1000,
        1_700_000_000_000_000_001 + np.arange(500) * 3,
        -1_700_000_000_000_000_001 + np.arange(500) * 3,
        np.uint64(2**64 - 1) - np.arange(500, dtype=np.uint64),
        np.float32(1e7) + np.arange(500, dtype=np.float32),
        np.full(500, 0.1),
        np.full(500, 127, np.int8),
        np.arange(500) % 3 == 0,
        np.arange(200).astype(ml_dtypes.bfloat16),
    ],
)
def test_moments_keep_their_precision(values):
    exact = [Fraction(value) for value in values.tolist()]
    found = analytics.moments(dealt(values))
    assert found.mean == pytest.approx(float(statistics.mean(exact)), rel=1e-14)
    assert found.variance == pytest.approx(float(statistics.pvariance(exact)), rel=1e-12, abs=0)


@pytest.mark.filterwarnings("error")
def test_moments_of_nothing_and_of_infinity():
    np.testing.assert_equal(analytics.moments([[NAN], []])[:], (0, 1, 0, NAN, NAN, NAN, NAN))
    found = analytics.moments([[1.0, math.inf], [2.0]])
    np.testing.assert_equal(found[:], (3, 0, math.inf, math.inf, NAN, 1, math.inf))
    assert analytics.moments([[1.0, math.inf, NAN]], bounds=(2, 4)) == (2, 1, 6, 3, 1, 2, 4)


def test_counts_and_groups():
    clients = [[{"g": 0.0}, {"g": NAN}, {"g": 0.1}], [{"g": -0.0}, {"g": -3.0}, {"g": NAN}]]
    assert analytics.count(clients) == 6
    found = analytics.count(clients, by="g")
    assert list(found.items()) == [(-3, 1), (0, 2), (float(np.float32(0.1)), 1), (None, 2)]
    listed = analytics.count(clients, by="g", groups=[0.1, 7, None])
    assert list(listed.items()) == [(0.1, 1), (7, 0), (None, 2)]
    assert analytics.count([[{"g": True}, {"g": True}]], by="g") == {True: 2}
    assert analytics.count([]) == 0
    assert analytics.count(clients, by="g", groups=[]) == {}
    assert analytics.count([Dataset.from_elements([], "<g=str>")], by="g") == {}


def test_vectors_are_pooled_within_their_group():
    rows = [{"g": 1, "x": np.array([1.0, 2.0])}, {"g": 2, "x": np.array([9.0])}]
    found = analytics.moments([rows, rows], by="g")
    assert {group: (m.count, m.mean) for group, m in found.items()} == {1: (4, 1.5), 2: (2, 9)}


def test_histograms(table):
    edges = [0, 1, 2, 3, 10, 20]
    batched = [client.batch(7) for client in dealt(table)]
    for column in ("x", "n"):
        for group, found in analytics.histogram(
            batched, column=column, edges=edges, by="g"
        ).items():
            x = table[column][table["g"] == group]
            assert found.counts == np.histogram(x, edges)[0].tolist()
            assert found[1:] == ((x < 0).sum(), (x > 20).sum(), np.isnan(x).sum())


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("column", ["x", "n"])
def test_quantiles_are_within_one_bin(table, column, depth):
    q = [0, 0.01, 0.25, 0.5, 0.875, 1]
    found = analytics.quantiles(dealt(table), q, column=column, bounds=(-8, 40), depth=depth)
    exact = np.nanquantile(np.clip(table[column], -8, 40), q, method="inverted_cdf")
    assert found == pytest.approx(exact, abs=48 / 16**depth * (1 + 1e-9))
    assert np.isnan(analytics.quantiles([[NAN]], bounds=(0, 1))).all()


def test_consistency_is_least_squares():
    rng = np.random.default_rng(0)
    levels = [rng.normal(size=n) for n in (2, 32, 512)]
    sums = np.vstack([np.repeat(np.eye(n), 512 // n, axis=1) for n in (2, 32, 512)])
    exact = np.linalg.solve(sums.T @ sums, sums.T @ np.concatenate(levels))
    np.testing.assert_allclose(histograms._consistent(levels), exact, atol=1e-9)


@pytest.mark.parametrize("count", [0, 1, 100, 3000, 40_000, 300_000])
def test_distinct_numbers_are_within_three_standard_errors(count):
    for values in (np.arange(count) - 50, np.arange(count) / 8):
        clients = [Dataset.from_tensor_slices(v) for v in (values[::2], values, values[::3])]
        error = math.ceil(count * 3 * 1.04 / 128) if count > 1 else 0  # estimates are whole
        assert abs(analytics.count_distinct(clients) - count) <= error


def test_distinct_counts_have_the_stated_error():
    runs = [[Dataset.from_tensor_slices(np.arange(5000) + 5000 * run)] for run in range(60)]
    errors = np.array([analytics.count_distinct(run, precision=8) for run in runs]) / 5000 - 1
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(1.04 / 16, rel=0.25)


def test_distinct_text(shakespeare):
    words = len(analytics.top_k_words(shakespeare, 10**6))
    lines = len(set(shakespeare.pooled().columns()["snippets"].to_pylist()) - {""})
    assert analytics.count_distinct(shakespeare, words=True) == pytest.approx(words, rel=0.025)
    assert analytics.count_distinct(shakespeare) == pytest.approx(lines, rel=0.025)


def test_missing_values_are_not_distinct():
    assert analytics.count_distinct([["", "a"], ["a"]]) == 1
    assert analytics.count_distinct([[NAN, 0.0], [-0.0]]) == 1


@pytest.mark.parametrize("by", [None, "g", "n"])
def test_summaries(table, by, monkeypatch):
    monkeypatch.setattr(summary, "_PART", 300)
    table = table | {"time": 1.7e9 + table["x"], "wild": np.append(table["x"][2:], [-1e15, 1e15])}
    clients = dealt(table)
    found = analytics.summarize(clients, by=by)
    for group, each in (found if by else {None: found}).items():
        own = {n: v[table[by] == group] if by else v for n, v in table.items() if n != by}
        assert list(each.columns) == list(own) and each.rows == len(own["x"])
        for name, values in own.items():
            check_column(each.columns[name], values)
    members = [set(client.columns()["g"].to_pylist()) for client in clients]
    if by == "g":
        assert {g: s.clients for g, s in found.items()} == {
            g: sum(g in groups for groups in members) for g in found
        }


@pytest.mark.parametrize("by", [None, "ward"])
def test_sketches_and_sums_give_the_same_summary(by):
    rng = np.random.default_rng(0)
    columns = {"site": rng.integers(0, 6, 300), "ward": rng.choice(["a", "b"], 300)}
    columns |= {"grade": rng.integers(0, 9, 300), "note": rng.choice(["", "x", "y"], 300)}
    columns["dose"] = np.where(rng.random(300) < 0.1, NAN, rng.lognormal(3, 1, 300))
    clients = covey.data.read_table(columns, "site")
    sketched = analytics.summarize(clients, by=by, exact=True)
    summed = covey.queries.run(by_sums.summarize(clients, by, exact=True))
    shown = covey.tabular.stats(clients, by=by)
    groups = [(sketched[g], summed[g], shown["groups"][g]) for g in "ab"] if by else None
    for one, other, table in groups or [(sketched, summed, shown)]:
        assert (one.clients, one.rows) == (other.clients, other.rows) == (6, table["rows"])
        assert one.columns["note"] == other.columns["note"]
        assert one.columns["note"].counts == table["columns"]["note"]["commonest"]
        for name in ("grade", "dose"):
            column = table["columns"][name] | {"variance": table["columns"][name]["deviation"] ** 2}
            for field in NUMBER_FIELDS:
                expected = pytest.approx(getattr(one.columns[name], field), rel=1e-12)
                assert getattr(other.columns[name], field) == expected
                assert column[field] == expected


def check_column(found, values):
    if values.dtype == object:
        names, counts = np.unique(values[values != ""], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        assert list(found.counts.items()) == list(zip(names[order], counts[order], strict=True))
        assert (found.count, found.missing) == (counts.sum(), (values == "").sum())
        return
    x = values[~np.isnan(values)]
    assert (found.count, found.missing) == (len(x), len(values) - len(x))
    assert (found.min, found.max) == (x.min(), x.max())
    assert found.mean == pytest.approx(x.mean(), abs=1e-13 * np.abs(x).max())
    assert found.variance == pytest.approx(statistics.pvariance(x.tolist()))
    assert found.histogram == np.histogram(x, found.edges)[0].tolist()
    exact = np.quantile(x, [0.25, 0.5, 0.75], method="inverted_cdf")
    origin = np.clip(0, x.min(), x.max())
    assert found.quartiles - origin == pytest.approx(exact - origin, rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_summaries_of_odd_tables():
    rows = {"g": [NAN, 1.0], "none": [NAN, NAN], "inf": [1.0, math.inf], "v": [[1, 1], [2, 4]]}
    rows |= {"t": ["", "x"], "b": [True, True]}
    clients = [Dataset.from_tensor_slices(rows).batch(5)]
    columns = analytics.summarize(clients).columns
    assert (columns["none"].missing, columns["none"].histogram) == (2, [])
    assert (columns["inf"].quartiles, columns["inf"].edges) == ([1, 1, math.inf], [])
    assert (columns["v"].count, columns["v"].mean, columns["b"].histogram[-1]) == (4, 2, 2)
    grouped = analytics.summarize(clients, by="g")
    assert [(g, s.columns["v"].sum, s.columns["t"].missing) for g, s in grouped.items()] == [
        (1, 6, 0),
        (None, 2, 1),
    ]
    assert analytics.summarize([["a"]]) == analytics.Summary(
        1, 1, {"": analytics.TextSummary(1, 0, {"a": 1})}
    )
    nobody = covey.data.FromTensorSlicesClientData({"a": rows}).datasets([])
    assert analytics.summarize(nobody).columns["v"].count == 0
    assert analytics.summarize(nobody, by="t") == {}


def test_questions_share_one_pass_and_agree_on_both_runtimes(table):
    @covey.federated_computation("{<x=float64,n=int64,g=str>*}@CLIENTS")
    def both(data):
        return analytics.moments(data, column="x"), analytics.count(data, by="g")

    assert "stage 1 of 1" in str(covey.explain(both))
    moments, counts = both(dealt(table))
    with covey.runtime.reference():
        assert moments == pytest.approx(analytics.moments(dealt(table), column="x"), rel=1e-12)
        assert dict(counts) == analytics.count(dealt(table), by="g")
        assert analytics.summarize(dealt(table)).columns["x"].count == moments.count


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (analytics.count, {"groups": ["a"]}, "Name that column with by="),
        (analytics.count, {"by": "g", "groups": ["a", "a"]}, "twice"),
        (analytics.count, {"by": "g", "groups": "ab"}, "is a list"),
        (
            analytics.count,
            {"by": "g", "groups": [1]},
            "groups= lists values of the column .g., which holds str",
        ),
        (analytics.count, {"by": "v"}, "one value a row"),
        (analytics.moments, {"column": "g"}, "holds text, not numbers"),
        (analytics.moments, {"bounds": (1, 1)}, "low below high"),
        (analytics.moments, {"bounds": (0, math.inf)}, "must lie in"),
        (analytics.moments, {"bounds": 3}, "a pair"),
        (analytics.histogram, {"edges": 10}, "rising numbers"),
        (analytics.histogram, {"edges": [0, NAN]}, "rising numbers"),
        (analytics.quantiles, {"q": [50], "bounds": (0, 1)}, r"\[0, 1\]"),
        (analytics.quantiles, {"q": 0.5, "bounds": (0, 1)}, "list of shares"),
        (analytics.count_distinct, {"precision": 40}, "from 7 to 20"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function([[{"g": "a", "v": np.zeros(2)}]], **options)


@pytest.mark.parametrize("rows", [1, 2, 7, 500])
def test_exact_quartiles_equal_numpys(rows):
    rng = np.random.default_rng(rows)
    columns = {
        "wide": rng.normal(size=rows) * 10.0 ** rng.integers(-3, 9, rows),
        "close": np.append(0, 1e9 + rng.random(rows - 1)),
        "ties": rng.integers(-1, 2, rows),
        "gaps": np.where(np.arange(rows) % 3 == 1, np.nan, rng.random(rows)),
        "group": np.arange(rows) % 2,
    }
    parts = [{name: x[start::3] for name, x in columns.items()} for start in range(3)]
    clients = list(map(covey.Dataset.from_tensor_slices, parts))
    for group, each in analytics.summarize(clients, by="group", exact=True).items():
        for name, found in each.columns.items():
            values = columns[name][columns["group"] == group]
            expected = np.nanquantile(values, [0.25, 0.5, 0.75]) if found.count else [np.nan] * 3
            np.testing.assert_allclose(found.quartiles, expected, rtol=1e-14)
            assert sum(found.histogram) == found.count
