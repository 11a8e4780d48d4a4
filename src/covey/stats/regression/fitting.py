"""Fits a likelihood to a model frame, and works out the errors."""

import math
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.core.errors import InputError, option
from covey.frame import ModelFrame
from covey.stats.regression import newton
from covey.stats.regression.likelihood import Clusters, Likelihood, Scaling
from covey.stats.regression.newton import NoEstimate, Point

Robust = bool | str | None  # what the user asks for: None, False, True or "client"

_FEW_PEOPLE = 50  # with fewer clusters than this, intervals use t
_LEAST_DF = 10  # Satterthwaite's are far too cautious below this
# The share of a term's variance that errors clustered by client must be able to see.
_LEAST_SEEN = 0.5


@dataclass(frozen=True)
class Estimates:
    """The coefficients of the model's own columns. Each has its degrees of freedom in `df`, which
    is infinite for the normal distribution. `scaled` are the coefficients of the scaled columns,
    and `point` is the last evaluation."""

    beta: np.ndarray
    covariance: np.ndarray
    df: np.ndarray
    clusters: Clusters
    scale: float
    steps: int
    scaled: np.ndarray
    point: Point

    def without_errors(self, columns: np.ndarray) -> "Estimates":
        """With NaN for the variances and covariances of the columns that this mask chooses."""
        covariance = np.where(columns | columns[:, None], np.nan, self.covariance)
        return replace(self, covariance=covariance)


def check_robust(robust: object) -> None:
    if robust is not None and not isinstance(robust, bool) and robust != "client":
        raise InputError(f"{option('robust')} is True, False or 'client', not {robust!r}.")


def clusters_for(model: ModelFrame, robust: Robust, needs_robust: bool = False) -> Clusters:
    """The model's own errors are too small for several rows of a person, and wrong for weights that
    are not counts. So unless the user has chosen, those get robust ones."""
    if robust == "client":
        if model.flow.contributing < 2:
            raise InputError("Errors that are clustered by client need several clients with rows.")
        return "clients"
    if robust is None:
        robust = bool(needs_robust or model.has_repeats or model.census["fractional_weights"])
    if not robust:
        return ""
    return "people" if model.has_repeats else "rows"


def df_of_weights(model: ModelFrame) -> float:
    """A robust error rests on the people with the largest weights. Where those are few, intervals
    use t with Satterthwaite's degrees of freedom for a weighted mean."""
    squares, fourth_powers = model.census["weight_powers"]
    df = squares**2 / fourth_powers if fourth_powers > 0 else math.inf
    return max(float(df), _LEAST_DF) if df < _FEW_PEOPLE else math.inf


class Fitter:
    """Fits a `likelihood` whose clients can each evaluate their part by themselves."""

    def __init__(self, model: ModelFrame, likelihood: Likelihood, clusters: Clusters) -> None:
        self.model, self.likelihood, self.clusters = model, likelihood, clusters
        if not model.design.columns:
            raise InputError("The model has no terms. Name some columns in its formula.")
        self.names = list(map(model.name_of, model.design.columns))
        self.scaling = Scaling.of(model.means, model.scale, model.no_cases)
        self.to_original = self.scaling.to_original(model.design.has_intercept)
        labels = (dict(column.factors) for column in model.design.columns)
        self._are_levels = np.array([set(each) <= set(model.frame.categories) for each in labels])
        self.tolerance = newton.TOLERANCE
        self.fixed: dict[str, Any] = {}  # the likelihood's other parameters, once they are fitted

    def evaluate(self, beta: np.ndarray, is_last: bool, **more: Any) -> Awaitable[Point]:
        step = self.likelihood.queries().step
        clusters = self.clusters if is_last else ""
        return self.model.ask(step, **vars(self.scaling), beta=beta, clusters=clusters, **more)

    def starts(self, sums: tuple[np.ndarray, np.ndarray], intercept: float) -> list[np.ndarray]:
        """Where to begin: from the `sums` of `Start` if they allow, and else with an
        `intercept`."""
        plain = np.zeros(len(self.names))
        plain[: self.model.design.has_intercept] = intercept
        kept, back = self.model.kept_columns, self.to_original
        information, target = back.T @ sums[0][np.ix_(kept, kept)] @ back, back.T @ sums[1][kept]
        if (np.abs(self.scaling.centre) > 1e5 * self.scaling.scale).any():  # no digits are left
            return [plain]
        try:
            start = newton.inverse(information) @ target
        except np.linalg.LinAlgError:
            return [plain]
        is_usable = np.isfinite(start).all() and (
            self.likelihood.is_quadratic or np.abs(start - plain).max() < 10
        )
        return [start, plain] if is_usable else [plain]

    async def first(self, starts: list[np.ndarray]) -> tuple[np.ndarray, Point]:
        """The first of the starts from which the model can be fitted, and the point there."""
        for beta in starts:
            point = await self.evaluate(beta, self.likelihood.is_quadratic)
            if point.is_finite and not newton.dependent(point):
                return beta, point
        if not point.is_finite:
            raise NoEstimate(
                "The likelihood overflows. Is the offset on the scale of the logarithm?"
            )
        raise self._collinearity(*next(iter(newton.dependent(point).items())))

    async def fit(self, beta: np.ndarray, first: Point) -> Estimates:
        maximum = await newton.maximise(
            self.evaluate,
            beta,
            first,
            self.names,
            quadratic=self.likelihood.is_quadratic,
            tolerance=self.tolerance,
            reach=self._are_levels / self.scaling.scale,
        )
        return await self.estimates(maximum)

    async def estimates(self, maximum: newton.Maximum) -> Estimates:
        model, point, back = self.model, maximum.point, self.to_original
        rows = model.sums["frequency"]
        spare = rows - len(self.names)
        scale = self.likelihood.dispersion(point, spare)
        if scale is not None and spare <= 0:
            raise NoEstimate(
                f"{len(self.names)} terms need more than {rows:g} rows. Leave some out."
            )
        bread = newton.inverse(point.information)
        df = math.inf if scale is None else spare
        covariance = bread * (1 if scale is None else scale)
        if self.clusters:
            if not np.isfinite(point.meat).all():
                raise NoEstimate("The robust errors overflow. Rescale the outcome or the weights.")
            correction, df = self._for_few_clusters(df, rows, spare)
            df = min(df, df_of_weights(model))
            covariance = bread @ point.meat @ bread * correction
        estimates = Estimates(
            back @ maximum.beta,
            back @ covariance @ back.T,
            np.full(len(self.names), df),
            self.clusters,
            1.0 if scale is None else scale,
            maximum.steps,
            maximum.beta,
            point,
        )
        if self.clusters == "clients":
            return await self._without_unseen(estimates, bread)
        return estimates

    def _for_few_clusters(self, df: float, rows: float, spare: float) -> tuple[float, float]:
        """The factor on the covariance, as statsmodels and R's sandwich have it, and the degrees of
        freedom. Cox's model has no factor in either."""
        is_cox = self.model.frame.baseline
        if self.clusters == "clients":
            sites = self.model.flow.contributing
            return 1 if is_cox else sites / (sites - 1) * (rows - 1) / max(spare, 1), sites - 1
        if self.clusters == "people":
            people = int(self.model.census["people"])
            if people < 2:
                raise NoEstimate(f"All rows are of one person. See {option('person')}.")
            uses_t = people < _FEW_PEOPLE or df < math.inf
            return 1 if is_cox else people / (people - 1), people - 1 if uses_t else math.inf
        return 1, df

    async def _without_unseen(self, estimates: Estimates, bread: np.ndarray) -> Estimates:
        """A term that is fitted to one or two clients leaves them no residual from which to tell
        its error (Bell and McCaffrey, 2002). It gets none."""
        point = await self.evaluate(estimates.scaled, False, bread=bread, **self.fixed)
        missed = point.more["missed"]
        influence, sites = self.to_original @ bread, self.model.flow.contributing
        share = np.diag(influence @ missed @ influence.T) / np.diag(influence @ self.to_original.T)
        unseen = (1 - share) * sites / (sites - 1) < _LEAST_SEEN
        if unseen.any():
            names = ", ".join(
                name for name, hidden in zip(self.names, unseen, strict=True) if hidden
            )
            self.model.warn(
                f"Errors that are clustered by site cannot be estimated for {names}: too few sites "
                "decide them. They have no interval and no p-value."
            )
        return estimates.without_errors(unseen)

    def _collinearity(self, column: int, others: list[int]) -> NoEstimate:
        design, name = self.model.design, self.names[column]
        named = [self.names[other] for other in others if design.columns[other].factors]
        if named:
            return NoEstimate(
                f"Collinearity: {name} is a combination of {', '.join(named[:10])}, or too nearly "
                "so. Leave one out, or centre a variable before taking its powers."
            )
        where = "in complete rows"
        if design.frame.baseline:
            where = "within any stratum (by default, a client)"
        return NoEstimate(
            f"Collinearity: {name} does not vary {where}. Leave it out, or merge levels."
        )
