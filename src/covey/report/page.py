"""Renders blocks as one HTML file that needs no scripts and no network."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

from covey.report import charts, svg
from covey.report.blocks import (
    Bar,
    Block,
    Blocks,
    Bullets,
    Facts,
    Grid,
    Heading,
    Legend,
    Note,
    Paragraph,
    Section,
    Table,
    shown,
)
from covey.report.figures import Figure, Flow, Forest, ForestRow, Survival
from covey.report.markup import Markup, join, tag
from covey.report.wording import NONE, cell, count

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
    """style-src 'unsafe-inline'">"""
)
_LONGEST_UNFOLDED = 120


def render(title: str, blocks: Blocks) -> bytes:
    style = Markup(resources.files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    body = tag("body", tag("main", tag("h1", title), _blocks(blocks, 2)))
    return ("<!DOCTYPE html>" + tag("html", head, body, lang="en")).encode()


def _blocks(blocks: Blocks, level: int) -> Markup:
    """`level` is that of the headings among them."""
    return join([_block(block, level) for block in shown(blocks, "page")])


def _block(block: Block, level: int) -> Markup | None:
    heading = f"h{min(level, 6)}"
    match block:
        case Section("", blocks):
            content = _blocks(blocks, level)
            return tag("div", content) if content else None
        case Section(title, blocks):
            content = _blocks(blocks, level + 1)
            return tag("section", tag(heading, title), content) if content else None
        case Grid(blocks):
            content = _blocks(blocks, level)
            return tag("div", content, class_="grid") if content else None
        case Heading(text):
            return tag(heading, text)
        case Paragraph(text, tone):
            return tag("p", text, class_=None if tone == "plain" else tone)
        case Note(text, subject):
            return _note([tag("b", subject), ". ", text] if subject else text)
        case Bullets(items) if items:
            return tag("ul", [tag("li", item) for item in items])
        case Facts(pairs, tiles) if pairs:
            facts = [tag("div", tag("dt", name), tag("dd", _fact(value))) for name, value in pairs]
            return tag("dl", facts, class_="tiles" if tiles else "facts")
        case Legend(entries):
            return _note(_legend(entries))
        case Table():
            return _table(block)
        case Forest() if block.rows:
            return _figure(block.title, _forest(block), block.note, "forest-plot")
        case Flow() if block.steps:
            return _figure(block.title, _flow(block), block.note, "flow")
        case Figure():
            return _drawn(block)
    return None


def _note(content: Any) -> Markup | None:
    return tag("p", content, class_="note") if content else None


def _fact(value: Any) -> Any:
    text = _cell(value)
    if len(text) <= _LONGEST_UNFOLDED or isinstance(text, Markup):
        return text
    return tag("details", tag("summary", text[: _LONGEST_UNFOLDED // 2], "..."), text)


def _cell(value: Any) -> str:
    if not isinstance(value, Bar):
        text = cell(value)
        return "\N{EN DASH}" if text == NONE else text
    pieces = [
        tag("i", style=f"width:{share:.1%};background:{charts.colour_of(colour)}", title=tip)
        for share, colour, tip in value.pieces
        if share > 0
    ]
    return tag("span", pieces, class_="bar")


def _legend(entries: Sequence[tuple[str, int | None]]) -> Markup | None:
    keys = [
        tag("span", tag("i", style=f"background:{charts.colour_of(colour)}"), tag("bdi", name))
        for name, colour in entries
    ]
    return tag("span", keys, class_="legend") if keys else None


def _head(names: Sequence[str]) -> Markup:
    return tag("thead", tag("tr", [tag("th", name) for name in names]))


def _table(table: Table) -> Markup:
    rows = [
        tag("tr", tag("th", tag("bdi", _cell(first))), [tag("td", _cell(x)) for x in others])
        for first, *others in table.rows
    ]
    caption = tag("caption", table.caption) if table.caption else None
    content = tag("table", caption, _head(table.header), tag("tbody", rows))
    return tag("div", content, class_="scroll")


def _figure(title: str, content: Markup, note: str, kind: str | None, *beside: Any) -> Markup:
    """`beside` follows the title."""
    caption = tag("figcaption", tag("b", title), *beside) if title or any(beside) else None
    return tag("figure", caption, content, _note(note), class_=kind)


def _drawn(figure: Figure) -> Markup | None:
    drawing = svg.draw(figure)
    if drawing is None:
        return None
    box = f"{drawing.left} 0 {drawing.width} {drawing.height}"
    plot = tag("svg", drawing.content, viewBox=box, role="img", aria_label=drawing.title)
    scale = " (log scale)" if drawing.log_scale else None
    kind = "chart survival" if isinstance(figure, Survival) else "chart"
    return _figure(drawing.title, plot, drawing.note, kind, scale, _legend(drawing.legend))


def _forest(figure: Forest) -> Markup:
    """A table, so that its text keeps its size on any screen."""
    scale, (first, *others) = svg.forest_scale(figure), figure.header

    def at(value: float) -> str:
        return f"{scale.share(value):.1%}"

    def line(row: ForestRow) -> Markup:
        null = charts.dashed(at(figure.null), 0, at(figure.null), "100%")
        plot = tag("svg", null, svg.forest_marks(row, scale, at, "50%"), aria_hidden="true")
        cells = [tag("td", plot), *(tag("td", _cell(text)) for text in row.cells)]
        label = tag("th", tag("bdi", row.label))
        return tag("tr", label, cells, class_="summary" if row.summary else None)

    ticks = [charts.centred(scale.label(tick), at(tick), 15) for tick in scale.ticks]
    cells = [tag("th"), tag("td", tag("svg", ticks)), *(tag("td") for _ in others)]
    body = tag("tbody", list(map(line, figure.rows)), tag("tr", cells, class_="axis"))
    return tag("table", _head([first, "", *others]), body, class_="forest")


def _flow(figure: Flow) -> Markup:
    """Boxes of text, which wraps on any screen."""
    parts = []
    for place, step in enumerate(figure.steps):
        if place or step.left_out:
            reasons = [tag("li", reason) for reason in svg.left_out(step)]
            side = tag("div", "Left out", tag("ul", reasons), class_="box") if reasons else None
            parts.append(tag("div", side, class_="arrow"))
        label, remaining = tag("bdi", step.label), tag("b", f"n = {count(step.count)}")
        parts.append(tag("div", label, " ", remaining, class_="box"))
    return join(parts)
