"""Each rule of the policy by its effect on a result, in a simulation with `min_rows=5`.

`make rules` runs these with each rule switched off in turn.
"""

import json
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import covey
from covey import frame, queries, stats
from covey.core.errors import Refusal
from covey.queries import Count, Policy
from covey.stats.methods.glm import Glm

RULES = {"client": "site", "min_rows": 5}
TIMES = {"time": "days", "event": "died"}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def rows():
    """Only one patient is over 90, with a bp of 183.7. Two of the smokers are ill."""
    rng, number = np.random.default_rng(0), np.arange(180)
    rows = pd.DataFrame({"site": number % 3, "age": 40 + number % 41})
    rows["bp"] = rng.normal(130, 10, 180).round(1)
    rows["ward"] = np.array(["a", "b", "c"])[number // 60]
    rows["smokes"] = (number % 10 == 0) * 1
    rows["ill"] = np.where(rows.smokes, number < 20, rng.random(180) < 0.5) * 1
    rows["days"], rows["died"] = rng.permutation(180) * 3 + 17, (number % 4 > 0) * 1
    rows.loc[1, ["age", "bp"]] = 97, 183.7
    return rows


@dataclass(frozen=True)
class SumByWard(queries.Query):
    def measure(self, rows):
        ward = frame.cells.positions(*frame.cells.categories(rows.columns["ward"]), "abcd")
        return rows.total(rows.columns["bp"], ward, 4)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("I(bp * (age > 90)) ~ 1", {}),
        ("I(bp + 1e6 * (age > 90)) ~ 1", {}),
        ("bp ~ I(2 + (age > 90))", {}),
        ("bp ~ I(age > 90)", {}),
        ("bp ~ exp(age)", {}),
        ("bp ~ I(1 / (age - 97.001))", {}),
        ("bp ~ age + abs(age - 90)", {}),
        ("bp ~ age + sqrt((age - 90) ** 2)", {}),
        ("bp ~ I(age > 75) + I(age > 75 and age < 90)", {}),
        ("bp ~ C(floor(age / 10))", {}),
        ("bp ~ ns(age, knots=[81], boundary=[80, 82])", {}),
        ("bp ~ 1", {"weights": "exp(age)"}),
        ("bp ~ 1", {"freq_weights": "1 + 1000 * (age > 90)"}),
        ("bp ~ 1", {"weights": "age < 90"}),
        ("age ~ 1", {"offset": "I(age - bp * (age > 90))"}),
        ("bp ~ 1", {"where": "age > 90"}),
        ("bp ~ 1", {"where": "age < 90"}),
        ("bp ~ 1", {"where": ["age > 50", "age != 97"]}),
        ("bp ~ 1", {"where": "age < 90 and ward != 'c'"}),
        ("bp ~ 1", {"where": "log(90 - age) > 0"}),
        ("bp ~ 1", {"where": "sqrt(90 - age) is not missing"}),
        ("bp ~ age", {"subgroups": "ward == 'a' and age > 90"}),
        ("ill ~ smokes", {"family": "binomial"}),
        ("ill ~ I(smokes + 1)", {}),
        ("ill ~ C(smokes)", {"family": "binomial"}),
    ],
)
def test_a_model_that_rests_on_a_few_is_refused_however_it_is_written(rows, formula, options):
    with pytest.raises(Refusal, match="fewer than 5 people") as refusal:
        stats.glm(rows, formula, **options, **RULES)
    assert "183" not in str(refusal.value)


def test_ordinary_models_pass_and_equal_those_without_limits(rows):
    for formula in ("bp ~ age + ward", "bp ~ log(age) * smokes", "ill ~ I(age > 60) + bp"):
        limited, free = stats.glm(rows, formula, **RULES), stats.glm(rows, formula, client="site")
        assert limited.params == pytest.approx(free.params)


def test_a_column_is_checked_like_an_expression(rows):
    rows = rows.assign(old=(rows.age > 90) * 1.5, huge=np.exp(rows.age / 3))
    for formula in ("old ~ 1", "huge ~ 1"):
        with pytest.raises(Refusal, match="In effect"):
            stats.glm(rows, formula, **RULES)
    with pytest.raises(Refusal, match="Most of the weight"):
        stats.glm(rows, "bp ~ 1", weights="huge", **RULES)


def test_a_count_is_no_mean_even_in_a_small_group(rows):
    rows = rows.assign(dose=np.where(rows.index.isin([3, 4, 5, 6]), 12.5, 0)).iloc[:18]
    assert math.isnan(stats.table_one(rows, select="dose", **RULES).variables["dose"].mean[0])


def test_a_group_is_not_left_out_for_an_undefined_value(rows):
    with pytest.raises(covey.CoveyError, match="not finite in some rows"):
        stats.table_one(rows, by="log(90 - age) > 3", **RULES)


def test_people_count_and_not_their_rows(rows):
    visits = rows.assign(id=rows.index).loc[rows.index.repeat(6)]
    for formula, options in [("bp ~ I(age > 90)", {}), ("bp ~ 1", {"where": "age < 90"})]:
        with pytest.raises(Refusal, match="fewer than 5 people"):
            stats.glm(visits, formula, **options, **RULES)
    assert stats.glm(visits.drop(columns="id"), "bp ~ 1", where="age < 90", **RULES).nobs == 1074


def test_an_id_is_no_variable_and_reaches_no_query(rows):
    rows = rows.assign(mrn=rows.index // 6 + 1000)
    for formula, options in [
        ("bp ~ mrn", {}),
        ("mrn ~ 1", {}),
        ("bp ~ 1", {"where": "mrn > 1010"}),
    ]:
        with pytest.raises(covey.CoveyError, match="record number"):
            stats.glm(rows, formula, **options, **RULES)
    assert "mrn" not in frame.column_types(frame.read(rows, select=["mrn", "bp"], **RULES).clients)


def test_what_rests_on_two_sites_needs_results_by_site(rows):
    rows = rows.assign(
        local=rows.bp.where(rows.site > 0), device=(rows.site == 1) * 2.5, east=rows.site == 2
    )
    for formula in ("local ~ age", "bp ~ device", "bp ~ east"):
        with pytest.raises(Refusal, match="fewer than 3 sites"):
            stats.glm(rows, formula, **RULES)
        assert stats.glm(rows, formula, by_site=True, **RULES).nobs
    assert math.isnan(stats.table_one(rows, select="local", **RULES).variables["local"].mean[0])


def test_a_column_of_yes_and_no_is_withheld_for_its_true_reason(rows):
    word = np.where(rows.ill, "yes", "no")
    rows = rows[["site", "age", "died"]].assign(
        recorded=np.where(rows.site > 0, word, None),
        local=np.where(rows.site > 0, word, "no"),
        rare=np.where(rows.index < 3, "yes", "no"),
    )
    table = stats.table_one(rows, **RULES)
    assert table.notes == [
        "The table leaves out 'recorded': it rests on fewer than 5 people or fewer than 3 sites."
    ]
    for name in ("local", "rare"):
        counts = table.variables[name].counts
        assert list(counts) == ["no", "(rare values)"]
        assert np.isnan(list(counts.values())).all()
    model = covey.tabular.train(rows, label="died", rounds=1, **RULES)
    assert model.results["left_out"] == dict.fromkeys(
        ["recorded", "local", "rare"],
        "values too rare to leave the sites, or that too few sites have",
    )
    with pytest.raises(Refusal, match=r"local rests on fewer than 3 sites.*all sites record it"):
        stats.glm(rows, "local ~ age", family="binomial", **RULES)


def test_the_site_is_no_variable_without_results_by_site(rows):
    cohort = frame.read(rows, **RULES)
    with pytest.raises(Refusal, match="Make the study with --by-site"):
        queries.run(Glm("bp ~ age", by_site=True).run(cohort))


def test_a_model_needs_enough_people_for_each_term(rows):
    with pytest.raises(Refusal, match="Too many terms: 4 need 20 people"):
        stats.glm(rows[2:20], "bp ~ age + days + I(age * days)", **RULES)


def test_a_small_cell_takes_another_with_it(rows):
    rows = rows.assign(ward=rows.ward.mask(rows.index < 3, "d"))
    total = queries.run(SumByWard().ask(frame.read(rows, **RULES).clients))
    np.testing.assert_allclose(total.rows, [np.nan, 60, 60, np.nan])
    np.testing.assert_allclose(
        total.value, [np.nan, rows.bp[60:120].sum(), rows.bp[120:].sum(), np.nan]
    )


def test_the_table_shows_no_count_from_which_a_small_one_follows(rows):
    counts = stats.table_one(rows, by="smokes", select="ill", **RULES).variables["ill"].counts
    assert np.isnan([by_group[1:] for by_group in counts.values()]).all()


def test_a_quantile_near_the_end_is_withheld(rows):
    low, median, high = (
        stats.table_one(rows[:12], select="bp", **RULES).variables["bp"].quartiles[0]
    )
    assert math.isnan(low) and math.isnan(high) and median == pytest.approx(rows.bp[:12].median())


def test_a_spline_ends_at_no_patients_extreme(rows):
    fit = stats.glm(rows, "bp ~ ns(age, df=2)", **RULES)
    assert fit.model.knots["ns(age, df=2)"][-1] == rows.age.nlargest(5).iloc[-1]


def test_the_stricter_limit_holds(rows):
    strict = queries.with_policy(covey.data.read_table(rows, client="site"), Policy(20))
    with pytest.raises(Refusal, match="fewer than 20 people"):
        stats.glm(strict, "bp ~ C(smokes)", min_rows=5)
    assert min(stats.kaplan_meier(strict, **TIMES).groups["all"].died) >= 20


def test_a_small_step_of_the_flow_does_not_follow_from_the_others(rows):
    cohort = frame.read(rows, **RULES).where(["age >= 45", "age < 90", "ward != 'c'"], shared=True)
    steps = [(step.before, step.left_out) for step in queries.run(cohort.steps())]
    kept = rows[rows.age.between(45, 90)]
    np.testing.assert_equal(
        steps, [(180, np.nan), (np.nan, np.nan), (len(kept), sum(kept.ward == "c"))]
    )


def test_no_curve_dates_one_event(rows):
    first = rows.days[rows.died == 1].min()
    found = stats.kaplan_meier(rows, at=range(first - 10, first + 60), **TIMES, **RULES)
    shown = [at.time for at in found.groups["all"].at if not math.isnan(at.survival)]
    events = np.sort(rows.days[rows.died == 1])
    for times in (shown, found.grid, found.groups["all"].time):
        assert np.diff(np.searchsorted(events, times, "right"), prepend=0).min() >= 5


def test_a_time_before_any_event_is_shown(rows):
    (at,) = stats.kaplan_meier(rows, at=10, **TIMES, **RULES).groups["all"].at
    assert (at.survival, at.restricted_mean) == (1, 10)


@pytest.mark.parametrize("event", ["age == 97", "age in [97]"])
def test_a_curve_of_one_event_shows_nothing_of_it(rows, event):
    found = stats.kaplan_meier(rows, time="bp", event=event, grid=[183.6, 183.7, 200], **RULES)
    assert math.isnan(found.groups["all"].events) and "183.7" not in json.dumps(found)


@pytest.mark.parametrize("event", ["age != 97", "age not in [97]", "age < 90"])
def test_an_event_does_not_set_a_few_apart(rows, event):
    with pytest.raises(Refusal, match="fewer than 5 people"):
        stats.kaplan_meier(rows, time="bp", event=event, **RULES)


def test_few_may_be_censored(rows):
    rows = rows.assign(died=np.where(rows.index < 2, 1, 2))
    assert stats.cox(rows, "bp", time="days", event="died == 2", **RULES).events == 178


def test_few_events_have_no_rate_and_no_hazard_ratio(rows):
    found = stats.rates(rows, event="ill", time="days", by="smokes", **RULES)
    assert np.isnan([[each.events, each.rate.high] for each in found.groups.values()]).all()
    assert found.overall.events == rows.ill.sum()
    for formula in ("smokes", "C(smokes)"):
        with pytest.raises(Refusal, match="fewer than 5 people"):
            stats.cox(rows, formula, time="days", event="ill", **RULES)


def test_a_standard_cannot_pick_out_a_small_cell(rows):
    asked = {"event": "ill", "time": "days", "standardise": "smokes", **RULES}
    assert stats.rates(rows, **asked).overall.standardised.estimate > 0
    picked = stats.rates(rows, standard={0: 1e-9, 1: 1}, **asked).overall
    assert math.isnan(picked.standardised.estimate) and picked.rate.estimate > 0


def test_a_site_gives_no_estimate_from_which_a_small_count_follows(rows):
    rows = rows.assign(arm=np.arange(180) // 3 % 2)
    rows.loc[(rows.site == 0) & (rows.arm == 1), "ill"] = [1, 1] + [0] * 28
    sites = stats.glm(rows, "ill ~ arm", family="binomial", by_site=True, **RULES).sites
    assert [bool(site.terms) for site in sites.values()] == [False, True, True]


def test_uploads_go_unmasked_only_where_the_study_allows_it():
    assert not Policy().allows_clear("updates") and queries.OPEN.allows_clear("updates")
    assert Policy(clear=("updates",)).allows_clear("updates")
    assert not Policy(clear=("updates",)).at_least(Policy()).allows_clear("updates")


def test_a_cell_of_rows_allows_for_people_with_several():
    visits = Count(*np.array([90, 30, 3]))
    assert Policy().least_rows(visits) == 15
    assert Policy().few_rows(np.array([0, 14, 15]), visits).tolist() == [False, True, False]


def test_a_share_is_withheld_if_either_side_is_small():
    assert Policy().withholds_share(
        np.array([4, 50, 50, 50]), np.array([50, 4, 5, 0])
    ).tolist() == [True, True, False, False]


def test_moments_are_withheld_where_they_give_the_count_of_a_rare_value():
    rows = np.array([[50, 50, 50], [2, 5, 2], [50, 50, 50], [0, 0, 50]])
    assert Policy().withholds_moments(Count(rows, rows, rows)).tolist() == [True, False, False]


def test_the_smallest_site_covers_for_one_that_is_withheld():
    assert Policy().covering({"a": 90, "b": 60}, 153) == ["b"]
    assert Policy().covering({"a": [9, 9], "b": [20, 6]}, [29, 20]) == []


def test_a_few_people_are_neither_set_apart_nor_sent_in_the_clear():
    with pytest.raises(Refusal, match="The code sets fewer than 5 people apart"):
        Policy().require_unnoticed(np.array([0, 4]), "The code", "")
    with pytest.raises(Refusal, match="in the clear"):
        Policy().require_for_clear(4)


@pytest.mark.parametrize("outliers", [[-999], [1300], [-999, -999, -999, -999], [1300, -999, 700]])
def test_a_variance_does_not_give_the_values_of_a_few_outliers(rows, outliers):
    rows = rows.assign(bp=[*outliers, *rows.bp[len(outliers) :]])
    bp = stats.table_one(rows, select="bp", **RULES).variables["bp"]
    assert np.isnan([bp.mean[0], bp.sd[0]]).all()
    assert bp.quartiles[0][1] == pytest.approx(rows.bp.median())
    for formula in ("bp ~ 1", "age ~ bp", "I(bp * 1e-80) ~ 1", "I(bp * 1e60) ~ 1"):
        with pytest.raises(Refusal, match="In effect"):
            stats.glm(rows, formula, **RULES)


@pytest.mark.parametrize("size", [5, 6, 7, 9])
def test_an_outlier_is_not_given_away_by_a_small_group(rows, size):
    rows = rows[2 : 2 + size]
    assert stats.table_one(rows, select="bp", **RULES).variables["bp"].mean[0] == pytest.approx(
        rows.bp.mean()
    )
    rows = rows.assign(bp=[-999, *rows.bp[1:]])
    assert math.isnan(stats.table_one(rows, select="bp", **RULES).variables["bp"].sd[0])


def test_five_outliers_and_a_skewed_column_have_their_mean(rows):
    rows = rows.assign(
        bp=[-999] * 5 + [*rows.bp[5:]], crp=np.random.default_rng(1).lognormal(1, 1, len(rows))
    )
    variables = stats.table_one(rows, select=["bp", "crp"], **RULES).variables
    for name in ("bp", "crp"):
        assert variables[name].mean[0] == pytest.approx(rows[name].mean())


@pytest.fixture
def costs(rows):
    """One of the 18 smokers costs 600, and the others about 100. Among all, that is no outlier."""
    rng = np.random.default_rng(2)
    cost = np.where(rows.smokes, rng.normal(100, 5, 180), rng.uniform(0, 900, 180)).round()
    cost[10] = 600
    return rows.assign(cost=cost, smoker=np.where(rows.smokes, "yes", "no"), coded=rows.smokes + 1)


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("smokes", {"robust": True}),
        ("smoker", {"robust": True}),
        ("C(smokes, Treatment(1))", {"robust": True, "family": "quasipoisson"}),
        ("smoker - 1", {"robust": "client"}),
        ("ward / coded", {"robust": True}),
        ("smokes", {"weights": "age / 60"}),
    ],
)
def test_a_robust_error_does_not_give_the_outlier_of_a_level(costs, terms, options):
    formula = f"cost ~ {terms} + days"
    whole = stats.glm(costs, formula, client="site", **options)
    with pytest.warns(UserWarning, match="robust errors of .* are withheld"):
        fit = stats.glm(costs, formula, **options, **RULES)
    assert fit.params == pytest.approx(whole.params)
    assert [name for name, se in fit.bse.items() if not math.isnan(se)] == ["days"]
    assert fit.bse["days"] == pytest.approx(whole.bse["days"])
    assert np.isfinite(fit.covariance).sum() == 1


def test_errors_that_give_no_outlier_are_shown(costs):
    usual = costs.assign(cost=costs.cost.mask(costs.index == 10, 104))
    for table, robust in ((costs, False), (usual, True)):
        whole = stats.glm(table, "cost ~ smokes + ward", client="site", robust=robust)
        fit = stats.glm(table, "cost ~ smokes + ward", robust=robust, **RULES)
        assert fit.bse == pytest.approx(whole.bse)


@pytest.mark.parametrize(("term", "noise"), [("died", 0), ("died", 0.5), ("C(died)", 0.5)])
def test_the_residual_variance_does_not_give_the_outlier_of_a_level(rows, term, noise):
    """All who died had a dose of 500, but for one. Among all doses, that one is no outlier."""
    dose = np.where(rows.died, 500, 20) + np.random.default_rng(0).normal(0, noise, 180)
    usual = rows.assign(dose=dose)
    rows = rows.assign(dose=np.where(rows.index == 5, 750, dose))
    with pytest.raises(Refusal, match="fewer than 5 people"):
        stats.glm(rows, f"dose ~ {term}", **RULES)
    assert stats.glm(usual, f"dose ~ {term} + age", **RULES).nobs == 180


def test_one_person_is_not_set_apart_at_a_value_of_a_number(costs):
    costs = costs.assign(cost=costs.cost.mask((costs.smokes == 1) & (costs.index != 10), 100))
    with pytest.raises(Refusal, match="Within the levels of smokes"):
        stats.glm(costs, "cost ~ smokes", **RULES)


@pytest.mark.parametrize("call", [stats.rates, stats.kaplan_meier])
def test_a_groups_time_at_risk_is_not_that_of_one_person(rows, call):
    rows = rows.assign(days=rows.days.mask(rows.index == 10, 20_000))
    with pytest.raises(Refusal, match="Most of a group's time at risk"):
        call(rows, by="smokes", **TIMES, **RULES)
    assert call(rows, **TIMES, **RULES).flow.analysed == 180


@pytest.mark.parametrize(("terms", "days"), [("1", 1e6), ("smokes", 2e4), ("C(smokes)", 2e4)])
@pytest.mark.parametrize("offset", ["log(days)", "np.log(days)"])
def test_an_offset_does_not_give_one_persons_time_at_risk(rows, terms, days, offset):
    asked = {"family": "poisson", "offset": offset, **RULES}
    assert stats.glm(rows, f"died ~ {terms}", **asked).nobs == 180
    rows = rows.assign(days=rows.days.mask(rows.index == 10, days))
    with pytest.raises(Refusal, match="time at risk"):
        stats.glm(rows, f"died ~ {terms}", **asked)


@pytest.mark.parametrize(("highest", "is_shown"), [(3, False), (6, True)])
def test_a_tables_mean_and_variance_do_not_count_a_rare_digit(rows, highest, is_shown):
    rows = rows.assign(ecog=np.where(rows.index < highest, 2, rows.ill))
    ecog = stats.table_one(rows, select="ecog", numeric="ecog", **RULES).variables["ecog"]
    expected = [rows.ecog.mean(), rows.ecog.std()] if is_shown else [np.nan, np.nan]
    np.testing.assert_allclose([ecog.mean[0], ecog.sd[0]], expected)


def test_a_table_does_not_count_the_rows_of_the_one_site_with_a_column(rows):
    rows = rows.assign(flag=rows.ill.where(rows.site == 0), dose=rows.bp.where(rows.site == 0))
    table = stats.table_one(rows, by="died", select=["flag", "dose", "age"], **RULES)
    assert "flag" not in table.variables
    assert np.isnan(table.variables["dose"].missing).all()


def test_a_sites_own_robust_error_does_not_give_its_outlier(costs):
    fit = stats.glm(costs, "cost ~ smokes", robust=True, by_site=True, **RULES)
    assert [name for name, site in fit.sites.items() if site.terms] == ["0", "2"]
    assert "smokes" not in fit.random_effects


@pytest.fixture
def local_events(rows):
    """The ill of ward a are all at two sites, and the relapses at one."""
    ill = np.where(rows.ward == "a", rows.site > 0, rows.ill) * 1
    cause = np.where((rows.site == 1) & (ill == 0) & (rows.index % 2 == 0), 2, ill)
    return rows.assign(ill=ill, cause=cause, in_a=(rows.ward == "a") * 1)


@pytest.mark.parametrize("term", ["ward", "in_a"])
def test_the_events_of_a_level_rest_on_three_sites(local_events, term):
    calls = [
        lambda **rules: stats.glm(local_events, f"ill ~ {term}", family="binomial", **rules),
        lambda **rules: stats.cox(local_events, term, time="days", event="ill", **rules),
    ]
    for call in calls:
        with pytest.raises(Refusal, match="fewer than 3 sites"):
            call(**RULES)
        assert call(by_site=True, **RULES).events == local_events.ill.sum()


def test_no_count_of_events_rests_on_two_sites(local_events):
    asked = {"time": "days", "by": "ward", **RULES}
    assert math.isnan(stats.rates(local_events, event="ill", **asked).groups["a"].events)
    assert math.isnan(stats.kaplan_meier(local_events, event="ill", **asked).groups["a"].events)
    causes = {"time": "days", "event": "cause", "cause": 1, **RULES}
    assert math.isnan(stats.cumulative_incidence(local_events, **causes).competing_events)
    assert math.isnan(stats.fine_gray(local_events, "bp", **causes).competing_events)


def test_a_withheld_total_holds_no_count(rows):
    rows = rows.assign(ward=rows.ward.mask(rows.index < 3, "d"))
    cohort = frame.read(rows, **RULES)
    count = queries.run(SumByWard().ask(cohort.clients)).count
    assert np.isnan([count.rows[3], count.people[3], count.sites[3]]).all()
    assert cohort.policy.withholds(count).tolist() == [True, False, False, True]
    with pytest.raises(Refusal, match="fewer than 5 people or fewer than 3 sites"):
        cohort.policy.require(count, "A ward", "")


@pytest.mark.parametrize(
    ("name", "written"),
    [("patient", int), ("Subject", "S-{:03}".format), ("eid", int), ("study_id", int)],
)
def test_a_column_like_patient_says_whose_rows_these_are(rows, name, written):
    visits = rows.assign(**{name: list(map(written, rows.index))}).loc[rows.index.repeat(6)]
    with pytest.raises(Refusal, match="fewer than 5 people"):
        stats.glm(visits, "bp ~ I(age > 90)", **RULES)
    with pytest.raises(covey.CoveyError, match="record number"):
        stats.glm(visits, f"{name} ~ 1", **RULES)
    for rules in (RULES, {"client": "site"}):
        assert name not in stats.table_one(visits, **rules).variables
        fit, told = (stats.glm(visits, "bp ~ age", person=each, **rules) for each in (None, name))
        assert fit.terms == told.terms and fit.flow.people == len(rows)
    clients = covey.data.read_table(visits, client="site")
    summary = covey.analytics.summarize(clients, min_rows=5)
    assert name not in summary.columns and math.isnan(summary.columns["age"].max)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient", [0, 1]),
        ("patient", ["inpatient", "outpatient"]),
        ("subject", list("abcdefghijklmnopqrst")),
        ("study_id", ["NCT01", "NCT02", "NCT03", "NCT04"]),
    ],
)
def test_such_a_column_with_categories_is_a_variable(rows, name, values):
    rows = rows.assign(**{name: np.resize(values, len(rows))})
    for rules in (RULES, {"client": "site"}):
        assert stats.glm(rows, "bp ~ age", **rules).flow.people is None
        assert frame.read(rows, **rules).variables[name].type != "id"
        for options in ({"ignore": name}, {"select": "bp"}):
            assert name not in frame.read(rows, **options, **rules).variables


@pytest.mark.parametrize("name", ["encounter", "Record", "admission", "visit", "episode", "case"])
def test_serial_numbers_of_the_rows_are_not_described(rows, name):
    for serial in (rows.index + 1, rows.index // 3 + 1):  # through all sites, or at each
        table = rows[["site", "bp"]].assign(**{name: serial})
        assert covey.tabular.stats(table, **RULES)["columns"][name] == {"kind": "id"}
    assert list(stats.table_one(table, **RULES).variables) == ["bp"]
    with pytest.raises(covey.CoveyError, match=r"record number.*name it in categorical"):
        stats.glm(table, f"{name} ~ 1", **RULES)
    declared = covey.tabular.stats(table, numeric=name, **RULES)["columns"][name]
    assert declared["mean"] == pytest.approx(30.5)


def test_serial_numbers_do_not_say_whose_rows_these_are(rows):
    table = rows.assign(encounter=np.maximum(rows.index // 3, 3))  # four rows of a site share one
    fit = stats.glm(table, "bp ~ encounter", client="site")
    declared = stats.glm(table, "bp ~ encounter", client="site", numeric="encounter")
    assert fit.terms == declared.terms and fit.flow.people is None
    visits = rows.loc[rows.index.repeat(6)].reset_index(names="patient").reset_index(names="visit")
    columns = covey.tabular.stats(visits, select=["age", "visit"], **RULES)["columns"]
    assert columns["visit"] == {"kind": "id"} and math.isnan(columns["age"]["max"])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("visit", [1, 2, 3, 4, 5]),
        ("visit", np.arange(1, 14)),
        ("case", [0, 1]),
        ("admission", np.arange(180) / 7),
    ],
)
def test_a_column_like_visit_may_be_a_variable(rows, name, values):
    table = rows[["site", "bp"]].assign(**{name: np.resize(values, len(rows))})
    column = covey.tabular.stats(table, **RULES)["columns"][name]
    assert column["mean"] == pytest.approx(table[name].mean())
    assert stats.glm(table, f"bp ~ {name}", **RULES).flow.people is None


@pytest.mark.parametrize(("high", "is_shown"), [(3, False), (6, True)])
def test_a_mean_is_withheld_if_a_few_people_are_all_that_lie_above_it(rows, high, is_shown):
    """Six people far below hold over a quarter of the variance, and the others differ."""
    balance = np.linspace(0, 1, len(rows))
    balance[:high], balance[-6:] = 3000 / high, -450
    table = rows[["site"]].assign(balance=balance)
    mean = covey.tabular.stats(table, **RULES)["columns"]["balance"]["mean"]
    assert mean == pytest.approx(balance.mean() if is_shown else math.nan, nan_ok=True)


def test_a_column_that_is_called_numeric_is_no_id(rows):
    rows = rows.assign(person=rows.index % 7)
    assert "person" in stats.table_one(rows, numeric="person", **RULES).variables


@pytest.mark.parametrize("model", ["linear", "trees"])
@pytest.mark.parametrize("patient", [int, lambda number: f"P-{number % 11}"])
def test_a_run_with_a_feature_like_patient_resumes(rows, model, patient, tmp_path, monkeypatch):
    rows = rows[["site", "bp", "ill"]].assign(patient=list(map(patient, rows.index // 2)))
    asked = {"label": "ill", "model": model, **RULES}
    with monkeypatch.context() as patch:  # as da44ed0, which knew ids only by their names
        patch.setattr("covey.frame.tables.ids._are_ids", lambda *_: False)
        covey.tabular.train(rows, rounds=2, out=tmp_path / "run", **asked)
        never_stopped = covey.tabular.train(rows, rounds=3, **asked)
    resumed = covey.tabular.train(rows, rounds=3, out=tmp_path / "run", **asked)
    assert (resumed.features, resumed.results["resumed_after"]) == (["bp", "patient"], 2)
    np.testing.assert_array_equal(resumed.predict_proba(rows), never_stopped.predict_proba(rows))
    assert covey.tabular.train(rows, rounds=1, **asked).features == ["bp"]


def test_a_small_site_may_lack_a_levels_events_by_chance(local_events):
    rows = local_events[
        (local_events.site > 0) | (local_events.ward != "a") | (local_events.index < 9)
    ]
    rows = rows.assign(ill=rows.ill.mask(rows.index % 4 == 0, 0))
    assert stats.glm(rows, "ill ~ ward", family="binomial", **RULES).events == rows.ill.sum()


@pytest.mark.parametrize(("events", "is_chance"), [(10, True), (13, True), (14, False)])
def test_a_few_events_may_all_be_at_two_sites_by_chance(rows, events, is_chance):
    """Two of three equal sites have all the events with the chance (2 / 3) ** events."""
    ill = rows.index[(rows.ward == "a") & (rows.site > 0)][:events]
    rows = rows.assign(ill=np.where(rows.ward == "a", rows.index.isin(ill), rows.ill) * 1)
    if is_chance:
        assert stats.glm(rows, "ill ~ ward", family="binomial", **RULES).events == rows.ill.sum()
    else:
        with pytest.raises(Refusal, match="fewer than 3 sites"):
            stats.glm(rows, "ill ~ ward", family="binomial", **RULES)


@pytest.fixture
def arms(rows):
    """In the first arm of ward a, three people had an event, and in the other cells a third."""
    number = rows.index
    rows = rows.assign(arm=number // 3 % 2, in_a=(rows.ward == "a") * 1)
    is_rare = (rows.arm == 0) & (rows.ward == "a")
    return rows.assign(ill=np.where(is_rare, number < 3, number // 6 % 3 == 0) * 1)


@pytest.mark.parametrize(
    ("formula", "options"),
    [("arm * ward", {}), ("arm * in_a", {}), ("ward / arm", {}), ("arm", {"subgroups": "ward"})],
)
def test_a_number_with_two_values_is_a_category_in_an_interaction(arms, formula, options):
    calls = [
        lambda rows: stats.glm(rows, f"ill ~ {formula}", family="binomial", **options, **RULES),
        lambda rows: stats.cox(rows, formula, time="days", event="ill", **options, **RULES),
    ]
    enough = arms.assign(ill=arms.ill.mask(arms.index.isin([6, 7]), 1))
    for call in calls:
        with pytest.raises(Refusal, match=r"The outcome at a value of .*fewer than 5 people"):
            call(arms)
        assert call(enough).events == enough.ill.sum()


def test_the_events_of_a_count_rest_on_enough_at_each_of_two_values(arms):
    def fit(has_events):
        falls = np.where(arms.arm == 1, arms.index % 4, has_events * (1 + arms.index % 2))
        return stats.glm(arms.assign(falls=falls), "falls ~ arm", family="poisson", **RULES)

    for has_events, lack in [(arms.index < 3, "5 people"), (arms.site == 0, "3 sites")]:
        with pytest.raises(Refusal, match=f"The outcome at a value of arm .*fewer than {lack}"):
            fit(has_events)
    assert math.exp(fit(arms.index < 8).params["Intercept"]) == pytest.approx(7 / 90, rel=1e-4)


def test_a_few_do_not_hold_the_weight_at_one_of_two_values(rows):
    weight = np.where(rows.smokes, np.where(rows.index < 20, 1, 0.05), 1)
    with pytest.raises(Refusal, match="Most of the weight of a value of smokes"):
        stats.glm(rows.assign(weight=weight), "bp ~ smokes", weights="weight", **RULES)


@pytest.mark.parametrize("as_rows", [False, True])
def test_a_rates_error_does_not_give_one_persons_count(rows, as_rows):
    def rates(most):
        table = rows.assign(id=rows.index, falls=rows.died.mask(rows.index == 1, most))
        if as_rows:
            table = table.loc[table.index.repeat(table.falls.clip(1))].assign(falls=rows.died)
        return stats.rates(table, event="falls", time="days", by="ward", **RULES)

    assert rates(4).groups["a"].events == rows.died[:60].sum() + 3
    in_a_group, in_all = rates(20), rates(50)
    assert math.isnan(in_a_group.groups["a"].rate.high) and in_a_group.overall.events == 154
    assert np.isnan([each.events for each in (in_all.overall, *in_all.groups.values())]).all()


def test_the_time_at_risk_is_not_that_of_one_person(rows):
    for call in (stats.rates, stats.kaplan_meier):
        with pytest.raises(Refusal, match="Most of the time at risk"):
            call(rows.assign(days=rows.days.mask(rows.index == 1, 999_999)), **TIMES, **RULES)
    long = rows.assign(days=rows.days.mask(rows.index == 1, 15_000))
    assert stats.rates(long, **TIMES, **RULES).overall.time == long.days.sum()


def test_the_balance_does_not_give_the_variance_of_an_arm_with_an_outlier(rows):
    rows = rows.assign(bp=rows.bp.mask(rows.index == 0, 300))
    result = stats.propensity(rows, "smokes ~ bp + days", **RULES)
    bp, days = result.balance["bp"], result.balance["days"]
    assert np.isnan([bp.before.smd, bp.after.smd, *bp.before.means]).all()
    assert days.before.means == pytest.approx(rows.groupby("smokes").days.mean().tolist())
    assert "nan" not in str(result)


def test_a_study_of_several_patients_is_no_person(rows):
    rows = rows.assign(patient_id=rows.index, study_id=rows.index // 12 + 100)
    fit = stats.glm(rows, "bp ~ C(study_id)", **RULES)
    assert fit.flow.people is None and len(fit.params) == 15
    for table in (rows.assign(study_id=rows.index + 7), rows.rename(columns={"patient_id": "id"})):
        with pytest.raises(covey.CoveyError, match=r"record number.*name it in categorical"):
            stats.glm(table, "bp ~ study_id", **RULES)
