"""`glm` on split rows against statsmodels on the pooled ones."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.meta_analysis import combine_effects

import covey
from covey import InputError
from covey.stats import glm

FAMILIES = {"gaussian": "cost", "binomial": "ill", "poisson": "visits"}


def pooled(formula, rows, family="gaussian", fit=None, **options):
    kind = getattr(sm.families, family.title())()
    model = smf.glm(formula, rows, family=kind, **options)
    return model.fit(tol=1e-12, use_t=family == "gaussian", **fit or {})


def assert_same(found, expected):
    assert list(found.params) == list(expected.params.index)
    assert found.params == pytest.approx(dict(expected.params), rel=1e-7, abs=1e-9)
    assert found.bse == pytest.approx(dict(expected.bse), rel=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_of_sites_gives_the_pooled_fit(trial, folder, family):
    formula = f"{FAMILIES[family]} ~ age + bmi + C(grade) + rx * sex"
    found, expected = glm(folder, formula, family=family), pooled(formula, trial, family)
    assert_same(found, expected)
    assert found.nobs == expected.nobs == trial.bmi.count()
    assert found["flow"]["missing"] == {"bmi": trial.bmi.isna().sum()}
    assert found["deviance"] == pytest.approx(expected.deviance)
    assert found.pvalues == pytest.approx(dict(expected.pvalues), rel=1e-4)
    np.testing.assert_allclose(list(found.conf_int(0.1).values()), expected.conf_int(0.1), 1e-5)
    assert all(name in str(found) for name in found.params)
    assert found.to_pandas()["term"].tolist() == list(found.params)


@pytest.mark.parametrize(
    "right",
    [
        "1",
        "C(site) + age",
        "0 + C(grade) + rx",
        "age:rx + smokes - 1",
        "C(stage) + np.log(age) + I(age ** 2)",
        "C(grade, Treatment(reference=2)) * C(rx, Treatment('placebo'))",
        "(age + rx + sex) ** 2 - rx:sex",
        "rx / age + I(bmi > 25)",
        "rx:sex:C(grade)",
        "age:bmi:sex + I(age / 10 - bmi)",
    ],
)
def test_terms_have_the_names_and_order_of_statsmodels(trial, right):
    rows = trial.dropna(subset="bmi")
    assert_same(glm(rows, f"cost ~ {right}", client="site"), pooled(f"cost ~ {right}", rows))


def test_random_formulas_agree_with_statsmodels(trial):
    rng, names = np.random.default_rng(1), ["age", "years", "rx", "sex", "C(grade)"]
    clients = covey.data.read_table(trial, "site")
    for _ in range(12):
        each = (rng.choice(names, rng.integers(1, 4), replace=False) for _ in range(3))
        terms = [str(rng.choice([":", "*"])).join(factors) for factors in each]
        formula = f"cost ~ {' + '.join(terms)}{rng.choice(['', ' - 1'])}"
        expected = pooled(formula, trial)
        if np.linalg.matrix_rank(expected.model.exog) < len(expected.params):
            with pytest.raises(InputError, match="Collinearity"):
                glm(clients, formula)
        else:
            assert_same(glm(clients, formula), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("robust", [False, True, "client"])
def test_offsets_weights_and_robust_errors(trial, family, robust):
    formula = f"{FAMILIES[family]} ~ age + rx"
    given = {"family": family, "client": "site", "offset": "log(years)", "robust": robust}
    cluster = {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(trial.site)[0]}}
    fit = {False: {}, True: {"cov_type": "HC0"}, "client": cluster}[robust]
    expected = pooled(formula, trial, family, fit, offset=np.log(trial.years), var_weights=trial.w)
    assert_same(glm(trial, formula, weights="w", **given), expected)
    repeated = trial.loc[trial.index.repeat(trial.f)]
    found, expected = (
        glm(trial, formula, freq_weights="f", **given),
        glm(repeated, formula, **given),
    )
    assert found.params == pytest.approx(expected.params)
    assert found.bse == pytest.approx(expected.bse)


def test_shares_with_their_numbers_of_trials(trial):
    rows = trial.assign(share=np.minimum(trial.visits, 4) / 4, n=4)
    found = glm(rows, "share ~ age", family="binomial", weights="n", client="site")
    assert_same(found, pooled("share ~ age", rows, "binomial", var_weights=rows.n))


@pytest.mark.parametrize("family", FAMILIES)
def test_large_unscaled_values_cost_no_digits(trial, family):
    rows = trial.assign(stamp=1.7e9 + trial.age * 10, tiny=trial.years * 1e-12, huge=trial.w * 1e14)
    found = glm(rows, f"{FAMILIES[family]} ~ stamp + tiny + huge", family=family, client="site")
    expected = pooled(f"{FAMILIES[family]} ~ age + years + w", rows, family)
    for own, other in ((found.params, expected.params), (found.bse, expected.bse)):
        scaled = own["stamp"] * 10, own["tiny"] * 1e-12, own["huge"] * 1e14
        np.testing.assert_allclose(scaled, other[1:], rtol=1e-6)


def test_odd_names_are_quoted(trial):
    rows = trial.rename(columns={"age": "age (y)", "cost": "cost, €"})
    formula = "Q('cost, €') ~ Q('age (y)')"
    assert_same(found := glm(rows, formula, client="site"), pooled(formula, rows))
    assert (
        glm(rows, "`cost, €` ~ `age (y)`", client="site").bse["age (y)"] == found.bse[formula[15:]]
    )


@pytest.mark.parametrize("codes", [("no", "yes"), ("N", "Y"), (False, True), ("alive", "Dead")])
def test_the_usual_codes_of_an_outcome_are_understood(trial, codes):
    rows = trial.assign(y=np.array(codes)[trial.ill])
    found = glm(rows, "y ~ age", family="binomial", client="site")
    assert_same(found, pooled("ill ~ age", trial, "binomial"))
    assert found["events"] == trial.ill.sum()


def test_a_site_that_codes_the_outcome_otherwise_is_not_taken_for_controls(trial):
    rows = trial.assign(y=np.array(["no", "yes", "N", "Y"])[trial.ill + 2 * (trial.site == "east")])
    with pytest.raises(InputError, match="code it differently"):
        glm(rows, "y == 'yes' ~ age", family="binomial", client="site")
    found = glm(rows, "y ~ age", family="binomial", client="site")
    assert_same(found, pooled("ill ~ age", trial, "binomial"))


def test_an_outcome_may_be_one_of_many_numbers(trial):
    rows = trial.assign(y=(trial.time == 1).astype(int))
    found = glm(rows, "time == 1 ~ age", family="binomial", client="site")
    assert_same(found, pooled("y ~ age", rows, "binomial"))


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("ill ~ age + I(ill * 10 + w)", "binomial", r"Separation.* I\(ill \* 10 \+ w\) "),
        ("ill ~ age + never", "binomial", r"Separation: the estimate for never\[T.True\] grows"),
        ("I(visits * (grade < 3)) ~ C(grade)", "poisson", r"Separation.*C\(grade\)\[T.3\]"),
        ("cost ~ age + w + I(age - 2 * w)", "gaussian", r"I\(age - 2 \* w\) is a comb.* age, w,"),
        ("cost ~ age + I(w * 0 + 3)", "gaussian", "Collinearity.*does not vary"),
        ("cost ~ C(site) * C(grade)", "gaussian", r"Collinearity: C\(site\)\[T.\w+\]:C\(grade\)"),
        ("grade ~ age", "binomial", "Which value of 'grade' is the event"),
        ("rx ~ age", "binomial", "rx == 'placebo'"),
        ("I(age - 60) ~ w", "poisson", "counts"),
        ("cost ~ log(age - 60)", "gaussian", "is not finite"),
        ("cost ~ weight", "gaussian", "no column 'weight'"),
        ("cost ~ age ** 2", "gaussian", r"inside I\(\)"),
        ("cost ~ log(rx)", "gaussian", "holds text"),
        ("cost ~ C(rx, Treatment('none'))", "gaussian", "no such level"),
        ("cost ~ C(w) * C(age)", "gaussian", "at most 500 columns"),
        ("age + rx", "gaussian", "has no ~"),
        ("cost ~ age", "gamma", "family"),
    ],
)
def test_what_cannot_be_fitted_is_named(trial, formula, family, message):
    rows = trial.assign(never=(trial.ill == 0) & (trial.w > 1.7))
    with pytest.raises(InputError, match=message):
        glm(rows, formula, family=family, client="site")


def test_a_fit_that_does_not_converge_names_its_term(trial, monkeypatch):
    monkeypatch.setattr("covey.stats.regression.newton.MOST_STEPS", 2)
    with pytest.raises(InputError, match=r"did not converge.*age"):
        glm(trial, "ill ~ age", family="binomial", client="site")


def test_nearly_separated_data_is_still_fitted():
    x = np.linspace(-1, 1, 400)
    rows = pd.DataFrame({"site": np.arange(400) % 3, "x": x, "y": (x > 0).astype(int)})
    rows.loc[[198, 201], "y"] = [1, 0]
    found = glm(rows, "y ~ x", family="binomial", client="site")
    assert_same(found, smf.logit("y ~ x", rows).fit(disp=0, maxiter=99, tol=1e-12))


def test_each_sites_estimate_and_their_summary(trial):
    rows = trial.assign(cost=trial.cost + trial.age * (trial.site == "east"))
    found = glm(rows, formula := "cost ~ age + C(grade)", client="site", by_site=True)
    own = {name: pooled(formula, rows[rows.site == name]) for name in ("east", "north", "south")}
    for name, expected in own.items():
        terms = {n: [expected.params[n], expected.bse[n]] for n in expected.params.index[1:]}
        assert found["sites"][name]["terms"].keys() == terms.keys()
        for term, pair in terms.items():
            assert found["sites"][name]["terms"][term] == pytest.approx(pair)
    assert found["sites"]["tiny"] == {
        "terms": {},
        "rows": 3,
        "reason": "too few rows for the terms",
    }
    pairs = np.array([(each.params["age"], each.bse["age"] ** 2) for each in own.values()])
    expected, summary = combine_effects(*pairs.T, method_re="dl"), found["random_effects"]["age"]
    assert [summary[key] for key in ("estimate", "se", "tau2", "i2", "q")] == pytest.approx(
        [expected.mean_effect_re, expected.sd_eff_w_re, expected.tau2, expected.i2, expected.q]
    )
    assert "I²" in str(found)


def test_a_site_without_the_reference_level_gives_no_estimate_against_it(trial):
    found = glm(trial, "cost ~ age + C(grade, Treatment(3))", client="site", by_site=True)
    assert list(found["sites"]["south"]["terms"]) == ["age"]
