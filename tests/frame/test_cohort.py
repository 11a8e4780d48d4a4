"""Who is in an analysis, whose rows they are, and the levels and quantiles that sums find."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import covey
from covey import frame, queries, stats
from covey.frame import Frame, summaries
from covey.stats.methods.glm import Glm


@pytest.fixture(scope="module")
def rows():
    rng, person = np.random.default_rng(0), np.repeat(np.arange(90), 3)
    rows = pd.DataFrame({"site": person % 3, "who": person // 3, "age": 20 + person % 60})
    rows["y"] = rng.normal(size=90)[person] + rng.normal(size=270)
    rows["bmi"] = np.where(rng.random(270) < 0.1, np.nan, rng.normal(26, 4, 270))
    rows["came"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(person, "D")
    rows["left"] = rows.came + pd.to_timedelta(rng.integers(1, 30, 270), "D")
    return rows


@pytest.mark.parametrize("min_rows", [None, 5])
def test_the_flow_counts_each_condition_in_turn(rows, min_rows):
    where = ["age >= 30", "came < '2020-03-10'"]
    fit = stats.glm(rows, "y ~ bmi", where=where, client="site", min_rows=min_rows)
    adults = rows[rows.age >= 30]
    kept = adults[adults.came < "2020-03-10"]
    steps = [(step.before, step.left_out) for step in fit.flow.steps]
    assert steps == [(270, 270 - len(adults)), (len(adults), len(adults) - len(kept))]
    assert (fit.flow.rows, fit.nobs) == (len(kept), kept.bmi.count())
    assert fit.params["bmi"] == pytest.approx(
        np.polyfit(*kept.dropna()[["bmi", "y"]].T.values, 1)[0]
    )


@pytest.mark.parametrize("min_rows", [None, 5])
def test_derived_columns_serve_as_terms_and_in_conditions(rows, min_rows):
    cohort = frame.read(rows, client="site", min_rows=min_rows)
    clients = frame.Derived("stay", "left - came", "Stay", "days").of(cohort.clients)
    clients = frame.Derived("obese", "bmi > 28").of(clients)
    cohort = replace(cohort, clients=clients).where(["stay > 7"])
    fit = queries.run(Glm("y ~ stay + obese").run(cohort))
    kept = rows.assign(stay=(rows.left - rows.came).dt.days).query("stay > 7").dropna()
    columns = np.column_stack([np.ones(len(kept)), kept.bmi > 28, kept.stay])
    assert list(fit.params.values()) == pytest.approx(np.linalg.lstsq(columns, kept.y)[0])
    assert [term.title for term in fit.terms.values()][1:] == [
        "obese: true vs false",
        "Stay (days)",
    ]
    with pytest.raises(covey.CoveyError, match="already"):
        frame.Derived("Age", "bmi / 2").of(clients)


def test_a_person_is_one_id_at_one_site(rows):
    named = stats.glm(rows, "y ~ age", person="who", client="site")
    assert (named.flow.people, named.robust) == (90, "person")
    for name in ("id", "patient_id"):
        by_name = stats.glm(rows.rename(columns={"who": name}), "y ~ age", client="site")
        assert by_name.bse == pytest.approx(named.bse)
    schema = {"variables": {"who": {"type": "id"}} | {n: {"type": "number"} for n in ("y", "age")}}
    by_schema = stats.glm(rows, "y ~ age", schema=schema, client="site", min_rows=5)
    assert by_schema.bse == pytest.approx(named.bse)
    assert named.bse["age"] > 1.2 * stats.glm(rows, "y ~ age", client="site").bse["age"]


@pytest.mark.parametrize("kind", [float, str])
def test_a_row_without_an_id_is_a_person_of_its_own(rows, kind):
    rows = rows.assign(who=rows.who.astype(kind).where(rows.index >= 9))
    assert stats.glm(rows, "y ~ age", person="who", client="site").flow.people == 87 + 9


def summary(values, shares, **rules):
    table = {"site": np.arange(len(values)) % 3, "x": values}
    cohort = frame.read(table, client="site", **rules)

    async def method(model, first):
        return (await summaries.summarise(model, first, shares))["x"]

    def first(draft):
        return summaries.first_pass(draft, ["x"])

    return queries.run(frame.analyse(cohort, Frame(described=("x",)), method, first))


@pytest.mark.parametrize("seed", range(8))
def test_quantiles_from_counts_are_numpys(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(3, rng.integers(40, 90)) * 10.0 ** rng.integers(-8, 9)
    values = [values, np.round(values / values.std(), 1), 1e6 + np.sign(values)][seed % 3]
    shares = [0, 0.25, 0.5, 0.8, 1]
    found = summary(np.append(values, np.nan), shares)
    np.testing.assert_allclose(found.quantiles[0], np.quantile(values, shares), 1e-14)
    assert [found.mean[0], found.variance[0]] == pytest.approx([values.mean(), values.var()])
    limited = summary(values, shares, min_rows=5).quantiles[0]
    np.testing.assert_allclose(limited[1:-1], found.quantiles[0, 1:-1], 1e-9)
    for extreme, value in zip(limited[[0, -1]], (values.min(), values.max()), strict=True):
        assert np.isnan(extreme) == (np.sum(values == value) < 5)


@pytest.mark.parametrize("seed", range(4))
def test_levels_are_named_if_enough_people_at_enough_sites_have_them(seed):
    rng = np.random.default_rng(seed)
    names = [f"{'é' * length}{n}" for n, length in enumerate(rng.integers(1, 30, 40))]
    rows = pd.DataFrame({"site": rng.integers(4, size=250), "x": rng.choice(names, 250)})
    counts = rows.groupby("x").site.agg(["size", "nunique"])
    common = counts.index[(counts["size"] >= 5) & (counts["nunique"] >= 3)]
    clients = frame.read(rows, client="site", min_rows=5).clients
    found = queries.run(summaries.find_levels(clients, Frame(described=("x",)), ["x"]))
    assert sorted(found["x"]) == sorted(common) and 0 < len(common) < len(counts)
