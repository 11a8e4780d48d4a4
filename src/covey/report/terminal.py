"""Renders blocks for a terminal, with Rich. Users' text is shown, and never acted on."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import rich.table
from rich import box, progress
from rich.console import Console
from rich.text import Text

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
from covey.report.wording import cell, inert, short

STDERR = Console(stderr=True)  # one for all, so that a warning appears above a progress bar

_STYLES = {"plain": "", "strong": "bold", "warning": "yellow", "error": "red"}
_LONGEST_CELL = 120


class Terminal(Console):
    """Where a result is shown: by default, standard output."""

    def show(self, blocks: Blocks) -> None:
        """A blank line goes before a heading, and around a table unless that follows a heading."""
        previous = None
        for block in _in_order(blocks):
            beside_table = isinstance(block, Table) or isinstance(previous, Table)
            apart = isinstance(block, Heading) or (
                beside_table and not isinstance(previous, Heading)
            )
            if previous is not None and apart:
                self.say()
            self._block(block)
            previous = block

    def say(self, text: str = "", style: str = "") -> None:
        self.print(printable(text, self, style), soft_wrap=not self.is_terminal)

    def heading(self, text: str) -> None:
        self.say()
        self.say(text, "bold")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Numbers are set to the right, and rounded."""
        grid, rows = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False), list(rows)
        if not self.is_terminal:
            self.width = 1000
        for index, name in enumerate(header):
            has_text = any(isinstance(row[index], str) for row in rows)
            justify: Any = "left" if has_text else "right"
            grid.add_column(printable(name, self), justify=justify, overflow="fold")
        for row in rows:
            grid.add_row(*(printable(short(cell(value), _LONGEST_CELL), self) for value in row))
        self.print(grid)

    def _block(self, block: Block) -> None:
        match block:
            case Heading(text):
                self.say(text, "bold")
            case Paragraph(text, tone):
                self.say(text, _STYLES[tone])
            case Note(text, subject):
                self.say(f"{subject}. {text}" if subject else text)
            case Bullets(items):
                for item in items:
                    self.say(f"  - {item}")
            case Facts(pairs):
                for name, value in pairs:
                    self.say(f"{name}: {cell(value)}")
            case Table():
                if block.caption:
                    self.say(block.caption)
                plain = block.without_bars()
                self.table(plain.header, plain.rows)


def render(blocks: Blocks) -> str:
    """The text, with no colours and no limit of width."""
    file = io.StringIO()
    Terminal(file=file, force_terminal=False, force_jupyter=False).show(blocks)
    return file.getvalue().rstrip()


def _in_order(blocks: Blocks) -> Iterator[Block]:
    """The blocks of text, with a heading in place of each section that has any."""
    for block in shown(blocks, "terminal"):
        if isinstance(block, Section | Grid):
            inside = list(_in_order(block.blocks))
            if inside and isinstance(block, Section) and block.title:
                yield Heading(block.title)
            yield from inside
        elif isinstance(block, Heading | Paragraph | Note | Bullets | Facts | Table):
            yield block


@contextlib.contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function that advances the bar. It shows only on a terminal."""
    columns = (progress.TextColumn(what), progress.BarColumn(), progress.TimeElapsedColumn())
    hidden = not STDERR.is_terminal
    with progress.Progress(*columns, console=STDERR, transient=True, disable=hidden) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.advance(task)


def printable(text: str, console: Console, style: str = "") -> Text:
    """Text with its control characters escaped, and those that the console's encoding lacks."""
    encoded = inert(text).encode(console.encoding, "backslashreplace")
    return Text(encoded.decode(console.encoding), style)
