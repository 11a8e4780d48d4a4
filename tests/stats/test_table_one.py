"""The table of a cohort against pandas and SciPy, and the order of levels."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats as scipy
from statsmodels.stats.oneway import anova_oneway

from covey.stats import glm, table_one


def test_two_groups(trial, folder):
    found = table_one(folder, by="ill")
    groups = [trial, trial[trial.ill == 0], trial[trial.ill == 1]]
    assert found["sizes"] == list(map(len, groups))
    bmi, columns = found["variables"]["bmi"], [each.bmi.dropna() for each in groups]
    assert bmi["mean"] == pytest.approx([x.mean() for x in columns])
    assert bmi["sd"] == pytest.approx([x.std() for x in columns])
    np.testing.assert_allclose(bmi["quartiles"], [x.quantile([0.25, 0.5, 0.75]) for x in columns])
    assert bmi["missing"] == [each.bmi.isna().sum() for each in groups]
    _, a, b = columns
    assert bmi["p"] == pytest.approx(scipy.ttest_ind(a, b, equal_var=False).pvalue)
    assert bmi["smd"] == pytest.approx(abs(a.mean() - b.mean()) / ((a.var() + b.var()) / 2) ** 0.5)
    for name in ("grade", "rx", "smokes"):
        own, cells = found["variables"][name], pd.crosstab(trial[name], trial.ill)
        assert own["counts"] == {str(n).lower(): [sum(row), *row] for n, row in cells.iterrows()}
        assert own["p"] == pytest.approx(scipy.chi2_contingency(cells, correction=False).pvalue)
    p, q = (each.smokes.mean() for each in groups[1:])
    assert own["smd"] == pytest.approx(abs(p - q) / ((p * (1 - p) + q * (1 - q)) / 2) ** 0.5)


def test_by_site_and_without_groups(trial):
    rows = trial[["site", "age"]].assign(mrn=range(len(trial)), note=trial.w.astype(str) + "x")
    found = table_one(rows, client="site", by="site")
    assert found["groups"] == ["east", "north", "south", "tiny"]
    assert found["variables"]["age"]["p"] == pytest.approx(anova_oneway(rows.age, rows.site).pvalue)
    assert list(found["variables"]) == ["age"] and "leaves out 'mrn'" in str(found)
    assert table_one(rows, client="site").to_pandas().iloc[0].tolist() == ["rows", str(len(rows))]


def test_rows_without_a_group_are_counted(trial):
    found = table_one(trial, client="site", by="stage", select=["age"])
    assert found["groups"] == ["2", "10", "11"]
    assert found["flow"]["missing"] == {"stage": trial.stage.isna().sum()}
    assert found["variables"]["age"]["mean"][0] == pytest.approx(trial.age[trial.stage > 0].mean())


def test_the_order_of_a_pandas_category_gives_the_reference_level(trial):
    rows = trial.assign(rx=pd.Categorical(trial.rx, ["placebo", "drug"]))
    rows["grade"] = pd.Categorical(trial.grade, [3, 1, 2])
    found = glm(rows, "cost ~ rx + grade", client="site")
    assert list(found.params) == ["Intercept", "rx[T.drug]", "grade[T.1]", "grade[T.2]"]


def test_a_schema_gives_levels_their_order_and_variables_their_names(trial, folder):
    variables = {
        "cost": {"type": "number"},
        "f": {"type": "number", "description": "Doses", "unit": "a day"},
        "rx": {"type": "category", "levels": ["placebo", "drug", "other"]},
    }
    found = glm(folder, "cost ~ rx + f", schema={"variables": variables})
    assert found.params["rx[T.drug]"] == pytest.approx(
        -glm(folder, "cost ~ rx + f").params["rx[T.placebo]"]
    )
    assert found["terms"]["f"]["title"] == "Doses (a day)"
    table = table_one(folder, schema={"variables": variables})["variables"]
    assert list(table["rx"]["counts"]) == ["placebo", "drug"]
    assert table["f"]["mean"] == pytest.approx([trial.f.mean()])
