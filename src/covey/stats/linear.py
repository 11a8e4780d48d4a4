"""Generalised linear models with their canonical links: linear, logistic and Poisson regression."""

import functools
import math
from typing import Any, Literal, get_args

import numpy as np
from scipy import special

from covey import Dataset
from covey.core.checks import check_choice
from covey.core.errors import InputError, option
from covey.data.built_ins import Measure
from covey.formats import PathLike
from covey.stats import events, regression, syntax
from covey.stats.cohort import Cohort
from covey.stats.design import Cases, Design
from covey.stats.questions import total
from covey.stats.results import Fit
from covey.tabular import reading
from covey.tabular.options import Columns, Format, with_keywords

Family = Literal["gaussian", "binomial", "poisson"]
FAMILIES = get_args(Family)


@with_keywords
def glm(
    data: reading.Data,
    formula: str,
    *,
    family: Family = "gaussian",
    client: str | None = None,
    offset: str | None = None,
    weights: str | None = None,
    freq_weights: str | None = None,
    robust: bool | Literal["client"] = False,
    by_site: bool = False,
    out: PathLike | None = None,
    form: Format,
    columns: Columns,
) -> Fit:
    """Fits a formula like `outcome ~ age + C(grade) + rx * sex` to the complete cases.

    `offset` and the weights are columns or expressions, such as `log(years)`. `weights` are
    statsmodels' `var_weights`. `robust` gives sandwich errors (HC0), or with "client", errors that
    are clustered by client. `by_site` adds each client's estimates and a random-effects summary.
    `out` is a folder in which to store the result for a report.
    """
    check_choice(option("family"), family, FAMILIES)
    left, right = syntax.sides(formula)
    if left is None:
        raise InputError(f"A formula is like 'outcome ~ age + sex', but {formula!r} has no ~.")
    roles = {"outcome": left, "offset": offset, "weights": weights, "freq_weights": freq_weights}
    cohort = Cohort.read(data, client, form, columns, right, roles)
    regression.check_options(cohort, robust, by_site)
    variable = cohort.design.roles["outcome"]
    outcome, weighted = variable.title, weights is not None or freq_weights is not None
    if family == "binomial" or variable.text or variable.truth:
        outcome = events.settle(cohort, shares=weighted)
    binary = cohort.design.events is not None or variable.truth
    cohort.settle()
    if family != "gaussian" and not binary and cohort.ask(_outside, share=family == "binomial"):
        wanted = "counts, which are not below 0" if family == "poisson" else "shares from 0 to 1"
        raise InputError(f"In a {family} model, {variable.title!r} must hold {wanted}.")
    model = regression.Regression(cohort, family, robust, binary)
    mean = model.outcome / model.weight
    if family != "gaussian" and not 0 < mean < (1 if family == "binomial" else math.inf):
        raise InputError(f"The outcome, {outcome}, is the same in all complete rows.")
    link: Any = {"gaussian": float, "binomial": special.logit, "poisson": math.log}[family]
    found = model.fit(link(mean) - model.offset / model.weight, by_site)
    asked = {"kind": "glm", "formula": formula, "family": family, "outcome": outcome}
    asked |= {role: text for role, text in roles.items() if text and role != "outcome"}
    return Fit.of(asked, found | cohort.record(), out)


def _likelihood(
    family: str,
    design: Design,
    cases: Cases,
    *,
    centre: np.ndarray,
    scale: np.ndarray,
    beta: np.ndarray,
    robust: bool | str,
) -> tuple[Any, ...]:
    """The value is minus half the deviance."""
    value, score, information = 0.0, np.zeros(len(beta)), np.zeros((len(beta),) * 2)
    meat = np.zeros((len(beta) * bool(robust),) * 2)
    for part in regression.chunks(cases):
        x, y, weights = (
            design.matrix(part, centre, scale),
            part.values["`outcome"],
            design.weights(part),
        )
        residual, variance, loss = _moments(family, y, beta @ x + part.values.get("`offset", 0))
        value -= weights @ loss
        score += x @ (weights * residual)
        if robust is True:  # a row of frequency f stands for f rows
            scores = x * (weights * residual / np.sqrt(part.values.get("`freq_weights", 1)))
            meat += scores @ scores.T
        x *= np.sqrt(weights * variance)
        information += x @ x.T
    meat = np.outer(score, score) if robust == "client" else meat
    return value, score, information, np.diag(information), meat


def _moments(family: str, y: np.ndarray, eta: np.ndarray) -> tuple[Any, Any, Any]:
    """Each row's residual, its variance, and half its deviance."""
    if family == "gaussian":
        return y - eta, 1.0, (y - eta) ** 2 / 2
    if family == "poisson":
        mean = np.exp(eta)
        return y - mean, mean, special.xlogy(y, y) - y * eta - y + mean
    small = np.exp(-np.abs(eta))
    rarer = small / (1 + small)  # the chance of the less likely outcome keeps its digits
    likely = eta > 0
    loss = np.log1p(small) + (likely - y) * eta
    if len(shares := np.flatnonzero(y * (1 - y))):
        loss[shares] -= special.entr(y[shares]) + special.entr(1 - y[shares])
    return y - likely + np.where(likely, rarer, -rarer), rarer * (1 - rarer), loss


@total("outside", "Counts of the outcome's values")
def _outside(design: Design, *, share: bool) -> Measure:
    def measure(dataset: Dataset) -> np.int64:
        y = design.cases(dataset).values["`outcome"]
        return np.int64(np.count_nonzero((y < 0) | (share & (y > 1))))

    return measure


regression.LIKELIHOODS |= {each: functools.partial(_likelihood, each) for each in FAMILIES}
