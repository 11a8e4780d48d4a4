"""Intervals of time, and each row's time at risk in them.

An interval has the events up to its cut. If they are all at one time, it is that moment, and the
results are exact. Otherwise a row is at risk for its real share of the interval, which is the
likelihood of a hazard that is constant there. To round times instead would keep censored rows at
risk for too long, and favour the arm with the shorter follow-up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.frame import Cases
from covey.queries import sum_by


class Intervals(NamedTuple):
    """The events of each lie after the cut before it, and in effect from its `start` to its `end`,
    around their `mean`."""

    cuts: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    means: np.ndarray

    @classmethod
    def at(cls, times: np.ndarray) -> "Intervals":
        """A moment for each of these times."""
        return cls(times, times, times, times)

    @property
    def are_moments(self) -> np.ndarray:
        return self.starts == self.ends

    def position(self, times: np.ndarray) -> "Position":
        """How far each time has come. A moment has passed at its own time."""
        if self.are_moments.all():
            return Position(np.searchsorted(self.ends, times, "right"), None)
        interval = np.searchsorted(self.cuts, times)
        start, end = (np.append(each, np.inf)[interval] for each in (self.starts, self.ends))
        with np.errstate(all="ignore"):
            share = np.where(times >= end, 1, ((times - start) / (end - start)).clip(0, 1))
        return Position(interval, np.nan_to_num(share))


class Position(NamedTuple):
    """For each row, how many intervals have `passed`, and what `share` of the next, if any."""

    passed: np.ndarray
    share: np.ndarray | None

    def reaching(self, values: np.ndarray, count: int) -> np.ndarray:
        """For each of `count` intervals, the sum of the rows' values times their share of it."""
        leaving = sum_by(self.passed, values, count + 1)
        sums = np.cumsum(leaving[::-1], axis=0)[::-1][1:]
        if self.share is not None:
            sums += sum_by(self.passed, (values.T * self.share).T, count + 1)[:-1]
        return sums

    def accumulated(self, steps: np.ndarray) -> np.ndarray:
        """For each row, the sum of the intervals' steps times its share of them."""
        nothing = np.zeros((1, *steps.shape[1:]))
        sums = np.concatenate([nothing, np.cumsum(steps, axis=0)])[self.passed]
        if self.share is not None:
            sums += (np.concatenate([steps, nothing])[self.passed].T * self.share).T
        return sums


@dataclass(frozen=True)
class Lingering:
    """In Fine and Gray's model, rows stay at risk after a competing event, as far as they would
    have stayed uncensored. Their weight is then a `row`'s factor times an `interval`'s."""

    row: np.ndarray
    interval: np.ndarray

    @classmethod
    def among(cls, cases: Cases, chosen: np.ndarray, intervals: Intervals) -> "Lingering":
        """For the `chosen` rows, by Kaplan and Meier's estimate of their own censoring. At one
        time, events come first."""
        is_censored = (cases.outcome == 0) & (cases.competing == 0)
        times, censored = np.unique(cases.time[chosen & is_censored], return_counts=True)
        staying = chosen.sum() - np.searchsorted(np.sort(cases.time[chosen]), times, "right")
        before = np.cumprod(np.append(1, staying / (staying + censored)))
        at_exit = np.maximum(before[np.searchsorted(times, cases.time)], 1e-12)
        return cls(
            chosen * cases.competing / at_exit, before[np.searchsorted(times, intervals.means)]
        )

    @classmethod
    def of(cls, cases: Cases, intervals: Intervals, times: Any, uncensored: Any) -> "Lingering":
        """`uncensored` is the chance of not being censored before each of these `times`."""
        if not len(times):
            return cls(np.zeros(len(cases)), np.zeros(len(intervals.cuts)))
        at_exit = np.maximum(np.interp(cases.time, times, uncensored), 1e-12)
        return cls(cases.competing / at_exit, np.interp(intervals.means, times, uncensored))


class Exposure:
    """Who is at risk when. `event` says which rows have theirs in some interval, and `interval` in
    which. Arrays have the rows, or the intervals, along their first axis."""

    def __init__(
        self, cases: Cases, intervals: Intervals, lingering: Sequence[Lingering] = ()
    ) -> None:
        self.count, self._lingering = len(intervals.cuts), lingering
        self.exit = intervals.position(cases.time)
        self.entry = None if cases.entry is None else intervals.position(cases.entry)
        self.interval = self.exit.passed
        if self.exit.share is None:  # a moment that has passed may be the row's own
            self.interval = self.interval - (
                cases.time <= np.append(-1, intervals.cuts)[self.interval]
            )
        self.event = (cases.outcome > 0) & (self.interval < self.count)
        self._event_intervals = self.interval[self.event]

    def at_risk(self, values: np.ndarray) -> np.ndarray:
        """For each interval, the sum of the values of those at risk."""
        sums = self.exit.reaching(values, self.count)
        if self.entry is not None:
            sums -= self.entry.reaching(values, self.count)
        for lingering in self._lingering:
            lingers = (values.T * lingering.row).T
            gone = lingers.sum(axis=0) - self.exit.reaching(lingers, self.count)
            sums += (gone.T * lingering.interval).T
        return sums

    def of_events(self, values: np.ndarray) -> np.ndarray:
        """For each interval, the sum of its events' values. `values` has only those of the
        events."""
        return sum_by(self._event_intervals, values, self.count)

    def accumulated(self, steps: np.ndarray) -> np.ndarray:
        """For each row, the sum of the steps of the intervals in which it is at risk."""
        sums = self.exit.accumulated(steps)
        if self.entry is not None:
            sums -= self.entry.accumulated(steps)
        for lingering in self._lingering:
            weighted = (steps.T * lingering.interval).T
            later = weighted.sum(axis=0) - self.exit.accumulated(weighted)
            sums += (later.T * lingering.row).T
        return sums
