"""A `Likelihood` that is a sum over clients, and the queries by which it is maximised.

A model has a subclass of each query, whose one setting is its likelihood. It is fitted to centred
and scaled columns, so that the size of their values costs no digits.
"""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from covey.core.errors import Refusal
from covey.data import ClientData
from covey.frame import Cases, Frame, Learned
from covey.queries import Query, Rows
from covey.stats.regression import newton
from covey.stats.regression.newton import Point

# What robust errors take to be independent. Without any, the errors are the model's own.
Clusters = Literal["", "rows", "people", "clients"]

NO_MEAT = np.zeros((0, 0))
_SAMPLE = 10_000  # rows, from which a client's own fit is good enough for a start
_OWN_STEPS, _SMALL = 8, 100


@dataclass(frozen=True)
class Scaling:
    """Each column of the model is taken less its `centre`, and over its `scale`."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, means: np.ndarray, scale: np.ndarray, cases: Cases) -> "Scaling":
        """Only an intercept, or a baseline hazard, can make up for centring."""
        design = cases.design
        centre = means.copy() if design.has_intercept or design.frame.baseline else 0 * means
        centre[: design.has_intercept] = 0
        return cls(centre, scale)

    def to_original(self, has_intercept: bool) -> np.ndarray:
        """The matrix that turns coefficients of the scaled columns into those of the model's."""
        matrix = np.diag(1 / self.scale)
        matrix[:has_intercept] -= self.centre / self.scale
        return matrix


class Queries(NamedTuple):
    """A likelihood's own `Start`, `NewtonStep`, `OwnFit` and `SiteScores`."""

    start: Query
    step: Query
    own_fit: Query
    site_scores: Query


@dataclass(frozen=True)
class Likelihood(abc.ABC):
    """Its errors may be clustered `by_client` only if that is one of its settings."""

    frame: Frame
    by_client: bool

    is_quadratic: ClassVar[bool] = False

    @abc.abstractmethod
    def at(self, cases: Cases, scaling: Scaling, beta: np.ndarray, clusters: str = "") -> Point:
        """One client's part. It has the meat for these `clusters`."""

    @abc.abstractmethod
    def queries(self) -> Queries: ...

    def intercept(self, cases: Cases) -> float:
        """A rough one for a model without other terms."""
        return 0.0

    def dispersion(self, point: Point, spare_rows: float) -> float | None:
        """If it is estimated, the factor on the variances."""
        return None

    def meat(self, cases: Cases, scores: np.ndarray, clusters: str) -> np.ndarray:
        """The sum of the products of the clusters' scores, from a row of `scores` for each case."""
        if clusters == "clients":
            if not self.by_client:
                raise Refusal("The analysis does not cluster its errors by client.")
            scores = scores.sum(axis=0, keepdims=True)
        elif clusters == "people":
            scores = cases.rows.by_person(scores)
        elif cases.freq_weights is not None:  # a row of frequency f stands for f rows
            scores = scores / np.sqrt(cases.freq_weights)[:, None]
        return scores.T @ scores


@dataclass(frozen=True)
class Start(Query):
    """Each client fits a lightly penalised model `b` of its own. With the information `H` and the
    score `g` of its likelihood there, it sends `H` and `H b + g`. Their sums give a start that
    saves about two of Newton's steps."""

    sends = "The likelihood's first two derivatives near each site's own estimates"
    most_asks = 2
    likelihood: Any

    def is_additive(self, clients: ClientData) -> bool:
        """It is not, but the start is as good from several clients' rows together."""
        return not self.likelihood.frame.baseline and not self.likelihood.frame.uses_site(clients)

    def measure(self, rows: Rows, learned: Learned) -> tuple[np.ndarray, np.ndarray]:
        likelihood: Likelihood = self.likelihood
        cases = likelihood.frame.cases(rows, learned)
        width = len(cases.design.columns)
        if not len(cases) or not width:
            return np.zeros((width, width)), np.zeros(width)
        sample = cases.take(slice(None, None, -(-len(cases) // _SAMPLE)))
        matrix = sample.matrix()
        means, spread = matrix.mean(axis=0), matrix.std(axis=0)
        scaling = Scaling.of(means, np.where(spread > 1e-9 * np.abs(means), spread, 1), cases)
        beta = _penalised_fit(likelihood, sample, scaling)
        point = likelihood.at(cases, scaling, beta)
        to_scaled = np.linalg.inv(scaling.to_original(cases.design.has_intercept))
        target = point.information @ beta + point.score
        return to_scaled.T @ point.information @ to_scaled, to_scaled.T @ target


def _penalised_fit(likelihood: Likelihood, cases: Cases, scaling: Scaling) -> np.ndarray:
    prior = np.zeros(len(scaling.scale))
    prior[: cases.design.has_intercept] = likelihood.intercept(cases)
    beta, best, best_value = prior, prior, -np.inf
    penalty = float(cases.weight.mean())
    # A simulation's rounds cost little, so there a small client's own fit would save no time.
    is_useless = likelihood.is_quadratic or (cases.rows.policy.is_open and len(cases) < _SMALL)
    for _ in range(0 if is_useless else _OWN_STEPS):
        point = likelihood.at(cases, scaling, beta)
        value = point.value - penalty * np.sum((beta - prior) ** 2) / 2
        if not point.is_finite or value < best_value:
            beta = (beta + best) / 2
            continue
        best, best_value = beta, value
        information = point.information + penalty * np.eye(len(beta))
        step = np.linalg.solve(information, point.score - penalty * (beta - prior))
        beta = beta + step
        if step @ information @ step < 1e-2 * point.curvature:
            return beta
    return best


@dataclass(frozen=True)
class NewtonStep(Query):
    sends = "The likelihood and its first two derivatives, at each step of the fit"
    most_asks = newton.MOST_STEPS + 4
    likelihood: Any

    def is_additive(self, clients: ClientData) -> bool:
        frame = self.likelihood.frame
        return frame.can_pool(clients) and not (frame.baseline or self.likelihood.by_client)

    def measure(
        self,
        rows: Rows,
        learned: Learned,
        centre: np.ndarray,
        scale: np.ndarray,
        bread: np.ndarray | None = None,
        **at: Any,
    ) -> Point:
        """With the inverse of the whole information as the `bread`, it also gives what the
        clustered errors miss because the estimates were fitted to these same clients."""
        cases = self.likelihood.frame.cases(rows, learned)
        point: Point = self.likelihood.at(cases, Scaling(centre, scale), **at)
        if bread is not None and self.likelihood.by_client:
            point.more["missed"] = point.information @ bread @ point.information
        return point
