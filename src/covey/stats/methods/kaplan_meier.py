"""Kaplan and Meier's survival curves, with their medians, restricted means and the log-rank test.

The variance is Greenwood's. With weights that are not counts, or rows of one person that overlap,
it is the infinitesimal jackknife's, as in R's `survfit`, and the test is a robust score test.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from covey import frame as frames
from covey import report
from covey.frame import Cohort, Frame, ModelFrame
from covey.queries import Request, together
from covey.report import Block, Note, Table
from covey.report.wording import WITHHELD, count, interval, number
from covey.stats import outcomes
from covey.stats.base import Statistic, Weights, name_for
from covey.stats.regression.inference import Test, critical, quadratic_form
from covey.stats.survival import curves, timeline
from covey.stats.survival.curves import FollowUp, ratio
from covey.stats.survival.results import OverTime
from covey.stats.survival.timeline import Grid, Timeline
from covey.stats.survival.wording import drawn_curve, intervals_in_words, points_table


@dataclass(frozen=True)
class Moment:
    """The `survival` at a `time`, and the `restricted_mean` up to it, with their errors."""

    time: float
    survival: float
    se: float
    low: float
    high: float
    restricted_mean: float
    restricted_mean_se: float


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One group's curve as lists, to the `end` of its follow-up. `median` has its 95% interval too,
    and `marked` the numbers at risk at the result's marks."""

    rows: int
    events: float
    end: float
    median: list[float]
    time: list[float]
    at_risk: list[int]
    died: list[int]
    survival: list[float]
    se: list[float]
    low: list[float]
    high: list[float]
    marked: list[float]
    person_time: float | None = None
    at: list[Moment] | None = None


@dataclass(kw_only=True)
class Curves(OverTime):
    """`groups` has each curve. In pandas, a row for each point."""

    robust: bool | None = None
    marks: list[float]
    groups: dict[str, Curve]
    log_rank: Test | None = None
    median_follow_up: float | None = None
    grid: list[float] | None = None
    rounded: bool | None = None

    def subject(self) -> str:
        return self.of_groups("Survival")

    def body(self) -> list[Block | None]:

        blocks = [
            points_table(self.groups, "survival"),
            self._figure(),
            self._medians(),
            *self._moments(),
        ]
        return [*blocks, *map(Note, self._remarks())]

    def methods(self) -> list[str]:
        variance = "the infinitesimal jackknife's" if self.robust else "Greenwood's"
        weighted = f", weighted by {self.weights}" if self.weights else ""
        sentences = [
            f"Survival was estimated by Kaplan and Meier's method{weighted}, with {variance} "
            "variance and log-log confidence intervals."
        ]
        if self.log_rank:
            test = "a robust log-rank test" if self.robust else "the log-rank test"
            sentences.append(f"The groups of {self.label(str(self.by))} were compared by {test}.")
        if self.median_follow_up is not None:
            sentences.append("The median follow-up is the reverse Kaplan-Meier estimate.")
        return [*sentences, *intervals_in_words(self.grid, self.rounded), *super().methods()]

    def _figure(self) -> report.Survival:
        by = f"{self.label(self.by)}: " if self.by else ""
        drawn = [
            drawn_curve(by + name, curve, curve.survival) for name, curve in self.groups.items()
        ]
        return report.Survival(
            "Share without the event", drawn, time_label=self.label(self.time), marks=self.marks
        )

    def _medians(self) -> Table:
        rows, records = [], []
        for name, curve in self.groups.items():
            beyond = f"over {curve.end:.6g}" if self.min_rows > 1 else "not reached"
            median, low, high = (
                beyond if math.isnan(time) else f"{time:.6g}" for time in curve.median
            )
            text = WITHHELD if math.isnan(curve.events) else f"{median} ({low} to {high})"
            rows.append([name, count(curve.rows), count(curve.events), curve.person_time, text])
            sizes = {
                "group": name,
                "rows": curve.rows,
                "events": curve.events,
                "time_at_risk": curve.person_time,
            }
            records.append(sizes | dict(zip(("median", "low", "high"), curve.median, strict=True)))
        group, median = self.label(self.by or "group"), f"{self.label(self.time)}, median (95% CI)"
        return Table(
            [group, "rows", "events", "time at risk", median], rows, name="medians", records=records
        )

    def _moments(self) -> list[Block]:
        rows, records = [], []
        for name, curve in self.groups.items():
            for at in curve.at or ():
                reach = critical() * at.restricted_mean_se
                mean = interval(
                    at.restricted_mean, at.restricted_mean - reach, at.restricted_mean + reach
                )
                rows.append([name, at.time, interval(at.survival, at.low, at.high), mean])
                records.append({"group": name, **vars(at)})
        header = [
            self.label(self.by or "group"),
            self.label(self.time),
            "survival (95% CI)",
            "restricted mean (95% CI)",
        ]
        table = Table(header, rows, name="at-times", caption="At fixed times", records=records)
        return [table] if rows else []

    def _remarks(self) -> list[str]:
        sentences = [f"Event: {self.outcome}."]
        sentences += [f"Entry: {self.entry}."] if self.entry else []
        sentences += [f"Weights: {self.weights}."] if self.weights else []
        if self.median_follow_up is not None:
            sentences.append(f"Median follow-up: {number(self.median_follow_up)}.")
        remarks = [
            " ".join(sentences),
            *([f"Log-rank test: {self.log_rank}."] if self.log_rank else []),
        ]
        remarks += intervals_in_words(self.grid, self.rounded)
        if self.min_rows > 1:
            remarks.append(
                f"Each point of a curve rests on at least {self.min_rows} more events, so a median "
                f"may lie between two. {WITHHELD} is withheld: it rests on too little, or "
                "subtraction would give such a count."
            )
        return remarks


@dataclass(frozen=True)
class KaplanMeier(Statistic[Curves]):
    """The survival curve, or one for each value of `by`, with 95% intervals and the median.

    `event` is a column, or a comparison such as `status == 2`. A row is at risk after its `entry`.
    `at` has times for which to give the survival, and the restricted mean up to them. Sites add up
    their events in intervals, which `grid` may give as a step or a list of times.
    """

    method, text = "kaplan_meier", ("time", "event", "by", "entry")
    _: KW_ONLY
    time: str
    event: str
    by: str | None = None
    entry: str | None = None
    weights: Weights = None
    at: float | Sequence[float] = ()
    grid: Grid = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("grid", timeline.checked_grid(self.grid))
        self._set("at", timeline.checked_times(self.at))

    def uses(self) -> list[str]:
        return self.reading(self.time, self.event, self.by, self.entry)

    def in_words(self) -> str:
        by = f" by {self.by}, with the log-rank test" if self.by else ""
        weighted = f", weighted by {self.weights_in_words}" if self.weights else ""
        return f"Survival curves of {self.time} until {self.event}{by}{weighted}."

    def requests(self, cohort: Cohort) -> list[Request]:
        cohort = self.weighted(cohort)
        frame = self._frame(cohort)
        asked = [*frames.frame_requests(cohort, frame), *outcomes.requests(cohort, frame)]
        return [*self.weight_requests(), *asked, *curves.requests(frame)]

    async def run(self, cohort: Cohort) -> Curves:
        def first(draft: ModelFrame) -> Any:
            times = (
                timeline.opening(draft, "events", self.grid),
                timeline.opening(draft, "censoring"),
            )
            return together(outcomes.first(draft), *times)

        cohort = self.weighted(cohort)
        return await frames.analyse(cohort, self._frame(cohort), self._curves, first)

    def _frame(self, cohort: Cohort) -> Frame:
        roles: dict[str, Any] = {
            "time": self.time,
            "entry": self.entry,
            "weights": self.weight_column,
        }
        return Frame(outcome=self.event, groups=self.by, **roles).resolved(
            cohort.variables, cohort.client
        )

    async def _curves(self, model: ModelFrame, first: Any) -> Curves:
        codes, events, censoring = first
        at: Any = self.at
        outcome, follow_up, median_follow_up = await together(
            outcomes.settle(model, codes, binary=True),
            FollowUp.of(model, events, self.grid, at),
            _median_follow_up(model, censoring),
        )
        estimates = _Estimates(follow_up, at)
        robust = follow_up.needs_robust or bool(self.propensity)
        if robust and len(follow_up.times):
            await estimates.take_robust_errors()
        asked: dict[str, Any] = {
            "kind": "kaplan-meier",
            "time": self.time,
            "outcome": outcome.label,
            "by": self.by,
        }
        asked |= {"entry": self.entry, "weights": self.weights_in_words}
        time = model.design.roles["time"]
        return Curves(
            name=name_for(model.cohort, asked | {"at": at or None}, None, self.grid),
            **asked,
            robust=robust or None,
            marks=follow_up.marks,
            groups={name: estimates.curve(group) for group, name in enumerate(model.groups)},
            log_rank=None if follow_up.withheld.any() else estimates.log_rank(),
            median_follow_up=median_follow_up,
            grid=follow_up.grid,
            flow=model.flow,
            notes=model.notes,
            labels={self.time: model.label(time)} if model.label(time) != self.time else {},
        )


class _Estimates:
    """Arrays are by group and interval, and those for the times `at` by group and time."""

    def __init__(self, follow_up: FollowUp, at: Sequence[float]) -> None:
        self._follow_up, self._at = follow_up, at
        events, at_risk, exposure = map(follow_up.stacked, ("events", "at_risk", "exposure"))
        self._hazard, self._jump = ratio(events, at_risk).clip(0, 1), ratio(1, at_risk - events)
        self.survival = np.cumprod(1 - self._hazard, axis=1)
        self.variance = self.survival**2 * np.cumsum(self._hazard * self._jump, axis=1)
        self._areas = np.array([self._area_after(time) for time in at]).reshape(
            len(at), *events.shape
        )
        self._mean_variance = np.sum(self._areas**2 * self._hazard * self._jump, axis=2).T
        self._shares = ratio(exposure, exposure.sum(axis=0))
        self._pooled_hazard = ratio(events.sum(axis=0), exposure.sum(axis=0))
        self._excess = (events - self._shares * events.sum(axis=0)).sum(axis=1)
        everyone, died = exposure.sum(axis=0), events.sum(axis=0)
        ties = np.where(
            follow_up.intervals.are_moments, (everyone - died) / np.maximum(everyone - 1, 1), 1
        )
        weighted = self._shares * died * ties
        self._excess_variance = np.diag(weighted.sum(axis=1)) - weighted @ self._shares.T

    async def take_robust_errors(self) -> None:
        """The estimates are each curve, each group's excess of events, and each restricted mean."""
        follow_up, groups = self._follow_up, len(self.survival)
        own = np.eye(groups)[:, None, :]
        of_means = (self._areas * self._jump).transpose(1, 2, 0)
        jumps = np.concatenate(
            [self._jump[..., None], own - self._shares.T, _spread_out(of_means)], axis=2
        )
        drifts = jumps * self._hazard[..., None]
        drifts[..., 1 : 1 + groups] = jumps[..., 1 : 1 + groups] * self._pooled_hazard[:, None]
        asked: dict[str, Any] = {
            "intervals": tuple(follow_up.intervals),
            "jumps": jumps[:, None],
            "drifts": drifts,
        }
        running, final = await follow_up.model.ask(
            curves.Influence(follow_up.model.frame), **asked, running=1
        )
        self.variance = self.survival**2 * np.maximum(running[..., 0, 0], 0)
        self._excess_variance = final[:groups, :groups]
        self._mean_variance = np.diag(final)[groups:].reshape(groups, -1)

    def log_rank(self) -> Test | None:
        statistic, df = quadratic_form(self._excess, self._excess_variance)
        return (
            Test.chi_squared(statistic, df)
            if df and np.diag(self._excess_variance).max() > 1e-11
            else None
        )

    def curve(self, group: int) -> Curve:
        follow_up = self._follow_up
        points, stops = follow_up.points(group, self._at)
        survival, se = self.survival[group], np.sqrt(self.variance[group])
        se = np.where(survival > 0, se, np.nan)
        low, high = curves.log_log_interval(survival, se)
        is_withheld, counts = follow_up.withheld[group], follow_up.groups[group]
        return Curve(
            rows=int(follow_up.model.census["groups"].rows[group]),
            events=math.nan if is_withheld else int(counts["event_rows"].sum()),
            end=float(follow_up.end(group)),
            median=[math.nan] * 3 if is_withheld else self._median(group, low, high),
            **follow_up.counts_at(group, points),
            survival=survival[points].tolist(),
            se=se[points].tolist(),
            low=low[points].tolist(),
            high=high[points].tolist(),
            marked=follow_up.marked[group],
            person_time=float(counts["time"]),
            at=[self._moment(group, position, stop) for position, stop in enumerate(stops)] or None,
        )

    def _moment(self, group: int, position: int, stop: int | None) -> Moment:
        time = self._at[position]
        if stop is None:
            return Moment(time, *[math.nan] * 6)
        survival = np.append(1, self.survival[group])[stop]
        se = np.sqrt(np.append(0, self.variance[group])[stop])
        lost = -np.diff(self.survival[group], prepend=1) @ self._time_left(time)
        low, high = curves.log_log_interval(survival, se)
        mean_se = math.sqrt(self._mean_variance[group, position])
        return Moment(*map(float, (time, survival, se, low, high, time - lost, mean_se)))

    def _time_left(self, time: float) -> np.ndarray:
        """From each interval's events until this time, if they are before it."""
        intervals = self._follow_up.intervals
        return np.where(intervals.cuts <= time, time - intervals.means, 0)

    def _area_after(self, time: float) -> np.ndarray:
        """Under each curve, from each interval's events until this time."""
        widths = -np.diff(self._time_left(time), append=0)
        return np.cumsum((self.survival * widths)[:, ::-1], axis=1)[:, ::-1]

    def _median(self, group: int, low: np.ndarray, high: np.ndarray) -> list[float]:
        """Where the curve and its band cross a half. Within an interval that is not known, so the
        95% interval takes the whole of those in which they cross."""
        follow_up, survival = self._follow_up, self.survival[group]
        intervals, with_events = follow_up.intervals, np.flatnonzero(self._hazard[group] > 0)
        is_moment = intervals.are_moments
        ends = np.where(
            is_moment, frames.cells.without_rounding_errors(intervals.ends, 9), follow_up.times
        )
        ends = follow_up.times if follow_up.timeline.is_exact else ends
        starts = np.where(is_moment, ends, np.append(0, intervals.cuts[:-1]))

        def crossing(curve: np.ndarray, times: np.ndarray) -> float:
            below = with_events[curve[with_events] < 0.5 + 1e-12]
            is_level_at_a_half = len(below) > 1 and curve[below[0]] > 0.5 - 1e-12
            if is_level_at_a_half:  # the middle, as in R
                return float((ends[below[0]] + starts[below[1]]) / 2)
            return float(times[below[0]]) if len(below) else math.nan

        before = np.append(1, survival[:-1])
        share = ratio(before - 0.5, before - survival).clip(0, 1)
        inside = intervals.starts + (intervals.ends - intervals.starts) * share
        rounded = np.array([float(f"{time:.3g}") for time in inside]).clip(starts, ends)
        middle = np.where(is_moment, ends, rounded)
        return [
            crossing(survival, middle),
            crossing(np.nan_to_num(low), starts),
            crossing(high, ends),
        ]


def _spread_out(by_group: np.ndarray) -> np.ndarray:
    """Each group's own estimates, among those of all groups."""
    groups, intervals, estimates = by_group.shape
    spread = np.eye(groups)[:, None, :, None] * by_group[:, :, None, :]
    return spread.reshape(groups, intervals, groups * estimates)


async def _median_follow_up(model: ModelFrame, first: timeline.Opening) -> float | None:
    """By the curve in which censoring is the event. It needs enough people on either side."""
    if not first.counts[0].any():
        return None
    cells = await Timeline.of(model, first, most_exact=2**19)
    followed = np.cumprod(1 - ratio(cells.marked[0], cells.at_risk[0]).clip(0, 1))
    below = np.flatnonzero((followed < 0.5 + 1e-12) & (cells.marked[0] > 0))
    if not len(below):
        return None
    if model.policy.withholds_rank(
        cells.people[0, : below[0] + 1].sum(), cells.at_risk[0, below[0]]
    ):
        return None
    is_level = len(below) > 1 and followed[below[0]] > 0.5 - 1e-12
    return float(cells.edges[below[: 2 if is_level else 1]].mean())


kaplan_meier = KaplanMeier.function()
