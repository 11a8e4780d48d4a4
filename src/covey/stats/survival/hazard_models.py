"""Fits a model of hazards, with a baseline for each client or a common one, and tests whether its
hazards are proportional."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from covey.core.errors import InputError, Refusal
from covey.frame import ModelFrame
from covey.queries import MOST_NUMBERS, Request, together
from covey.stats.regression import newton
from covey.stats.regression.fitting import Estimates, Fitter
from covey.stats.regression.inference import Test, quadratic_form
from covey.stats.regression.likelihood import Clusters
from covey.stats.regression.newton import Point
from covey.stats.survival import partial_likelihood as partial
from covey.stats.survival import timeline as timelines
from covey.stats.survival.intervals import Intervals
from covey.stats.survival.partial_likelihood import Function, PartialLikelihood, RiskSets
from covey.stats.survival.timeline import Grid, Opening, Timeline

GLOBAL = "GLOBAL"

_MOST_EXACT = 100_000  # times, for the function of time in the test
_ROUGH = 1e-4  # the tolerance of a fit on intervals, which is itself approximate


def requests(likelihood: PartialLikelihood, stratify: bool) -> list[Request]:
    queries = [partial.CoxStep] if stratify else [partial.RiskSums, partial.RowSums]
    asked = [query(likelihood) for query in (partial.CoxStart, *queries)]
    return [*asked, *timelines.requests(likelihood.frame)]


class Stratified(Fitter):
    """Each client has its own baseline hazards, so the times stay with it, and the fit is exact."""

    likelihood: PartialLikelihood
    trend: Function | None = None
    timeline: Timeline

    async def begin(
        self, starts: list[np.ndarray], first: Opening, grid: Grid
    ) -> tuple[np.ndarray, Point]:
        """Like `first`, and it agrees on what it needs of the times."""
        timeline = Timeline.of(self.model, first, most_exact=_MOST_EXACT)
        self.timeline, begun = await together(timeline, self.first(starts))
        self._set_trend()
        return begun

    def evaluate(self, beta: np.ndarray, is_last: bool, **more: Any) -> Any:
        return super().evaluate(beta, is_last, **more, **({"trend": self.trend} if is_last else {}))

    def proportional_hazards(self, estimates: Estimates, robust: bool) -> dict[str, Test]:
        """For each product of the formula, and for all, the test of a trend in its coefficients."""
        more, width = estimates.point.more, len(self.names)
        score, (plain, crossed, squared) = more["score"], more["information"]
        adjustment = np.hstack([-crossed @ newton.inverse(plain), np.eye(width)])
        whole = more["meat"] if robust else np.block([[plain, crossed], [crossed, squared]])
        excess, variance = adjustment @ np.concatenate(score[:2]), adjustment @ whole @ adjustment.T
        tests = {}
        for name, columns in (self.model.products | {GLOBAL: list(range(width))}).items():
            statistic, rank = quadratic_form(excess[columns], variance[np.ix_(columns, columns)])
            is_informed = (
                rank and np.diag(variance)[columns].max() > 1e-9 * np.diag(plain)[columns].max()
            )
            tests[name] = (
                Test.chi_squared(statistic, rank) if is_informed else Test(math.nan, 0, math.nan)
            )
        return tests

    def _set_trend(self) -> None:
        """One less Kaplan and Meier's estimate for all rows, as in R."""
        self.trend = self.timeline.thinned(
            1 - self.timeline.survival_before(self.timeline.marked), 0
        )


class Pooled(Stratified):
    """The strata span the clients, who add up their risk sets in common intervals."""

    intervals: list[Intervals]

    async def begin(
        self, starts: list[np.ndarray], first: Opening, grid: Grid
    ) -> tuple[np.ndarray, Point]:
        model = self.model
        most_exact = MOST_NUMBERS / (4 * len(self.names) + 8) / len(model.groups)
        timeline = self.timeline = await Timeline.of(
            model, first, grid, by_group=True, most_exact=most_exact
        )
        if model.policy.few_people(timeline.people.sum(axis=1)).any():
            raise Refusal(
                f"A stratum has events of fewer than {model.policy.min_rows} people. Merge strata, "
                "or stratify by site too, which needs no sums by time."
            )
        if not timeline.marked.any():
            raise InputError("No event lies within the grid. Give later times.")
        self.intervals = await timeline.intervals()
        if not all(each.are_moments.all() for each in self.intervals):
            self.tolerance = _ROUGH
        self._set_trend()
        return await self.first(starts)

    async def evaluate(self, beta: np.ndarray, is_last: bool, **more: Any) -> Point:
        model, likelihood = self.model, self.likelihood
        at = vars(self.scaling) | {"beta": beta, "shared": tuple(map(tuple, self.intervals))}
        if model.frame.competing is not None and not model.frame.described:
            at["uncensored"] = tuple(map(self._uncensored, range(len(self.intervals))))
        sums = await model.ask(partial.RiskSums(likelihood), **at)
        trend, clusters = (self.trend, self.clusters) if is_last else (None, "")
        with np.errstate(all="ignore"):
            finite = [np.nan_to_num(each) for each in sums]
            sets = [
                RiskSets(*pair, likelihood.efron)
                for pair in zip(finite, self.intervals, strict=True)
            ]
            hazards = [
                [each.hazards(f, bool(clusters)) for f in each.factors(trend)] for each in sets
            ]
        arrays = [*sums, *(array for by_factor in hazards for each in by_factor for array in each)]
        if not all(np.isfinite(array).all() for array in arrays):
            return Point(math.nan, beta, np.outer(beta, beta), beta, 0.0, np.zeros((0, 0)), {})
        told = tuple(tuple(map(tuple, by_factor)) for by_factor in hazards)
        rows = await model.ask(
            partial.RowSums(likelihood), **at, **more, hazards=told, clusters=clusters
        )
        point = partial.combined(rows, sets, trend)
        return replace(point, more=point.more | {"missed": rows["missed"]}) if more else point

    def _uncensored(self, group: int) -> Function:
        timeline, rows = self.timeline, self.model.census["groups"].rows[group]
        values = partial.uncensored_before(timeline.at_risk[group], timeline.events[group], rows)
        times, values = timeline.thinned(values, 1)
        return times, np.minimum.accumulate(values)


def fitter(
    model: ModelFrame, likelihood: PartialLikelihood, clusters: Clusters, stratify: bool
) -> Stratified:
    return (Stratified if stratify else Pooled)(model, likelihood, clusters)
