import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def trial():
    """Four sites, one of three rows. Only `south` lacks grade 3, and some cells are missing."""
    rng = np.random.default_rng(0)
    site = np.repeat(["east", "north", "south", "tiny"], [170, 150, 120, 3])
    size = len(site)
    rows = pd.DataFrame({"site": site, "age": rng.normal(60, 10, size).round(1)})
    rows["grade"] = np.where(site == "south", rng.integers(1, 3, size), rng.integers(1, 4, size))
    rows["rx"] = rng.choice(["placebo", "drug"], size)
    rows["sex"] = rng.choice(["f", "m"], size)
    rows["smokes"] = rng.random(size) < 0.4
    rows["bmi"] = np.where(rng.random(size) < 0.1, np.nan, rng.normal(26, 4, size))
    rows["stage"] = np.where(rng.random(size) < 0.05, np.nan, rng.choice([2, 10, 11], size))
    rows["years"] = rng.uniform(0.5, 3, size)
    rows["w"], rows["f"] = rng.uniform(0.5, 2, size), rng.integers(1, 4, size)
    risk = 0.04 * (rows.age - 60) + 0.3 * (rows.grade - 2) - 0.5 * (rows.rx == "drug")
    rows["ill"] = (rng.random(size) < 1 / (1 + np.exp(-risk))).astype(int)
    rows["cost"] = 100 + 20 * risk + rng.normal(0, 10, size)
    rows["visits"] = rng.poisson(rows.years * np.exp(risk))
    death, end = rng.exponential(30 / np.exp(risk)), rng.uniform(5, 80, size)
    rows["time"], rows["died"] = np.ceil(np.minimum(death, end)), (death < end).astype(int)
    rows.loc[rows.site == "tiny", ["ill", "died", "visits"]] = [[0, 1, 1], [1, 1, 2], [1, 0, 0]]
    return rows


@pytest.fixture(scope="session")
def folder(trial, tmp_path_factory):
    """The trial, with a file for each site."""
    folder = tmp_path_factory.mktemp("trial")
    for name, rows in trial.groupby("site"):
        rows.drop(columns="site").to_csv(folder / f"{name}.csv", index=False)
    return folder
