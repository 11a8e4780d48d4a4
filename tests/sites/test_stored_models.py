"""Runs of `covey train` at sites resume, and their rows are recognised, after an upgrade.

The folder models_v2 is what da44ed0 left after two rounds of each model on the tables beside them,
in which a person has two rows. Never make it anew.
"""

import shutil
from pathlib import Path

import pytest
from sites.helpers import connect, threads

import covey
from covey import tabular


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_runs_of_da44ed0_resume_at_their_sites(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("models_v2"), tmp_path / "stored")
    for key in folder.glob("*.key"):
        key.chmod(0o600)
    study = covey.sites.read_study(folder / "study")
    paths = {name: folder / f"tables/{name}.csv" for name in "abc"}
    with threads(study, paths), connect(study, deadline=300) as sites:
        for model in ("linear", "trees"):
            run = folder / f"sites-{model}"
            assert tabular.load(run).evaluate(sites)["scored"] == "held-out"
            results = tabular.train(sites, label="ill", model=model, rounds=3, out=run).results
            assert (results["resumed_after"], results["rounds"]) == (2, 3)
