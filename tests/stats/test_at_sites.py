"""The statistics at real sites on loopback: the numbers of a simulation, and what is withheld."""

import json
import math

import numpy as np
import pytest
from sites.conftest import loopback_only  # noqa: F401  # noqa: F401
from sites.helpers import audit, connect, in_process, make_study, threads

import covey
from covey.core.errors import Refusal, SiteError
from covey.queries import Policy
from covey.stats import cox, glm, kaplan_meier, report, table_one

ROLES = {"time": "time", "event": "died"}


def paths(folder):
    return {path.stem: path for path in sorted(folder.iterdir())}


@pytest.fixture(scope="module")
def study(folder, tmp_path_factory):
    return make_study(tmp_path_factory.mktemp("study"), list(paths(folder)))


@pytest.fixture(scope="module")
def sites(study, folder):
    with threads(study, paths(folder)), connect(study, deadline=300) as sites:
        yield sites


def assert_same(found, expected):
    assert found.params == pytest.approx(expected.params, rel=1e-9)
    assert found.bse == pytest.approx(expected.bse, rel=1e-9)
    assert found["flow"] == expected["flow"]


def test_regressions_equal_the_simulation_and_send_only_masked_sums(sites, study, folder):
    options = {"formula": "ill ~ bmi + C(grade) + rx * sex", "family": "binomial", "robust": True}
    assert_same(glm(sites, **options), glm(folder, **options))
    assert_same(cox(sites, "age + rx", **ROLES), cox(folder, "age + rx", **ROLES))
    kinds = {entry["kind"] for entry in audit(study, "tiny", "upload")}
    assert "masked" in kinds and kinds <= {"masked", "masked scale", "description"}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (cox, {"formula": "age + rx", "stratify": False, **ROLES}),
        (kaplan_meier, {"by": "rx", "at": 20, **ROLES}),
        (glm, {"formula": "cost ~ ns(age, df=2) + C(f)", "where": "bmi > 22"}),
        (table_one, {"by": "rx", "where": "bmi > 22"}),
    ],
)
def test_a_simulation_with_min_rows_gives_the_result_of_sites(sites, folder, method, options):
    at_sites, simulated = method(sites, **options), method(folder, min_rows=5, **options)
    assert simulated["study"].pop("simulated")
    at_sites, simulated = (dict(flat(json.loads(json.dumps(x)))) for x in (at_sites, simulated))
    assert at_sites.keys() == simulated.keys()
    for key, value in at_sites.items():
        is_close = isinstance(value, float) and np.isclose(
            value, simulated[key], 1e-7, equal_nan=True
        )
        assert is_close or value == simulated[key], key


def flat(value, key=""):
    if isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flat(part, f"{key}/{name}")
    else:
        yield key, value


def test_the_table_takes_at_most_twelve_rounds(sites, study):
    before = len(audit(study, "tiny", "request"))
    table_one(sites, by="sex")
    assert len(audit(study, "tiny", "request")) - before <= 12


def test_the_table_withholds_small_counts(sites, trial, tmp_path):
    found = table_one(sites, by="age > 78", select=["age", "grade", "sex"])
    old = trial[trial.age > 78]
    assert found["sizes"] == [len(trial), len(trial) - len(old), len(old)]
    assert found["variables"]["age"]["mean"][2] == pytest.approx(old.age.mean())
    grade = found["variables"]["grade"]
    assert old.grade.value_counts().min() < 5 and "p" not in grade
    for level, (whole, _, own) in grade["counts"].items():
        assert whole == (trial.grade == int(level)).sum()
        assert math.isnan(own) or 5 <= own == (old.grade == int(level)).sum()
    page = report(found, out=tmp_path / "report.html").read_text("utf-8")
    assert "allows no results by site" in page and "The rows stayed at the sites" in page


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("cost ~ age", {"by_site": True}, "--by-site"),
        ("cost ~ C(site)", {}, "--by-site"),
        ("cost ~ I(age * (w > 1.99))", {}, "fewer than 5 people"),
        ("cost ~ C(grade) * C(f) * C(stage) * rx * sex", {}, "Too many terms"),
    ],
)
def test_what_would_say_too_much_is_refused(sites, formula, options, message):
    with pytest.raises(Refusal, match=message):
        glm(sites, formula, **options)


def test_the_sites_enforce_the_rules_themselves(sites, monkeypatch):
    """The coordinator takes the study for one that allows results by site."""
    monkeypatch.setattr(sites._link.catalog, "policy", Policy(5, by_site=True))
    with pytest.raises((Refusal, SiteError), match="results by site"):
        glm(sites, "cost ~ C(site)")


def test_results_by_site_leave_out_a_small_site(folder, trial):
    with in_process(paths(folder), by_site=True) as sites:
        found = cox(sites, "age", by_site=True, **ROLES)
        with pytest.raises(Refusal, match=r"fewer than 5 people. Write \(1 \| site\)"):
            glm(sites, "cost ~ age + C(site)")
    expected = cox(folder, "age", by_site=True, **ROLES)
    assert found["sites"]["tiny"] == {"terms": {}, "reason": "too few rows for the terms"}
    own, wanted = (fit["sites"]["east"]["terms"]["age"] for fit in (found, expected))
    assert own == pytest.approx(wanted)


def test_a_study_without_limits_can_have_exact_times(folder):
    with in_process(paths(folder), min_rows=1) as sites:
        found = cox(sites, "age", stratify=False, grid=1, **ROLES)
    assert_same(found, cox(folder, "age", stratify=False, **ROLES))


def test_a_small_site_can_rehearse(study, folder, trial):
    key, own = study.path.parent / "tiny.key", trial[trial.site == "tiny"]
    found = covey.sites.rehearse(study.path, key=key, data=folder / "tiny.csv")
    assert [each["failed"] for each in found] == [None] * len(found)
    (step,) = (each["uploads"] for each in found if "covey glm" in each["name"])
    assert {upload["kind"] for upload in step} == {"description", "masked"}
    assert json.dumps(own.age.sum())[:5] in json.dumps(step)
    assert table_one(folder, by="site", select=["age"])["sizes"][-1] == 3  # the limit is gone
