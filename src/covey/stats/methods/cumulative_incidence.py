"""The cumulative incidence of a cause among competing ones (Aalen and Johansen, 1978). Its variance
is the infinitesimal jackknife's, as in R's `survfit`."""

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
from covey.report.wording import WITHHELD, count, interval
from covey.stats import outcomes
from covey.stats.base import Statistic, Weights, name_for
from covey.stats.survival import competing, curves, timeline
from covey.stats.survival.curves import FollowUp, ratio
from covey.stats.survival.results import OverTime
from covey.stats.survival.timeline import Grid
from covey.stats.survival.wording import drawn_curve, intervals_in_words, points_table


@dataclass(frozen=True)
class Moment:
    time: float
    incidence: float
    se: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One group's curve as lists, to the `end` of its follow-up. `marked` has the numbers at risk
    at the result's marks."""

    rows: int
    events: float
    end: float
    person_time: float
    time: list[float]
    at_risk: list[int]
    died: list[int]
    incidence: list[float]
    se: list[float]
    low: list[float]
    high: list[float]
    marked: list[float]
    at: list[Moment] | None = None


@dataclass(kw_only=True)
class Incidence(OverTime):
    """`groups` has each curve. In pandas, a row for each point."""

    competing_events: float
    marks: list[float]
    groups: dict[str, Curve]
    grid: list[float] | None = None

    def subject(self) -> str:
        return self.of_groups("Cumulative incidence")

    def body(self) -> list[Block | None]:

        remark = f"Event: {self.outcome}. Competing events: {count(self.competing_events)}."
        remark += f" Weights: {self.weights}." if self.weights else ""
        notes = map(Note, [remark, *intervals_in_words(self.grid, None)])
        return [
            points_table(self.groups, "incidence"),
            self._figure(),
            self._totals(),
            *self._moments(),
            *notes,
        ]

    def methods(self) -> list[str]:
        sentence = (
            "Cumulative incidence was estimated by Aalen and Johansen's method, with the other "
            "causes competing, the infinitesimal jackknife's variance and log-log confidence "
            "intervals."
        )
        return [sentence, *intervals_in_words(self.grid, None), *super().methods()]

    def _figure(self) -> report.Survival:
        by = f"{self.label(self.by)}: " if self.by else ""
        drawn = [
            drawn_curve(by + name, curve, curve.incidence) for name, curve in self.groups.items()
        ]
        time = self.label(self.time)
        return report.Survival(
            "Share with the event", drawn, time_label=time, marks=self.marks, incidence=True
        )

    def _totals(self) -> Table:
        rows = []
        for name, curve in self.groups.items():
            last = (
                interval(curve.incidence[-1], curve.low[-1], curve.high[-1]) if curve.time else "0"
            )
            shown = WITHHELD if math.isnan(curve.events) else last
            rows.append(
                [name, curve.rows, count(curve.events), curve.person_time, curve.end, shown]
            )
        header = [
            self.label(self.by or "group"),
            "rows",
            "events",
            "time at risk",
            "end",
            "incidence then (95% CI)",
        ]
        return Table(header, rows, name="totals")

    def _moments(self) -> list[Block]:
        moments = [(name, at) for name, curve in self.groups.items() for at in curve.at or ()]
        rows = [[name, at.time, interval(at.incidence, at.low, at.high)] for name, at in moments]
        header = [self.label(self.by or "group"), self.label(self.time), "incidence (95% CI)"]
        records = [{"group": name, **vars(at)} for name, at in moments]
        table = Table(header, rows, name="at-times", caption="At fixed times", records=records)
        return [table] if rows else []


@dataclass(frozen=True)
class CumulativeIncidence(Statistic[Incidence]):
    """The chance of having had one `cause` by each time, where other causes may come first.

    `event` is the column that has the cause, the value or values that stand for `censored` (by
    default 0), and competing causes. The other keywords are those of `kaplan_meier`.
    """

    method, text = "cumulative_incidence", ("time", "event", "by", "entry")
    _: KW_ONLY
    time: str
    event: str
    cause: competing.Code
    censored: competing.Codes = None
    by: str | None = None
    entry: str | None = None
    weights: Weights = None
    at: float | Sequence[float] = ()
    grid: Grid = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("cause", competing.checked_cause(self.cause, self.event))
        self._set("censored", competing.as_levels(self.censored))
        self._set("grid", timeline.checked_grid(self.grid))
        self._set("at", timeline.checked_times(self.at))

    def uses(self) -> list[str]:
        return self.reading(self.time, self.event, self.by, self.entry)

    def in_words(self) -> str:
        by = f", by {self.by}" if self.by else ""
        weighted = f", weighted by {self.weights_in_words}" if self.weights else ""
        return (
            f"The cumulative incidence over {self.time} of {self.event} being "
            f"{self.cause}{by}{weighted}."
        )

    def requests(self, cohort: Cohort) -> list[Request]:
        cohort = self.weighted(cohort)
        frame = self._frame(cohort)
        asked = [*frames.frame_requests(cohort, frame), *outcomes.requests(cohort, frame)]
        return [*self.weight_requests(), *asked, *curves.requests(frame)]

    async def run(self, cohort: Cohort) -> Incidence:
        def first(draft: ModelFrame) -> Any:
            times = timeline.opening(draft, "any events", self.grid)
            return together(outcomes.first(draft), times, draft.ask(curves.PersonTime(draft.frame)))

        cohort = self.weighted(cohort)
        return await frames.analyse(cohort, self._frame(cohort), self._curves, first)

    def _frame(self, cohort: Cohort) -> Frame:
        roles: dict[str, Any] = competing.roles(
            cohort, self.event, str(self.cause), competing.as_levels(self.censored)
        )
        frame = Frame(
            time=self.time, entry=self.entry, weights=self.weight_column, groups=self.by, **roles
        )  # type: ignore[arg-type]
        return frame.resolved(cohort.variables, cohort.client)

    async def _curves(self, model: ModelFrame, first: Any) -> Incidence:
        codes, events, totals = first
        at: Any = self.at
        others = totals["competing"]
        label, follow_up = await together(
            competing.label(model, codes, competing.as_levels(self.censored), int(others.rows)),
            FollowUp.of(model, events, self.grid, at),
        )
        incidence, se = await _estimates(follow_up)
        asked: dict[str, Any] = {
            "kind": "cumulative-incidence",
            "time": self.time,
            "outcome": label,
            "by": self.by,
        }
        asked |= {"entry": self.entry, "weights": self.weights_in_words}
        return Incidence(
            name=name_for(model.cohort, asked | {"at": at or None}, None, self.grid),
            **asked,
            competing_events=curves.shown([others.rows], model.policy.withholds(others))[0],
            marks=follow_up.marks,
            groups={
                name: _curve(follow_up, group, incidence[group], se[group], at)
                for group, name in enumerate(model.groups)
            },
            grid=follow_up.grid,
            flow=model.flow,
            notes=model.notes,
        )


async def _estimates(follow_up: FollowUp) -> tuple[np.ndarray, np.ndarray]:
    """By group and interval. A person's influence at a time is one running sum, less the incidence
    then times another."""
    events, all_events, at_risk = map(follow_up.stacked, ("events", "all_events", "at_risk"))
    of_cause, of_any = ratio(events, at_risk), ratio(all_events, at_risk).clip(0, 1)
    before = np.cumprod(np.pad(1 - of_any, ((0, 0), (1, 0)), constant_values=1), axis=1)[:, :-1]
    incidence = np.cumsum(before * of_cause, axis=1)
    direct, through_survival = ratio(before, at_risk), ratio(1, at_risk - all_events)
    competing_jump = np.stack([incidence * through_survival, through_survival], axis=2)
    own_part = np.stack([direct, np.zeros_like(direct)], axis=2)
    asked: dict[str, Any] = {
        "intervals": tuple(follow_up.intervals),
        "jumps": np.stack([competing_jump + own_part, competing_jump], axis=1),
        "drifts": competing_jump * of_any[..., None] + own_part * of_cause[..., None],
    }
    products, _ = await follow_up.model.ask(
        curves.Influence(follow_up.model.frame), **asked, running=2
    )
    variance = (
        products[..., 0, 0]
        - 2 * incidence * products[..., 0, 1]
        + incidence**2 * products[..., 1, 1]
    )
    return incidence, np.sqrt(np.maximum(variance, 0))


def _curve(follow_up: FollowUp, group: int, incidence: Any, se: Any, at: Sequence[float]) -> Curve:
    points, stops = follow_up.points(group, at)
    table = np.array([incidence, se, *curves.log_log_interval(incidence, se)])
    from_zero = np.column_stack([[0, 0, math.nan, math.nan], table])
    moments = [
        Moment(time, *([math.nan] * 4 if stop is None else from_zero[:, stop].tolist()))
        for time, stop in zip(at, stops, strict=True)
    ]
    counts = follow_up.groups[group]
    return Curve(
        rows=int(follow_up.model.census["groups"].rows[group]),
        events=math.nan if follow_up.withheld[group] else int(counts["event_rows"].sum()),
        end=float(follow_up.end(group)),
        person_time=float(counts["time"]),
        **follow_up.counts_at(group, points),
        **dict(zip(("incidence", "se", "low", "high"), table[:, points].tolist(), strict=True)),
        marked=follow_up.marked[group],
        at=moments or None,
    )


cumulative_incidence = CumulativeIncidence.function()
