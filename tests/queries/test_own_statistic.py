"""examples/variance_inflation.py, in simulation and at sites."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sites.conftest import loopback_only  # noqa: F401
from sites.helpers import in_process

import covey
from covey import frame, queries

EXAMPLE = Path(__file__).parents[2] / "examples/variance_inflation.py"
FORMULA = "age + log(weight) + ward"


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"site": np.arange(150) % 3, "id": range(150), "age": rng.normal(60, 9, 150)}
    )
    return rows.assign(weight=rows.age + rng.normal(15, 5, 150), ward=rng.choice(list("ab"), 150))


def expected(rows):
    columns = {"ward[T.b]": rows.ward == "b", "age": rows.age, "log(weight)": np.log(rows.weight)}
    factors = np.diag(np.linalg.inv(pd.DataFrame(columns).corr()))
    return pytest.approx(dict(zip(columns, factors, strict=True)))


def test_in_simulation(rows, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    example = importlib.import_module(EXAMPLE.stem)
    assert example.variance_inflation(rows, FORMULA, client="site").factors == expected(rows)
    with pytest.raises(covey.CoveyError, match="fewer than 5 people"):
        example.variance_inflation(rows, "age + exp(weight)", client="site", min_rows=5)
    analysis = example.VarianceInflation("age + ns(weight, df=2) + ward")
    cohort = frame.read(rows, client="site", min_rows=5, where="age > 50")
    assert "CrossProducts: Sums of the products" in queries.explain(analysis.run(cohort))
    assert set(map(type, analysis.requests(cohort))) <= {*example.QUERIES, example.CrossProducts}


def test_at_sites_from_a_studys_program(rows, tmp_path):
    paths = {f"site{site}": tmp_path / f"site{site}.csv" for site in range(3)}
    for path, (_, part) in zip(paths.values(), rows.groupby("site"), strict=True):
        part.drop(columns="site").to_csv(path, index=False)
    with in_process(paths, EXAMPLE.read_text("utf-8")) as sites:
        result = sites.program.variance_inflation(sites, FORMULA, where="age > 50")
        with pytest.raises(covey.CoveyError, match="approved only the study's program"):
            covey.stats.glm(sites, "age ~ weight")
    assert result.factors == expected(rows[rows.age > 50])
    covey.stats.report(result, out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Variance inflation" in page and "Sums of the products of the formula" in page
