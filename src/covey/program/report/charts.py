"""Charts and their axes as inline SVG, whose size does not grow with the rounds or the clients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.program.report.markup import Markup, counted, legend, number, tag

WIDTH, HEIGHT = 480, 230
LEFT, RIGHT, TOP, BOTTOM = 52.0, 462.0, 10.0, 190.0
Series = Sequence[tuple[int, float]]  # rounds and values
COSTS = ("clock/seconds", "clock/bytes")

_MOST_POINTS, _MOST_DOTS, _BINS = 200, 30, 30
_LARGEST = 1e300  # the arithmetic of an axis would overflow


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    def x(self, value: Any) -> Any:
        return LEFT + (RIGHT - LEFT) * self._share(value)

    def y(self, value: Any) -> Any:
        return BOTTOM + (TOP - BOTTOM) * self._share(value)

    def label(self, tick: float) -> str:
        """Short, but with the digits that tell it from its neighbours."""
        reach = abs(tick) if self.logarithmic else max(abs(self.low), abs(self.high))
        if tick and not 1e-3 <= reach < 1e12:
            return f"{tick:.6g}"
        for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if tick and reach >= unit * (1 if self.logarithmic else 10):
                return f"{tick / unit:.8g}{suffix}"
        return f"{tick:,.8g}"

    def _share(self, value: Any) -> Any:
        warp: Any = np.log if self.logarithmic else np.asarray
        return (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low))


def linear(low: float, high: float, *, whole: bool = False, exact: bool = False) -> Scale:
    """It ends on ticks unless `exact`. With `whole`, the ticks are whole numbers."""
    if high - low <= 1e-7 * max(abs(low), abs(high), 1e-200):
        margin = max(abs(low) / 10, 1.0 if whole else 1e-3)
        low, high = low - margin * (low != 0), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * m for m in (1, 2, 5, 10) if power * m >= (high - low) / 6)
    step = max(step, 1.0) if whole else step
    first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
    ticks = [place * step for place in range(first, last + 1)]
    if exact:
        return Scale(low, high, [tick for tick in ticks if low <= tick <= high])
    return Scale(ticks[0], ticks[-1], ticks)


def fitting(low: float, high: float, *, whole: bool = False) -> Scale:
    """Logarithmic where positive values span more than two orders of magnitude."""
    if not 0 < 100 * low < high:
        return linear(low, high, whole=whole)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 6))
    return Scale(10.0**first, 10.0**last, [10.0**power for power in powers], logarithmic=True)


def figure(
    title: str, x: Scale, y: Scale, x_name: str, marks: Any, *, key: Any = None, remark: str = ""
) -> Markup:
    frame = []
    for tick in y.ticks:
        at = float(y.y(tick))
        frame.append(tag("line", x1=LEFT, x2=RIGHT, y1=at, y2=at, class_="rule"))
        frame.append(tag("text", y.label(tick), x=LEFT - 7, y=at + 4, text_anchor="end"))
    for tick in x.ticks:
        at = float(x.x(tick))
        frame.append(tag("line", x1=at, x2=at, y1=BOTTOM, y2=BOTTOM + 4, class_="rule"))
        frame.append(tag("text", x.label(tick), x=at, y=BOTTOM + 17, text_anchor="middle"))
    x_name += " (log scale)" * x.logarithmic
    frame.append(tag("text", x_name, x=(LEFT + RIGHT) / 2, y=HEIGHT - 5, text_anchor="middle"))
    box = f"0 0 {WIDTH} {HEIGHT}"
    return tag(
        "figure",
        tag("figcaption", tag("b", title), " (log scale)" * y.logarithmic, key),
        tag("svg", frame, marks, viewBox=box, role="img", aria_label=title),
        tag("p", remark, class_="note") if remark else None,
    )


def points(across: Any, down: Any) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))


def curves(title: str, series: Mapping[str, Series], marked: int | None = None) -> Markup | None:
    """Values by round, with a line at the round `marked`. None if no value is finite."""
    points = {name: np.array(values, float).reshape(-1, 2) for name, values in series.items()}
    every = np.concatenate(list(points.values()))
    drawable = abs(every[:, 1]) < _LARGEST
    if not drawable.any():
        return None
    values = every[drawable, 1]
    x = linear(0, every[:, 0].max(), whole=True, exact=True)
    y = fitting(values.min(), values.max(), whole=bool((values % 1 == 0).all()))
    colours = {name: "c1" if name == "eval" else "c0" for name in series}
    marks = [_curve(points[name], x, y, colour) for name, colour in colours.items()]
    remarks = []
    if marked:
        at = float(x.x(marked))
        marks.append(tag("line", x1=at, x2=at, y1=TOP, y2=BOTTOM, class_="marked"))
        remarks.append(f"Dashed: round {marked:,}, whose weights were kept.")
    if max(map(len, points.values())) > _MOST_POINTS:
        remarks.append("Line: the mean of nearby rounds. Band: their range.")
    if not drawable.all():
        remarks.append(f"Left out as not finite: {counted(int((~drawable).sum()), 'value')}.")
    key = legend(colours.items()) if any(colours) else None
    return figure(title, x, y, "round", marks, key=key, remark=" ".join(remarks))


def _curve(points: np.ndarray, x: Scale, y: Scale, colour: str) -> Markup:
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


def bands(
    title: str, x_name: str, series: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> Markup | None:
    """For each name, the mean and the range of several runs, whose x and y are a row each."""
    drawn = {}
    for name, (across, values) in series.items():
        places = np.flatnonzero((abs(values) < _LARGEST).all(axis=0))
        places = places[:: -max(len(places) // _MOST_POINTS, 1)][::-1]
        drawn[name] = across[:, places].mean(axis=0), values[:, places]
    across, values = (np.concatenate([p[i].ravel() for p in drawn.values()]) for i in (0, 1))
    if not across.size:
        return None
    x = linear(0, across.max(), whole=x_name == "round", exact=True)
    y, marks = fitting(values.min(), values.max()), []
    colours = {name: f"c{index}" for index, name in enumerate(drawn)}
    for name, (across, values) in drawn.items():
        mean, low, high = (
            [f"{a:.1f},{b:.1f}" for a, b in zip(x.x(across), y.y(of(values, 0)), strict=True)]
            for of in (np.mean, np.min, np.max)
        )
        band = tag("polygon", points=" ".join(low + high[::-1]))
        line = tag("polyline", points=" ".join(mean + mean[-1:]), stroke_linecap="round")
        marks.append(tag("g", tag("title", name), band, line, class_=colours[name]))
    return figure(title, x, y, x_name, marks, key=legend(colours.items()) if any(colours) else None)


def histogram(title: str, x_name: str, values: Sequence[float], remark: str = "") -> Markup | None:
    """How many clients have each value. None if no value is finite."""
    found = np.array(values, float)
    found = found[abs(found) < _LARGEST]
    if not found.size:
        return None
    whole = bool((found % 1 == 0).all())
    x = fitting(found.min(), found.max(), whole=whole)
    if x.logarithmic:
        edges = np.geomspace(x.low, x.high, _BINS + 1)
    elif whole and x.high < 2**50:  # bins of equally many whole numbers, or some would stand out
        width = math.ceil((x.high - x.low + 1) / _BINS)
        edges = np.arange(x.low, x.high + width + 1, width) - 0.5
        x = Scale(edges[0], edges[-1], x.ticks)
    else:
        edges = np.linspace(x.low, x.high, _BINS + 1)
    counts = np.histogram(found.clip(edges[0], edges[-1]), edges)[0].tolist()
    y = linear(0, max(counts), whole=True)
    bars = []
    for count, start, stop in zip(counts, edges, edges[1:], strict=False):
        if count:
            tip = tag("title", f"{number(start)} to {number(stop)}: {counted(count, 'client')}")
            height = max(BOTTOM - float(y.y(count)), 1.5)  # one client in 100,000 still shows
            left, right = float(x.x(start)) + 0.5, float(x.x(stop)) - 0.5
            box = {"x": left, "y": BOTTOM - height, "width": right - left, "height": height}
            bars.append(tag("rect", tip, **box))
    return figure(title, x, y, x_name, tag("g", bars, class_="c0"), remark=remark)
