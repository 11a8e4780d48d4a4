"""`covey.tabular` at sites gives what it gives for the folder of their files."""

import csv
import math
import shutil

import jax
import numpy as np
import pytest
from sites.helpers import audit, connect, in_process, make_study, threads

from covey import tabular
from covey.core.errors import InputError, Refusal, SiteError
from covey.tabular import scoring

MARKER = "zqxmarker"
HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"


def write(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def table(size, rng):
    age, ward = rng.integers(40, 46, size), rng.choice(["east", "west", "?"], size)
    ill = age - 42.5 + (ward == "east") + rng.normal(size=size) > 0
    return {
        "age": age.tolist(),
        "ward": ward.tolist(),
        "dose": rng.choice([-9, 1.5, 2], size).tolist(),
        "cost": (age * 10 + rng.normal(size=size)).round(3).tolist(),
        "outcome": np.where(ill, "TRUE ill", "well").tolist(),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    for name, size in {"a": 90, "b": 70, "c": 60}.items():
        columns = table(size, rng)
        columns["fee"] = columns["dose"]
        if name == "b":
            columns["ward"][0], columns["age"][1], columns["outcome"][2] = "west ", "", ""
        if name == "c":
            columns = {"Outcome": columns.pop("outcome"), **columns, "fee": [""] * size}
        write(folder / f"{name}.csv", columns)
    return folder


def at_sites(folder, **rules):
    return in_process({path.stem: path for path in sorted(folder.iterdir())}, **rules)


@pytest.fixture(scope="module")
def sites(folder):
    with at_sites(folder) as sites:
        yield sites


def differences(found, expected, path=""):
    """The paths of what `found` withholds. Anything else that differs fails."""
    inexact = isinstance(expected, float)
    if isinstance(expected, dict):
        assert found.keys() <= expected.keys() | {"withheld"}, path
        pairs = [(key, found.get(key), value) for key, value in expected.items()]
    elif isinstance(expected, list) and found:
        pairs = [(at, *pair) for at, pair in enumerate(zip(found, expected, strict=True))]
    elif found == (pytest.approx(expected, rel=1e-4, nan_ok=True) if inexact else expected):
        return set()
    else:
        assert found in (None, []) or math.isnan(found), (path, found, expected)
        return {path}
    whole = {f"{path}/{key}" for key, own, value in pairs if own is None and value is not None}
    parts = (differences(a, b, f"{path}/{key}") for key, a, b in pairs if a is not None)
    return whole.union(*parts)


def assert_same_model(found, expected):
    leaves = (jax.tree.leaves(model.run.weights) for model in (found, expected))
    for own, wanted in zip(*leaves, strict=True):
        np.testing.assert_allclose(own, wanted, atol=2e-5)
    assert np.array_equal(found.classes, expected.classes)


def assert_coarser_roc(found, expected):
    """At sites a step of the curve has at least five rows. Takes the curves out of the results."""
    own, fine = (np.array(list(each.pop("roc").values())).T for each in (found, expected))
    assert 2 < len(own) <= found["overall"]["num_examples"] // 5 + 1
    assert abs(own[:, None] - fine).max(2).min(1).max() < 0.02


def test_stats_lack_only_the_extremes_that_few_rows_have(sites, folder):
    options = {"missing": ["dose=-9"], "by": "Outcome", "select": ["cost", "ward", "dose"]}
    with pytest.warns(UserWarning, match="are left out"):
        found = tabular.stats(sites, **options)
        assert not differences(found, tabular.stats(folder, min_rows=5, **options))
    lacking = differences(found, tabular.stats(folder, **options))
    ends = ("min", "max", "histogram", "edges")
    groups = ("TRUE ill", "well")
    assert lacking == {"/groups/", *(f"/groups/{g}/columns/cost/{e}" for g in groups for e in ends)}
    assert "Withheld: Whatever rests on fewer than 5 people" in repr(found)


def test_inspect_says_nothing_by_site_without_leave(sites, folder):
    options = {"label": "outcome", "ignore": ["cost", "dose"], "categorical": ["age"]}
    found, expected = (tabular.inspect(data, **options) for data in (sites, folder))
    assert not differences(found, tabular.inspect(folder, min_rows=5, **options))
    [[nameless, codes], [named, _]] = (each.pop("disagreements") for each in (found, expected))
    assert (codes["kind"], codes["count"], codes["clients"]) == ("codes", 2, [])
    assert found["columns"].pop("fee")["count"] is None and expected["columns"].pop("fee")["count"]
    assert nameless["text"] == "The column 'fee' has no values at 1 of 3 sites."
    assert (nameless["clients"], named["clients"]) == ([], ["c"])
    lacking = differences(found, expected)
    assert {path.split("/")[1] for path in lacking - {"/columns/age/distinct"}} == {
        "sizes",
        "clients",
    }
    assert found["clients"] == {"a": {}, "b": {}, "c": {}}
    found["disagreements"] = [nameless]
    assert repr(found).count("by site") == 1


@pytest.mark.filterwarnings("ignore:Rows with no value")
def test_training_resumes_to_the_simulations_model_and_is_evaluated(sites, folder, tmp_path):
    options = {"label": "outcome", "missing": ["-9"], "ignore": ["fee"], "algorithm": "scaffold"}
    tabular.train(sites, rounds=2, out=tmp_path / "run", **options)
    found = tabular.train(sites, rounds=4, out=tmp_path / "run", **options)
    expected = tabular.train(folder, rounds=4, **options)
    assert_same_model(found, expected)
    assert found.results.pop("resumed_after") == 2 and found.results.pop("run")
    by_site = {f"/{part}/{name}" for name in "abc" for part in ("clients", "client_intervals")}
    previewed = tabular.train(folder, rounds=4, min_rows=5, **options).results
    assert previewed.pop("simulated") and differences(found.results, previewed) == {
        "/resumed_after"
    }
    assert_coarser_roc(found.results, expected.results)
    assert found.results.pop("calibration") and expected.results.pop("calibration")
    rates = {
        f"/intervals/{r}/{n}" for r in ("sensitivity", "specificity", "ppv", "npv") for n in "012"
    }
    assert differences(found.results, expected.results) - rates == by_site | {"/resumed_after"}
    scores = tabular.load(tmp_path / "run").evaluate(sites)
    assert scores["scored"] == "held-out" and scores["overall"] == found.results["overall"]
    page = found.report().read_text()
    assert page.count("Withheld: Results by site") == 1 and "Results by client" not in page
    with pytest.warns(UserWarning, match="trained on most"):
        assert found.evaluate(sites, all_rows=True)["rows"]["test"] == 219


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model is no better")
def test_a_network_learns_a_number(sites, folder):
    options = {
        "label": "cost",
        "ignore": "fee",
        "model": "mlp",
        "rounds": 2,
        "aggregator": "clipped",
    }
    found, expected = (tabular.train(data, **options) for data in (sites, folder))
    assert_same_model(found, expected)
    assert not differences(found.results["overall"], expected.results["overall"])


def test_what_the_study_forbids_is_refused_before_a_site_is_asked(sites, monkeypatch):
    monkeypatch.setattr(sites._link, "gather", None)
    for options, cause in [
        ({"aggregator": "median"}, "does not allow 'updates'"),
        ({"clients_per_round": 2}, "quorum of 3"),
        ({"ray": "auto"}, "own machines"),
        ({"client": "ward"}, "Leave out client="),
        ({"separator": ";"}, "Leave out separator="),
    ]:
        with pytest.raises(Refusal, match=cause):
            tabular.train(sites, label="outcome", **options)
    with pytest.raises(Refusal, match="hides whole clients"):
        tabular.top_words(sites, text="ward", epsilon=1, delta=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"by": "wart"}, InputError, "no column 'wart'. Its columns are 'age'"),
        ({"select": ["age", "wart"]}, InputError, "No site has a column 'wart'"),
        ({"select": ["wart"]}, SiteError, "no column 'wart'"),
        ({"ignore": ["wart"]}, InputError, "No site has a column 'wart'"),
        ({"missing": ["doze=-9"]}, InputError, "Did you mean 'dose'"),
        ({"numeric": ["ward"]}, SiteError, "a word among a column's numbers"),
    ],
)
def test_a_mistake_is_named(sites, options, error, message):
    with pytest.raises(error, match=message):
        tabular.stats(sites, **options)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A site of three rows, a marker, a rare class, and columns that the sites disagree on."""
    folder, rng = tmp_path_factory.mktemp("uneven"), np.random.default_rng(1)
    for name, size in {"a": 90, "b": 70, "c": 60, "d": 3}.items():
        columns = table(size, rng) | {"code": ["x" if name == "a" else 7] * size}
        columns["harm"] = ["fall" if name == "b" and row % 2 else "none" for row in range(size)]
        columns["smokes"] = [2 if name == "b" else "true"] * size
        if name == "a":
            columns["ward"][0] = columns["outcome"][0] = MARKER
            del columns["dose"]
        write(folder / f"{name}.csv", columns)
    with at_sites(folder, by_site=True, clear=["updates"]) as sites:
        yield sites, folder


def test_one_sites_numbers_do_not_pass_for_categories(uneven):
    sites, folder = uneven
    with pytest.raises(InputError, match="not a plain number"):
        tabular.stats(folder, select=["code"])
    with pytest.raises(InputError, match="'code' holds numbers at 3 of 4 sites"):
        tabular.stats(sites, select=["code"])
    with pytest.raises(InputError, match="'smokes' holds numbers at some sites, but true"):
        tabular.stats(sites, select=["smokes"])
    options = {"select": ["code", "dose", "harm"], "categorical": ["code", "ward"]}
    with pytest.warns(UserWarning, match="has no column 'dose'") as caught:
        found, expected = (tabular.stats(data, **options) for data in uneven)
    assert len(caught) == 2 and not differences(found, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Test rows of a class", "ignore:The model is no better")
def test_every_leave_still_withholds_rare_values_and_small_sites(uneven, tmp_path):
    sites, folder = uneven
    options = {"label": "outcome", "ignore": ["code", "dose", "smokes"]}
    with pytest.warns(UserWarning, match="too rare to leave the sites") as caught:
        found = tabular.inspect(sites, **options)
        model = tabular.train(sites, rounds=2, out=tmp_path / "run", **options)
    assert len(caught) >= 2 and found["columns"]["ward"]["withheld"] >= 5
    expected = tabular.inspect(folder, **options)["clients"]
    assert found["clients"]["b"]["labels"] == expected["b"]["labels"]
    assert [found["clients"][name] for name in "acd"] == [{"rows": 90}, {}, {}]  # c covers for d
    assert list(model.results["clients"]) == ["a", "b"]
    assert "Results by client" in model.report().read_text()
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert MARKER.encode() not in stored + repr([found, *map(str, caught)]).encode()
    with pytest.raises(Refusal, match="none leaves a site"):
        model.predict(sites)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_updates_go_in_the_clear_with_leave_but_not_those_of_few_rows(uneven, tmp_path):
    sites, folder = uneven
    options = {"label": "cost", "select": ["age"], "aggregator": "median", "rounds": 2}
    with pytest.raises(SiteError, match="d: An update in the clear must rest on"):
        tabular.train(sites, **options)
    shutil.copytree(folder, tmp_path / "three", ignore=lambda *_: ["d.csv"])
    with at_sites(tmp_path / "three", clear=["updates"]) as sites:
        found = tabular.train(sites, **options)
    assert_same_model(found, tabular.train(tmp_path / "three", **options))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_four_hospitals_give_the_simulations_results(shared, tmp_path):
    folder = shared / "data" / "heart"
    paths = {path.stem: path for path in sorted(folder.iterdir())}
    study = make_study(tmp_path, list(paths), by_site=True)
    options = {"missing": ["chol=0"], "categorical": ["cp", "thal"]}
    label = {"label": "num", "one_vs_rest": "0"}
    with threads(study, paths, columns=HEART.split(",")), connect(study, deadline=300) as sites:
        inspected = tabular.inspect(sites, **label, **options)
        model = tabular.train(sites, rounds=10, **label, **options)
    options["columns"] = HEART.split(",")
    preview = {"min_rows": 5, "by_site": True, **label, **options}
    assert not differences(inspected, tabular.inspect(folder, **preview))
    expected = tabular.train(folder, rounds=10, **preview)
    assert_same_model(model, expected)
    assert expected.results.pop("simulated") and not differences(model.results, expected.results)
    few = model.results["client_intervals"]["processed.switzerland"]  # three test rows are well
    assert np.isnan([few["sensitivity"], few["ppv"], few["accuracy"]]).all()
    exact = tabular.train(folder, rounds=10, **label, **options).results
    assert model.results["overall"]["auc"] == pytest.approx(exact["overall"]["auc"], abs=0.01)


def test_what_a_site_describes_depends_on_no_row(folder, tmp_path):
    paths = {path.stem: path for path in sorted(folder.iterdir())}
    study = make_study(tmp_path, list(paths))
    cost = next(csv.DictReader(paths["a"].read_text().splitlines()))["cost"]
    with threads(study, paths), connect(study, deadline=300) as sites:
        with pytest.raises(Refusal, match="sets fewer than 5 people apart"):
            tabular.stats(sites, missing={"cost": cost})
        assert "age=float64" in str(sites.element_type)  # one site has a gap
    told = [
        [e["type"] for e in audit(study, n, "upload") if e["kind"] == "description"] for n in "ab"
    ]
    assert told[0] == told[1] and "float" not in str(told)


@pytest.mark.filterwarnings("ignore")
def test_sites_refuse_a_model_each_without_updates_in_the_clear(sites, monkeypatch):
    monkeypatch.setattr(scoring, "score", lambda m, *rest, f=scoring.score: f([*m] * 3, *rest))
    with pytest.raises(SiteError, match="does not allow 'updates'"):
        tabular.train(sites, label="outcome", select=["age"], model="trees", rounds=1)
