"""Charts as inline SVG, whose size does not grow with the rounds or the clients."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from covey.program.report import axes
from covey.program.report.markup import Markup, counted, legend, number, tag

Series = Sequence[tuple[int, float]]  # rounds and values

_MOST_POINTS, _MOST_DOTS, _BINS = 200, 30, 30
_LARGEST = 1e300  # the arithmetic of an axis would overflow


def curves(title: str, series: Mapping[str, Series], marked: int | None = None) -> Markup | None:
    """Values by round, with a line at the round `marked`. None if no value is finite."""
    points = {name: np.array(values, float).reshape(-1, 2) for name, values in series.items()}
    every = np.concatenate(list(points.values()))
    drawable = abs(every[:, 1]) < _LARGEST
    if not drawable.any():
        return None
    values = every[drawable, 1]
    x = axes.linear(0, every[:, 0].max(), whole=True, exact=True)
    y = axes.fitting(values.min(), values.max(), whole=bool((values % 1 == 0).all()))
    colours = {name: "c1" if name == "eval" else "c0" for name in series}
    marks = [_curve(points[name], x, y, colour) for name, colour in colours.items()]
    remarks = []
    if marked:
        at = float(x.x(marked))
        marks.append(tag("line", x1=at, x2=at, y1=axes.TOP, y2=axes.BOTTOM, class_="marked"))
        remarks.append(f"Dashed: round {marked:,}, whose weights were kept.")
    if max(map(len, points.values())) > _MOST_POINTS:
        remarks.append("Line: the mean of nearby rounds. Band: their range.")
    if not drawable.all():
        remarks.append(f"Left out as not finite: {counted(int((~drawable).sum()), 'value')}.")
    key = legend(colours.items()) if any(colours) else None
    return axes.figure(title, x, y, "round", marks, key=key, remark=" ".join(remarks))


def _curve(points: np.ndarray, x: axes.Scale, y: axes.Scale, colour: str) -> Markup:
    points = points[abs(points[:, 1]) < _LARGEST]
    groups = np.array_split(points, min(len(points), _MOST_POINTS)) if len(points) else []
    across = [x.x(group[:, 0].mean()) for group in groups]
    mean, low, high = (
        [f"{at:.1f},{y.y(of(group[:, 1])):.1f}" for at, group in zip(across, groups, strict=True)]
        for of in (np.mean, np.min, np.max)
    )
    marks = [tag("polyline", points=" ".join(mean))]
    if len(groups) < len(points):
        marks.insert(0, tag("polygon", points=" ".join(low + high[::-1])))
    for round_number, value in points.tolist() if len(points) <= _MOST_DOTS else ():
        tip = tag("title", f"round {round_number:,.0f}: {number(value)}")
        marks.append(tag("circle", tip, cx=float(x.x(round_number)), cy=float(y.y(value)), r=3))
    return tag("g", marks, class_=colour)


def histogram(title: str, x_name: str, values: Sequence[float], remark: str = "") -> Markup | None:
    """How many clients have each value. None if no value is finite."""
    found = np.array(values, float)
    found = found[abs(found) < _LARGEST]
    if not found.size:
        return None
    whole = bool((found % 1 == 0).all())
    x = axes.fitting(found.min(), found.max(), whole=whole)
    if x.logarithmic:
        edges = np.geomspace(x.low, x.high, _BINS + 1)
    elif whole and x.high < 2**50:  # bins of equally many whole numbers, or some would stand out
        width = math.ceil((x.high - x.low + 1) / _BINS)
        edges = np.arange(x.low, x.high + width + 1, width) - 0.5
        x = axes.Scale(edges[0], edges[-1], x.ticks)
    else:
        edges = np.linspace(x.low, x.high, _BINS + 1)
    counts = np.histogram(found.clip(edges[0], edges[-1]), edges)[0].tolist()
    y = axes.linear(0, max(counts), whole=True)
    bars = []
    for count, start, stop in zip(counts, edges, edges[1:], strict=False):
        if count:
            tip = tag("title", f"{number(start)} to {number(stop)}: {counted(count, 'client')}")
            height = max(axes.BOTTOM - float(y.y(count)), 1.5)  # one client in 100,000 still shows
            left, right = float(x.x(start)) + 0.5, float(x.x(stop)) - 0.5
            box = {"x": left, "y": axes.BOTTOM - height, "width": right - left, "height": height}
            bars.append(tag("rect", tip, **box))
    return axes.figure(title, x, y, x_name, tag("g", bars, class_="c0"), remark=remark)
