"""What `covey.tabular` shows under a policy, here that of `min_rows`."""

import json
import math

import numpy as np
import pytest

import covey
from covey import data, frame, queries, tabular
from covey.core.errors import Refusal
from covey.frame.summaries import BloomTable
from covey.queries import Policy, Query, Routine, View, with_policy
from covey.sites import built_in
from covey.tabular.analyses import ANALYSES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RULES = {"client": "site", "min_rows": 5}


@pytest.fixture(scope="module")
def table():
    """Each of 120 people has three rows. One is `rare`, and only the site 0 has a `rate`."""
    rng, person = np.random.default_rng(0), np.repeat(np.arange(120), 3)
    age = rng.integers(30, 80, 120)[person].astype(float)
    age[:3] = 97
    return {
        "site": person % 3,
        "mrn": [f"MRN-{number}" for number in person],
        "age": age,
        "ward": np.array(["east", "west"])[person // 60],
        "rare": (person == 7).astype(int),
        "grade": np.where(person == 7, 1, 2 * (person % 2)),
        "rate": np.where(person % 3 == 0, rng.random(360), np.nan),
        "ill": rng.random(120)[person] < age / 110,
    }


def test_no_mean_shows_a_few_people_or_one_site(table):
    columns = tabular.stats(table, by="ward", **RULES)["groups"]["east"]["columns"]
    for name in ("rare", "grade", "rate"):
        assert np.isnan([columns[name]["sum"], columns[name]["mean"], columns[name]["sd"]]).all()
    assert columns["rate"]["count"] is None and columns["grade"]["histogram"] == []
    assert columns["age"]["mean"] == pytest.approx(table["age"][:180].mean())
    assert math.isnan(columns["age"]["max"])
    label = tabular.inspect(table, label="rare", one_vs_rest=0, **RULES)["label"]
    assert label["counts"] == {"0": None, "not 0": None}


def test_record_numbers_are_never_fetched(table, monkeypatch):
    decoded, decode = [], BloomTable.decode
    monkeypatch.setattr(BloomTable, "decode", lambda *a: decoded.append(decode(*a)) or decoded[-1])
    table = table | {"bed_id": [f"BED-{row // 18}" for row in range(360)]}
    results = [tabular.stats(table, **RULES), tabular.inspect(table, **RULES)]
    results.append(tabular.train(table, label="ill", model="trees", rounds=1, **RULES).results)
    covey.stats.table_one(table, **RULES)
    assert results[0]["columns"]["mrn"] == {"kind": "id"} and "mrn" in results[2]["left_out"]
    seen = json.dumps(results) + repr(decoded)
    assert "east" in repr(decoded) and "MRN-" not in seen and "BED-" not in seen
    with pytest.raises(Refusal, match="record numbers"):
        tabular.stats(table, by="mrn", **RULES)
    with pytest.raises(Refusal, match="record numbers"):
        covey.analytics.count(data.read_table(table, "site"), by="mrn", min_rows=5)


@pytest.mark.parametrize("missing", [["age=97"], ["97"], ["97.0", "age=97"], ["-9", "age=97"]])
def test_a_missing_code_of_a_few_people_is_refused(table, missing):
    with pytest.raises(Refusal, match="'97' in missing= sets fewer than 5 people apart"):
        tabular.stats(table, missing=missing, **RULES)


def test_conditions_choose_the_rows_unless_they_set_a_few_apart(table):
    found = tabular.stats(table, where="ward == 'west'", missing="grade=2", **RULES)
    assert (found["rows"], found["steps"][0]["left_out"]) == (180, 180)
    assert found["columns"]["grade"]["missing"] == 90
    with pytest.raises(Refusal, match="sets fewer than 5 people apart"):
        tabular.inspect(table, where="age < 90", **RULES)


@pytest.mark.parametrize("wrong", [2, 30])
def test_no_score_shows_a_count_of_a_few(wrong):
    x = np.linspace(-1, 1, 300)
    y = (x > 0) ^ np.isin(np.arange(300), np.linspace(20, 280, wrong).astype(int))
    rows = {"site": np.arange(300) % 3, "x": x, "y": y}
    options = {"label": "y", "model": "trees", "rounds": 1, "test_fraction": 0}
    found = tabular.train(rows, **options, **RULES).results
    shares = [found["intervals"][name][0] for name in ("accuracy", "sensitivity", "npv")]
    assert np.isnan(shares).tolist() == [wrong < 5] * 3
    events = [round(group["rows"] * group["observed"][0]) for group in found["calibration"]]
    steps = np.rint(np.diff(found["roc"]["sensitivity"]) * y.sum())
    assert not any(0 < count < 5 for count in (*events, *steps))


def test_the_rows_of_a_person_are_on_one_side_of_the_split(tmp_path):
    rng, person = np.random.default_rng(0), np.repeat(np.arange(300), 6)
    visits = {"site": person % 4, "who": person, "ill": rng.integers(2, size=300)[person]}
    visits |= {name: rng.normal(size=300)[person] for name in ("age", "height")}
    visits["height"][::10] = np.nan
    options = {"client": "site", "label": "ill", "model": "trees", "rounds": 30}
    model = tabular.train(visits, person="who", where="age > -9", **options)
    assert model.results["overall"]["auc"] < 0.65 and model.features == ["age", "height"]
    assert model.evaluate(visits)["overall"] == model.results["overall"]
    assert tabular.train(visits, ignore="who", **options).results["overall"]["auc"] > 0.75
    assert "missing values (height: 180)" in " ".join(model.results.methods())
    assert "height: 180" in covey.report.write(model.results, out=tmp_path / "r.html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        ("stats", {"by": "ward"}),
        ("inspect", {"label": "ward", "one_vs_rest": "east"}),
        ("top_words", {"text": "ward"}),
        ("train", {"label": "ward", "model": "trees", "rounds": 2, "leave_one_out": True}),
        pytest.param(
            "train", {"label": "ill", "rounds": 2, "aggregator": "median"}, marks=pytest.mark.slow
        ),
        pytest.param(
            "train",
            {"label": "ill", "rounds": 1, "epsilon": 30, "protect": "rows"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_analysis_asks_only_what_it_has_listed(table, need, monkeypatch, method, keywords):
    if "epsilon" in keywords:
        need("dp_accounting")
    clients = with_policy(data.read_table(table, "site"), Policy(5, True, ("updates",)))
    cohort, asked = frame.read(clients, where="grade >= 0"), []
    analysis = ANALYSES[method](**keywords)

    def unlearned(request):
        settings = request.settings()
        return request.name, {n: settings[n] for n in settings if n not in request.learned}

    listed = list(map(unlearned, analysis.requests(cohort)))
    for kind, name in ((Query, "ask"), (View, "of"), (Routine, "build")):
        usual = getattr(kind, name)
        monkeypatch.setattr(
            kind, name, lambda r, *a, f=usual, **k: asked.append(r) or f(r, *a, **k)
        )
    monkeypatch.setattr(tabular.training.trees, "_built", lambda routine: routine.build())
    assert repr(queries.run(analysis.run(cohort))) and analysis.in_words()
    assert asked and [each for each in map(unlearned, asked) if each not in listed] == []
    for request in asked:
        assert built_in.request_class(request.name) is type(request)
        assert type(request).from_settings(request.settings()).settings() == request.settings()
        assert not getattr(request, "reads_files", False)
        assert asked.count(request) <= getattr(request, "most_asks", math.inf)


def test_what_a_request_has_learned_stays_within_its_settings():
    counts = built_in.request_class("tabular.counts")
    number = {"kind": "number", "name": "secret", "mean": 0, "deviation": 1, "missing_share": 0}
    with pytest.raises(Refusal, match="none of its columns"):
        counts.from_settings({"outcome": "y", "columns": ["x"], "inputs": [number]})
    with pytest.raises(Refusal, match="not made of 'y'"):
        counts.from_settings(
            {
                "outcome": "y",
                "label": {"kind": "amount", "name": "secret", "mean": 0, "deviation": 1},
            }
        )
