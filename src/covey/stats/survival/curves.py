"""What survival curves and curves of cumulative incidence share: the counts in each interval, the
influence of each person on an estimate, and which points may be shown."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.frame import Cases, Frame, Learned, ModelFrame
from covey.queries import Count, Query, Request, Rows, check_size, sum_by, together
from covey.stats.regression.inference import critical
from covey.stats.survival import timeline as timelines
from covey.stats.survival.intervals import Exposure, Intervals, Position
from covey.stats.survival.timeline import Grid, Opening, SumOverPeople, Timeline

_MARKS = 6  # about so many times get numbers at risk
_TICKS = 5  # from one to the next, at which a group's follow-up may end


class _Followed:
    """A group's rows. In the interval of its own event, a row is at risk for all of it."""

    def __init__(self, cases: Cases, group: int, intervals: Intervals) -> None:
        self.cases = cases = cases.take(cases.group == group) if cases.design.grouping else cases
        self.exposure = exposure = Exposure(cases, intervals)
        self.ends = timelines.any_event(cases) & (exposure.interval < exposure.count)
        share = np.zeros(len(cases)) if exposure.exit.share is None else exposure.exit.share
        passed = np.where(self.ends, exposure.interval, exposure.exit.passed)
        self.share = np.where(self.ends, 1, share)
        self.exit = Position(passed, self.share)

    def at_risk(self, values: np.ndarray, exit_: Position | None = None) -> np.ndarray:
        count, entry = self.exposure.count, self.exposure.entry
        sums = (exit_ or self.exit).reaching(values, count)
        return sums if entry is None else sums - entry.reaching(values, count)

    def ending(self, chosen: np.ndarray, values: Any) -> np.ndarray:
        return sum_by(np.where(chosen, self.exposure.interval, -1), values, self.exposure.count)


@dataclass(frozen=True)
class AtRisk(SumOverPeople):
    sends = "For each group, its events and its time at risk in each interval"

    def measure(
        self, rows: Rows, learned: Learned, intervals: Any, ticks: np.ndarray
    ) -> tuple[Any, ...]:
        cases, intervals = self.frame.cases(rows, learned), Intervals(*intervals)
        check_size(len(cases.design.groups), len(intervals.cuts) + len(ticks), 8)
        groups = (_Followed(cases, group, intervals) for group in range(len(cases.design.groups)))
        return tuple(_of_group(followed, ticks) for followed in groups)


def _of_group(followed: _Followed, ticks: np.ndarray) -> dict[str, Any]:
    cases, exposure = followed.cases, followed.exposure
    weight, ones = cases.weight, np.ones(len(cases))
    entry = np.zeros(len(cases)) if cases.entry is None else cases.entry
    firsts = timelines.first_of_each_person(cases, exposure.event)
    begun = Position(followed.exit.passed, np.ceil(followed.share))
    is_followed = ((cases.time >= tick) & ((entry < tick) | (entry == 0)) for tick in ticks)
    return {
        "events": followed.ending(exposure.event, weight),
        "all_events": followed.ending(followed.ends, weight),
        "at_risk": followed.at_risk(weight),
        "exposure": exposure.at_risk(weight),
        "rows": np.round(followed.at_risk(ones, begun)).astype(np.int64),
        "event_rows": followed.ending(exposure.event, ones).astype(np.int64),
        "event_people": followed.ending(firsts, ones).astype(np.int64),
        "with_event": cases.rows.count_where(exposure.event),
        "recurrences": np.count_nonzero(exposure.event) - np.count_nonzero(firsts),
        "time": cases.duration.sum(),
        "at_ticks": Count.joined([cases.rows.count_where(chosen) for chosen in is_followed]),
    }


@dataclass(frozen=True)
class PersonTime(SumOverPeople):
    sends = "The time at risk, and the number of competing events"
    most_asks = 2

    def measure(self, rows: Rows, learned: Learned) -> dict[str, Any]:
        cases = self.frame.cases(rows, learned)
        competes = timelines.any_event(cases) & (cases.outcome == 0)
        return {"time": cases.duration.sum(), "competing": cases.rows.count_where(competes)}


@dataclass(frozen=True)
class LastTimes(Query):
    sends = timelines.ExactTimes.sends
    release = "by_key"
    frame: Frame

    def measure(self, rows: Rows, learned: Learned) -> dict[str, int]:
        cases = self.frame.cases(rows, learned)
        groups = np.unique(cases.group).tolist()
        return {f"{group} {float(cases.time[cases.group == group].max())}": 1 for group in groups}


@dataclass(frozen=True)
class Influence(SumOverPeople):
    """A person's influence on an estimate is a sum over intervals: a `jump` at an event or a
    competing one, less a `drift` while at risk. `jumps` is by group, kind of event, interval and
    estimate, and `drifts` by group, interval and estimate.

    For each group it gives the sums of the products of its people's influence up to each interval.
    That is for the first `running` estimates. For the others it gives those at the end, over all
    groups.
    """

    sends = "Sums of the squares of the people's influence on the curves, for their errors"

    def measure(
        self, rows: Rows, learned: Learned, intervals: Any, jumps: Any, drifts: Any, running: int
    ) -> tuple[np.ndarray, np.ndarray]:
        cases, intervals = self.frame.cases(rows, learned), Intervals(*intervals)
        person = np.arange(len(cases)) if cases.rows.person is None else cases.rows.person
        by_person, products = np.zeros((len(cases), drifts.shape[-1] - running)), []
        for group, (jump, drift) in enumerate(zip(jumps, drifts, strict=True)):
            followed = _Followed(cases, group, intervals)
            whose, weight = person[cases.group == group], followed.cases.weight[:, None]
            entry = followed.exposure.entry or Position(np.zeros(len(whose), np.intp), None)
            at_entry = weight * entry.accumulated(drift)
            at_exit = -weight * followed.exit.accumulated(drift)
            kind, interval = (~followed.exposure.event).astype(np.intp), followed.exposure.interval
            ends = followed.ends
            at_exit[ends] += weight[ends] * jump[kind[ends], interval[ends]]
            by_person += sum_by(whose, (at_entry + at_exit)[:, running:], len(cases))
            changes = np.block([[at_entry[:, :running], weight], [at_exit[:, :running], -weight]])
            when = np.concatenate([entry.passed, followed.exit.passed])
            products.append(_running_products(np.tile(whose, 2), when, changes, drift[:, :running]))
        return np.array(products), by_person.T @ by_person


def _running_products(person: Any, when: Any, changes: np.ndarray, drift: np.ndarray) -> np.ndarray:
    """Between their entries and exits, a person's influence is a constant less their weight at risk
    times the drift so far. `changes` has the changes of both, so the sums of their products follow
    from one pass over the changes, in place of one over the people for each interval."""
    order = np.lexsort((when, person))
    person, when, changes = person[order], when[order], changes[order]
    so_far = np.cumsum(changes, axis=0) - changes
    before = so_far - so_far[np.searchsorted(person, person)]
    after = before + changes
    gains = after[:, :, None] * after[:, None, :] - before[:, :, None] * before[:, None, :]
    products = np.cumsum(sum_by(when, gains, len(drift) + 1)[:-1], axis=0)
    identity = np.broadcast_to(np.eye(drift.shape[1]), (len(drift), drift.shape[1], drift.shape[1]))
    mix = np.concatenate([identity, -np.cumsum(drift, axis=0)[:, :, None]], axis=2)
    return mix @ products @ mix.swapaxes(1, 2)


def requests(frame: Frame) -> list[Request]:
    return [AtRisk(frame), PersonTime(frame), Influence(frame), *timelines.requests(frame)]


@dataclass(frozen=True)
class FollowUp:
    """The `groups`' answers to `AtRisk`, for these `intervals`. A curve has its points at their
    `times`. `ends` are those of each group's follow-up, and `marks` get numbers at risk."""

    model: ModelFrame
    timeline: Timeline
    intervals: Intervals
    times: np.ndarray
    groups: tuple[dict[str, Any], ...]
    ends: list[float]
    marks: list[float]
    marked: list[list[float]]

    @classmethod
    async def of(
        cls, model: ModelFrame, first: Opening, grid: Grid, at: Sequence[float]
    ) -> "FollowUp":
        most_exact = 2**19 / len(model.groups)
        timeline, ends = await together(
            Timeline.of(model, first, grid, most_exact=most_exact, also=at), _exact_ends(model)
        )
        (intervals,) = await timeline.intervals(at)
        last = max(ends) if ends else first.end(model.policy.least)
        last = min(last, timeline.edges[-1]) if isinstance(grid, Sequence) else last
        step = timelines.round_step((last or 1) / _MARKS / (1 if ends else 1.5))
        ticks = np.array(
            [0, *timelines.multiples(step / (1 if ends else _TICKS), 0, last * (1 + 1e-9))]
        )
        groups = await model.ask(AtRisk(model.frame), intervals=tuple(intervals), ticks=ticks)
        counts = Count.joined([group["at_ticks"] for group in groups])
        few = model.policy.few_people(counts.people)
        last_ticks = np.where(few | (counts.rows == 0), 0, ticks).max(axis=1)
        ends = [min(end, last) for end in ends] or last_ticks.tolist()
        marks = [
            at
            for at in range(0, len(ticks), 1 if model.policy.is_open else _TICKS)
            if ticks[at] <= max(ends)
        ]
        marked = [
            shown(row[marks], hidden[marks]) for row, hidden in zip(counts.rows, few, strict=True)
        ]
        times = times_of(timeline, intervals)
        note_later_events(timeline)
        return cls(model, timeline, intervals, times, groups, ends, ticks[marks].tolist(), marked)

    def stacked(self, name: str) -> np.ndarray:
        """One of the counts, by group and interval."""
        return np.array([group[name] for group in self.groups])

    @property
    def needs_robust(self) -> bool:
        """Whether the rows at risk are other than so many different people, as Greenwood
        assumes."""
        model = self.model
        overlap = model.has_repeats and (
            model.frame.entry is None or self.stacked("recurrences").any()
        )
        return bool(model.census["fractional_weights"] or overlap)

    @functools.cached_property
    def withheld(self) -> np.ndarray:
        """Which groups have too few events for a curve, or would give those away: other analyses
        show the events of all groups together."""
        events = Count.joined([group["with_event"] for group in self.groups])
        return self.model.policy.withholds_cells(events)

    def points(self, group: int, at: Sequence[float]) -> tuple[np.ndarray, list[int | None]]:
        """The intervals at whose ends the curve is shown: enough events lie between each two. And
        for each time `at`, how many intervals have passed, or None if that would break this
        rule."""
        events, people = self.groups[group]["event_rows"], self.groups[group]["event_people"]
        least, so_far = self.model.policy.least, np.append(0, np.cumsum(people))
        if self.withheld[group]:
            return np.zeros(0, np.intp), [None] * len(at)
        few_people = self.model.policy.few_people
        stops: list[int | None] = []
        shown_so_far, last_change = 0, -1
        for time in at:
            stop = int(np.searchsorted(self.intervals.cuts, time, "right"))
            since, after = so_far[stop] - shown_so_far, so_far[-1] - so_far[stop]
            if few_people(since) or few_people(after):
                # The last time without a change, beside the first with one, would date an event.
                stops[last_change + 1 :] = [None] * (len(stops) - last_change)
            elif time > self.end(group):
                stops.append(None)
            else:
                if since:
                    shown_so_far, last_change = so_far[stop], len(stops)
                stops.append(stop)
        shown_stops = [stop for stop in stops if stop]
        return timelines.runs(events, people if least > 1 else events, least, 0, shown_stops), stops

    @property
    def grid(self) -> list[float] | None:
        """The intervals' times, unless those are exact. Only one with enough events is named."""
        if self.timeline.is_exact:
            return None
        people = np.append(0, np.cumsum(self.timeline.people.sum(axis=0)))
        passed = np.searchsorted(self.timeline.edges, self.intervals.cuts, "right")
        in_each = np.diff(people[passed], prepend=0)
        return self.times[in_each >= self.model.policy.min_rows].tolist()

    def end(self, group: int) -> float:
        """The time at which a group's curve ends."""
        with_events = self.times[self.groups[group]["event_rows"] > 0]
        if self.withheld[group] or not len(with_events):
            return self.ends[group]
        return max(self.ends[group], float(with_events[-1]))

    def counts_at(self, group: int, points: np.ndarray) -> dict[str, list[Any]]:
        """The `time` of each point, who was `at_risk` before its events, and how many `died`."""
        events = self.groups[group]["event_rows"]
        with_events = np.flatnonzero(events)
        firsts = with_events[np.searchsorted(with_events, np.append(0, points + 1)[:-1])]
        return {
            "time": self.times[points].tolist(),
            "at_risk": self.groups[group]["rows"][firsts].tolist(),
            "died": np.diff(np.cumsum(events)[points], prepend=0).tolist(),
        }


async def _exact_ends(model: ModelFrame) -> list[float]:
    if not model.policy.is_open:
        return []
    ends = [0.0] * len(model.groups)
    for key in await model.ask(LastTimes(model.frame)):
        group, time = key.split()
        ends[int(group)] = max(ends[int(group)], float(time))
    return ends


def note_later_events(timeline: Timeline) -> None:
    if timeline.later:
        model = timeline.model
        events = "Some" if model.policy.few_people(timeline.later) else f"{timeline.later:,}"
        model.warn(
            f"{events} events after the grid's last time, where follow-up ends, are not counted."
        )


def times_of(timeline: Timeline, intervals: Intervals) -> np.ndarray:
    """What to show for each interval: the user's time, a moment's own, or else its cut or a round
    time just after its events."""
    if timeline.is_exact or timeline.on_grid:
        return intervals.cuts
    times = []
    for cut, start, end, _ in zip(*intervals, strict=True):
        step = timelines.round_step((end - start) / 10) if end > start else 0
        times.append(min(cut, float(f"{step * math.ceil(end / step) if step else end:.10g}")))
    return np.array(times)


def shown(values: Any, hidden: Any) -> list[Any]:
    """As a list, with NaN for those that are hidden. Counts stay whole numbers."""
    pairs = zip(np.asarray(values).tolist(), np.broadcast_to(hidden, np.shape(values)), strict=True)
    return [math.nan if is_hidden else value for value, is_hidden in pairs]


def log_log_interval(estimate: np.ndarray, se: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% interval of a probability, on the scale of log(-log(p)). One of 0 or 1 has none."""
    with np.errstate(all="ignore"):
        reach = np.exp(critical() * se / (estimate * np.log(estimate)))
        inside = (estimate > 0) & (estimate < 1)
        low, high = np.where(inside, [estimate ** (1 / reach), estimate**reach], np.nan)
    return low, high


def ratio(numerator: Any, denominator: Any) -> np.ndarray:
    """0 where the denominator is nothing but rounding."""
    shape = np.broadcast_shapes(np.shape(numerator), np.shape(denominator))
    is_zero = denominator <= 1e-11 * np.max(denominator, initial=0)
    return np.divide(numerator, denominator, out=np.zeros(shape), where=~is_zero)
