"""Any figure as a file of SVG, and the drawing of forest plots and flow diagrams."""

import math
import textwrap
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from covey.report import charts, scales
from covey.report.charts import INK, RULE, SOFT, Drawing, centred, colour_of, strong
from covey.report.figures import (
    Chart,
    Figure,
    Flow,
    FlowStep,
    Forest,
    ForestRow,
    Histogram,
    Survival,
)
from covey.report.markup import Markup, join, tag
from covey.report.scales import Scale
from covey.report.wording import count, inert, short

_SQUARE, _DIAMOND = "M-4-4h8v8h-8z", "M-8 0 0-6 8 0 0 6z"
_ARROW_LEFT, _ARROW_RIGHT, _ARROW_DOWN = "M-3 0 5-4v8z", "M3 0-5-4v8z", "M0 0-4-8h8z"
_LETTER, _LINE, _MARGIN = 7.0, 16, 12  # a letter's width is a guess that errs on the wide side
_PLOT_WIDTH, _ROW_HEIGHT = 240, 24
_BOX_WIDTH, _BOX_GAP = 250, 20


def file_of(figure: Figure) -> str | None:
    """With its title and legend, and in need of nothing else. None if there is nothing to draw."""
    drawing = draw(figure)
    if drawing is None:
        return None
    title = f"{drawing.title} (log scale)" if drawing.log_scale else drawing.title
    above, top = [], 0
    for line in _wrapped(title, drawing.width):
        top += _LINE
        above.append(strong(line, 0, top - 4, font_weight="bold"))
    for name, colour in drawing.legend:
        top += _LINE
        above.append(tag("rect", x=0, y=top - 13, width=10, height=10, fill=colour_of(colour)))
        above.append(tag("text", short(name, 70), x=15, y=top - 4))
    width, height = drawing.width + 2 * _MARGIN, top + drawing.height + 2 * _MARGIN
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tag(
        "svg",
        tag("title", drawing.title),
        tag("desc", drawing.note),
        tag("rect", x=-_MARGIN, y=-_MARGIN, width=width, height=height, fill="#fff"),
        above,
        tag("g", drawing.content, transform=f"translate({-drawing.left} {top})"),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"{-_MARGIN} {-_MARGIN} {width:.0f} {height:.0f}",
        width=round(width),
        height=round(height),
        font_family="Helvetica, Arial, sans-serif",
        font_size=12,
        fill=SOFT,
    )


def draw(figure: Figure) -> Drawing | None:
    match figure:
        case Chart():
            return charts.chart(figure)
        case Histogram():
            return charts.histogram(figure)
        case Survival():
            return charts.survival(figure)
        case Forest() if figure.rows:
            return _forest(figure)
        case Flow() if figure.steps:
            return _flow(figure)
    return None


def forest_scale(figure: Forest) -> Scale:
    spans = (end for row in figure.rows for end in (row.estimate, row.low, row.high))
    ends = [figure.null, *filter(math.isfinite, spans)]
    if figure.log:
        return scales.ratios(min(ends), max(ends))
    scale = scales.linear(min(ends), max(ends))
    return scale if len(scale.ticks) < 7 else Scale(scale.low, scale.high, scale.ticks[::2])


def forest_marks(row: ForestRow, scale: Scale, at: Callable[[float], Any], y: Any) -> Markup:
    """A row's interval and estimate, with an arrow where the interval goes past the axis. `at`
    gives a value's x."""
    colour = colour_of(1 if row.summary else 0)
    marks, shapes = [], []
    if row.low <= row.high:  # an estimate may lack its interval
        ends = {"x1": at(row.low), "x2": at(row.high), "y1": y, "y2": y}
        marks.append(tag("line", **ends, class_="span", stroke=colour, stroke_width=2))
    if scale.low <= row.estimate <= scale.high:
        shapes.append((row.estimate, _DIAMOND if row.summary else _SQUARE))
    if row.low < scale.low:
        shapes.append((row.low, _ARROW_LEFT))
    if row.high > scale.high:
        shapes.append((row.high, _ARROW_RIGHT))
    for value, shape in shapes:
        path, x = tag("path", d=shape, fill=colour), at(value)
        if isinstance(x, str):  # a percentage, which no transform takes
            marks.append(tag("svg", path, x=x, y=y))
        else:
            marks.append(tag("g", path, transform=f"translate({x:.1f} {y})"))
    return join(marks)


def left_out(step: FlowStep) -> list[str]:
    return [f"{reason}: {count(how_many)}" for reason, how_many in step.left_out]


def _forest(figure: Forest) -> Drawing:
    scale, table = forest_scale(figure), figure.table()
    lines = [[short(text, 70) for text in line] for line in (table.header, *table.rows)]
    first, *others = (_widest(column) + 2 * _MARGIN for column in zip(*lines, strict=True))
    width, bottom = first + _PLOT_WIDTH + sum(others), _ROW_HEIGHT * len(lines)

    def at(value: float) -> float:
        return first + _PLOT_WIDTH * float(scale.share(value))

    parts = [
        tag("line", x1=0, x2=width, y1=_ROW_HEIGHT, y2=_ROW_HEIGHT, stroke=RULE),
        tag("line", x1=first, x2=first + _PLOT_WIDTH, y1=bottom, y2=bottom, stroke=SOFT),
        charts.dashed(at(figure.null), _ROW_HEIGHT, at(figure.null), bottom),
    ]
    parts += [centred(scale.label(tick), at(tick), bottom + 15) for tick in scale.ticks]
    for place, (row, (label, *cells)) in enumerate(zip([None, *figure.rows], lines, strict=True)):
        middle = _ROW_HEIGHT * place + _ROW_HEIGHT // 2
        texts, right = [tag("text", label, x=0, y=middle + 4)], first + _PLOT_WIDTH
        for text, column_width in zip(cells, others, strict=True):
            right += column_width
            texts.append(tag("text", text, x=right, y=middle + 4, text_anchor="end"))
        weight = "bold" if row and row.summary else None
        parts.append(tag("g", texts, fill=INK if row else SOFT, font_weight=weight))
        if row:
            parts.append(forest_marks(row, scale, at, middle))
    return Drawing(join(parts), width, bottom + 20, title=figure.title, note=figure.note)


def _flow(figure: Flow) -> Drawing:
    parts, top = [], 4
    stem, side = _BOX_WIDTH // 2, _BOX_WIDTH // 2 + 3 * _BOX_GAP

    def box(texts: Iterable[str], x: int, y: int, width: int) -> int:
        """Draws a box, and returns its height."""
        lines = [line for text in texts for line in _wrapped(text, width - 2 * _MARGIN)]
        height = _LINE * len(lines) + _MARGIN
        parts.append(tag("rect", x=x, y=y, width=width, height=height, fill="none", stroke=SOFT))
        for place, line in enumerate(lines, 1):
            parts.append(strong(line, x + _MARGIN, y + 2 + _LINE * place))
        return height

    for place, step in enumerate(figure.steps):
        start = top
        if step.left_out:
            height = box(["Left out", *left_out(step)], side, top + _MARGIN, _BOX_WIDTH + 50)
            middle = top + _MARGIN + height // 2
            parts.append(tag("line", x1=stem, x2=side, y1=middle, y2=middle, stroke=SOFT))
            top += height
        if place or step.left_out:
            top += _BOX_GAP + _MARGIN
            parts.append(tag("line", x1=stem, x2=stem, y1=start, y2=top, stroke=SOFT))
            parts.append(tag("path", d=_ARROW_DOWN, transform=f"translate({stem} {top})"))
        top += box([step.label, f"n = {count(step.count)}"], 0, top, _BOX_WIDTH)
    width = side + _BOX_WIDTH + 50 if any(s.left_out for s in figure.steps) else _BOX_WIDTH
    return Drawing(join(parts), width, top, title=figure.title, note=figure.note)


def _widest(texts: Iterable[str]) -> float:
    """About how wide the longest is. East Asian characters take two letters' room."""
    return _LETTER * max(
        sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in inert(text))
        for text in texts
    )


def _wrapped(text: str, width: float) -> list[str]:
    if not text:
        return []
    return textwrap.wrap(inert(text), max(int(width / _widest([text]) * len(inert(text))), 1))
