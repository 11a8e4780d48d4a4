"""Every analysis against R on the pooled rows of its own data sets: in simulation, and under the
policy of sites. Where that puts times into intervals, the estimates are within 0.2 errors."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covey import stats

LUNG = {"time": "time", "event": "status == 2"}
DEATH = {"time": "time", "event": "status"}
MGUS = {"time": "futime", "event": "death"}
CGD = {"time": "tstop", "entry": "tstart", "event": "status"}
ROTTERDAM = {"time": "dtime", "event": "death"}
CAUSES = {"time": "years", "event": "cause", "cause": 1}


@pytest.fixture(scope="module")
def pooled(system_program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")
    script = Path(__file__).with_name("reference.R")
    subprocess.run([system_program("Rscript", "/usr/bin"), script, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def r(pooled):
    return json.loads((pooled / "reference.json").read_text())


@pytest.fixture(params=[None, 5], ids=["simulation", "policy"])
def ask(request, pooled):
    def ask(method, name, *formula, **options):
        call = getattr(stats, method)
        return call(
            pooled / f"{name}.csv", *formula, client="site", min_rows=request.param, **options
        )

    ask.is_exact = request.param is None
    return ask


def plain(name):
    return re.sub(r"\W|T\.", "", name)


def assert_same(fit, expected, errors=1e-4, p=True):
    """Within so many of R's standard errors. R names a spline's columns from 1."""
    names = list(map(plain, np.atleast_1d(expected["names"])))
    by_name = {plain(name): term for name, term in fit["terms"].items()}
    terms = list(by_name.values()) if "ns" in names[-1] else [by_name[name] for name in names]
    se = np.atleast_1d(expected["se"])
    assert len(terms) == len(by_name)
    assert_allclose([term["estimate"] for term in terms] / se, expected["estimate"] / se, 0, errors)
    assert_allclose([term["se"] for term in terms], se, errors)
    if p:
        assert_allclose([term["p"] for term in terms], expected["p"], 0, errors)
    for key in (
        expected.keys() & {"deviance", "scale", "dispersion", "theta", "events"} if p else ()
    ):
        assert fit[key] == pytest.approx(expected[key], rel=errors)


@pytest.mark.parametrize(
    ("key", "name", "formula", "options"),
    [
        ("linear", "lung", "wt.loss ~ age + sex + ph.karno", {}),
        ("logistic", "colon", "status ~ rx + age + nodes", {"family": "binomial"}),
        ("robust", "colon", "status ~ rx + age + nodes", {"family": "binomial", "robust": True}),
        (
            "by_client",
            "colon",
            "status ~ rx + age + nodes",
            {"family": "binomial", "robust": "client"},
        ),
        ("quasipoisson", "quine", "Days ~ Eth + Sex + Age", {"family": "quasipoisson"}),
        ("negative_binomial", "quine", "Days ~ Eth + Sex + Age", {"family": "negative_binomial"}),
        ("by_person", "epil", "y ~ trt + lbase", {"family": "poisson", "person": "subject"}),
        (
            "given_knots",
            "rotterdam",
            "death ~ ns(age, knots=[45, 60], boundary=[30, 80])",
            {"family": "binomial"},
        ),
    ],
)
def test_regressions(ask, r, key, name, formula, options):
    assert_same(ask("glm", name, formula, **options), r[key])


def test_joint_tests_and_predictions(ask, r, pooled):
    fit = ask("glm", "veteran", "time ~ celltype + karno")
    assert fit.test("celltype") == fit.tests["celltype"]
    assert [fit.test("celltype").statistic, fit.test("celltype").p] == pytest.approx(r["joint"])
    fit = ask("glm", "colon", "status ~ rx + age + nodes", family="binomial")
    assert_allclose(fit.predict(pooled / "colon.csv"), np.array(r["predicted"], float), 1e-7)


@pytest.mark.parametrize(
    ("key", "name", "formula", "family"),
    [
        ("slopes", "sleep", "Reaction ~ Days + (Days | Subject)", "gaussian"),
        ("site_intercepts", "lung", "ph.karno ~ age + sex + (1 | site)", "gaussian"),
        ("binary_visits", "bacteria", "y ~ trt + week + (1 | ID)", "binomial"),
        ("counted_visits", "epil", "y ~ trt + lbase + (1 | subject)", "poisson"),
    ],
)
def test_mixed_models(ask, r, key, name, formula, family):
    fit, expected = ask("glm", name, formula, family=family), r[key]
    assert_same(fit, expected, 2e-3, p=False)
    assert_allclose(fit.random.sd, expected["sd"], 2e-3)
    assert fit.random.correlation[-1][0] == pytest.approx(expected["correlation"], abs=2e-3)
    assert (fit.random.residual or 1) == pytest.approx(expected["sigma"], rel=1e-4)
    assert fit.deviance == pytest.approx(expected["deviance"], abs=0.01)
    assert fit.steps <= 9


def test_satterthwaites_degrees_of_freedom_in_a_balanced_design(ask):
    fit = ask("glm", "sleep", "Reaction ~ Days + (Days | Subject)")
    assert [term.df for term in fit.terms.values()] == pytest.approx([18 - 1] * 2, rel=0.01)


def assert_same_tests(fit, expected, is_exact):
    """R has the terms in the order of the formula."""
    tests = {plain(name): test.statistic for name, test in fit.proportional_hazards.items()}
    order = [*map(plain, fit.formula.split(" + ")), "GLOBAL"]
    found, wanted = np.sqrt([tests[name] for name in order]), np.sqrt(expected["zph"])
    assert_allclose(found, wanted, 0, 1e-5 if is_exact else 0.3)


@pytest.mark.parametrize(
    ("key", "name", "formula", "options"),
    [
        ("lung", "lung", "age + sex", LUNG),
        ("breslow", "veteran", "celltype + karno", DEATH | {"strata": "trt", "ties": "breslow"}),
        ("robust_ties", "mgus2", "sex + age", MGUS | {"robust": True}),
        ("recurrent", "cgd", "treat + age", CGD),
    ],
)
def test_stratified_cox_models(ask, r, key, name, formula, options):
    fit = ask("cox", name, formula, **options)
    assert_same(fit, r[key])
    assert_same_tests(fit, r[key], ask.is_exact)


def test_a_splines_knots_are_quantiles(pooled, r):
    fit = stats.cox(pooled / "rotterdam.csv", "ns(age, df=3)", client="site", **ROTTERDAM)
    assert_same(fit, r["spline"])
    assert_same_tests(fit, r["spline"], True)


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("lung", "age + sex + ph.karno", LUNG),
        ("veteran", "celltype + trt + karno + age", DEATH),
        ("cgd", "treat + sex + age", CGD),
        ("colon", "rx + sex + age + nodes", DEATH),
        ("mgus2", "sex + age + hgb", MGUS),
    ],
)
def test_cox_models_with_one_baseline(ask, r, name, formula, options):
    fit, expected = ask("cox", name, formula, stratify=False, **options), r["pooled"][name]
    assert_same(fit, expected, 1e-4 if ask.is_exact else 0.2, p=ask.is_exact)
    if (
        ask.is_exact or name != "cgd"
    ):  # its late events are of so few people that they share an interval
        assert_same_tests(fit, expected, ask.is_exact)
    assert fit.events == expected["events"]


def assert_same_curves(found, expected, is_exact, means=True, median=True):
    for curve, wanted in zip(found.groups.values(), expected, strict=True):
        wanted = {key: np.array(values, float) for key, values in wanted.items()}
        at = {key: [getattr(each, key) for each in curve.at] for key in vars(curve.at[0])}
        errors = 1e-6 if is_exact else 0.2
        assert_allclose(at["survival"] / wanted["at_se"], wanted["at"] / wanted["at_se"], 0, errors)
        assert_allclose(at["se"], wanted["at_se"], errors / 2)
        if means:
            mean, se = wanted["mean"], wanted["mean_se"]
            assert_allclose(at["restricted_mean"] / se, mean / se, 0, errors)
            assert_allclose(at["restricted_mean_se"], se, errors / 2)
        if is_exact:
            for key in ("time", "survival", "se", "low", "high", *(["median"] if median else [])):
                assert_allclose(getattr(curve, key), wanted[key], 1e-6, 1e-9, err_msg=key)
            if not found.weights:
                assert_allclose([curve.at_risk, curve.died], [wanted["at_risk"], wanted["died"]])
            continue
        places = np.searchsorted(wanted["time"], np.array(curve.time) + 1e-6) - 1
        gaps = np.abs(curve.survival - wanted["survival"][places])
        many = np.array(curve.at_risk) >= 200  # among few, the order within an interval matters
        assert (gaps[many] < 0.2 * wanted["se"][places[many]]).all()
        assert (gaps <= np.nan_to_num(curve.se) * np.where(places < places[-1], 1, 2)).all()
        assert min(curve.died) >= 5 and curve.time[-1] >= wanted["time"][-1]
        low, high = np.nan_to_num(curve.median[1:], nan=np.inf)
        assert np.isnan(wanted["median"][0]) or low <= wanted["median"][0] <= high


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lung", LUNG | {"by": "sex", "at": [180, 365]}),
        ("veteran", DEATH | {"by": "trt", "at": [50, 100]}),
        ("colon", DEATH | {"by": "rx", "at": [365, 1826]}),
        ("mgus2", MGUS | {"by": "sex", "at": [60, 120]}),
    ],
)
def test_survival_curves(ask, r, name, options):
    found = ask("kaplan_meier", name, **options)
    assert_same_curves(found, r["curves"][name], ask.is_exact)
    wanted = r["log_rank"][name] ** 0.5
    assert found.log_rank.statistic**0.5 == pytest.approx(wanted, abs=1e-6 if ask.is_exact else 0.1)
    if name == "colon":
        assert found.median_follow_up == pytest.approx(
            r["follow_up"], rel=0 if ask.is_exact else 0.01
        )


def test_curves_with_delayed_entry_and_recurrent_events(ask, r):
    ages = {"entry": "age", "time": "age + futime / 12", "event": "death", "at": [70, 80]}
    found = ask("kaplan_meier", "mgus2", by="sex", **ages)
    if ask.is_exact:  # the first events are among very few at risk, which intervals cannot follow
        assert_same_curves(found, r["delayed"], True, means=False, median=False)
    found = ask("kaplan_meier", "cgd", by="treat", at=[100, 200], **CGD)
    assert found.robust
    if ask.is_exact:
        assert_same_curves(found, r["recurrent_curve"], True, means=False)


def test_competing_risks(ask, r):
    found = ask("cumulative_incidence", "mgus2", by="sex", at=[10, 20], **CAUSES)
    moments = [at for curve in found.groups.values() for at in curve.at]
    se, errors = np.array(r["incidence"]["se"]), 1e-6 if ask.is_exact else 0.1
    known = np.isfinite([at.se for at in moments])
    assert known[[0, 2]].all()
    assert_allclose(
        ([at.incidence for at in moments] / se)[known],
        (r["incidence"]["estimate"] / se)[known],
        0,
        errors,
    )
    assert_allclose(np.array([at.se for at in moments])[known], se[known], errors)
    assert_same(ask("fine_gray", "mgus2", "sex + age", **CAUSES), r["fine_gray_by_site"])
    options = {"censoring": "sex", "stratify": False, "ties": "breslow"}
    fit = ask("fine_gray", "mgus2", "sex + age", **options, **CAUSES)
    assert_same(fit, r["fine_gray_censoring"], 0.02 if ask.is_exact else 0.2, p=False)
    fit = ask("fine_gray", "mgus2", "sex + age", stratify=False, **CAUSES)
    assert_same(fit, r["fine_gray"], 1e-4 if ask.is_exact else 0.2, p=ask.is_exact)


@pytest.mark.parametrize("estimand", ["ate", "att", "overlap"])
def test_propensity_weights(ask, r, estimand):
    formula, expected = "hormon ~ age + meno + grade + log(1 + nodes)", r[estimand]
    weights = ask("propensity", "rotterdam", formula, estimand=estimand)
    assert_same(weights, r["propensity"], 1e-3)
    assert_allclose(weights.effective_sizes, expected["effective"], 1e-6)
    assert_allclose(weights.balance["age"].after.means, expected["ages"], 1e-7)
    table = ask("table_one", "rotterdam", by="hormon", weights=weights, select=["age", "meno"])
    assert_allclose(table.variables["meno"].shares["1"][1:], expected["shares"], 1e-7)
    assert weights.balance["age"].after.smd == pytest.approx(expected["smd"], abs=1e-6)
    assert_allclose(table.variables["age"].mean[1:], expected["ages"], 1e-7)
    assert_same(ask("cox", "rotterdam", "hormon", weights=weights, **ROTTERDAM), expected["cox"])
    assert_same(
        ask("glm", "rotterdam", "death ~ hormon", family="binomial", weights=weights),
        expected["glm"],
    )
    curves = ask(
        "kaplan_meier", "rotterdam", by="hormon", weights=weights, at=[1000, 3000], **ROTTERDAM
    )
    assert_same_curves(curves, expected["curves"], ask.is_exact, means=False)
    wanted = np.sqrt(expected["log_rank"]).item()
    assert curves.log_rank.statistic**0.5 == pytest.approx(
        wanted, abs=1e-5 if ask.is_exact else 0.1
    )


def test_rates(ask, r):
    found = ask("rates", "colon", event="status", time="time / 365.25", by="sex")
    assert_allclose(
        [[each.rate.low, each.rate.high] for each in found.groups.values()], r["rates"]["intervals"]
    )
    assert_allclose(list(vars(found.groups["1"].ratio).values()), r["rates"]["ratio"])
    share = ask("rates", "colon", event="obstruct").overall.rate
    assert_allclose([share.low, share.high], r["rates"]["prevalence"])
    standard = {"standardise": "extent >= 3", "standard": {False: 40, True: 60}}
    found = ask("rates", "colon", event="status", time="time / 365.25", by="sex", **standard)
    rate = found.groups["1"].standardised
    assert_allclose([rate.estimate, rate.low, rate.high], r["rates"]["standardised"])


def test_the_cohorts_table(ask, r):
    table, expected = ask("table_one", "colon", by="rx", select=["age", "sex"]), r["table"]
    age, sex = table.variables["age"], table.variables["sex"]
    for key in ("mean", "sd", "quartiles"):
        assert_allclose(getattr(age, key), expected[key])
    assert [counts[1:] for counts in sex.counts.values()] == expected["counts"]
    assert [age.p, sex.p] == pytest.approx([expected["welch"], expected["chi_squared"]])
    table = ask("table_one", "colon", by="rx", select=["age", "sex"], where="rx != 'Lev'")
    assert [each.smd for each in table.variables.values()] == pytest.approx(expected["smd"])


def test_subgroups_contrasts_and_a_splines_curve(ask, r):
    subgroups = ask("cox", "colon", "obstruct + age", subgroups="sex", **DEATH).subgroups["sex"]
    terms = [level["obstruct"] for level in subgroups.levels.values()]
    for key in ("estimate", "se", "p"):
        assert_allclose(
            [vars(term)[key] for term in terms], r["subgroups"]["within"][key][2:], 1e-4
        )
    assert subgroups.interaction.p == pytest.approx(r["subgroups"]["p"], 1e-4)
    fit = ask("glm", "colon", "status ~ rx + age + nodes", family="binomial")
    contrast = fit.contrast({"rx[T.Obs]": 1, "rx[T.Lev+5FU]": -1})
    assert_allclose([contrast.estimate, contrast.se, contrast.z, contrast.p], r["contrast"], 1e-4)
    spline = "ns(age, knots=[45, 60], boundary=[30, 80])"
    curve = ask("glm", "rotterdam", f"death ~ {spline}", family="binomial").splines[spline]
    assert_allclose([curve.estimate[::40], curve.se[::40]], list(r["curve"].values()), 1e-5)


def test_each_sites_estimate_and_their_summary(ask, r):
    fit = ask("glm", "colon", "status ~ nodes", family="binomial", by_site=True)
    assert_allclose([site.terms["nodes"] for site in fit.sites.values()], r["by_site"]["own"], 1e-5)
    assert_allclose(
        list(vars(fit.random_effects["nodes"]).values())[:7], r["by_site"]["summary"], 1e-4
    )


def test_a_model_is_validated_on_other_rows(ask, r):
    fit = ask("glm", "colon", "status ~ age + nodes", family="binomial", where="sex == 1")
    for name, measure in ask("validate", "colon", fit, where="sex == 0").measures.items():
        estimate, *se = np.atleast_1d(r["validated"][name])
        assert measure.estimate == pytest.approx(estimate, abs=2e-4), name
        assert measure.se == (pytest.approx(se[0], 5e-3) if se else None), name


def test_a_model_is_calibrated_on_its_own_rows(ask, r):
    found = ask("validate", "lung", ask("cox", "lung", "age + sex", **LUNG))
    assert found.measures["concordance"].estimate == pytest.approx(r["concordance"])
    assert found.measures["calibration_slope"].estimate == pytest.approx(1)
