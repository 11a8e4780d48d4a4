"""Fits a model with random terms: the coordinator's side of `random_effects`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import InputError, Refusal, option
from covey.frame import Frame, ModelFrame, cells
from covey.queries import Request
from covey.stats.regression import newton, random_effects
from covey.stats.regression.fitting import Estimates, Fitter
from covey.stats.regression.likelihood import NO_MEAT
from covey.stats.regression.newton import NoEstimate, Point
from covey.stats.regression.random_effects import GroupCounts, LinearSums, Quadrature, RandomTerms

_SPREADS = 2.0 ** np.arange(-5, 4)  # the first guesses of a random term's standard deviation
_BOUNDARY = 1e-3  # one below this, on the scale of the residuals or of the link, is 0
_PEOPLE = ("patient", "person", "subject", "participant", "individual")


@dataclass(frozen=True)
class Variances:
    """Of the random `terms`, between so many `groups` of the variable `group`. A linear model has
    the standard deviation of its `residual` too."""

    group: str
    groups: int
    terms: list[str]
    sd: list[float]
    correlation: list[list[float]]
    method: str
    residual: float | None = None


def settings(frame: Frame, family: str, terms: RandomTerms, variables: Any) -> tuple[Any, ...]:
    """The settings that the queries of `random_effects` share."""
    is_column = cells.find_column(variables, terms.group) is not None
    if not is_column and not cells.find_column(
        ["site", "client", frame.client or "site"], terms.group
    ):
        cells.spelled(variables, terms.group)
    return frame, family, terms.correlated, not is_column


def requests(*given: Any) -> list[Request]:
    return [query(*given) for query in (GroupCounts, LinearSums, Quadrature)]


class MixedModel:
    def __init__(self, fitter: Fitter, family: str, terms: RandomTerms) -> None:
        self._fitter, self._model, self._terms = fitter, fitter.model, terms
        self._settings = settings(fitter.model.frame, family, terms, fitter.model.cohort.variables)
        self._is_linear = family == "gaussian"
        self._names = list(map(fitter.model.name_of, fitter.model.design.random_columns))
        self._width = len(self._names)
        if self._width not in random_effects.NODES:
            raise InputError(f"A model has 1 to {max(random_effects.NODES)} random terms.")

    async def count(self) -> None:
        """Counts the groups, and finds the scale of the random columns."""
        model = self._model
        self._counts = await model.ask(GroupCounts(*self._settings), **vars(self._fitter.scaling))
        self._groups, rows = int(self._counts["groups"]), model.flow.analysed
        means, squares = self._counts["random"] / rows
        has_intercept = self._names[0] == "Intercept"
        centre = means * (has_intercept and self._terms.correlated)
        centre[0] = 0
        self._random = centre, np.sqrt(np.maximum(squares - centre**2, 1e-300))
        _check_groups(model, self._terms, self._groups, self._counts["signs"])
        if self._groups * (self._width if self._is_linear else 0) >= rows:
            raise NoEstimate(
                f"The groups of {self._terms.group} have too few rows each to tell their variance "
                "from that of the residuals. Leave the random terms out."
            )

    async def fit(self, beta: np.ndarray) -> tuple[Estimates, Variances]:
        """From the coefficients of a model without the random terms."""
        diagonal = np.equal(*random_effects.entries(self._width, self._terms.correlated))
        is_first = np.arange(len(diagonal)) == 0
        slopes = _SPREADS[:-1:2] if self._width > 1 else [0]
        pairs = itertools.product(_SPREADS[:: min(self._width, 2)], slopes)
        guesses = np.array([np.where(is_first, first, other) * diagonal for first, other in pairs])
        if self._is_linear:
            return await self._by_reml(beta, guesses)
        return await self._by_quadrature(beta, guesses)

    def _ask(self, query: type, beta: np.ndarray, thetas: np.ndarray) -> Any:
        fixed = self._fitter.scaling.centre, self._fitter.scaling.scale
        asked = {"fixed": fixed, "random": self._random, "beta": beta, "thetas": thetas}
        return self._model.ask(query(*self._settings), **asked)

    async def _by_reml(self, start: np.ndarray, guesses: np.ndarray) -> tuple[Estimates, Variances]:
        back, spare = self._fitter.to_original, self._model.flow.analysed - len(start)

        async def profiles(thetas: np.ndarray) -> list[dict[str, Any]]:
            products, determinants = await self._ask(LinearSums, start, thetas)
            return [_profile(*pair, spare) for pair in zip(products, determinants, strict=True)]

        async def evaluate(theta: np.ndarray) -> Point:
            steps = 1e-3 * np.maximum(np.abs(theta), 0.1 * np.abs(theta).max() + 1e-3)
            fits = await profiles(theta + _stencil(len(theta)) * steps)
            slope, bend = _differences(np.array([fit["value"] for fit in fits]), steps)
            variances = [np.log(np.diag(back @ fit["covariance"] @ back.T)) for fit in fits]
            more = fits[0] | {"slopes": _differences(np.array(variances), steps)[0]}
            return Point(fits[0]["value"], slope, -bend, np.abs(np.diag(bend)), 0.0, NO_MEAT, more)

        best = np.argmax([fit["value"] for fit in await profiles(guesses)])
        maximum = await newton.climb(evaluate, guesses[best], self._what)
        last, fit = maximum.point, (await profiles(maximum.beta[None]))[0]
        variances = self._variances(maximum.beta, math.sqrt(fit["scale"]), "REML")
        # Satterthwaite's degrees of freedom are 2 over the variance of a variance's logarithm.
        slopes = last.more["slopes"]
        unsure = np.sum(slopes * np.linalg.solve(last.information, slopes), axis=0) + 2 / spare
        value = fit["value"] + np.linalg.slogdet(back)[1]
        point = Point(value, last.score, last.information, last.diagonal, 0.0, NO_MEAT, {})
        beta, covariance = start + fit["beta"], back @ fit["covariance"] @ back.T
        steps = maximum.steps + 2
        return Estimates(
            back @ beta, covariance, 2 / unsure, "", fit["scale"], steps, beta, point
        ), variances

    async def _by_quadrature(
        self, start: np.ndarray, guesses: np.ndarray
    ) -> tuple[Estimates, Variances]:
        fixed, back = len(start), self._fitter.to_original

        async def evaluate(both: np.ndarray) -> Point:
            return (await self._ask(Quadrature, both[:fixed], both[None, fixed:]))[0]

        values = [point.value for point in await self._ask(Quadrature, start, guesses)]
        best = guesses[np.argmax(np.nan_to_num(values, nan=-np.inf))]
        maximum = await newton.climb(evaluate, np.append(start, best), self._what)
        nodes = random_effects.NODES[self._width]
        variances = self._variances(
            maximum.beta[fixed:], None, f"adaptive quadrature with {nodes} points"
        )
        try:
            covariance = newton.inverse(maximum.point.information)[:fixed, :fixed]
        except np.linalg.LinAlgError:
            raise NoEstimate(f"{self._what} cannot be estimated. Use fewer random terms.") from None
        # A term that is the same within each group is as good as measured once for each.
        between = self._counts["within"] < 1e-9 * self._model.flow.analysed
        df = np.where(np.isin(self._fitter.names, self._names), self._groups - 1, math.inf)
        df = np.where(between, max(self._groups - between.sum(), 1), df)
        beta = maximum.beta[:fixed]
        steps = maximum.steps + 1
        estimates = Estimates(
            back @ beta, back @ covariance @ back.T, df, "", 1.0, steps, beta, maximum.point
        )
        return estimates, variances

    @property
    def _what(self) -> str:
        return f"The variance between the groups of {self._terms.group}"

    def _variances(self, theta: np.ndarray, residual: float | None, method: str) -> Variances:
        lower = random_effects.factor(theta, self._width, self._terms.correlated)
        self._refuse_boundary(lower)
        centre, scale = self._random
        back = np.diag(1 / scale)
        back[0] -= centre / scale
        root = back @ lower * (residual or 1)
        sd = np.linalg.norm(root, axis=1)
        correlation = (root @ root.T / np.outer(sd, sd)).tolist()
        return Variances(
            self._terms.group, self._groups, self._names, sd.tolist(), correlation, method, residual
        )

    def _refuse_boundary(self, lower: np.ndarray) -> None:
        """An estimate of 0 says that the groups are too few or too small to show a variance, and
        not that they are alike."""
        group, sizes = self._terms.group, np.linalg.norm(lower, axis=1)
        if np.linalg.svd(lower, compute_uv=False).min() >= _BOUNDARY:
            return
        if sizes.min() < _BOUNDARY:
            name = self._names[sizes.argmin()]
            raise NoEstimate(
                f"The variance of {name} between the groups of {group} is at its boundary of 0: "
                "the data cannot tell it from none, which does not show that there is none. Leave "
                "that random term out, which gives the same estimates."
            )
        raise NoEstimate(
            "The correlation of the random terms is at its boundary of 1 or -1, so the data "
            f"cannot tell their variances apart. Write ({self._terms.terms} || {group}), or leave "
            "one out."
        )


def _check_groups(model: ModelFrame, terms: RandomTerms, groups: int, signs: np.ndarray) -> None:
    if groups < 3:
        raise NoEstimate(
            f"A variance needs at least 3 groups, and {terms.group} has fewer. Use "
            f"C({terms.group})."
        )
    is_local = (
        terms.nested
        or cells.find_column(_PEOPLE, terms.group)
        or terms.group.lower().endswith("id")
    )
    if not is_local and np.square(signs).sum() > 1.3 * groups:
        raise Refusal(
            f"Several sites have the same values of {terms.group!r}, and a random term's groups "
            "must each lie within one site. If they are different groups, write (... | "
            f"site:{terms.group}) or give {option('person', terms.group)}. If not, use "
            f"C({terms.group})."
        )


def _profile(products: np.ndarray, determinant: float, spare: float) -> dict[str, Any]:
    """The restricted log-likelihood, with the coefficients and the residuals' variance at their
    best."""
    try:
        inverse = newton.inverse(products[:-1, :-1])
    except np.linalg.LinAlgError:
        inverse = np.full_like(products[:-1, :-1], np.nan)
    beta = inverse @ products[:-1, -1]
    with np.errstate(all="ignore"):
        scale = (products[-1, -1] - beta @ products[:-1, -1]) / spare
        deviance = (
            determinant - np.linalg.slogdet(inverse)[1] + spare * (1 + np.log(2 * np.pi * scale))
        )
    return {
        "value": -deviance / 2,
        "beta": beta,
        "scale": float(scale),
        "covariance": inverse * scale,
    }


def _stencil(size: int) -> np.ndarray:
    """The middle, a step each way along each axis, and a step each way along each pair of axes."""
    axes = np.eye(size)
    directions = [*axes, *(first + second for first, second in itertools.combinations(axes, 2))]
    return np.array([np.zeros(size), *directions, *np.negative(directions)])


def _differences(values: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and second derivatives, from the values on a `_stencil`."""
    size, (ahead, behind) = len(steps), np.split(values[1:], 2)
    slope = ((ahead - behind)[:size].T / (2 * steps)).T
    if values.ndim > 1:
        return slope, np.zeros(0)
    bends = ahead + behind - 2 * values[0]
    second = np.diag(bends[:size])
    for (row, column), both in zip(
        itertools.combinations(range(size), 2), bends[size:], strict=True
    ):
        second[row, column] = second[column, row] = (both - bends[row] - bends[column]) / 2
    return slope, second / np.outer(steps, steps)
