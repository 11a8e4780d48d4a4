"""The statistics at real sites on loopback: the numbers of a simulation, and what is withheld."""

import json
import math

import numpy as np
import pytest
from sites.conftest import loopback_only  # noqa: F401
from sites.helpers import audit, connect, in_process, make_study, threads

import covey
from covey.core.errors import Refusal, SiteError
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


def test_an_unstratified_model_uses_a_grid_and_says_so(sites, study, trial):
    found = cox(sites, "age + rx", stratify=False, **ROLES)
    assert "rounded up to a grid" in str(found)
    asked = json.loads(audit(study, "tiny", "request")[-2]["name"]["arguments"])
    places = np.searchsorted(found["grid"], trial.time)
    moved = trial.assign(time=np.array(asked["moves"])[0, places, 1 - trial.died])
    assert moved.groupby(["time", "died"]).size().min() >= 5
    options = {"client": "site", "stratify": False, **ROLES}
    assert_same(found, cox(moved, "age + rx", **options))
    assert found.params == pytest.approx(cox(trial, "age + rx", **options).params, rel=0.03)


def test_each_point_of_a_curve_rests_on_enough_events(sites, folder):
    found = kaplan_meier(sites, by="rx", **ROLES)
    expected = kaplan_meier(folder, by="rx", grid=found["grid"], **ROLES)
    assert found["log_rank"] == expected["log_rank"]
    for name, own in found["groups"].items():
        whole = dict(zip(*map(expected["groups"][name].get, ("time", "survival")), strict=True))
        assert own["survival"] == [whole[time] for time in own["time"]]
        assert min(own["died"]) >= 5 and len(own["time"]) < len(whole)
    short = kaplan_meier(sites, grid=found["grid"][:3], **ROLES)
    assert f"over {short['groups']['all']['end']:g}" in str(short) and "reached" not in str(short)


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
        ("cost ~ I(age * (w > 1.99))", {}, "fewer than 5 rows"),
        ("cost ~ C(grade) * C(f) * C(stage) * rx * sex", {}, "Too many terms"),
    ],
)
def test_what_would_say_too_much_is_refused(sites, formula, options, message):
    with pytest.raises(Refusal, match=message):
        glm(sites, formula, **options)


def test_the_sites_enforce_the_rules_themselves(sites, monkeypatch):
    monkeypatch.setattr("covey.stats.cohort.Cohort.check_rows", lambda *_: None)
    with pytest.raises((Refusal, SiteError), match="Too many times"):
        kaplan_meier(sites, grid=list(range(1, 200)), **ROLES)
    monkeypatch.setattr("covey.stats.cohort.Cohort.allow_by_site", lambda *_: None)
    with pytest.raises(Refusal, match="a result for each site"):
        glm(sites, "cost ~ C(site)")


def test_results_by_site_leave_out_a_small_site(folder, trial):
    with in_process(paths(folder), by_site=True) as sites:
        found = cox(sites, "age", by_site=True, **ROLES)
        with pytest.warns(UserWarning, match="a site too small"):
            adjusted = glm(sites, "cost ~ age + C(site)")
    expected = cox(folder, "age", by_site=True, **ROLES)
    assert found["sites"]["tiny"] == {"terms": {}, "reason": "too few rows for the terms"}
    own, wanted = (fit["sites"]["east"]["terms"]["age"] for fit in (found, expected))
    assert own == pytest.approx(wanted)
    rest = glm(trial[trial.site != "tiny"], "cost ~ age + C(site)", client="site")
    assert adjusted.params == pytest.approx(rest.params)


def test_a_study_without_limits_can_have_exact_times(folder):
    with in_process(paths(folder), min_rows=1) as sites:
        found = cox(sites, "age", stratify=False, grid=1, **ROLES)
    assert_same(found, cox(folder, "age", stratify=False, **ROLES))


def test_a_small_site_can_rehearse(study, folder, trial):
    key, own = study.path.parent / "tiny.key", trial[trial.site == "tiny"]
    found = covey.sites.rehearse(study.path, key=key, data=folder / "tiny.csv")
    assert [each["failed"] for each in found] == [None] * len(found)
    (step,) = (each["uploads"] for each in found if "covey glm" in each["name"])
    assert {upload["kind"] for upload in step} == {"masked"}
    assert json.dumps(own.age.sum())[:5] in json.dumps(step)
    assert table_one(folder, by="site", select=["age"])["sizes"][-1] == 3  # the limit is gone
