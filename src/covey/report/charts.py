"""Draws charts, histograms and survival curves as SVG.

Colours are attributes, so that a drawing needs no style sheet. The page's may override them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.report import scales
from covey.report.figures import (
    Axis,
    Band,
    Chart,
    Curve,
    Histogram,
    Layer,
    Line,
    Points,
    Reference,
    Survival,
)
from covey.report.markup import Markup, join, tag
from covey.report.scales import Scale
from covey.report.wording import count, counted, number, short

WIDTH, HEIGHT = 480, 230
LEFT, RIGHT, TOP, BOTTOM = 52.0, 462.0, 10.0, 190.0
INK, SOFT, RULE, GREY = "#1d232b", "#5d6875", "#e2e6eb", "#a3adb8"

# The first seven are Okabe and Ito's colours, which stay apart for the colour-blind.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#e69f00", "#56b4e9"),
    *("#cc79a7", "#f0e442", "#6f52a8", "#8a5a2b", "#a6d854"),
)
_DASHES = (None, "7 3", "2 3", "9 3 2 3")  # for print in grey
_MOST_CURVES, _MOST_BANDS = 10, 3
_Y_LABEL_WIDTH, _AT_RISK_HEIGHT = 16, 38


@dataclass(frozen=True)
class Drawing:
    """SVG elements, their size, and what goes with them. `left` is the x of its left edge."""

    content: Markup
    width: float = WIDTH
    height: float = HEIGHT
    left: float = 0
    title: str = ""
    log_scale: bool = False
    legend: Sequence[tuple[str, int | None]] = field(default_factory=list)
    note: str = ""


@dataclass(frozen=True)
class _Frame:
    """The two axes of a plot."""

    x: Scale
    y: Scale

    def across(self, value: Any) -> Any:
        return LEFT + (RIGHT - LEFT) * self.x.share(value)

    def down(self, value: Any) -> Any:
        return BOTTOM + (TOP - BOTTOM) * self.y.share(value)

    def axes(self, x_label: str, y_label: str = "") -> list[Markup]:
        parts = []
        for tick in self.y.ticks:
            y = float(self.down(tick))
            parts.append(tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y, class_="rule", stroke=RULE))
            parts.append(tag("text", self.y.label(tick), x=LEFT - 7, y=y + 4, text_anchor="end"))
        for tick in self.x.ticks:
            x = float(self.across(tick))
            parts.append(
                tag("line", x1=x, x2=x, y1=BOTTOM, y2=BOTTOM + 4, class_="rule", stroke=RULE)
            )
            parts.append(centred(self.x.label(tick), x, BOTTOM + 17))
        if self.x.logarithmic:
            x_label += " (log scale)"
        parts.append(centred(x_label, (LEFT + RIGHT) / 2, HEIGHT - 5))
        if y_label:
            parts.append(centred(y_label, -(TOP + BOTTOM) / 2, -2, transform="rotate(-90)"))
        return parts

    def path(self, x: np.ndarray, y: np.ndarray, steps: bool) -> list[str]:
        """The corners of a line. Steps that are too close to see are merged."""
        across, down = self.across(x), self.down(y)
        if steps and len(across) > 1:
            visible = np.append(np.diff(np.ceil(across)) > 0, True)
            visible[0] = True
            across, down = across[visible].repeat(2)[1:], down[visible].repeat(2)[:-1]
        return [f"{a:.1f},{b:.1f}" for a, b in zip(across, down, strict=True)]


def colour_of(index: int | None) -> str:
    return GREY if index is None else _COLOURS[index % len(_COLOURS)]


def centred(text: str, x: Any, y: Any, **attributes: Any) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor="middle", **attributes)


def strong(text: str, x: Any, y: Any, **attributes: Any) -> Markup:
    return tag("text", text, x=x, y=y, class_="strong", fill=INK, **attributes)


def dashed(x1: Any, y1: Any, x2: Any, y2: Any) -> Markup:
    ends = {"x1": x1, "y1": y1, "x2": x2, "y2": y2}
    return tag("line", **ends, class_="marked", stroke=SOFT, stroke_dasharray="4 3")


def chart(figure: Chart) -> Drawing | None:
    """None if no value can be drawn."""
    data = [layer for layer in figure.layers if not isinstance(layer, Reference)]
    references = [layer for layer in figure.layers if isinstance(layer, Reference)]
    columns = [_columns(layer, figure) for layer in data]
    if not any(each.size for each in columns):
        return None
    xs = [each[0] for each in columns] + [[r.x] for r in references if r.x is not None]
    ys = [each[1:].ravel() for each in columns] + [[r.y] for r in references if r.y is not None]
    if any(reference.diagonal for reference in references):
        xs = ys = xs + ys
    frame = _Frame(_scale(figure.x, np.concatenate(xs)), _scale(figure.y, np.concatenate(ys)))
    colours: dict[str, int | None] = {}
    for layer in data:
        colours.setdefault(layer.name, len(colours) if layer.colour is None else layer.colour)
    marks = [_layer(layer, figure, frame, colours) for layer in figure.layers]
    margin = _Y_LABEL_WIDTH if figure.y.label else 0
    return Drawing(
        join(frame.axes(figure.x.label, figure.y.label), marks),
        width=WIDTH + margin,
        left=-margin,
        title=figure.title,
        log_scale=frame.y.logarithmic,
        legend=[(name, colour) for name, colour in colours.items() if name],
        note=figure.note,
    )


def _columns(layer: Line | Band | Points, figure: Chart) -> np.ndarray:
    """A row of x, and one of each kind of y, where all of them can be drawn."""
    if isinstance(layer, Band):
        heights = [layer.low, layer.high]
    elif isinstance(layer, Points) and layer.low is not None and layer.high is not None:
        heights = [layer.y, layer.low, layer.high]
    else:
        heights = [layer.y]
    columns = np.array([layer.x, *heights], float)
    usable = scales.drawable(columns)
    if figure.x.scale == "log":
        usable[0] &= columns[0] > 0
    if figure.y.scale == "log":
        usable[1:] &= columns[1:] > 0
    if isinstance(layer, Points):  # a point that lacks its interval is still drawn
        columns[2:] = np.where(usable[2:].all(axis=0), columns[2:], columns[1])
        usable = usable[:2]
    return columns[:, usable.all(axis=0)]


def _scale(axis: Axis, values: np.ndarray) -> Scale:
    low = float(values.min() if axis.low is None else axis.low)
    high = max(low, float(values.max() if axis.high is None else axis.high))
    if axis.scale == "log" and low > 0:
        scale = scales.logarithmic(low, high)
    elif axis.scale == "auto":
        scale = scales.fitting(low, high, whole=axis.whole)
    else:
        scale = scales.linear(low, high, whole=axis.whole)
    return scale.between(axis.low, axis.high)


def _layer(
    layer: Layer, figure: Chart, frame: _Frame, colours: dict[str, int | None]
) -> Markup | None:
    if isinstance(layer, Reference):
        return _reference(layer, frame)
    x, *heights = _columns(layer, figure)
    if not x.size:
        return None
    colour = colour_of(colours[layer.name] if layer.colour is None else layer.colour)
    tip = tag("title", layer.name) if layer.name else None
    if isinstance(layer, Line):
        return tag("g", tip, _line(frame.path(x, heights[0], layer.steps), colour))
    if isinstance(layer, Band):
        low, high = (frame.path(x, ends, layer.steps) for ends in heights)
        return _band(low, high, colour)
    marks = []
    for at, value, *ends in zip(x, *heights, strict=True):
        across = float(frame.across(at))
        if ends:
            y1, y2 = frame.down(ends).tolist()
            marks.append(
                tag("line", x1=across, x2=across, y1=y1, y2=y2, stroke=colour, stroke_width=2)
            )
        tip = tag("title", f"{figure.x.label} {number(at)}: {number(value, padded=True)}".strip())
        marks.append(tag("circle", tip, cx=across, cy=float(frame.down(value)), r=3))
    return tag("g", marks, fill=colour)


def _reference(line: Reference, frame: _Frame) -> Markup:
    marks = []
    if line.x is not None:
        x = float(frame.across(line.x))
        marks.append(dashed(x, TOP, x, BOTTOM))
    if line.y is not None:
        y = float(frame.down(line.y))
        marks.append(dashed(LEFT, y, RIGHT, y))
    if line.diagonal:
        ends = [max(frame.x.low, frame.y.low), min(frame.x.high, frame.y.high)]
        (x1, x2), (y1, y2) = frame.across(ends).tolist(), frame.down(ends).tolist()
        marks.append(dashed(x1, y1, x2, y2))
    return join(marks)


def _line(corners: list[str], colour: str, dashes: str | None = None) -> Markup:
    return tag(
        "polyline",
        points=" ".join(corners if len(corners) > 1 else corners * 2),  # one corner is a dot
        fill="none",
        stroke=colour,
        stroke_width=2,
        stroke_linejoin="round",
        stroke_linecap=None if dashes else "round",
        stroke_dasharray=dashes,
    )


def _band(low: list[str], high: list[str], colour: str) -> Markup:
    return tag("polygon", points=" ".join(low + high[::-1]), fill=colour, opacity="0.18")


def histogram(figure: Histogram) -> Drawing | None:
    """None if it has no count."""
    edges = figure.edges
    bins = [
        (how_many, edges[index], edges[index + 1])
        for index, how_many in enumerate(figure.counts)
        if how_many > 0
    ]
    if not bins:
        return None
    x = _scale(figure.x, np.array(edges, float)).between(edges[0], edges[-1])
    frame = _Frame(x, scales.linear(0, max(how_many for how_many, _, _ in bins), whole=True))
    bars = []
    for how_many, start, stop in bins:
        ends = f"{number(start, padded=True)} to {number(stop, padded=True)}"
        tip = tag("title", f"{ends}: {counted(how_many, figure.unit)}")
        height = max(BOTTOM - float(frame.down(how_many)), 1.5)  # one in 100,000 still shows
        left, right = frame.across([start, stop]).tolist()
        width = max(right - left - 1, 0.5)
        bars.append(tag("rect", tip, x=left + 0.5, y=BOTTOM - height, width=width, height=height))
    content = join(frame.axes(figure.x.label), tag("g", bars, fill=colour_of(0)))
    return Drawing(content, title=figure.title, note=figure.note)


def survival(figure: Survival) -> Drawing | None:
    """None if it has no curve."""
    curves = figure.curves[:_MOST_CURVES]
    if not curves:
        return None
    with_bands = len(curves) <= _MOST_BANDS and any(each.low is not None for each in curves)
    frame = _survival_frame(figure, curves, with_bands)
    parts = frame.axes(figure.time_label)
    start = 0.0 if figure.incidence else 1.0

    def corners(curve: Curve, values: Sequence[float]) -> list[str]:
        heights = np.nan_to_num([start, *values])
        times = np.array([0, *curve.time, curve.end], float)
        return frame.path(times, np.append(heights, heights[-1]), steps=True)

    top = HEIGHT + 14
    if figure.marks:
        parts.append(strong("Number at risk", LEFT - 12, top))
        top += 20
    for place, curve in enumerate(curves):
        colour, dashes = colour_of(place), _DASHES[place % len(_DASHES)]
        if not curve.withheld:
            if with_bands and curve.low is not None and curve.high is not None:
                parts.append(_band(corners(curve, curve.low), corners(curve, curve.high), colour))
            parts.append(_line(corners(curve, curve.estimate), colour, dashes))
        parts.append(_line([f"{LEFT - 12},{top - 4}", f"{LEFT + 16},{top - 4}"], colour, dashes))
        parts.append(strong(short(curve.name, 50), LEFT + 24, top))
        for mark, at_risk in zip(figure.marks, curve.at_risk, strict=False):
            parts.append(centred(count(at_risk), float(frame.across(mark)), top + 17))
        top += _AT_RISK_HEIGHT if figure.marks else _AT_RISK_HEIGHT // 2
    notes = ["Shaded: 95% confidence intervals."] if with_bands else []
    if len(curves) < len(figure.curves):
        notes.append(f"Only the first {_MOST_CURVES} groups are drawn.")
    note = " ".join([*notes, figure.note]).strip()
    return Drawing(join(parts), height=top - 10, title=figure.title, note=note)


def _survival_frame(figure: Survival, curves: Sequence[Curve], with_bands: bool) -> _Frame:
    ends = [*figure.marks, *(curve.end for curve in curves)]
    last = max(filter(math.isfinite, ends), default=0) or 1
    x = Scale(0, last, figure.marks) if figure.marks else scales.linear(0, last).between(0, last)
    if not figure.incidence:
        return _Frame(x, scales.linear(0, 1))
    heights = [height for curve in curves for height in curve.estimate]
    if with_bands:
        heights += [height for curve in curves if curve.high is not None for height in curve.high]
    return _Frame(x, scales.linear(0, max(filter(math.isfinite, heights), default=0) or 1))
