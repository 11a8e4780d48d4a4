"""The times at which clients add up their events: all that occur, or an agreed grid.

A time of death can identify a patient, so sites only ever use a grid. On it a time counts as the
next time of the grid, and follow-up ends at the last.
"""

import math
from collections.abc import Sequence

import numpy as np

from covey import Dataset, analytics
from covey.analytics.query import apply
from covey.core.checks import check_number
from covey.core.errors import InputError, Refusal, option
from covey.data.built_ins import MOST_NUMBERS, Measure, check_size
from covey.stats.cohort import Cohort
from covey.stats.design import Cases, Design
from covey.stats.questions import total

Grid = float | Sequence[float] | None  # a step, or the times

_MOST_TIMES, _USUAL_TIMES = 20_000, 100
_SPANS = 2 ** (np.arange(-80, 130) / 2)


def agree(cohort: Cohort, grid: Grid, width: int) -> tuple[np.ndarray, bool]:
    """The times, and whether they are a grid. Each time will take `width` numbers in each group."""
    if grid is None and not cohort.sites:
        design = cohort.design

        def own(dataset: Dataset) -> np.ndarray:
            return np.unique(design.cases(dataset).values["`time"])

        each = analytics.ask(cohort.clients, lambda d: apply("times", own, "float64[?]", d), list)
        times = np.unique(np.concatenate(each))
        cohort.sent["Its exact times, which a real site never sends"] = False
    elif grid is not None and np.ndim(grid):
        times = np.array([check_number(option("grid"), t, "[0, inf)") for t in grid])  # type: ignore[union-attr]
        if not 0 < len(times) <= _MOST_TIMES or (np.diff(times) <= 0).any():
            raise InputError(f"{option('grid')} is a step, or up to {_MOST_TIMES:,} rising times.")
    else:
        times = _steps(cohort, None if grid is None else check_number(option("grid"), grid))
    if len(times) * width * groups(cohort.design) > MOST_NUMBERS:
        raise InputError(f"{len(times):,} different times are too many. Give a {option('grid')}.")
    cohort.check_rows(len(times), "times in the grid")
    return times, grid is not None or bool(cohort.sites)


def round_step(least: float) -> float:
    """The first of 1, 2, 2.5, 5, 10 and so on that is at least this."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * m for m in (1, 2, 2.5, 5, 10) if power * m >= least)


def joined(cohort: Cohort, times: np.ndarray) -> np.ndarray:
    """The place to which each cell of `counts` moves, so that no sum is of too few rows.

    Neighbouring intervals are joined at their median, and events apart from censored rows. To round
    both up to one coarser grid would keep the censored at risk for too long.
    """
    found, least = cohort.ask(counts, times=times).cumsum(axis=1), cohort.least
    moves = np.empty_like(found)
    for stratum, kind in np.ndindex(len(found), 2):
        so_far, start, done = found[stratum, :, kind], 0, 0
        if 0 < so_far[-1] < least:
            raise Refusal(
                f"A stratum has fewer than {least} events or censored rows. Stratify by site, "
                "which needs no sums by time."
            )
        while start < len(times):
            end = int(np.searchsorted(so_far, done + least))
            if end == len(times) or so_far[-1] - so_far[end] < least:
                end = len(times) - 1
            moves[stratum, start : end + 1, kind] = np.searchsorted(
                so_far, (done + so_far[end]) / 2
            )
            start, done = end + 1, so_far[end]
    return moves


def groups(design: Design) -> int:
    return len(design.levels.get("`by") or design.levels.get("`strata") or [None])


def placed(cases: Cases, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's group, the place of its time, and whether it has its event there."""
    places = np.searchsorted(times, cases.values["`time"])
    group = cases.values.get("`by", cases.values.get("`strata", np.zeros(cases.size, np.intp)))
    event = (cases.values["`outcome"] > 0) & (places < len(times))
    return group, np.minimum(places, len(times) - 1), event


def checked(design: Design, times: Sequence[float], width: int) -> np.ndarray:
    """At a client: the times that the coordinator sent."""
    design.check_rows(len(times), "times in the grid")
    check_size(groups(design), len(times), width)
    return np.asarray(times, np.float64)


def _steps(cohort: Cohort, step: float | None) -> np.ndarray:
    later = np.cumsum(cohort.ask(_spans)[::-1])[::-1]
    end = _SPANS[np.flatnonzero(later >= max(cohort.least, 1))[-1]]
    step = step or round_step(end / min(cohort.design.rows // max(cohort.least, 1), _USUAL_TIMES))
    if end / step > _MOST_TIMES:
        raise InputError(
            f"{option('grid', step)} makes over {_MOST_TIMES:,} times. Use a longer step."
        )
    # Rounded, or the third step of 0.3 would fall short of 0.9.
    return np.array([float(f"{step * n:.12g}") for n in range(1, math.ceil(end / step) + 1)])


@total("spans", "Counts of times by their order of magnitude")
def _spans(design: Design) -> Measure:
    def measure(dataset: Dataset) -> np.ndarray:
        places = placed(design.cases(dataset), _SPANS)[1]
        return np.bincount(places, minlength=len(_SPANS)).astype(np.int64)

    return measure


@total("survival", "Counts of events and of censored rows in each interval of time")
def counts(design: Design, *, times: Sequence[float]) -> Measure:
    """By group and time: the events, and the censored rows."""
    grid, shape = checked(design, times, 2), (groups(design), len(times), 2)

    def measure(dataset: Dataset) -> np.ndarray:
        group, places, event = placed(design.cases(dataset), grid)
        cells = np.ravel_multi_index((group, places, (~event).astype(np.intp)), shape)
        return np.bincount(cells, minlength=math.prod(shape)).reshape(shape).astype(np.int64)

    return measure
