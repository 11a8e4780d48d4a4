"""Times `covey.stats` against glum and R on the pooled table: stats.py [ROWS] [METHOD...].

All start from a data frame of 1,000,000 rows at 20 sites, and end with estimates and their errors.
The logistic model beside glum and Cox's have 50 terms, and the other models have four. R is stopped
after 30 s of CPU time. It needs `pip install glum`, and R with survival, lme4, MASS and sandwich.
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from covey import stats

SITES, LEVELS, PATIENCE = 20, 6, 30
NUMBERS = [f"x{at}" for at in range(45)]
MANY, FEW = " + ".join([*NUMBERS, "grade"]), "x0 + x1 + x2 + arm"
TIMES = {"time": "time", "event": "died"}
CAUSES = {"time": "months", "event": "cause", "cause": 1}


def table(size):
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=(len(NUMBERS), size)), rng.integers(SITES, size=size)
    risk = rng.normal(0, 0.1, len(NUMBERS)) @ x + rng.normal(0, 0.3, SITES)[site]
    life, end = rng.exponential(1500 / np.exp(risk)), rng.uniform(0, 3650, size)
    rows = pd.DataFrame({name: x[at] * (at + 1) + 10 * at for at, name in enumerate(NUMBERS)})
    return rows.assign(
        site=site,
        grade=pd.Categorical.from_codes(rng.integers(LEVELS, size=size), list("abcdef")),
        arm=rng.binomial(1, 1 / (1 + np.exp(-x[0]))),
        y=risk + rng.normal(size=size),
        ill=rng.binomial(1, 1 / (1 + np.exp(-risk))),
        visits=rng.poisson(np.exp(risk) * rng.gamma(2, size=size)),
        time=np.ceil(np.minimum(life, end)),
        died=(life < end) * 1,
        entry=np.floor(np.minimum(life, end) * rng.random(size) / 2),
        months=np.ceil(np.minimum(life, end) / 365) * 12,
        cause=(life < end) * rng.integers(1, 3, size),
    )


def call(method, *formula, **options):
    return lambda rows: getattr(stats, method)(rows, *formula, client="site", **options)


def weighted_cox(rows):
    weights = stats.propensity(rows, "arm ~ x0 + x1 + x2", client="site")
    return stats.cox(rows, "arm", weights=weights, client="site", **TIMES)


def with_glum(rows):
    from glum import GeneralizedLinearRegressor

    def fit():
        model = GeneralizedLinearRegressor(
            family="binomial", alpha=0, drop_first=True, gradient_tol=1e-8
        )
        x = rows[[*NUMBERS, "grade"]]
        model.fit(x, rows["ill"])
        model.std_errors(x, rows["ill"], robust=False, dispersion=1)

    return timed(fit)


# covey's call, and what R does for the same. None is glum.
METHODS = {
    "logistic": (call("glm", f"ill ~ {MANY}", family="binomial"), None),
    "cox": (call("cox", MANY, **TIMES), f"coxph(Surv(time, died) ~ {MANY} + strata(site), d)"),
    "entry": (
        call("cox", FEW, entry="entry", stratify=False, **TIMES),
        f"cox.zph(coxph(Surv(entry, time, died) ~ {FEW}, d, x = TRUE))",
    ),
    "kaplan_meier": (
        call("kaplan_meier", by="arm", at=365, **TIMES),
        "summary(survfit(Surv(time, died) ~ arm, d), 365); survdiff(Surv(time, died) ~ arm, d)",
    ),
    "cumulative_incidence": (
        call("cumulative_incidence", by="arm", **CAUSES),
        "survfit(Surv(months, factor(cause)) ~ arm, d)",
    ),
    "fine_gray": (
        call("fine_gray", FEW, stratify=False, **CAUSES),
        f"d$id <- seq_len(nrow(d)); long <- finegray(Surv(months, factor(cause)) ~ {FEW} + id, d);"
        f"coxph(Surv(fgstart, fgstop, fgstatus) ~ {FEW}, long, weights = fgwt, cluster = id)",
    ),
    "propensity": (
        weighted_cox,
        "p <- fitted(glm(arm ~ x0 + x1 + x2, binomial, d)); d$w <- 1 / ifelse(d$arm, p, 1 - p);"
        "coxph(Surv(time, died) ~ arm + strata(site), d, weights = w, robust = TRUE)",
    ),
    "rates": (
        call("rates", by="arm", **TIMES),
        "poisson.test(tapply(d$died, d$arm, sum), tapply(d$time, d$arm, sum))",
    ),
    "negative_binomial": (
        call("glm", f"visits ~ {FEW}", family="negative_binomial"),
        f"MASS::glm.nb(visits ~ {FEW}, d)",
    ),
    "spline": (
        call("glm", "ill ~ ns(x0, df=3) + arm", family="binomial"),
        "summary(glm(ill ~ splines::ns(x0, df = 3) + arm, binomial, d))",
    ),
    "linear_mixed": (
        call("glm", f"y ~ {FEW} + (1 | site)"),
        f"lmer(y ~ {FEW} + (1 | site), d)",
    ),
    "logistic_mixed": (
        call("glm", f"ill ~ {FEW} + (1 | site)", family="binomial"),
        f"glmer(ill ~ {FEW} + (1 | site), d, binomial)",
    ),
}


def timed(work):
    """Seconds on the clock, and of all cores."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return "{:.2f} s ({:.2f})".format(*[time.perf_counter(), time.process_time()] - start)


def with_r(rows, code):
    used = rows[[name for name in rows if name in code]]
    with tempfile.TemporaryDirectory() as folder:
        numbers = used.apply(lambda column: column.cat.codes if column.name == "grade" else column)
        numbers.to_numpy(float).T.tofile(Path(folder, "rows"))
        script = f"""
            suppressMessages({{library(survival); library(lme4)}})
            d <- data.frame(matrix(readBin("rows", "double", {used.size}), {len(used)}))
            names(d) <- strsplit("{" ".join(used)}", " ")[[1]]
            for (name in intersect(names(d), c("arm", "died"))) d[[name]] <- as.integer(d[[name]])
            if (!is.null(d$grade)) d$grade <- factor(d$grade)
            took <- system.time({{ {code} }})
            cat(sprintf("%.2f s (%.2f)", took[3], took[1] + took[2]))
        """
        Path(folder, "time.R").write_text(script)
        command = f"ulimit -t {PATIENCE + 3}; exec Rscript time.R"
        run = subprocess.run(command, shell=True, cwd=folder, text=True, stdout=subprocess.PIPE)
    if run.returncode == -signal.SIGKILL:
        return f"(over {PATIENCE})"
    run.check_returncode()
    return run.stdout


def main(size="1000000", *methods):
    rows = table(int(size))
    print("| Method | covey (CPU) | glum or R (CPU) |\n|---|---|---|")
    for method in methods or METHODS:
        ours, code = METHODS[method]
        ours(rows[:5000])  # loads its modules, as the others have theirs
        seconds = timed(lambda: ours(rows))  # noqa: B023
        print(
            f"| {method} | {seconds} | {with_r(rows, code) if code else with_glum(rows)} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
