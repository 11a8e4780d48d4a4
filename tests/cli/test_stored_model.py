"""A run in version 1 of the format, which every later covey must be able to use.

model_v1/run is what `covey train table.csv FLAGS run --rounds 3` wrote. The weights beside it are
what the same release reached when it resumed with `--rounds 5`. Never make either anew.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from covey import data, tabular

FLAGS = "--client site --label outcome --algorithm fedadam --json --out"
TABLE = Path(__file__).parent / "model_v1/table.csv"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(TABLE.with_name("run"), tmp_path / "run")


def weights(run):
    by_rank = {array.ndim: array for array in load_file(run / "weights.safetensors").values()}
    return by_rank[2], by_rank[1]


def test_it_predicts_by_the_documented_formula(covey, run):
    stored = json.loads((run / "run.json").read_bytes())["settings"]["custom"]
    age, ward = stored["features"]
    rows = list(csv.DictReader(TABLE.read_text().splitlines()))
    ages, wards = (np.array([[row[name]] for row in rows]) for name in ("age", "ward"))
    standard = (ages.astype(float) - age["mean"]) / age["deviation"]
    x = np.hstack([standard, (wards == ward["categories"]) - np.array(ward["shares"])])
    w, b = weights(run)
    odds = np.exp(x @ w + b)
    found, classes = covey("predict", run, TABLE, "--json").json, stored["label"]["classes"]
    chances = np.array([[row[f"probability of {name}"] for name in classes] for row in found])
    assert chances == pytest.approx(odds / odds.sum(1, keepdims=True), abs=1e-5)
    assert [row["prediction"] for row in found] == [classes[at] for at in odds.argmax(1)]


def test_it_evaluates_its_held_out_rows_as_it_did_then(covey, run):
    then = json.loads((run / "evaluation.json").read_bytes())["overall"]
    found = covey("evaluate", run, TABLE, "--json").json
    assert (found["scored"], found["rounds"], found["rows"]["test"]) == ("held-out", 3, 4)
    assert found["overall"] == pytest.approx(then, abs=1e-5)


def assert_resumed(run, found):
    assert (found["resumed_after"], found["rounds"]) == (3, 5)
    then = load_file(TABLE.with_name("weights_after_5_rounds.safetensors"))
    for array in load_file(run / "weights.safetensors").values():
        [expected] = [old for old in then.values() if old.shape == array.shape]
        assert array == pytest.approx(expected, abs=1e-5)


def test_the_command_resumes_it_to_the_weights_of_then(covey, run):
    assert_resumed(run, covey("train", TABLE, FLAGS, run, "--rounds 5").json)


def test_the_library_opens_it_and_resumes_it_to_the_weights_of_then(covey, run):
    model = tabular.load(run)
    assert model.classes.tolist() == ["sick", "well"] and "'outcome'" in repr(model)
    rows = covey("predict", run, TABLE).rows
    assert model.predict(TABLE).tolist() == [row["prediction"] for row in rows]
    assert model.evaluate(TABLE)["scored"] == "held-out"
    clients = data.read_table(TABLE, "site")
    model = tabular.train(clients, label="outcome", algorithm="fedadam", rounds=5, out=run)
    assert_resumed(run, model.results)


def test_values_written_another_way_are_shown_beside_those_expected(covey, write, run, tmp_path):
    columns = {"site": ["z"] * 3, "age": [30, 50, 70], "outcome": ["Well", "well", "Sick"]}
    table = write(tmp_path / "t.csv", columns | {"ward": ["1", "0", "east"]})
    for command in ("predict", "evaluate"):
        said = covey(command, run, table).err
        assert "Warning: In the column 'ward'" in said and "2 of 3 values, such as '0', '1'" in said
        assert "expects 'east', 'west'" in said
    assert "wrong: 2. They have 'Sick', 'Well', and the model knows 'sick', 'well'" in said
    write(table, columns | {"ward": ["1", "west", "east"]})
    assert "Warning" not in covey("predict", run, table).err
