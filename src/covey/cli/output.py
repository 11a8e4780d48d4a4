"""What the command prints. Results go to stdout, and everything else to stderr."""

import sys
from collections.abc import Iterable
from typing import Any

from rich.text import Text

from covey.report.result import Reportable, for_terminal
from covey.report.terminal import STDERR, Terminal, printable


def present(result: Reportable, as_json: bool) -> None:
    if not (as_json and isinstance(result, dict)):  # a dict has what its notes say
        print_notes(result)
    if as_json:
        print_json(result)
    else:
        Terminal().show(for_terminal(result))


def print_notes(result: Reportable) -> None:
    for kind, note in result.notices():
        remark(kind, note)


def remark(kind: str, message: str) -> None:
    lines = Text("\n").join(printable(line, STDERR) for line in message.split("\n"))
    start = Text(f"{kind}: ", "bold red" if kind == "Error" else "yellow")
    STDERR.print(Text.assemble(start, lines), soft_wrap=True)


def print_json(result: Any) -> None:
    from covey.formats import records

    print(records.to_json(records.plain(result.copy())))


def write_lines(lines: Iterable[str]) -> None:
    """Data for another program: unchanged and in UTF-8, unless stdout is a terminal."""
    if sys.stdout.isatty():
        page = Terminal()
        for line in lines:
            print("\n".join(printable(part, page).plain for part in line.split("\n")), end="")
    else:
        sys.stdout.buffer.writelines(map(str.encode, lines))
        sys.stdout.buffer.flush()
