"""Finds the separator and the header of a delimited file from its first rows.

DuckDB can guess both, but it takes a title for the header and drops rows that do not fit.
"""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from covey.core.errors import InputError, option
from covey.data.readers.limits import MAX_COLUMNS, MAX_TITLE_ROWS
from covey.data.readers.tables.names import key

_SEPARATORS = "\t;,|"  # the earlier wins a tie: a row such as 1,5;2,5 has as many of two kinds
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")

Row = list[str]


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # empty where the header has a blank
    skip: int  # the rows above the data


def records(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows up to the first that Python's reader refuses for its length."""
    with contextlib.suppress(csv.Error):
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            yield [cell.strip() for cell in row]


def find_layout(
    head: list[str], name: str, columns: Sequence[str] | None, wanted: Sequence[str]
) -> Layout:
    """`columns` are the names for a file without a header, and `wanted` some that it must have."""
    parsed = {separator: list(records(head, separator)) for separator in _SEPARATORS}
    separator = max(_SEPARATORS, key=lambda s: _fitness(parsed[s], s, columns, wanted))
    rows = parsed[separator]
    if not any(map(any, rows)):
        raise InputError(f"{name} has no rows.")
    if (widest := max(map(len, rows))) > MAX_COLUMNS:
        raise InputError(f"{name} has {widest:,} columns, and the limit is {MAX_COLUMNS:,}.")
    if columns is not None:
        return Layout(separator, list(columns), _rows_above_data(rows, name, columns))
    at = _find_header(rows, name, wanted)
    return Layout(separator, rows[at], at + 1)


def _fitness(
    rows: list[Row], separator: str, columns: Sequence[str] | None, wanted: Sequence[str]
) -> tuple[bool, int, bool]:
    """Ranks a separator by the names it reveals, then by the rows it cuts to one width."""
    width, count = _usual_width(rows)
    expected = len(columns) == width if columns else any(_has(row, wanted) for row in rows)
    # One column is best read with commas, which are what its writer would have quoted.
    return expected, count if width > 1 else 0, width == 1 and separator == ","


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    counts = Counter(len(row) for row in rows if any(row) and not row[0].startswith("# "))
    return max(counts.items(), key=lambda item: item[::-1], default=(1, 0))


def _has(row: Row, names: Sequence[str]) -> bool:
    return bool(names) and set(map(key, names)) <= set(map(key, row))


def _find_header(rows: list[Row], name: str, wanted: Sequence[str]) -> int:
    width = _usual_width(rows)[0]
    used = len({at for row in rows if len(row) >= width for at, cell in enumerate(row) if cell})
    top = list(enumerate(rows[: MAX_TITLE_ROWS + 1]))
    named = [at for at, row in top if _has(row, wanted)]
    full = [at for at, row in top if not _is_title(row, width, used)]
    if named:
        return next((at for at in named if at in full), named[0])
    if not full:
        raise InputError(f"{name} has no header in its first {MAX_TITLE_ROWS} rows.")
    numbers = [cell for cell in rows[full[0]] if _NUMBER.fullmatch(cell)]
    if numbers and not _counts_up(numbers):
        raise InputError(
            f"{name}, row {full[0] + 1}: this should be the header, but holds the number "
            f"{numbers[0]}. If the file has no header, or such names, name the columns, in order, "
            f"with {option('columns')}."
        )
    return full[0]


def _is_title(row: Row, width: int, used: int) -> bool:
    """Whether a row has too little in it to be the header of `used` columns."""
    filled = sum(map(bool, row))
    if not filled or _is_remark(row, width):
        return True
    if len(row) < width:
        return filled <= 2
    # pandas leaves the first name blank.
    return filled < used - (not row[0]) and (filled <= 2 or filled <= used / 2)


def _counts_up(numbers: list[str]) -> bool:
    """Whether these are like the years or pixel numbers that name columns."""
    first = int(numbers[0]) if numbers[0].isdecimal() and len(numbers[0]) < 5 else 0
    return len(numbers) >= 4 and numbers == [str(first + step) for step in range(len(numbers))]


def _rows_above_data(rows: list[Row], name: str, columns: Sequence[str]) -> int:
    for at, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if _has(row, columns):
            if [key(cell) for cell in row if cell] != list(map(key, columns)):
                raise InputError(
                    f"{name}, row {at + 1}: the file has a header, and {option('columns')} differs "
                    f"from it. Leave that option out. To choose columns, use {option('select')}."
                )
            return at + 1
    several = len(columns) > 1 and _usual_width(rows)[0] > 1
    for at, row in enumerate(rows):
        if not any(row):
            continue
        # A spreadsheet pads a title with separators. The empty row below tells it from data.
        set_off = not any([*row[1:], *rows[min(at + 1, len(rows) - 1)], _NUMBER.fullmatch(row[0])])
        if not (several and (len(row) == 1 or set_off or _is_remark(row, len(columns)))):
            return at
    return 0


def _is_remark(row: Row, width: int) -> bool:
    return row[0].startswith(("#", "sep=")) and (len(row) != width or row[0] == "sep=")
