"""Cox's partial likelihood (Cox, 1972), with Efron's (1977) or Breslow's ties.

With d events at one moment, Efron takes the l-th against the risk set less l/d of those events. A
stratum needs two passes: sums by interval, which give the hazards, and then sums over its rows.
Within a client both are local. Across clients each is a round.

The test of proportional hazards is the score test of R's `cox.zph` (Grambsch and Therneau, 1994).
It needs the same sums, with each interval's times a function of time, and times its square.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from covey.frame import Cases, Learned
from covey.queries import Query, Rows, check_size
from covey.stats.regression import by_site, likelihood, newton
from covey.stats.regression.likelihood import NO_MEAT, Likelihood, Queries, Scaling
from covey.stats.regression.newton import Point
from covey.stats.survival.intervals import Exposure, Intervals, Lingering

Function = tuple[np.ndarray, np.ndarray]  # of time, as times and the values to interpolate


class Hazards(NamedTuple):
    """What a stratum's rows need of its risk sets, by interval: the `hazard`, and the part of it
    that a row with its event there is `spared`. For robust errors, the mean of the columns
    `at_event`, and the mean times each of the other two. `factor` is on all of them."""

    hazard: np.ndarray
    spared: np.ndarray
    at_event: np.ndarray
    hazard_mean: np.ndarray
    spared_mean: np.ndarray
    factor: np.ndarray


class RiskSets:
    """What follows from a stratum's `Stratum.by_interval`."""

    def __init__(self, sums: np.ndarray, intervals: Intervals, efron: bool) -> None:
        self._intervals, (self._all, self._own) = intervals, sums[:, :, 1:]
        tied, self._weight = sums[0, :, 0].round().astype(np.intp), sums[1, :, 0]
        repeats = np.where(intervals.are_moments & efron, tied, np.minimum(tied, 1))
        at = np.repeat(np.arange(len(tied)), repeats)
        gone = (np.arange(len(at)) - (np.cumsum(repeats) - repeats)[at]) / repeats[at]
        weight, risk = self._weight[at] / repeats[at], self._all[at, 0] - gone * self._own[at, 0]
        self.value, self.events = -weight @ np.log(risk), self._weight.sum()

        def sums_of(power: int, exponent: int) -> np.ndarray:
            return np.bincount(at, weight * gone**power / risk**exponent, len(tied)).astype(float)

        self._steps = [sums_of(power, 1) for power in (0, 1)]
        self._bends = [sums_of(power, 2) for power in (0, 1, 2)]

    def factors(self, trend: Function | None) -> list[np.ndarray]:
        """1 for each interval, and if there is a `trend`, that and its square."""
        ones = np.ones(len(self._weight))
        if trend is None:
            return [ones]
        values = np.interp(self._intervals.means, *trend) if len(ones) else ones
        return [ones, values, values**2]

    def hazards(self, factor: np.ndarray, robust: bool) -> Hazards:
        means = [np.zeros((len(factor), 0))] * 3
        if robust:
            at_event = (
                self._mix(*self._steps) / np.where(self._weight > 0, self._weight, 1)[:, None]
            )
            means = [at_event, self._mix(*self._bends[:2]), self._mix(*self._bends[1:])]
        hazard, spared = (step * factor for step in self._steps)
        at_event, hazard_mean, spared_mean = (mean * factor[:, None] for mean in means)
        return Hazards(hazard, spared, at_event, hazard_mean, spared_mean, factor)

    def explained(self, factor: np.ndarray) -> np.ndarray:
        """The risk-set mean term of the information matrix."""
        of_all, of_own = self._mix(*self._bends[:2]), self._mix(*self._bends[1:])
        return (of_all.T * factor) @ self._all[:, 1:] - (of_own.T * factor) @ self._own[:, 1:]

    def _mix(self, of_all: np.ndarray, of_own: np.ndarray) -> np.ndarray:
        return of_all[:, None] * self._all[:, 1:] - of_own[:, None] * self._own[:, 1:]


class Stratum:
    """One client's rows of one stratum. `positions` are theirs among its cases."""

    def __init__(
        self, positions: Any, cases: Cases, x: np.ndarray, eta: np.ndarray, exposure: Exposure
    ) -> None:
        self.positions, self._x, self._exposure = positions, x, exposure
        self._risk, self._event = cases.weight * np.exp(eta), np.flatnonzero(exposure.event)
        self._weight, self._at = cases.weight[self._event], exposure.interval[self._event]
        self.value = self._weight @ eta[self._event]

    def by_interval(self) -> np.ndarray:
        """The number of events and their weight. Then the risks, and the risks times each column:
        of the rows at risk, and of the events."""
        exposure = self._exposure
        sums = np.empty((2, exposure.count, self._x.shape[1] + 2))
        sums[:, :, 0] = exposure.of_events(np.ones(len(self._at))), exposure.of_events(self._weight)
        for column, values in enumerate(itertools.chain([1.0], self._x.T), 1):
            risks = self._risk * values
            sums[:, :, column] = exposure.at_risk(risks), exposure.of_events(risks[self._event])
        return sums

    def derivatives(self, hazards: Hazards) -> tuple[np.ndarray, np.ndarray]:
        """The score, and the information before the risk-set mean term is taken from it."""
        residual, expected = self._residuals(hazards)
        weighted = self._x * np.sqrt(np.maximum(expected, 0))[:, None]
        return residual @ self._x, weighted.T @ weighted

    def scores(self, hazards: Hazards) -> np.ndarray:
        """Each row's score residual."""
        scores = self._x * self._residuals(hazards)[0][:, None]
        scores += self._risk[:, None] * self._exposure.accumulated(hazards.hazard_mean)
        scores[self._event] -= self._weight[:, None] * hazards.at_event[self._at]
        scores[self._event] -= self._risk[self._event, None] * hazards.spared_mean[self._at]
        return scores

    def _residuals(self, hazards: Hazards) -> tuple[np.ndarray, np.ndarray]:
        cumulative = self._exposure.accumulated(hazards.hazard)
        cumulative[self._event] -= hazards.spared[self._at]
        expected = self._risk * cumulative
        residual = -expected
        residual[self._event] += self._weight * hazards.factor[self._at]
        return residual, expected


@dataclass(frozen=True)
class PartialLikelihood(Likelihood):
    """With a baseline hazard for each of the frame's groups at each client. With competing events
    it is Fine and Gray's, and each stratum has its own distribution of censoring. If the frame
    describes a variable, so has each of its levels at each client."""

    efron: bool

    def queries(self) -> Queries:
        return Queries(CoxStart(self), CoxStep(self), CoxOwnFit(self), CoxSiteScores(self))

    def at(
        self,
        cases: Cases,
        scaling: Scaling,
        beta: np.ndarray,
        clusters: str = "",
        trend: Function | None = None,
    ) -> Point:
        strata, sets = [], []
        for stratum, intervals in self.strata(cases, scaling, beta):
            strata.append(stratum)
            sets.append(RiskSets(stratum.by_interval(), intervals, self.efron))
        hazards = [[each.hazards(f, bool(clusters)) for f in each.factors(trend)] for each in sets]
        return combined(self.row_sums(cases, strata, hazards, clusters), sets, trend)

    def strata(
        self,
        cases: Cases,
        scaling: Scaling,
        beta: np.ndarray,
        shared: Sequence[Any] | None = None,
        uncensored: Sequence[Function] = (),
    ) -> Iterator[tuple[Stratum, Intervals]]:
        """Each stratum with its intervals: those that all clients have `shared`, or else its
        own."""
        for group in range(len(cases.design.groups)):
            positions = (
                np.flatnonzero(cases.group == group) if cases.design.grouping else slice(None)
            )
            rows = cases.take(positions) if cases.design.grouping else cases
            x = rows.matrix(scaling.centre, scaling.scale)
            eta = x @ beta + (0 if rows.offset is None else rows.offset)
            if shared is None:
                intervals = Intervals.at(np.unique(rows.time[rows.outcome > 0]))
                eta -= eta.max(initial=-np.inf)
            else:
                intervals = Intervals(*shared[group])
            lingering = []
            if uncensored:
                lingering = [Lingering.of(rows, intervals, *uncensored[group])]
            elif rows.competing is not None:
                lingering = [
                    Lingering.among(rows, each, intervals) for each in _censored_alike(rows)
                ]
            yield Stratum(positions, rows, x, eta, Exposure(rows, intervals, lingering)), intervals

    def row_sums(
        self,
        cases: Cases,
        strata: Sequence[Stratum],
        hazards: Sequence[Sequence[Hazards]],
        clusters: str,
    ) -> dict[str, Any]:
        """The rows' own part of the likelihood. Each stratum has `hazards` for each factor, and the
        meat is that of the scores for the first two, side by side."""
        width, factors = len(cases.design.columns), len(hazards[0])
        score, products = np.zeros((factors, width)), np.zeros((factors, width, width))
        scores = np.zeros((len(cases), min(factors, 2), width if clusters else 0))
        for stratum, by_factor in zip(strata, hazards, strict=True):
            for position, each in enumerate(by_factor):
                derivatives = stratum.derivatives(each)
                score[position] += derivatives[0]
                products[position] += derivatives[1]
                if clusters and position < 2:
                    scores[stratum.positions, position] = stratum.scores(each)
        side_by_side = scores.reshape(len(cases), scores.shape[1] * scores.shape[2])
        meat = self.meat(cases, side_by_side, clusters) if clusters else NO_MEAT
        value = float(sum(stratum.value for stratum in strata))
        return {"value": value, "score": score, "products": products, "meat": meat}


def combined(rows: dict[str, Any], sets: Sequence[RiskSets], trend: Function | None) -> Point:
    """The point, from the sums over the rows and those by interval. With a `trend` it has, as
    `more`, what the test of proportional hazards needs."""
    explained = np.sum([[each.explained(f) for f in each.factors(trend)] for each in sets], axis=0)
    information, width = rows["products"] - explained, rows["score"].shape[1]
    more = (
        {}
        if trend is None
        else {"score": rows["score"], "information": information, "meat": rows["meat"]}
    )
    value = rows["value"] + sum(each.value for each in sets)
    events, meat = float(sum(each.events for each in sets)), rows["meat"][:width, :width]
    return Point(
        value, rows["score"][0], information[0], np.diag(rows["products"][0]), events, meat, more
    )


def uncensored_before(at_risk: np.ndarray, events: np.ndarray, rows: float) -> np.ndarray:
    """The chance of not being censored before each time: the share that is at risk then, over the
    chance of having had no event."""
    without_event = np.cumprod(np.append(1, 1 - events / np.maximum(at_risk, 1)))[:-1]
    return np.divide(
        at_risk, rows * without_event, out=np.zeros(len(events)), where=without_event > 0
    )


def _censored_alike(cases: Cases) -> Iterator[np.ndarray]:
    """The rows of each level of the variable that the frame describes, or else all rows."""
    codes = np.zeros(len(cases), np.intp)
    for variable in cases.design.described.values():
        if not cases.design.is_site(variable):
            codes = variable.categories(cases.rows.columns)[1]
    return (codes == code for code in np.unique(codes))


@dataclass(frozen=True)
class CensoringScore(Query):
    """For the score test of whether censoring depends on a model's terms, within each client."""

    sends = "Sums of the model's columns over the censored rows, and over those at risk then"
    likelihood: PartialLikelihood

    def measure(self, rows: Rows, learned: Learned, centre: Any, scale: Any) -> Point:
        cases = self.likelihood.frame.cases(rows, learned)
        censored = (cases.outcome == 0) & (cases.competing == 0)
        cases = replace(cases, outcome=censored.astype(float), competing=None, weights=None)
        return self.likelihood.at(cases, Scaling(centre, scale), np.zeros(len(centre)))


@dataclass(frozen=True)
class CoxStart(likelihood.Start):
    likelihood: PartialLikelihood


@dataclass(frozen=True)
class CoxStep(likelihood.NewtonStep):
    likelihood: PartialLikelihood


@dataclass(frozen=True)
class CoxOwnFit(by_site.OwnFit):
    likelihood: PartialLikelihood


@dataclass(frozen=True)
class CoxSiteScores(by_site.SiteScores):
    likelihood: PartialLikelihood


@dataclass(frozen=True)
class RiskSums(Query):
    """The first pass of a model whose strata span the clients."""

    sends = "Sums of the model's columns over those at risk in each interval of time, at each step"
    most_asks = newton.MOST_STEPS + 4
    likelihood: PartialLikelihood

    def measure(
        self, rows: Rows, learned: Learned, centre: Any, scale: Any, **at: Any
    ) -> tuple[Any, ...]:
        cases = self.likelihood.frame.cases(rows, learned)
        check_size(sum(len(intervals[0]) for intervals in at["shared"]), len(centre) + 2, 2)
        strata = self.likelihood.strata(cases, Scaling(centre, scale), **at)
        return tuple(stratum.by_interval() for stratum, _ in strata)


@dataclass(frozen=True)
class RowSums(Query):
    """Its second pass. With the inverse of the whole information as the `bread`, it also gives what
    `likelihood.NewtonStep` does, with the client's own part of the information at the common
    hazards."""

    sends = likelihood.NewtonStep.sends
    most_asks = newton.MOST_STEPS + 4
    likelihood: PartialLikelihood

    def measure(
        self,
        rows: Rows,
        learned: Learned,
        centre: Any,
        scale: Any,
        hazards: Any,
        clusters: str,
        **at: Any,
    ) -> dict[str, Any]:
        cases, bread = self.likelihood.frame.cases(rows, learned), at.pop("bread", None)
        strata = [
            stratum for stratum, _ in self.likelihood.strata(cases, Scaling(centre, scale), **at)
        ]
        hazards = [[Hazards(*each) for each in by_factor] for by_factor in hazards]
        sums = self.likelihood.row_sums(cases, strata, hazards, clusters)
        if bread is not None and self.likelihood.by_client:
            sums["missed"] = sums["products"][0] @ bread @ sums["products"][0]
        return sums
