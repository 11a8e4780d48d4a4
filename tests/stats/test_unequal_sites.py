"""Sites that differ in what they record, or in how they write it."""

import json

import numpy as np
import pytest

import covey
from covey import stats, tabular

RULES = {"client": "site", "min_rows": 5}
TIMED = {"time": "days", "event": "died"}


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return {
        "site": np.arange(240) % 4,
        "age": rng.normal(60, 10, 240).round(1),
        "sex": rng.integers(2, size=240),
        "days": rng.exponential(300, 240).round() + 1,
        "died": rng.integers(2, size=240),
    }


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (stats.cox, {"formula": "age"}),
        (stats.kaplan_meier, {}),
        (stats.rates, {}),
        (stats.cumulative_incidence, {"cause": 1}),
    ],
)
def test_events_at_two_sites_give_no_result(table, method, settings):
    table["died"] *= table["site"] < 2
    table["died"][::7] *= 1 + ("cause" in settings)
    with pytest.raises(covey.CoveyError, match="The event rests on fewer than 3 sites"):
        method(table, **settings, **TIMED, **RULES)
    assert method(table, **settings, **TIMED, client="site").flow.analysed == 240


def test_a_column_that_varies_at_two_sites_has_no_quantiles_or_histogram(table):
    table["dose"] = table["age"] * (table["site"] < 2)
    table["died"] *= table["site"] < 2
    columns = tabular.stats(table, **RULES)["columns"]
    assert np.isnan(columns["dose"]["quartiles"]).all()
    assert columns["died"]["histogram"] == []
    assert columns["age"]["quartiles"][1] == pytest.approx(np.median(table["age"]))
    cohort = stats.table_one(table, by="sex", select=["dose"], **RULES)
    assert np.isnan(cohort["variables"]["dose"]["quartiles"]).all()


@pytest.mark.parametrize(("people", "visits", "digits"), [(60, 4, 6), (20, 1, 10)])
def test_record_numbers_are_known_if_they_repeat_or_are_few(people, visits, digits):
    rng = np.random.default_rng(0)
    table = {
        "site": np.arange(people) % 4,
        "file": rng.integers(10 ** (digits - 1), 10**digits, people),
        "platelets": rng.integers(150, 160, people) * 1000,
    }
    table = {name: np.repeat(values, visits) for name, values in table.items()}
    columns = tabular.stats(table, **RULES)["columns"]
    assert "quartiles" not in json.dumps(columns.get("file"))
    assert columns["platelets"]["mean"] == pytest.approx(table["platelets"].mean())
    assert list(stats.table_one(table, **RULES)["variables"]) == ["platelets"]


@pytest.mark.parametrize(
    "analysis",
    [
        lambda table: stats.glm(table, "age ~ sex", **RULES),
        lambda table: stats.cox(table, "C(sex)", **TIMED, client="site"),
        lambda table: stats.kaplan_meier(table, by="sex", **TIMED, client="site"),
        lambda table: stats.glm(table, "age ~ days", where="sex == 1", **RULES),
    ],
)
def test_a_variable_that_is_0_1_here_and_1_2_there_is_refused(table, analysis):
    table["sex"] += table["site"] == 0
    with pytest.raises(covey.CoveyError, match="'sex' as 0 and 1, and others as 1 and 2"):
        analysis(table)


def test_three_codes_pass_if_they_are_agreed_or_describe_the_site(table):
    table["tier"] = table["site"] % 3
    assert stats.glm(table, "age ~ tier", client="site").nobs == 240
    table["sex"] += table["site"] == 0
    variables = {"age": {"type": "number"}, "sex": {"type": "category", "levels": [0, 1, 2]}}
    assert stats.glm(table, "age ~ sex", client="site", schema={"variables": variables}).nobs == 240


@pytest.mark.parametrize("condition", ["sex == 'f'", "sex != 'm'", "sex in ['f']"])
def test_a_condition_on_a_code_that_one_site_writes_otherwise_warns(table, condition):
    table["sex"] = np.array(["f", "m", "female", "male"])[table["sex"] + 2 * (table["site"] == 0)]
    with pytest.warns(UserWarning, match="holds for all rows or for none"):
        stats.glm(table, "age ~ days", where=condition, **RULES)
