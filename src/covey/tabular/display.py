"""Text, tables and progress bars. Users' text is shown, and never acted on by the terminal."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

STDERR = Console(stderr=True)  # one for all, so that a warning appears above a progress bar

# Control characters, line separators, and the marks that reorder text.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Share(float):
    """A number that is shown with three decimals, so that a column of them lines up."""


class Page(Console):
    """Where a result is shown: by default, standard output."""

    def say(self, text: str = "", style: str = "") -> None:
        self.print(inert(text, self, style), soft_wrap=not self.is_terminal)

    def heading(self, text: str) -> None:
        self.say()
        self.say(text, "bold")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Numbers are set to the right, and rounded."""
        grid, rows = Table(box=box.SIMPLE_HEAD, show_edge=False), list(rows)
        if not self.is_terminal:
            self.width = 1000
        for index, name in enumerate(header):
            text = any(isinstance(row[index], str) for row in rows)
            grid.add_column(inert(name, self), justify="left" if text else "right", overflow="fold")
        for row in rows:
            grid.add_row(*(inert(cell(value), self) for value in row))
        self.print(grid)


def cell(value: Any) -> str:
    if isinstance(value, str | list):
        return short(str(value), 120)
    if value is None or math.isnan(value):
        return "-"
    if isinstance(value, Share):
        return f"{value:.3f}"
    if isinstance(value, int) or 1000 <= abs(value) < 1e15:
        return f"{round(value):,}"
    return f"{value:.4g}"


def short(text: str, most: int = 30) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


@contextlib.contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function that advances the bar. It shows only on a terminal."""
    columns = (progress.TextColumn(what), progress.BarColumn(), progress.TimeElapsedColumn())
    hidden = not STDERR.is_terminal
    with progress.Progress(*columns, console=STDERR, transient=True, disable=hidden) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.advance(task)


def inert(text: str, console: Console, style: str = "") -> Text:
    """Text with its control characters escaped, and those that the console's encoding lacks."""
    shown = _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)
    return Text(shown.encode(console.encoding, "backslashreplace").decode(console.encoding), style)
