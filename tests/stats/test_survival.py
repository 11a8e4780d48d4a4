"""`cox` and `kaplan_meier` on split rows against statsmodels on the pooled ones."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

from covey import InputError
from covey.stats import cox, kaplan_meier

ROLES = {"time": "time", "event": "died", "client": "site"}


def pooled(formula, rows, ties="efron", groups=None, **options):
    model = smf.phreg(f"time ~ {formula}", rows, status=rows.died, ties=ties, **options)
    return model.fit(groups=groups, tol=1e-12)


def assert_same(found, expected):
    assert list(found.params) == expected.model.exog_names
    np.testing.assert_allclose(list(found.params.values()), expected.params, rtol=1e-7)
    np.testing.assert_allclose(list(found.bse.values()), expected.bse, rtol=1e-7)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("stratify", [True, False])
def test_cox_gives_the_pooled_fit(trial, ties, stratify):
    formula, rows = "age + bmi + C(grade) + rx * sex", trial.dropna(subset="bmi")
    found = cox(trial, formula, ties=ties, stratify=stratify, **ROLES)
    expected = pooled(formula, rows, ties, strata=rows.site if stratify else None)
    assert_same(found, expected)
    assert (found.nobs, found["events"]) == (len(rows), rows.died.sum())
    assert found["deviance"] == pytest.approx(-2 * expected.llf)


@pytest.mark.parametrize("stratify", [True, False])
def test_strata_and_offsets(trial, stratify):
    found = cox(trial, "age + rx", strata="sex", offset="log(w)", stratify=stratify, **ROLES)
    strata = trial.sex + (trial.site if stratify else "")
    assert_same(found, pooled("age + rx", trial, strata=strata, offset=np.log(trial.w).to_numpy()))


@pytest.mark.parametrize("stratify", [True, False])
@pytest.mark.parametrize("robust", [True, "client"])
def test_robust_errors(trial, stratify, robust, ties="breslow"):
    """statsmodels has only Breslow's residuals. Efron's are compared with R's."""
    found = cox(trial, "age + rx", robust=robust, stratify=stratify, ties=ties, **ROLES)
    groups = np.arange(len(trial)) if robust is True else pd.factorize(trial.site)[0]
    strata = trial.site if stratify else None
    assert_same(found, pooled("age + rx", trial, ties, groups, strata=strata))


@pytest.mark.parametrize("stratify", [True, False])
def test_whole_weights_are_repeated_rows(trial, stratify):
    found = cox(trial, "age + rx", weights="f", ties="breslow", stratify=stratify, **ROLES)
    rows = trial.loc[trial.index.repeat(trial.f)].reset_index()
    strata = rows.site if stratify else None
    assert_same(found, pooled("age + rx", rows, "breslow", strata=strata))


def test_a_term_for_the_site_needs_a_common_baseline(trial):
    assert_same(
        cox(trial, "C(site) + age", stratify=False, **ROLES), pooled("C(site) + age", trial)
    )
    with pytest.raises(InputError, match="does not vary within any stratum"):
        cox(trial, "C(site) + age", **ROLES)


def test_large_values(trial):
    found = cox(trial.assign(stamp=1.7e9 + trial.age * 10), "stamp", **ROLES)
    expected = pooled("age", trial, strata=trial.site)
    assert [found.params["stamp"] * 10, found.bse["stamp"] * 10] == pytest.approx(
        [*expected.params, *expected.bse]
    )


def test_on_a_grid_the_hazard_is_constant_in_each_interval_and_follow_up_ends(trial):
    with pytest.warns(UserWarning, match=f"{trial.died[trial.time > 40].sum()} events after"):
        found = cox(trial, "age", stratify=False, grid=[10, 20, 30, 40], **ROLES)
    pieces = pd.concat(
        trial.assign(
            start=start,
            exposed=(trial.time - start).clip(0, 10),
            y=trial.died * trial.time.between(start, start + 10, "right"),
        )
        for start in (0, 10, 20, 30)
    ).query("exposed > 0")
    options = {"family": sm.families.Poisson(), "exposure": pieces.exposed}
    expected = smf.glm("y ~ C(start) + age", pieces, **options).fit(tol=1e-12)
    assert found.params["age"] == pytest.approx(expected.params["age"])
    assert found.bse["age"] == pytest.approx(expected.bse["age"], rel=1e-4)
    assert found["events"] == pieces.y.sum() and "4 intervals of time, up to 40" in str(found)


def test_a_grid_of_the_times_own_step_is_exact(trial):
    assert_same(cox(trial, "age + rx", stratify=False, grid=1, **ROLES), pooled("age + rx", trial))


def test_events_coded_1_and_2_are_never_guessed(trial):
    rows, expected = trial.assign(died=trial.died + 1), cox(trial, "age", **ROLES).params
    with pytest.raises(InputError, match="died == 2"):
        cox(rows, "age", **ROLES)
    assert cox(rows, "age", **ROLES | {"event": "died == 2"}).params == expected


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"died": lambda t: t.died + (t.site == "east")}, {}, "Which value of 'died'"),
        ({"censored": lambda t: 1 - t.died}, {"event": "censored"}, "censored == 0"),
        ({"died": 0}, {}, "No complete row has the event"),
        ({}, {"event": "died == 2"}, "No row has '2'"),
        ({"time": lambda t: t.time - 3}, {}, "below 0"),
        ({}, {"time": "rx"}, "needs numbers"),
        ({}, {"grid": 10}, "Leave out grid"),
        ({}, {"grid": [3, 2], "stratify": False}, "rising times"),
        ({}, {"grid": 1e-9, "stratify": False}, "longer step"),
        ({"age": lambda t: (t.died == 0) & (t.w > 1.5)}, {}, r"Separation.*age\[T.True\]"),
        ({"age": lambda t: -t.time}, {"ties": "breslow", "stratify": False}, "age"),
    ],
)
def test_refusals(trial, change, options, message):
    with pytest.raises(InputError, match=message):
        cox(trial.assign(**change), "age", **ROLES | options)


def test_each_sites_hazard_ratio(trial):
    found = cox(trial, "age + rx", by_site=True, **ROLES)
    expected = pooled("age + rx", trial[trial.site == "north"])
    own = np.array(list(found["sites"]["north"]["terms"].values()))
    np.testing.assert_allclose(own.T, [expected.params, expected.bse], rtol=1e-6)


def test_curves_medians_and_the_log_rank_test(trial):
    found = kaplan_meier(trial, by="grade", **ROLES)
    for grade, rows in trial.groupby("grade"):
        own, expected = found["groups"][str(grade)], SurvfuncRight(rows.time, rows.died)
        assert own["time"] == expected.surv_times.tolist()
        assert own["at_risk"] == expected.n_risk.tolist()
        np.testing.assert_allclose(own["survival"], expected.surv_prob)
        np.testing.assert_allclose(own["se"], expected.surv_prob_se)
        assert own["median"] == [expected.quantile(0.5), *expected.quantile_ci(0.5)]
        assert own["marked"] == [(rows.time >= mark).sum() for mark in found["marks"]]
        first, se = expected.surv_prob[0], expected.surv_prob_se[0]
        reach = np.exp(1.959963984540054 * se / first / -np.log(first))
        assert [own["low"][0], own["high"][0]] == pytest.approx(
            [first**reach, first ** (1 / reach)]
        )
    test = found["log_rank"]
    expected = survdiff(trial.time, trial.died, trial.grade)
    assert (test["statistic"], test["p"], test["df"]) == pytest.approx((*expected, 2))


def test_a_curve_without_events_has_no_median(trial):
    found = kaplan_meier(trial.assign(died=trial.died * (trial.sex == "f")), by="sex", **ROLES)
    assert found["groups"]["m"]["survival"] == []
    assert "not reached" in str(found)


def test_lung_has_the_pooled_values(shared):
    given = {"time": "time", "event": "status == 2", "client": "inst"}
    for stratify, expected in [
        (False, [0.017033, -0.511668, 0.009233, 0.167679]),
        (True, [0.019205, -0.492352, 0.009873, 0.181563]),
    ]:
        found = cox(shared / "data/lung.csv", "age + sex", stratify=stratify, **given)
        assert [*found.params.values(), *found.bse.values()] == pytest.approx(expected, abs=1e-6)
