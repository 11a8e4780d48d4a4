"""Blocks as the few parts that a document has: headings, text, lists and numbered tables.

Of a figure there is only its caption, since a journal takes it as a file. Forest plots and flow
diagrams also have their numbers as a table.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from covey.report import svg
from covey.report.blocks import (
    Block,
    Blocks,
    Bullets,
    Facts,
    Grid,
    Heading,
    Note,
    Paragraph,
    Section,
    Table,
    shown,
)
from covey.report.figures import Figure, Flow, Forest
from covey.report.wording import NONE, cell, count, inert

LINE = 100  # about so many characters of a table's type fit between the margins
_GAP = 3  # characters between two columns
_WIDEST, _LONGEST_WORD = 36, 20  # characters, past which a cell and a header's word are wrapped


@dataclass(frozen=True)
class Title:
    text: str
    level: int  # from 1


@dataclass(frozen=True)
class Printed:
    """A table that fits the page. Its cells are text, and `shares` the columns' parts of the line.
    Spaces before a first cell indent it."""

    label: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    shares: Sequence[float]


Part = Title | Paragraph | Note | Bullets | Printed


def parts(blocks: Blocks) -> list[Part]:
    return list(_Outline().of(blocks, 1, ""))


def one_line(text: str) -> str:
    """Text with nothing in it that would end a line, or that a program would act on."""
    return inert(text.replace("\r\n", " ").replace("\n", " "))


class _Outline:
    def __init__(self) -> None:
        self._tables, self._figures = itertools.count(1), itertools.count(1)

    def of(self, blocks: Blocks, level: int, topic: str) -> Iterator[Part]:
        """`topic` is the nearest heading, which stands in for a caption."""
        for block in shown(blocks, "page"):
            topic = block.text if isinstance(block, Heading) else topic
            yield from self._block(block, level, topic)

    def _block(self, block: Block, level: int, topic: str) -> Iterator[Part]:
        match block:
            case Section("", blocks) | Grid(blocks):
                yield from self.of(blocks, level, topic)
            case Section(title, blocks):
                inside = list(self.of(blocks, level + 1, title))
                yield from [Title(title, level), *inside] if inside else []
            case Heading(text):
                yield Title(text, level)
            case Paragraph(text) | Note(text) if text:
                yield block
            case Bullets(items) if items:
                yield block
            case Facts(pairs) if pairs:
                yield Bullets([f"{name}: {_text(value)}" for name, value in pairs])
            case Table():
                yield from self._table(block.without_bars(), topic)
            case Figure():
                yield from self._figure(block, topic)

    def _figure(self, figure: Figure, topic: str) -> Iterator[Part]:
        drawing = svg.draw(figure)
        if drawing is None:
            return
        if isinstance(figure, Forest):
            yield from self._table(figure.table(), topic)
        elif isinstance(figure, Flow):
            yield from self._table(_steps(figure), topic)
        title = (drawing.title or topic).rstrip(".")
        yield Note(f"{title}. {drawing.note}".strip(". ") + ".", f"Figure {next(self._figures)}")

    def _table(self, table: Table, topic: str) -> Iterator[Printed]:
        """One that is too wide goes on in further tables, each with the first column."""
        if not table.header or not table.rows:
            return
        lines = [[_text(value) for value in line] for line in (table.header, *table.rows)]
        widths = [_width(column) for column in zip(*lines, strict=True)]
        if sum(widths) > LINE:
            widths = [_width(column, tight=True) for column in zip(*lines, strict=True)]
        groups = [[0]]
        for index in range(1, len(widths)):
            is_full = sum(widths[each] for each in (*groups[-1], index)) > LINE
            if is_full and len(groups[-1]) > 1:
                groups.append([0])
            groups[-1].append(index)
        label = f"Table {next(self._tables)}"
        for group in groups:
            header, *rows = ([line[index] for index in group] for line in lines)
            total = sum(widths[index] for index in group)
            shares = [widths[index] / total for index in group]
            name = label if group is groups[0] else f"{label}, continued"
            yield Printed(name, table.caption or topic, header, rows, shares)


def _steps(flow: Flow) -> Table:
    rows = []
    for step in flow.steps:
        rows += [[f"  Left out: {reason}", count(how_many)] for reason, how_many in step.left_out]
        rows.append([step.label, count(step.count)])
    return Table(["", "n"], rows, caption=flow.title)


def _text(value: object) -> str:
    text = cell(value)
    return "\N{EN DASH}" if text == NONE else text


def _width(column: Sequence[str], tight: bool = False) -> int:
    """In a `tight` table, what a cell has in brackets goes on a line of its own."""
    header, *cells = column
    if tight:
        cells = [line for text in cells for line in text.replace(" (", "\n(").split("\n")]
    longest_word = max(map(len, header.split()), default=1)
    return _GAP + max(min(longest_word, _LONGEST_WORD), min(max(map(len, cells)), _WIDEST))
