"""The plans of examples/plans, by mailbox, against their R scripts on the pooled rows."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from sites.network import Network

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples/plans"


@pytest.fixture
def study(system_program, tmp_path):
    def run(name, visits):
        subprocess.run(
            [system_program("Rscript", "/usr/bin"), EXAMPLES / f"{name}.R", tmp_path], check=True
        )
        network = Network(
            tmp_path, tmp_path / "sites", (EXAMPLES / f"{name}.toml").read_text("utf-8")
        )
        progress = network.finish()
        assert not progress.failed and network.visits <= visits
        return progress.analyses, json.loads((tmp_path / "pooled.json").read_text())

    return run


def assert_within(found, expected, errors=0.001):
    assert len(found) == len(expected)
    for own, theirs in zip(found, expected, strict=True):
        assert own == pytest.approx((theirs["estimate"], theirs["se"]), abs=errors * theirs["se"])


def assert_same_terms(fit, expected, errors=0.001):
    """R has the terms in the formula's order, and covey has categories first."""

    def place(name):
        return fit["formula"].find(re.match(r"\w+", name)[0])

    terms = [fit["terms"][name] for name in sorted(fit["terms"], key=place)]
    assert_within([(term["estimate"], term["se"]) for term in terms], expected, errors)


def test_nafld(study):
    found, pooled = study("nafld", visits=10)
    assert found["cohort"]["sizes"][0] == found["effect"]["nobs"] == pooled["people"]
    for group, rate in zip(found["mortality"]["groups"].values(), pooled["mortality"], strict=True):
        assert list(group["rate"].values()) == pytest.approx(rate)
    assert_same_terms(found["balance"], pooled["balance"])
    assert_same_terms(found["effect"], pooled["effect"])


def test_cgd(study):
    found, pooled = study("cgd", visits=12)
    assert_same_terms(found["recurrence"], pooled["recurrence"])
    assert_same_terms(found["counts"], pooled["counts"])
    assert found["counts"]["random"]["sd"] == pytest.approx([pooled["centre_sd"]], abs=1e-3)


def test_mgus2(study):
    found, pooled = study("mgus2", visits=6)
    points = [point for group in found["incidence"]["groups"].values() for point in group["at"]]
    assert_within(
        [(point["incidence"], point["se"]) for point in points], pooled["incidence"], 0.02
    )
    assert_same_terms(found["progression"], pooled["progression"])
    assert_same_terms(found["death"], pooled["death"])
