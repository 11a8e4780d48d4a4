"""A made-up trial at three sites, and plans for it."""

import numpy as np
import pandas as pd

SITES = ["east", "north", "south"]

VARIABLES = """
title = "A trial"
where = ["age >= 35"]

[variables]
record = { type = "id" }
age = { type = "number", range = [18, 100], description = "Age", unit = "years" }
arm = { type = "category", levels = ["placebo", "drug"] }
grade = { type = "category", levels = ["low", "middle", "high"] }
relapsed = { type = "number" }
visits = { type = "number" }
days = { type = "number" }
died = { type = "number" }

[derived]
years = "days / 365.25"
"""
RATES = """
[analyses.incidence]
method = "rates"
time = "years"
event = "died"
by = "arm"
"""
LOGISTIC = """
[analyses.relapse]
method = "glm"
formula = "relapsed ~ arm + age + grade"
family = "binomial"
"""
FOUR = f"""
[analyses.cohort]
method = "table_one"
by = "arm"

[analyses.curves]
method = "kaplan_meier"
time = "years"
event = "died"
by = "arm"
{LOGISTIC}
[analyses.death]
title = "Death from any cause"
method = "cox"
formula = "arm + age + grade"
time = "years"
event = "died"
"""


def rows(sites=SITES, seed=0):
    rng, size = np.random.default_rng(seed), 200 * len(sites)
    table = pd.DataFrame({"site": np.resize(sites, size), "record": np.arange(size) + 70_000})
    table["age"] = rng.uniform(30, 90, size).round()
    table["arm"] = np.where(rng.random(size) < table.age / 120, "drug", "placebo")
    table["grade"] = rng.choice(["low", "middle", "high"], size)
    risk = 0.02 * (table.age - 60) - 0.5 * (table.arm == "drug") + 0.4 * (table.grade == "high")
    table["relapsed"] = (rng.logistic(size=size) < risk).astype(int)
    table["visits"] = rng.poisson(np.exp(risk + np.resize(np.linspace(0, 1, len(sites)), size)))
    death, end = rng.exponential(900 / np.exp(risk)), rng.uniform(200, 2000, size)
    table["days"], table["died"] = np.ceil(np.minimum(death, end)), (death < end).astype(int)
    return table


def write(table, folder):
    """A file for each site."""
    folder.mkdir(parents=True, exist_ok=True)
    for site, own in table.groupby("site"):
        own.drop(columns="site").to_csv(folder / f"{site}.csv", index=False)
    return folder
