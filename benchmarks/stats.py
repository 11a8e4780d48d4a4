"""Times `covey.stats` against statsmodels on the pooled table: stats.py [ROWS] [MODEL...].

Both start from one data frame of 1,000,000 rows at 20 sites and a formula of 50 terms, and end with
estimates and standard errors. statsmodels needs several GB, and many minutes for Cox's model.
"""

import sys
import time

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

from covey.stats import cox, glm

SITES, NUMBERS, LEVELS = 20, 45, 6
TERMS = " + ".join([*(f"x{at}" for at in range(NUMBERS)), "C(grade)"])
FAMILIES = {
    name: getattr(sm.families, name.title()) for name in ("gaussian", "binomial", "poisson")
}


def table(size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(NUMBERS, size))
    risk = rng.normal(0, 0.1, NUMBERS) @ x
    life = np.ceil(rng.exponential(60 / np.exp(risk)))
    return pd.DataFrame(
        {f"x{at}": own * (at + 1) + 10 * at for at, own in enumerate(x)}
        | {"site": rng.integers(SITES, size=size), "grade": rng.integers(LEVELS, size=size)}
        | {"gaussian": risk + rng.normal(size=size), "poisson": rng.poisson(np.exp(risk))}
        | {"binomial": rng.binomial(1, 1 / (1 + np.exp(-risk)))}
        | {"time": np.minimum(life, 100), "died": (life <= 100).astype(int)}
    )


def split(rows, model):
    if model == "cox":
        fit = cox(rows, TERMS, time="time", event="died", client="site")
    else:
        fit = glm(rows, f"{model} ~ {TERMS}", family=model, client="site")
    return np.array([*fit.params.values(), *fit.bse.values()])


def pooled(rows, model):
    if model == "cox":
        fit = smf.phreg(f"time ~ {TERMS}", rows, status=rows.died, strata=rows.site, ties="efron")
    else:
        fit = smf.glm(f"{model} ~ {TERMS}", rows, family=FAMILIES[model]())
    fit = fit.fit()
    return np.array([*fit.params, *fit.bse])


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def main(size="1000000", *models):
    rows = table(int(size))
    print("| Model | covey | statsmodels | Largest difference |\n|---|---|---|---|")
    for model in models or [*FAMILIES, "cox"]:
        (found, ours), (expected, theirs) = (timed(fit, rows, model) for fit in (split, pooled))
        gap = np.abs(found - expected).max()
        print(f"| {model} | {ours:.1f} s | {theirs:.1f} s | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
