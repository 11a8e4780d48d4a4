"""Forest plots, and survival curves with their numbers at risk."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.program.report import charts
from covey.program.report.charts import LEFT, RIGHT, WIDTH, Scale
from covey.program.report.markup import Markup, note, tag
from covey.stats.results import Curves
from covey.stats.wording import count

_MOST_CURVES, _MOST_STEPS = 10, 400
_FARTHEST = 1000  # a ratio's axis ends here, and an arrow shows that an interval goes on


class Line(NamedTuple):
    """A line of a forest plot. `span` is an estimate with the ends of its interval."""

    label: str
    span: Sequence[float]
    text: str
    more: str = ""
    summary: bool = False


def forest(header: Sequence[str], lines: Sequence[Line], null: float, ratio: bool) -> Markup:
    """A table, so that its text keeps its size on any screen. `null` stands for no effect."""
    ends = [null, *(x for line in lines for x in line.span if math.isfinite(x))]
    scale = _ratios(min(ends), max(ends)) if ratio else charts.linear(min(ends), max(ends))

    def at(value: float) -> str:
        return f"{(scale.x(min(max(value, scale.low), scale.high)) - LEFT) / (RIGHT - LEFT):.1%}"

    def row(line: Line) -> Markup:
        marks = [tag("line", x1=at(null), x2=at(null), y1=0, y2="100%", class_="marked")]
        estimate, low, high = line.span
        if low <= high:  # an estimate may lack its interval
            marks.append(tag("line", x1=at(low), x2=at(high), y1="50%", y2="50%", class_="span"))
        if not math.isnan(estimate):
            shape = "M-8 0 0-6 8 0 0 6z" if line.summary else "M-4-4h8v8h-8z"
            shapes = [(estimate, shape)] * (scale.low <= estimate <= scale.high)
            shapes += [(low, "M-3 0 5-4v8z")] * (low < scale.low)
            shapes += [(high, "M3 0-5-4v8z")] * (high > scale.high)
            marks += [tag("svg", tag("path", d=d), x=at(x), y="50%") for x, d in shapes]
        plot = tag("svg", marks, class_="c1" if line.summary else "c0", aria_hidden="true")
        cells = tag("td", plot), tag("td", line.text), tag("td", line.more)
        return tag("tr", tag("th", tag("bdi", line.label)), *cells, class_="summary" * line.summary)

    ticks = scale.ticks if len(scale.ticks) < 7 or ratio else scale.ticks[::2]
    axis = [tag("text", scale.label(t), x=at(t), y=15, text_anchor="middle") for t in ticks]
    last = tag("tr", tag("th"), tag("td", tag("svg", axis)), tag("td"), tag("td"), class_="axis")
    head = tag("thead", tag("tr", [tag("th", name) for name in (header[0], "", *header[1:])]))
    return tag("table", head, tag("tbody", list(map(row, lines)), last), class_="forest")


def _ratios(low: float, high: float) -> Scale:
    """A logarithmic axis with a few round ticks, of which 1 is one."""
    low, high = max(low, 1 / _FARTHEST), min(high, _FARTHEST)
    if high < 3 * low:
        ticks = charts.linear(low, high).ticks
        step = (ticks[1] - ticks[0]) * (2 if len(ticks) > 5 else 1)
        ticks = [1 + step * n for n in range(-7, 8) if low - step < 1 + step * n < high + step]
        ticks = [tick for tick in ticks if tick > low / 2]
    else:
        wide, powers = high > 40 * low, range(-3, 4, 3 if high > 2e4 * low else 1)
        every = [m * 10.0**n for n in powers for m in ((1,) if wide else (1, 2, 5))]
        ticks = [tick for tick in every if low / 1.5 <= tick <= high * 1.5]
    return Scale(min(low, ticks[0]) / 1.001, max(high, ticks[-1]) * 1.001, ticks, logarithmic=True)


def survival(curves: Curves) -> Markup:
    groups, marks = dict(list(curves["groups"].items())[:_MOST_CURVES]), curves["marks"]
    x = Scale(0, max(marks[-1], *(own["end"] for own in groups.values())) or 1, marks)
    y, drawn, rows = charts.linear(0, 1), [], []
    by = f"{curves.label(curves['by'])}: " if "by" in curves else ""
    for place, (name, own) in enumerate(groups.items()):
        style, top = f"c{place} d{place % 4}", 34 + 38 * place
        line, low, high = (_steps(own, key, x, y) for key in ("survival", "low", "high"))
        band = tag("polygon", points=charts.points(*np.hstack([low, high[:, ::-1]])))
        if not math.isnan(own["events"]):
            marked = [band] * (len(groups) <= 3), tag("polyline", points=charts.points(*line))
            drawn.append(tag("g", *marked, class_=style))
        key = tag("polyline", points=f"{LEFT - 12},{top - 4} {LEFT + 16},{top - 4}", class_=style)
        rows += [key, tag("text", f"{by}{name}"[:45], x=LEFT + 24, y=top, class_="strong")]
        for mark, number in zip(marks, own["marked"], strict=True):
            at = float(x.x(mark))
            rows.append(tag("text", count(number), x=at, y=top + 17, text_anchor="middle"))
    heading = tag("text", "Number at risk", x=LEFT - 12, y=14, class_="strong")
    at_risk = tag("svg", heading, rows, viewBox=f"0 0 {WIDTH} {24 + 38 * len(groups)}")
    remark = "Shaded: 95% confidence intervals." * (len(groups) <= 3)
    if len(groups) < len(curves["groups"]):
        remark = f"Only the first {_MOST_CURVES} groups are drawn."
    title, time = "Share without the event", curves.label(curves["time"])
    plot = charts.figure(title, x, y, time, drawn)
    return tag("div", plot, at_risk, note(remark) if remark else None, class_="survival")


def _steps(curve: dict[str, Any], key: str, x: Scale, y: Scale) -> np.ndarray:
    """The corners of a step function. Steps that are too close to see are merged."""
    times, values = np.array([0, *curve["time"]]), np.nan_to_num([1, *curve[key]])
    pixels = np.ceil(times / x.high * _MOST_STEPS)
    last = np.append(np.diff(pixels) > 0, True)
    times, values = np.append(times[last], curve["end"]), values[last]
    return np.array([x.x(times.repeat(2)[1:-1]), y.y(values.repeat(2))])
