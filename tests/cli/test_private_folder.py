"""A private model's folder names nobody, and still recognises its rows."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from covey import tabular

pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")

SCHEMA = {
    "variables": {
        "age": {"type": "number", "range": [0, 120]},
        "ill": {"type": "category", "levels": ["no", "yes"]},
    }
}
OPTIONS = {"client": "patient", "label": "ill", "schema": SCHEMA, "rounds": 2}
OPTIONS |= {"epsilon": 3.0, "delta": 1e-6}


@pytest.fixture(scope="module")
def patients():
    rng = np.random.default_rng(0)
    ids = [f"P{row // 5:05}" for row in range(300)]
    ill = rng.choice(["no", "yes"], 300)
    return pd.DataFrame({"patient": ids, "age": rng.integers(20, 90, 300), "ill": ill})


@pytest.fixture(scope="module")
def model(patients, tmp_path_factory):
    return tabular.train(patients, out=tmp_path_factory.mktemp("private") / "run", **OPTIONS)


def naming_patients(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if re.search(rb"P\d{5}", path.read_bytes())]


def test_no_file_names_a_patient(model):
    model.report()
    model.export()
    assert naming_patients(model.run.directory) == []


def test_it_scores_only_the_held_out_rows_of_those_who_trained(model, patients):
    model = tabular.load(model.run.directory)
    newcomers = patients[:10].assign(patient="new")
    for table, rows in (patients, 60), (patients[:100], 20), (pd.concat([patients, newcomers]), 70):
        result = model.evaluate(table)
        assert (result["scored"], result["rows"]["test"]) == ("held-out", rows)


def test_changed_rows_do_not_pass_for_new_ones(model, patients):
    changed = patients.assign(age=patients.age + (patients.index < 15))
    with pytest.warns(UserWarning, match="rows of 3 clients are new or were changed"):
        result = model.evaluate(changed)
    assert (result["scored"], result["rows"]["test"]) == ("perhaps trained on", 57 + 15)


def test_a_run_with_exact_statistics_and_ids_resumes_and_loses_the_ids(patients, tmp_path):
    """As earlier releases made it: nothing in it says that its statistics were exact."""
    begin_exactly = lambda *_: {"exact_statistics": True}  # noqa: E731
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("covey.tabular.training.fitting.Train._fixed", begin_exactly)
        first = tabular.train(patients, out=tmp_path, **OPTIONS)
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["settings"]["custom"]["flags"]["exact_statistics"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    (tmp_path / "trained_rows.json").write_text('{"version": 1, "clients": {"P00001": "0"}}')

    again = tabular.train(patients, out=tmp_path, **OPTIONS)
    assert again.results["resumed_after"] == 2
    assert again.results["overall"] == first.results["overall"]
    assert again.results["privacy"] == first.results["privacy"]
    assert naming_patients(tmp_path) == []
