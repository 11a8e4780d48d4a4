"""Kaplan and Meier's survival curves, with Greenwood's variance and the log-rank test."""

import math
from typing import Any

import numpy as np
from scipy import special

from covey.formats import PathLike
from covey.stats import events
from covey.stats import grid as grids
from covey.stats.cohort import Cohort
from covey.stats.results import Curves, Z
from covey.tabular import reading
from covey.tabular.options import Columns, Format, with_keywords

_MARKS = 6  # about so many times get numbers at risk


@with_keywords
def kaplan_meier(
    data: reading.Data,
    *,
    time: str,
    event: str,
    by: str | None = None,
    client: str | None = None,
    grid: grids.Grid = None,
    out: PathLike | None = None,
    form: Format,
    columns: Columns,
) -> Curves:
    """The survival curve, or one for each value of `by`, with 95% intervals and the median.

    `event` is a column, or a comparison such as `status == 2`. `grid` is a step or a list of times
    to count on. Sites need one, and choose one if none is given. `out` is a folder in which to
    store the result for a report.
    """
    roles = {"time": time, "outcome": event, "by": by}
    cohort = Cohort.read(data, client, form, columns, "1", roles)
    outcome = events.settle(cohort)
    cohort.settle()
    times, on_grid = grids.agree(cohort, grid, 2)
    counts = cohort.ask(grids.counts, times=times)
    died, at_risk = counts[..., 0], np.cumsum(counts.sum(axis=2)[:, ::-1], axis=1)[:, ::-1]
    marks, places = _marks(times[at_risk.sum(axis=0) >= max(cohort.least, 1)], on_grid)
    marked = np.pad(at_risk, ((0, 0), (0, 1)))[:, places].tolist()
    names, least = cohort.design.levels.get("`by", ["all"]), max(cohort.least, 1)
    found: dict[str, Any] = {"marks": marks, "groups": {}}
    for name, own, risk, numbers in zip(names, died, at_risk, marked, strict=True):
        shown = [math.nan if 0 < n < least else n for n in numbers]
        found["groups"][name] = _curve(times, own, risk, least) | {"marked": shown}
    few = any(math.isnan(group["events"]) for group in found["groups"].values())
    if not few and (test := _log_rank(died, at_risk)):
        found["log_rank"] = test
    if on_grid:
        found["grid"] = times.tolist()
    asked = {"kind": "kaplan-meier", "time": time, "outcome": outcome} | ({"by": by} if by else {})
    return Curves.of(asked, found | cohort.record(), out, grid)


def _marks(times: np.ndarray, on_grid: bool) -> tuple[list[float], np.ndarray]:
    """Round times from 0, and the places at which to count who is still at risk."""
    step = grids.round_step((times[-1] or 1) / _MARKS)
    marks = [float(f"{step * n:.12g}") for n in range(int(times[-1] / step) + 1)]
    if not on_grid:
        return marks, np.searchsorted(times, marks)
    if len(marks) < 3 or not np.isin(marks[1:], times).all():
        every = math.ceil(len(times) / _MARKS)
        marks = sorted({0.0, *times[every - 1 : -1 : every].tolist()})
    marks = [mark for mark in marks if mark < times[-1]] or [0.0]
    return marks, np.append(0, np.searchsorted(times, marks[1:], "right"))


@np.errstate(all="ignore")
def _curve(times: np.ndarray, died: np.ndarray, at_risk: np.ndarray, least: int) -> dict[str, Any]:
    """A point is shown once `least` events have happened since the one before."""
    found: dict[str, Any] = {"rows": int(at_risk[0]), "events": int(died.sum())}
    found["end"] = times[at_risk >= least][-1]
    some = died > 0
    times, died, at_risk = times[some], died[some], at_risk[some].astype(float)
    survival = np.cumprod(1 - died / at_risk)
    spread = np.sqrt(np.cumsum(died / (at_risk * (at_risk - died))))
    reach = np.exp(Z * spread / np.log(survival))  # on the scale of log(-log(survival))
    low, high = (np.where(survival > 0, survival**power, np.nan) for power in (1 / reach, reach))
    so_far, shown = np.cumsum(died), list(range(len(died) * (least == 1)))
    while (at := np.searchsorted(so_far, least + (so_far[shown[-1]] if shown else 0))) < len(died):
        shown.append(int(at))
    if 0 < found["events"] < least:
        found["events"] = math.nan
    elif least > 1 and shown:  # what follows rests on too few events
        found["end"] = times[shown[-1]]

    def median(curve: np.ndarray) -> float:
        below = np.flatnonzero((curve < 0.5 + 1e-12) & (times <= found["end"]) & bool(shown))
        if len(below) > 1 and curve[below[0]] > 0.5 - 1e-12:  # level at a half: the middle, as in R
            return times[below[:2]].mean()
        return times[below[0]] if len(below) else math.nan

    return found | {
        "median": [median(survival), median(np.nan_to_num(low)), median(high)],
        "time": times[shown].tolist(),
        "at_risk": at_risk[np.append(0, np.add(shown, 1))[:-1].astype(int)].astype(int).tolist(),
        "died": np.diff(so_far[shown], prepend=0).tolist(),
        "survival": survival[shown].tolist(),
        "se": (survival * spread)[shown].tolist(),
        "low": low[shown].tolist(),
        "high": high[shown].tolist(),
    }


def _log_rank(died: np.ndarray, at_risk: np.ndarray) -> dict[str, float] | None:
    some = died.any(axis=0)
    died, at_risk = died[:, some], at_risk[:, some].astype(float)
    all_died, everyone = died.sum(axis=0), at_risk.sum(axis=0)
    shares = at_risk / everyone
    excess = (died - shares * all_died).sum(axis=1)
    weighted = shares * (all_died * (everyone - all_died) / np.maximum(everyone - 1, 1))
    variance = np.diag(weighted.sum(axis=1)) - weighted @ shares.T
    sizes, directions = np.linalg.eigh(variance)
    kept = sizes > 1e-11 * max(sizes.max(), 1)
    if not kept.any():
        return None
    statistic, df = (
        float(np.sum((excess @ directions[:, kept]) ** 2 / sizes[kept])),
        int(kept.sum()),
    )
    return {"statistic": statistic, "df": df, "p": float(special.chdtrc(df, statistic))}
