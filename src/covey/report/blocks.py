"""The blocks of text, of which results and reports are made. Each is frozen data."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from covey.core.errors import InputError, InputTypeError

Medium = Literal["page", "terminal", "csv"]


@dataclass(frozen=True)
class Block:
    """`only` keeps a block to the "page" (HTML, Word and LaTeX) or to the "terminal". A table with
    `only="csv"` is shown in neither."""

    only: Medium | None = field(default=None, kw_only=True)


Blocks = Sequence[Block | None]  # None is left out


@dataclass(frozen=True)
class Heading(Block):
    text: str


@dataclass(frozen=True)
class Paragraph(Block):
    text: str
    tone: Literal["plain", "strong", "warning", "error"] = "plain"


@dataclass(frozen=True)
class Note(Block):
    """Small print, such as a table's footnote. A `subject` goes before it, in bold."""

    text: str
    subject: str = ""


@dataclass(frozen=True)
class Bullets(Block):
    items: Sequence[str]


@dataclass(frozen=True)
class Facts(Block):
    """Pairs of a name and a value. A page shows them as large `tiles`, or else as a list."""

    pairs: Sequence[tuple[str, Any]]
    tiles: bool = True


@dataclass(frozen=True)
class Bar:
    """A cell that HTML draws, and the others leave out. Each of its `pieces` is a share of the
    width, the number of a colour (None for grey), and what pointing at it shows."""

    pieces: Sequence[tuple[float, int | None, str]]


@dataclass(frozen=True)
class Legend(Block):
    """The names of the colours in a table's bars."""

    entries: Sequence[tuple[str, int | None]]


@dataclass(frozen=True)
class Table(Block):
    """A cell is text, a number, which is rounded, None or a `Bar`. Spaces before a first cell
    indent it.

    `records` has the unrounded values for CSV and pandas, a dict for each line. They are the rows
    unless given. A result's main table is its first without a `name`. That of another table ends
    the name of its CSV file.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    name: str = field(default="", kw_only=True)
    caption: str = field(default="", kw_only=True)
    records: Sequence[Mapping[str, Any]] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", [list(row) for row in self.rows])
        for row in self.rows:
            if len(row) != len(self.header):
                raise InputError(
                    f"The table has {len(self.header)} columns, and a row with {len(row)} cells. "
                    'Give "" for an empty cell.'
                )

    def without_bars(self) -> "Table":
        """For the renderings that do not draw."""
        kept = [
            index
            for index in range(len(self.header))
            if not any(isinstance(row[index], Bar) for row in self.rows)
        ]
        rows = [[row[index] for index in kept] for row in self.rows]
        return dataclasses.replace(self, header=[self.header[index] for index in kept], rows=rows)

    def unrounded(self) -> tuple[list[str], list[list[Any]]]:
        """The header and the rows for CSV and pandas."""
        if self.records is None:
            plain = self.without_bars()
            return list(plain.header), [list(row) for row in plain.rows]
        header = list(dict.fromkeys(name for record in self.records for name in record))
        return header, [[record.get(name) for name in header] for record in self.records]


@dataclass(frozen=True)
class Section(Block):
    """It is left out if it has nothing to show. Without a title, it only keeps blocks together."""

    title: str
    blocks: Blocks


@dataclass(frozen=True)
class Grid(Block):
    """Blocks side by side, where there is room."""

    blocks: Blocks


def shown(blocks: Iterable[Block | None], medium: Medium) -> list[Block]:
    """The blocks that belong in this medium."""
    kept = []
    for block in blocks:
        if block is not None and not isinstance(block, Block):
            raise InputTypeError(
                f"A report is made of blocks, such as Paragraph and Table, not of this "
                f"{type(block).__name__}."
            )
        if block is not None and block.only in (None, medium):
            kept.append(block)
    return kept


def walk(blocks: Iterable[Block | None]) -> Iterator[Block]:
    """All the blocks, and those inside them, in the order of reading."""
    for block in blocks:
        if block is not None:
            yield block
        if isinstance(block, Section | Grid):
            yield from walk(block.blocks)
