"""Agrees on the intervals in which clients add up their events.

A simulation has a moment for each time of an event. But such a time can identify a patient, so
under a policy time is cut at quantiles of the events, with enough people in each interval. One pass
counts the events by their order of magnitude, and a second in cells between round numbers, which
are then joined. A third finds where in each interval its events lie. A `grid` takes the place of
the cells.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from covey.core.checks import check_number
from covey.core.errors import InputError, Refusal, option
from covey.data import ClientData
from covey.frame import Cases, Frame, Learned, ModelFrame
from covey.queries import Query, Request, Rows, check_size, sum_by, together
from covey.stats.survival.intervals import Intervals

Grid = float | Sequence[float] | None  # a step, or the times
Marked = Literal["events", "any events", "censoring"]

MOST_TIMES = 20_000  # of a grid
_CELLS, _INTERVALS = 2000, 80  # about the most
_REACH = 3  # standard deviations from their mean, within which an interval's events lie in effect
_POWERS = itertools.product(range(-6, 19), (1, 1.5, 2, 3, 5, 7))
_MAGNITUDES = np.array([0, *(float(f"{digits}e{power}") for power, digits in _POWERS)])


def checked_grid(grid: Grid) -> float | tuple[float, ...] | None:
    if grid is None or not np.ndim(grid):
        return None if grid is None else check_number(option("grid"), grid)
    times = tuple(check_number(option("grid"), time, "[0, inf)") for time in grid)  # type: ignore[union-attr]
    if not 0 < len(times) <= MOST_TIMES or (np.diff(times) <= 0).any():
        raise InputError(f"{option('grid')} is a step, or up to {MOST_TIMES:,} rising times.")
    return times


def checked_times(at: float | Sequence[float] | None) -> tuple[float, ...]:
    times = () if at is None else np.atleast_1d(np.array(at, object))
    if len(times) > 100:
        raise InputError(f"{option('at')} has at most 100 times.")
    return tuple(sorted({float(check_number(option("at"), time)) for time in times}))


def any_event(cases: Cases) -> np.ndarray:
    return (cases.outcome > 0) | (False if cases.competing is None else cases.competing > 0)


def first_of_each_person(cases: Cases, chosen: np.ndarray, by_time: float = 1) -> np.ndarray:
    """Of the chosen rows, each person's earliest, or with a `by_time` of -1, their latest."""
    person = cases.rows.person
    if person is None:
        return chosen
    order = np.flatnonzero(chosen)[np.argsort(by_time * cases.time[chosen], kind="stable")]
    firsts = np.zeros(len(cases), bool)
    firsts[order[np.unique(person[order], return_index=True)[1]]] = True
    return firsts


def _marked(cases: Cases, which: str) -> np.ndarray:
    if which != "censoring":
        return cases.outcome > 0 if which == "events" else any_event(cases)
    everyone = np.ones(len(cases), bool)
    is_last = everyone if cases.entry is None else first_of_each_person(cases, everyone, -1)
    return is_last & ~any_event(cases)


@dataclass(frozen=True)
class SumOverPeople(Query):
    """A total that does not depend on which client has which person."""

    frame: Frame

    def is_additive(self, clients: ClientData) -> bool:
        return self.frame.can_pool(clients)


@dataclass(frozen=True)
class ExactTimes(Query):
    sends = "Its exact times, which a real site never sends"
    release = "values"
    frame: Frame

    def measure(self, rows: Rows, learned: Learned, which: str) -> np.ndarray:
        cases = self.frame.cases(rows, learned)
        return cases.time[_marked(cases, "censoring" if which == "censoring" else "any events")]


@dataclass(frozen=True)
class CellCounts(SumOverPeople):
    """For the cells up to each of the `edges`, in all rows or in each group: the rows that are
    marked, the people whose first mark that is, all events, and the rows at risk."""

    sends = "Counts of events and of rows at risk in intervals of time"
    most_asks = 6

    def measure(
        self, rows: Rows, learned: Learned, edges: np.ndarray, which: str, by_group: bool
    ) -> np.ndarray:
        cases = self.frame.cases(rows, learned)
        groups, size = len(cases.design.groups) if by_group else 1, len(edges) + 1
        check_size(groups, size, 4)
        start = np.maximum(cases.group, 0) * size if by_group else 0

        def counts(cell: np.ndarray, chosen: Any = slice(None)) -> np.ndarray:
            flat = np.bincount((start + cell)[chosen], minlength=groups * size)
            return flat.reshape(groups, size)

        def reaching(passed: np.ndarray) -> np.ndarray:
            return np.cumsum(counts(passed)[:, :0:-1], axis=1)[:, ::-1]

        cell, marked = np.searchsorted(edges, cases.time), _marked(cases, which)
        ends_here = marked if which == "censoring" else any_event(cases)
        is_at_edge = cases.time == np.append(edges, np.inf)[cell]
        at_risk = reaching(np.minimum(cell + (ends_here | is_at_edge), size - 1))
        if cases.entry is not None:
            before_entry = np.searchsorted(edges, cases.entry, "right")
            at_risk -= reaching(np.minimum(before_entry, cell + ~ends_here))
        people = marked if rows.policy.is_open else first_of_each_person(cases, marked)
        return np.array(
            [*(counts(cell, each)[:, :-1] for each in (marked, people, ends_here)), at_risk]
        )


@dataclass(frozen=True)
class EventMoments(SumOverPeople):
    """For each group's intervals, or the one list of all groups: where their events lie, as shares
    of the way from `lows` to `cuts`. An interval whose low is its cut is left out."""

    sends = "The mean and the spread of the events' times in each interval"

    def measure(
        self, rows: Rows, learned: Learned, lows: Any, cuts: Any, which: str
    ) -> tuple[Any, ...]:
        cases, sums = self.frame.cases(rows, learned), []
        marked = _marked(cases, which)
        for group, (low, cut) in enumerate(zip(lows, cuts, strict=True)):
            times = cases.time[marked & ((cases.group == group) | (len(cuts) == 1))]
            interval = np.searchsorted(cut, times)
            times, interval = times[interval < len(cut)], interval[interval < len(cut)]
            width = (cut - low)[interval]
            share = np.divide(
                times - low[interval], width, out=np.zeros(len(times)), where=width > 0
            )
            sums.append(sum_by(interval, np.array([share, share**2]).T, len(cut)))
        return tuple(sums)


def requests(frame: Frame) -> list[Request]:
    return [CellCounts(frame), EventMoments(frame)]


@dataclass(frozen=True)
class Opening:
    """The first pass: `CellCounts` by magnitude, and in a simulation the exact `times`."""

    which: Marked
    counts: np.ndarray
    times: np.ndarray | None

    def end(self, least: int) -> float:
        """A round time by which fewer than `least` rows are still at risk."""
        enough = np.flatnonzero(self.counts[3, 0] >= least)
        return float(_MAGNITUDES[min(enough.max(initial=0) + 1, len(_MAGNITUDES) - 1)])


async def opening(draft: ModelFrame, which: Marked, grid: Grid = None) -> Opening:
    """It can share the round of the census."""
    counts = draft.ask(CellCounts(draft.frame), edges=_MAGNITUDES, which=which, by_group=False)
    if not draft.policy.is_open or grid is not None:
        return Opening(which, await counts, None)
    return Opening(which, *await together(counts, draft.ask(ExactTimes(draft.frame), which=which)))


@dataclass(frozen=True)
class Timeline:
    """By group, or for all as one group, and by the cells up to its `edges`: see `CellCounts`.
    `later` events come after the end of a grid."""

    model: ModelFrame
    which: Marked
    edges: np.ndarray
    is_exact: bool
    on_grid: bool
    later: int
    marked: np.ndarray
    people: np.ndarray
    events: np.ndarray
    at_risk: np.ndarray

    @classmethod
    async def of(
        cls,
        model: ModelFrame,
        first: Opening,
        grid: Grid = None,
        *,
        by_group: bool = False,
        most_exact: float = math.inf,
        also: Sequence[float] = (),
    ) -> "Timeline":
        """It is exact if it may be, and has at most so many times. It has edges at the times
        `also`."""
        is_exact = first.times is not None and len(first.times) <= most_exact
        if is_exact:
            edges = np.asarray(first.times)
        elif grid is None:
            edges = np.union1d(_round_cells(first.counts[0, 0], model.policy.least), also)
        else:
            edges = _grid_cells(model, first.counts[1, 0], first.counts[0, 0], grid)
            edges = np.union1d(edges, [time for time in also if time < edges[-1]])
        asked = {"edges": edges, "which": first.which, "by_group": by_group}
        counts = await model.ask(CellCounts(model.frame), **asked)
        later = int(first.counts[0].sum() - counts[0].sum())
        return cls(model, first.which, edges, is_exact, grid is not None, later, *counts)

    def joined(self, group: int | None = None, at: Sequence[float] = ()) -> np.ndarray:
        """The last cell of each interval, for one group or all. Each has enough people, unless it
        must end `at` one of these times."""
        rows = slice(None) if group is None else [group]
        marked, people = self.marked[rows].sum(axis=0), self.people[rows].sum(axis=0)
        if self.is_exact:
            return np.flatnonzero(marked)
        usual = 0 if self.on_grid else marked.sum() / _INTERVALS
        sizes = np.minimum(usual, np.cumsum(marked[::-1])[::-1] / 3)  # smaller towards the end
        stops = np.searchsorted(self.edges, at, "right").tolist()
        return runs(marked, people, self.model.policy.least, sizes, stops)

    def survival_before(self, events: np.ndarray) -> np.ndarray:
        """Kaplan and Meier's estimate for these of its counts, just before each cell."""
        hazard = events.sum(axis=0) / np.maximum(self.at_risk.sum(axis=0), 1)
        return np.cumprod(np.append(1, 1 - hazard.clip(0, 1)))[:-1]

    def thinned(self, values: np.ndarray, at_zero: float) -> tuple[np.ndarray, np.ndarray]:
        """A function of time, as times and values to interpolate that may be told to the sites."""
        if self.is_exact:
            return self.edges, values
        cells = self.joined()
        cells = cells[self.edges[cells] > 0]
        return np.append(0, self.edges[cells]), np.append(at_zero, values[cells])

    async def intervals(self, at: Sequence[float] = ()) -> list[Intervals]:
        """Those of each group."""
        groups = range(len(self.marked))
        lasts = [self.joined(group, at) for group in groups]
        if self.is_exact:
            return [Intervals.at(self.edges[last]) for last in lasts]
        lows, cuts, counts, enough = [], [], [], []
        for group, last in zip(groups, lasts, strict=True):
            first = np.append(0, last + 1)[:-1]  # each interval's first cell
            if self.on_grid:  # the user's cells without events are part of none
                with_events = np.flatnonzero(self.marked[group])
                first = with_events[np.searchsorted(with_events, first)]
            lows.append(np.append(0, self.edges)[first])
            cuts.append(self.edges[last])
            counts.append(np.diff(np.cumsum(self.marked[group])[last], prepend=0))
            people = np.diff(np.cumsum(self.people[group])[last], prepend=0)
            enough.append(people >= self.model.policy.least)
        asked = tuple(
            np.where(ok, low, cut) for ok, low, cut in zip(enough, lows, cuts, strict=True)
        )
        query = EventMoments(self.model.frame)
        sums = await self.model.ask(query, lows=asked, cuts=tuple(cuts), which=self.which)
        return list(map(self._placed, lows, cuts, counts, enough, sums))

    def _placed(self, low: Any, cut: Any, count: Any, is_known: Any, sums: np.ndarray) -> Intervals:
        mean, square = sums.T / count
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        is_moment = is_known & (spread < 1e-5)
        reach = np.where(is_known & (not self.on_grid), _REACH * spread, 1)
        start, end = (low + (cut - low) * (mean + sign * reach).clip(0, 1) for sign in (-1, 1))
        middle = low + (cut - low) * np.where(is_known, mean, 0.5)
        moment = middle * (1 - 3e-11)  # just before it, whatever the rounding
        start, end = np.where(is_moment, moment, [start, end])
        return Intervals(cut, start, end, middle)


def runs(
    events: Any, people: Any, least: int, sizes: Any = 0, stops: Sequence[int] = ()
) -> np.ndarray:
    """Joins cells until each run has `least` people, and as many events as `sizes` has for its
    first cell. Gives each run's last cell with events. No run goes past one of the `stops`, and
    what is left before one joins the run before it, if there is one since the last stop."""
    sizes = np.broadcast_to(sizes, len(events))
    lasts: list[int] = []
    for start, stop in itertools.pairwise([0, *sorted(stops), len(events)]):
        cells = start + np.flatnonzero(events[start:stop])
        closed: list[int] = []
        so_far = people_so_far = 0
        for cell in cells.tolist():
            if not so_far:
                size = sizes[cell]
            so_far, people_so_far = so_far + events[cell], people_so_far + people[cell]
            if people_so_far >= least and so_far >= size:
                closed.append(cell)
                so_far = people_so_far = 0
        if so_far and closed and people_so_far < least:
            closed.pop()
        lasts += [*closed, cells[-1]] if so_far else closed
    return np.array(lasts, np.intp)


def round_step(least: float) -> float:
    """The first of 1, 2, 2.5, 5, 10 and so on that is at least this."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(
        power * digits for digits in (1, 2, 2.5, 5, 10) if power * digits >= least * (1 - 1e-12)
    )


def multiples(step: float, start: float, stop: float) -> list[float]:
    """Those above `start` and below `stop`. They are rounded, or 3 times 0.3 would fall short of
    0.9."""
    numbers = range(math.floor(start / step), math.ceil(stop / step) + 1)
    return [time for time in (float(f"{step * n:.12g}") for n in numbers) if start < time < stop]


def _round_cells(events: np.ndarray, least: int) -> np.ndarray:
    """Cells of about half the fewest events that an interval may have."""
    edges = [0.0]
    for cell in np.flatnonzero(events[1:]) + 1:
        start, stop = _MAGNITUDES[cell - 1 : cell + 1]
        count = min(events[cell] * 2.5 / least, 20 + _CELLS * events[cell] / events.sum())
        edges += [start, *multiples(round_step((stop - start) / max(count, 1)), start, stop), stop]
    return np.unique(edges)


def _grid_cells(
    model: ModelFrame, people: np.ndarray, events: np.ndarray, grid: Grid
) -> np.ndarray:
    """A step goes on as long as enough events follow, and one last cell has the rest."""
    if isinstance(grid, Sequence):
        edges = np.array(grid, float)
    else:
        step = float(grid)  # type: ignore[arg-type]
        enough = np.cumsum(people[::-1])[::-1] >= model.policy.least
        dense, end = (_MAGNITUDES[np.flatnonzero(each).max(initial=1)] for each in (enough, events))
        if dense / step > MOST_TIMES:
            raise InputError(
                f"{option('grid', grid)} makes over {MOST_TIMES:,} times. Use a longer step."
            )
        ends = [float(f"{step * math.ceil(time / step):.12g}") for time in (dense, end)]
        edges = np.unique([*multiples(step, 0, dense), *ends])
    if model.policy.withholds_model(len(edges), model.census["cases"].people):
        raise Refusal(
            f"Too many times in the grid: {len(edges):,} need {model.policy.min_rows} people for "
            f"each. Leave out {option('grid')}, or use a longer step."
        )
    return edges
