"""How results show their curves, and what they say of their intervals of time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from covey.report import Curve, Table


def intervals_in_words(grid: Sequence[float] | None, rounded: bool | None) -> list[str]:
    """Nothing, if the times were exact. A stored result may have had them `rounded`."""
    if not grid:
        return []
    if rounded:
        return [f"Times were rounded up to a grid of {len(grid):,} times, up to {grid[-1]:g}."]
    return [
        f"Events were counted in {len(grid):,} intervals of time, up to {grid[-1]:g}, with each "
        "row's real time at risk in them. The results can differ a little from those for exact "
        "times."
    ]


def points_table(curves: Mapping[str, Any], estimate: str) -> Table:
    """For CSV and pandas: each point of each group's curve. `estimate` names the curves' field."""
    keys = ("time", "at_risk", "died", estimate, "se", "low", "high")
    names = [key.replace("died", "events") for key in keys]
    points = [
        {"group": name, **dict(zip(names, point, strict=True))}
        for name, curve in curves.items()
        for point in zip(*(getattr(curve, key) for key in keys), strict=True)
    ]
    return Table([], [], records=points, only="csv")


def drawn_curve(name: str, curve: Any, estimates: Sequence[float]) -> Curve:
    """A group's curve of survival or of incidence, for a figure."""
    return Curve(
        name,
        curve.time,
        estimates,
        end=curve.end,
        low=curve.low,
        high=curve.high,
        at_risk=curve.marked,
        withheld=math.isnan(curve.events),
    )
