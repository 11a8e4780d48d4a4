"""Ordinary tables on which a careless default finds what is not there."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats as distributions

import covey
from covey import stats

TIMES = {"time": "time", "event": "died", "client": "site"}


@pytest.fixture(params=[None, 5], ids=["simulation", "policy"])
def rules(request):
    return {"client": "site", "min_rows": request.param}


def test_a_linear_model_uses_t(trial, rules):
    rows = trial.groupby("site").head(5)
    fit, pooled = stats.glm(rows, "cost ~ age", **rules), smf.ols("cost ~ age", rows).fit()
    assert fit.pvalues == pytest.approx(dict(pooled.pvalues))
    assert fit.conf_int()["age"] == pytest.approx(tuple(pooled.conf_int().loc["age"]))


def test_errors_by_site_use_t_and_a_sites_own_term_has_none(trial):
    rows = trial[trial.site != "tiny"]
    fit = stats.glm(rows, "cost ~ age", robust="client", client="site")
    assert fit.pvalues["age"] == pytest.approx(2 * distributions.t.sf(fit.tvalues["age"], 2))
    with pytest.warns(UserWarning, match="cannot be estimated for"):
        fit = stats.glm(rows, "cost ~ age + C(site)", robust="client", client="site")
    assert [math.isnan(p) for name, p in fit.pvalues.items() if "site" in name] == [True, True]


def test_weights_that_are_no_counts_get_robust_errors(trial, rules):
    for fit in (
        lambda **how: stats.glm(trial, "ill ~ rx", family="binomial", **how, **rules),
        lambda **how: stats.cox(trial, "rx", **how, **TIMES | rules),
    ):
        assert fit(weights="w").bse == fit(weights="w", robust=True).bse
        assert not fit(weights="f").robust and not fit(weights="w", robust=False).robust


def test_counts_that_vary_more_than_poissons(trial, rules):
    rows = trial.assign(fits=np.random.default_rng(0).negative_binomial(2, 0.2, len(trial)))
    with pytest.warns(UserWarning, match="errors are too small"):
        fit = stats.glm(rows, "fits ~ age", family="poisson", **rules)
    pooled = smf.glm("fits ~ age", rows, family=sm.families.Poisson()).fit()
    assert fit.dispersion == pytest.approx(pooled.pearson_chi2 / pooled.df_resid, rel=1e-5)
    rate = stats.rates(rows, event="fits", time="years", **rules).overall.rate
    pooled = sm.GLM(rows.fits, np.ones(len(rows)), sm.families.Poisson(), exposure=rows.years)
    limits = np.exp(pooled.fit(cov_type="HC0").conf_int().iloc[0])
    assert [rate.low, rate.high] == pytest.approx(list(limits), rel=1e-3)


def test_a_summary_counts_the_sites_without_events_in_one_arm():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"site": np.arange(4800) // 60, "rx": np.arange(4800) % 2})
    rows["ill"] = rng.random(4800) < np.where(rows.rx, 0.02, 0.08)
    fit = stats.glm(rows, "ill ~ rx", family="binomial", by_site=True, client="site")
    summary = fit.random_effects["rx"]
    assert summary.one_step and summary.sites == rows.groupby("site").ill.any().sum()
    assert summary.estimate == pytest.approx(fit.params["rx"], abs=fit.bse["rx"] / 4)


def test_the_prevalence_at_each_site(trial):
    sites = stats.glm(trial, "ill ~ 1", family="binomial", by_site=True, client="site").sites
    for name, share in trial.groupby("site").ill.mean().items():
        assert sites[name].terms["Intercept"][0] == pytest.approx(math.log(share / (1 - share)))


@pytest.mark.parametrize("options", [{"grid": 50}, {"min_rows": 5}])
def test_unequal_follow_up_is_no_effect(options):
    rng, size = np.random.default_rng(0), 20_000
    new, death = rng.random(size) < 0.4, rng.exponential(1500, size)
    end = np.minimum(rng.lognormal(np.log(np.where(new, 60, 400)), 1.2), 3650)
    rows = {"site": np.arange(size) % 4, "new": new * 1, "died": death <= end}
    rows["time"] = np.ceil(np.minimum(death, end))
    exact = stats.cox(rows, "new", stratify=False, **TIMES)
    fit = stats.cox(rows, "new", stratify=False, **options, **TIMES)
    assert fit.params["new"] == pytest.approx(exact.params["new"], abs=0.2 * exact.bse["new"])
    curves = stats.kaplan_meier(rows, by="new", **options, **TIMES)
    assert curves.log_rank.statistic**0.5 == pytest.approx(abs(exact.tvalues["new"]), abs=0.2)
    assert sum(curve.events for curve in curves.groups.values()) == fit.events == exact.events


def test_several_grouping_columns_are_crossed(trial, rules):
    rows = trial.assign(male=(trial.sex == "m") + 1, both=trial.sex + trial.f.astype(str))
    crossed, named = (
        stats.cox(rows, "age", strata=x, **TIMES | rules) for x in ("male + f", "both")
    )
    assert crossed.params == pytest.approx(named.params)
    sizes = stats.table_one(rows, by=["male", "f"], select="age", **rules).sizes
    assert sizes[1:] == rows.groupby(["male", "f"]).size().tolist()


def test_a_level_that_no_one_site_has_five_of_is_kept():
    arm = np.tile(np.repeat(["control", "high", "low"], [4, 8, 8]), 8)
    y = 2.0 * (arm != "control") + np.random.default_rng(1).normal(size=160)
    rows = pd.DataFrame({"site": np.arange(160) // 20, "arm": arm, "y": y})
    fit = stats.glm(rows, "y ~ arm", client="site", min_rows=5)
    assert fit.params == pytest.approx(dict(smf.ols("y ~ arm", rows).fit().params))
    table = stats.table_one(rows, by="arm", client="site", min_rows=5)
    assert table.variables["y"].mean == pytest.approx([y.mean(), *rows.groupby("arm").y.mean()])


@pytest.mark.parametrize(
    ("change", "event", "message"),
    [
        (lambda rows: {"died": rows.died + 1}, "died", "Which value of 'died' is the event"),
        (lambda rows: {"died": rows.died + (rows.site == "south")}, "died == 1", "differently"),
        (lambda rows: {"time": rows.time.where(rows.died == 1)}, "died", "missing far more often"),
        (lambda rows: {"rx": rows.rx.mask(rows.age > 60, rows.rx.str.title())}, "died", "case"),
    ],
)
def test_codes_and_gaps_that_would_mislead_are_refused(trial, rules, change, event, message):
    with pytest.raises(covey.CoveyError, match=message):
        stats.cox(trial.assign(**change(trial)), "rx", time="time", event=event, **rules)


def test_times_that_differ_by_rounding_are_tied(trial, rules):
    rows = trial.assign(left=(trial.age + trial.time / 10).round(1))
    fit = stats.cox(rows, "rx", time="left - age", event="died", **rules)
    assert fit.params == pytest.approx(stats.cox(rows, "rx", **TIMES).params)


def test_the_time_between_two_dates_is_in_days(trial):
    came = pd.Timestamp("2020-01-01") + pd.to_timedelta(trial.index % 33, "D")
    rows = trial.assign(came=came, left=came + pd.to_timedelta(trial.time.to_numpy(), "D"))
    curves = stats.kaplan_meier(rows, time="left - came", event="died", client="site")
    assert curves.groups["all"].median == stats.kaplan_meier(rows, **TIMES).groups["all"].median
    assert "(days)" in str(curves)
    with pytest.raises(covey.CoveyError, match="is a date"):
        stats.glm(rows, "cost ~ came", client="site")


def test_a_name_in_any_script_needs_no_quotes(trial):
    fit = stats.glm(trial.rename(columns={"age": "उम्र"}), "cost ~ उम्र", client="site")
    assert fit.params["उम्र"] == pytest.approx(np.polyfit(trial.age, trial.cost, 1)[0])


def test_welchs_test_with_a_constant_group():
    first, second = np.zeros(40), np.where(np.arange(40) % 5 == 0, 12.5 + np.arange(40), 0)
    rows = {"site": np.arange(80) % 2, "arm": np.arange(80) // 40, "x": np.append(first, second)}
    expected = distributions.ttest_1samp(second, 0).pvalue
    assert stats.table_one(rows, by="arm", client="site").variables["x"].p == pytest.approx(
        expected
    )


def test_what_cannot_be_estimated_is_refused(trial, rules):
    rows = trial[trial.site != "tiny"]
    alike = rows.assign(cost=rows.cost - rows.groupby("site").cost.transform("mean"))
    with pytest.raises(covey.CoveyError, match="boundary of 0"):
        stats.glm(alike, "cost ~ 1 + (1 | site)", **rules)
    with pytest.raises(covey.CoveyError, match="no overlap"):
        stats.propensity(rows.assign(old=rows.age > 60), "old ~ age", **rules)


@pytest.mark.parametrize("stratify", [True, False])
def test_unequal_follow_up_does_not_bias_fine_and_grays_model(rules, stratify):
    rng, size = np.random.default_rng(0), 6000
    arm, time = rng.integers(2, size=size), rng.exponential(1, size)
    end = rng.uniform(0, 3, size) / np.where(arm, 4, 1)
    rows = {"site": np.arange(size) % 3, "arm": arm, "time": np.minimum(time, end)}
    rows["cause"] = (time < end) * rng.choice([1, 2, 2], size)
    asked = {"time": "time", "event": "cause", "cause": 1, "stratify": stratify, **rules}
    with pytest.raises(covey.CoveyError, match="Follow-up differs"):
        stats.fine_gray(rows, "arm", **asked)
    assert abs(stats.fine_gray(rows, "arm", censoring="site", **asked).tvalues["arm"]) > 2.5
    assert abs(stats.fine_gray(rows, "arm", censoring="arm", **asked).tvalues["arm"]) < 2


def test_uneven_weights_leave_few_degrees_of_freedom(trial, rules):
    weight = np.random.default_rng(0).lognormal(0, 1, len(trial))
    fit = stats.glm(trial.assign(w=weight), "cost ~ age", weights="w", **rules)
    assert fit.terms["age"].df == pytest.approx((weight**2).sum() ** 2 / (weight**4).sum())
