"""All that the command prints. Results go to stdout, and everything else to stderr."""

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from covey.cli.failures import with_flags

# Control characters, line separators, and the marks that reorder text.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_STDERR = Console(stderr=True)  # one for all, so that a remark appears above a progress bar


class Share(float):
    """A number that is shown with three decimals, so that a column of them lines up."""


def say(text: str = "", style: str = "") -> None:
    console = Console()
    console.print(_inert(text, console, style), soft_wrap=not console.is_terminal)


def heading(text: str) -> None:
    say()
    say(text, "bold")


def remark(kind: str, message: object) -> None:
    console = _STDERR
    lines = [_inert(line, console) for line in with_flags(str(message)).split("\n")]
    start = Text(f"{kind}: ", "bold red" if kind == "Error" else "yellow")
    console.print(Text.assemble(start, Text("\n").join(lines)), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers are set to the right, and rounded."""
    console, rows = Console(), list(rows)
    if not console.is_terminal:
        console.width = 1000
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, name in enumerate(header):
        text = any(isinstance(row[index], str) for row in rows)
        grid.add_column(_inert(name, console), justify="left" if text else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(_inert(cell(value), console) for value in row))
    console.print(grid)


def cell(value: Any) -> str:
    if isinstance(value, str):
        return value if len(value) <= 120 else value[:117] + "..."
    if value is None or math.isnan(value):
        return "-"
    if isinstance(value, Share):
        return f"{value:.3f}"
    if isinstance(value, int) or 1000 <= abs(value) < 1e15:
        return f"{round(value):,}"
    return f"{value:.4g}"


def print_json(value: Any) -> None:
    from covey.program.store import records

    print(records.to_json(records.plain(value)))


def write_lines(lines: Iterable[str]) -> None:
    """Data for another program: unchanged and in UTF-8, unless stdout is a terminal."""
    if sys.stdout.isatty():
        console = Console()
        for line in lines:
            print("\n".join(_inert(part, console).plain for part in line.split("\n")), end="")
    else:
        sys.stdout.buffer.writelines(map(str.encode, lines))
        sys.stdout.buffer.flush()


@contextlib.contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function that advances the bar. It shows only on a terminal."""
    console = _STDERR
    columns = (progress.TextColumn(what), progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.advance(task)


def _inert(text: str, console: Console, style: str = "") -> Text:
    """Text that the terminal shows and does not act on, in characters that it has."""
    shown = _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)
    return Text(shown.encode(console.encoding, "backslashreplace").decode(console.encoding), style)
