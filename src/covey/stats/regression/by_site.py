"""Each site's own estimates, and their random-effects summary (DerSimonian and Laird, 1986).

A site without events in one arm has no finite estimate, and to leave it out would bias the summary.
Where any site gives none for such a reason, all sites' estimates are instead one Newton step from
the pooled ones. Those are always finite, and enter the summary only as sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from covey import frame as frames
from covey.frame import Cases, Learned
from covey.queries import Query, Rows, run
from covey.stats.regression import newton
from covey.stats.regression.fitting import Estimates, Fitter
from covey.stats.regression.likelihood import Likelihood, Scaling
from covey.stats.regression.newton import Point

TOO_SMALL, NO_TERM = "too few rows for the terms", "no term varies"
SMALL_CELL, INFINITE = "too few rows in a cell, or with either outcome", "no finite estimate"


@dataclass(frozen=True)
class Site:
    """The estimate and the standard error of each of its `terms`, or the `reason` for none."""

    terms: dict[str, list[float]]
    rows: int | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Summary:
    """Of so many `sites`' estimates: the variance `tau2` between them, the share `i2` of their
    spread that is beyond chance, and Cochran's `q` with its `p`. It may be from estimates of
    `one_step`."""

    sites: int
    estimate: float
    se: float
    tau2: float
    i2: float
    q: float
    p: float
    one_step: bool | None = None


@dataclass(frozen=True)
class OwnFit(Query):
    """The same model on one client's rows. It leaves in the clear, so the limits are on those."""

    sends = "Each site's own estimates and standard errors, and its size"
    release = "by_site"
    likelihood: Any

    def measure(
        self, rows: Rows, learned: Learned, centre: Any, scale: Any, beta: Any, clusters: str
    ) -> dict[str, Any]:
        frame, policy = self.likelihood.frame, rows.policy
        cases = frame.cases(rows, learned)
        count = cases.rows.count()
        own: dict[str, Any] = {"terms": {}}
        if not policy.few_people(count.people) and (len(cases) or policy.is_open):
            own["rows"] = len(cases)
        if len(cases) < len(beta) or policy.withholds_model(len(beta), count.people):
            return own | {"reason": TOO_SMALL}
        if not frames.passes_alone(rows, frame, learned, centre, scale):
            return own | {"reason": SMALL_CELL}
        if not frame.baseline and frames.has_outliers(cases, robust=bool(clusters)):
            return own | {"reason": SMALL_CELL}
        try:
            own["terms"] = _own_fit(self.likelihood, cases, Scaling(centre, scale), beta, clusters)
        except newton.NoEstimate:
            return own | {"reason": INFINITE}
        return own if own["terms"] else own | {"reason": NO_TERM}


def _estimable(cases: Cases, point: Point) -> tuple[np.ndarray, np.ndarray]:
    """The columns that a client can fit, and which of these mean what they mean in the whole model.
    Without a level, and above all the reference level, the others' terms mean something else."""
    lost = newton.dependent(point)
    changed = {*lost, *(column for others in lost.values() for column in others)}
    free = np.setdiff1d(np.arange(len(point.score)), list(lost))
    is_term = [bool(column.factors) or len(point.score) == 1 for column in cases.design.columns]
    return free, np.array([column not in changed and is_term[column] for column in free], bool)


def _own_fit(
    likelihood: Likelihood, cases: Cases, scaling: Scaling, start: np.ndarray, clusters: str
) -> dict[int, list[float]]:
    first = likelihood.at(cases, scaling, start, clusters)
    if not first.is_finite:
        raise newton.NoEstimate
    free, meaningful = _estimable(cases, first)
    if not meaningful.any():
        return {}

    async def evaluate(some: np.ndarray, _: bool) -> Point:
        beta = start.copy()
        beta[free] = some
        return likelihood.at(cases, scaling, beta, clusters).of_columns(free)

    names, quadratic = [""] * len(free), likelihood.is_quadratic
    maximum = run(
        newton.maximise(evaluate, start[free], first.of_columns(free), names, quadratic=quadratic)
    )
    errors = _errors(likelihood, cases, maximum.point)
    pairs = np.array([maximum.beta, errors]).T / scaling.scale[free, None]
    shown = meaningful & (errors > 0)
    return dict(zip(free[shown].tolist(), pairs[shown].tolist(), strict=True))


def _errors(likelihood: Likelihood, cases: Cases, point: Point) -> np.ndarray:
    bread = newton.inverse(point.information)
    if point.meat.size:
        return np.sqrt(np.diag(bread @ point.meat @ bread))
    rows = len(cases) if cases.freq_weights is None else cases.freq_weights.sum()
    dispersion = likelihood.dispersion(point, rows - len(bread))
    if dispersion is not None and rows <= len(bread):
        raise newton.NoEstimate
    return np.sqrt(np.diag(bread) * (1 if dispersion is None else dispersion))


@dataclass(frozen=True)
class SiteScores(Query):
    """For each column, the `_sums` of this client's estimate after one step from `beta`. Its
    intercept is fitted first. `inflation` is how much larger the variances are than the model's
    own."""

    sends = "Sums of the sites' estimates and of their precisions, for a summary"
    most_asks = 2
    likelihood: Any

    def measure(
        self,
        rows: Rows,
        learned: Learned,
        centre: Any,
        scale: Any,
        beta: Any,
        inflation: Any,
        tau2: Any,
    ) -> np.ndarray:
        rows.policy.require_by_site("A summary of the sites' estimates")
        likelihood, scaling = self.likelihood, Scaling(centre, scale)
        cases, sums = likelihood.frame.cases(rows, learned), np.zeros((len(beta), 5))
        beta, has_terms = beta.copy(), len(beta) > 1
        for _ in range(newton.MOST_STEPS if len(cases) else 0):
            point = likelihood.at(cases, scaling, beta)
            if not point.is_finite or point.curvature < 1e-6 * cases.weight.mean():
                break  # as with no events at all, which says nothing of any term
            step = point.score[0] / point.information[0, 0]
            if cases.design.has_intercept and has_terms and abs(step) > 1e-6:
                beta[0] += step if likelihood.is_quadratic else np.clip(step, -2, 2)
                continue
            free, meaningful = _estimable(cases, point)
            bread = newton.inverse(point.information[np.ix_(free, free)])
            estimates = (beta[free] + bread @ point.score[free]) / scale[free]
            variances = np.diag(bread) * inflation[free] / scale[free] ** 2
            sums[free[meaningful]] = _sums(estimates, variances + tau2[free])[meaningful]
            break
        return sums


def _sums(estimates: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Each estimate's terms of the sums from which a summary follows."""
    weights = 1 / variances
    terms = [
        np.ones(len(weights)),
        weights,
        weights * estimates,
        weights * estimates**2,
        weights**2,
    ]
    return np.array(terms).T


def _heterogeneity(sums: np.ndarray) -> tuple[float, float]:
    """Cochran's Q, and the variance between sites."""
    sites, weight, total, squares, weight_squares = sums
    q = max(float(squares - total**2 / weight), 0)
    return q, max(q - (sites - 1), 0) / float(weight - weight_squares / weight)


def _summary(fixed: np.ndarray, random: np.ndarray, one_step: bool | None = None) -> Summary:
    """From the sums without and with the variance between sites."""
    (q, tau2), df = _heterogeneity(fixed), round(fixed[0]) - 1
    estimate, se = float(random[2] / random[1]), float(random[1] ** -0.5)
    p = float(special.chdtrc(df, q))
    return Summary(df + 1, estimate, se, tau2, 1 - df / max(q, df), q, p, one_step)


async def own_fits(fitter: Fitter, start: np.ndarray) -> dict[str, Site]:
    query = fitter.likelihood.queries().own_fit
    clusters = "" if fitter.clusters == "clients" else fitter.clusters
    answers = await fitter.model.ask(query, **vars(fitter.scaling), beta=start, clusters=clusters)
    sites = {}
    for name in frames.cells.in_order(answers):
        terms = {fitter.names[int(at)]: pair for at, pair in answers[name]["terms"].items()}
        sites[name] = Site(**answers[name] | {"terms": terms})
    return sites


async def summaries(
    fitter: Fitter, estimates: Estimates, sites: dict[str, Site]
) -> dict[str, Summary]:
    if any(site.reason in (SMALL_CELL, INFINITE) for site in sites.values()):
        return await _of_one_step(fitter, estimates)
    by_term = {}
    for name in fitter.names:
        pairs: Sequence[Any] = [site.terms[name] for site in sites.values() if name in site.terms]
        if len(pairs) > 1:
            values, errors = np.array(pairs).T
            fixed = _sums(values - values[0], errors**2).sum(axis=0)
            random = _sums(values, errors**2 + _heterogeneity(fixed)[1]).sum(axis=0)
            by_term[name] = _summary(fixed, random)
    return by_term


async def _of_one_step(fitter: Fitter, estimates: Estimates) -> dict[str, Summary]:
    query = fitter.likelihood.queries().site_scores
    point, width = estimates.point, len(fitter.names)
    bread = newton.inverse(point.information)
    inflation = np.full(width, estimates.scale)
    if estimates.clusters in ("rows", "people"):
        inflation = np.diag(bread @ point.meat @ bread) / np.diag(bread)
    asked = vars(fitter.scaling) | {"beta": estimates.scaled, "inflation": inflation}
    fixed = await fitter.model.ask(query, **asked, tau2=np.zeros(width))
    columns = np.flatnonzero(fixed[:, 0] > 1)
    tau2 = np.zeros(width)
    tau2[columns] = [_heterogeneity(fixed[column])[1] for column in columns]
    random = await fitter.model.ask(query, **asked, tau2=tau2) if tau2.any() else fixed
    return {fitter.names[at]: _summary(fixed[at], random[at], one_step=True) for at in columns}
