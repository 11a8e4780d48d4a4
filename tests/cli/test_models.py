"""`train`, `evaluate`, `predict` and `report`, on one small run."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from covey import data
from covey.tabular.inputs import preprocessing

FLAGS = "--client site --label outcome --json --out"


@pytest.fixture(scope="module")
def trained(covey, write, visits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table, run = write(folder / "visits.csv", visits), folder / "run"
    result = covey("train", table, FLAGS, run, "--rounds 12")
    stored = json.loads((run / "run.json").read_bytes())["settings"]["custom"]
    parts = data.split_within_clients(data.read_table(table, "site"))
    rows = [[row for row in part.pooled() if row["outcome"] != "n/a"] for part in parts]
    return SimpleNamespace(
        table=table, run=run, json=result.json, err=result.err, stored=stored, rows=rows
    )


def test_it_learns_and_says_what_it_left_out(trained):
    found = trained.json
    assert found["overall"]["accuracy"] > 0.9 > 0.7 > found["overall"]["baseline_accuracy"]
    assert found["features"] == ["age", "ward"] and set(found["left_out"]) == {"patient_id", "note"}
    train, test = map(len, trained.rows)
    assert found["rows"] == {"train": train, "test": test, "without_label": 5}
    assert found["missing_cells"] == {"age": 6}
    assert "left out: 5" in trained.err and "free text" in trained.err


def test_statistics_are_of_the_labelled_training_rows(trained):
    age, ward = trained.stored["features"]
    ages, wards = ([row[name] for row in trained.rows[0]] for name in ("age", "ward"))
    assert (age["mean"], age["deviation"]) == pytest.approx((np.nanmean(ages), np.nanstd(ages)))
    assert ward["shares"] == [wards.count(name) / len(wards) for name in ward["categories"]]


def test_scores_are_those_of_the_predictions_of_held_out_rows(covey, trained, visits):
    predicted = [
        row["prediction"] for row in covey("predict", trained.run, trained.table, "--json").json
    ]
    for site, scores in trained.json["clients"].items():
        held = [row for row in trained.rows[1] if visits["site"][row["patient_id"]] == site]
        right = [predicted[row["patient_id"]] == row["outcome"] for row in held]
        usual = [row["outcome"] == trained.json["baseline"] for row in held]
        assert scores["accuracy"] == pytest.approx(np.mean(right))
        assert scores["baseline_accuracy"] == pytest.approx(np.mean(usual))


def test_predictions_follow_the_documented_format(covey, write, trained, tmp_path):
    columns = {"Ward": ["west", "roof", "east"], "id": ["007", "=2+2", "-5"], "age": [70, 50, "?"]}
    result = covey("predict", trained.run, write(tmp_path / "new.csv", columns), "--keep id")
    age, ward = trained.stored["features"]
    x = np.zeros((3, 5))
    x[:2, 0] = (np.array([70, 50]) - age["mean"]) / age["deviation"]
    x[:, 1] = np.array([0, 0, 1]) - age["missing_share"]
    x[[0, 2], 2:] = (np.array([["west"], ["east"]]) == ward["categories"]) - np.array(
        ward["shares"]
    )
    weights = {
        array.ndim: array for array in load_file(trained.run / "weights.safetensors").values()
    }
    odds = np.exp(x @ weights[2] + weights[1])
    chances = [float(row["probability of well"]) for row in result.rows]
    assert chances == pytest.approx(odds[:, 1] / odds.sum(1), abs=1e-5)
    assert [row["id"] for row in result.rows] == ["007", "'=2+2", "-5"]
    assert [row["prediction"] for row in result.rows[:2]] == ["'=1+1", "well"]
    assert "filled in: age (1)" in result.err and "filled in: ward (1)" in result.err


def test_predict_writes_a_file_but_not_over_its_input(covey, write, trained, tmp_path):
    table = write(tmp_path / "new.csv", {"age": [70], "ward": ["west"]})
    covey("predict", trained.run, table, "--out", table).refuses("overwrite")
    assert covey("predict", trained.run, table, "--out", tmp_path / "p.csv") == (0, "", "")
    assert (tmp_path / "p.csv").read_text() == covey("predict", trained.run, table).out
    covey("predict", trained.run, write(table, {"age": [70]})).refuses("no column 'ward'")


def test_evaluate_scores_the_held_out_rows_even_if_they_are_not_kept(covey, trained, monkeypatch):
    monkeypatch.setattr(preprocessing, "_MEMORY", 0)
    found = covey("evaluate", trained.run, trained.table, "--json").json
    assert found["scored"] == "held-out"
    assert (found["overall"], found["clients"]) == (
        trained.json["overall"],
        trained.json["clients"],
    )


@pytest.mark.slow
def test_evaluate_says_when_rows_were_trained_on(covey, write, trained, visits, tmp_path):
    every = covey("evaluate", trained.run, trained.table, "--all-rows")
    assert "too good" in every.err and " 295 " in every.out and "\x1b" not in every.out
    backwards = write(tmp_path / "t.csv", {name: cells[::-1] for name, cells in visits.items()})
    changed = covey("evaluate", trained.run, backwards, "--json")
    assert changed.json["scored"] == "perhaps trained on" and "too good" in changed.err
    columns = {"site": ["z"] * 2, "age": [20, 20], "ward": ["west"] * 2, "outcome": ["well", "new"]}
    other = covey("evaluate", trained.run, write(tmp_path / "z.csv", columns), "--json")
    assert (other.json["scored"], other.json["overall"]["accuracy"]) == ("new", 0.5)
    assert "counted as wrong: 1" in other.err


def test_the_report_has_the_clients_as_text(covey, trained):
    assert covey("report", trained.run, "--json").json == {
        "report": str(trained.run / "report.html")
    }
    page = (trained.run / "report.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "label skew" in page


def test_other_flags_and_newer_formats_are_refused(covey, trained, tmp_path):
    result = covey("train", trained.table, FLAGS, trained.run, "--model mlp")
    result.refuses("--model was 'linear' and is now 'mlp'")
    path = shutil.copytree(trained.run, tmp_path / "run") / "run.json"
    stored = json.loads(path.read_bytes())
    stored["settings"]["custom"]["version"] = 3
    path.write_text(json.dumps(stored))
    covey("predict", path.parent, trained.table).refuses("version 3")


@pytest.mark.slow
def test_resuming_gives_the_same_weights(covey, write, trained, visits, tmp_path):
    run = tmp_path / "run"
    assert covey("train", trained.table, FLAGS, run, "--rounds 5").json["resumed_after"] == 0
    other = write(tmp_path / "t.csv", visits | {"age": visits["age"][::-1]})
    covey("train", other, FLAGS, run, "--rounds 12").refuses("other settings or data")
    assert covey("train", trained.table, FLAGS, run, "--rounds 12").json["resumed_after"] == 5
    whole = tmp_path / "whole"  # the fixture's run may have been compiled with other options
    covey("train", trained.table, FLAGS, whole, "--rounds 12")
    for name in ("weights.safetensors", "metrics.jsonl"):
        assert (run / name).read_bytes() == (whole / name).read_bytes()
