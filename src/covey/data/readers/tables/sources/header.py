"""Tells a table's header from the titles above it, and its data from the totals below."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from covey.core.errors import EmptyTableError, InputError, option
from covey.data.readers.limits import MAX_COLUMNS, MAX_TITLE_ROWS
from covey.data.readers.tables.columns.cells import ANY_DATE, MISSING
from covey.data.readers.tables.names import key
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Cell, Chunk, Source

HEAD_ROWS = 3 * MAX_TITLE_ROWS
NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_NUMBERS = re.compile(rf"{NUMBER.pattern}([ \t]+{NUMBER.pattern})*")
_DATE = re.compile(ANY_DATE)
_DIGITS = re.compile(r"\d+")
_TOTALS = ("total", "totals", "total:", "grand total", "sum")

Row = list[str]


def find_header(rows: list[Row], name: str, options: Options) -> tuple[list[str], int]:
    """The columns' names, empty where the header has a blank, and how many rows precede data."""
    if not any(map(any, rows)):
        raise EmptyTableError(f"{name} has no rows.")
    if (widest := max(map(len, rows))) > MAX_COLUMNS:
        raise InputError(f"{name} has {widest:,} columns, and the limit is {MAX_COLUMNS:,}.")
    if options.columns is not None:
        return list(options.columns), _rows_above_data(rows, name, options.columns)
    at = _header_row(rows, name, options.named)
    return rows[at], at + 1


def refuse_totals(last: Chunk, source: Source, count: int) -> None:
    """Refuses a last row of totals, which would pass for one more example or client."""
    first, *rest = (array[-1].as_py() for array in last.arrays)
    if count < 3 or not isinstance(first, str) or first.casefold() not in _TOTALS:
        return
    if pc.sum(pc.equal(last.arrays[0], pa.scalar(first, last.arrays[0].type))).as_py() > 1:
        return
    text = "".join(str(value) for value in rest if value is not None)
    if text and not any(character.isalpha() for character in text):
        cell = Cell(source, count - 1, last.names[0], first)
        raise cell.error("starts a row of totals. Delete that row, or rename it if it is data.")


def usual_width(rows: list[Row]) -> tuple[int, int]:
    counts = Counter(len(row) for row in rows if any(row) and not row[0].startswith("# "))
    return max(counts.items(), key=lambda item: item[::-1], default=(1, 0))


def has(row: Row, names: Sequence[str]) -> bool:
    return bool(names) and set(map(key, names)) <= set(map(key, row))


def _header_row(rows: list[Row], name: str, wanted: Sequence[str]) -> int:
    width = usual_width(rows)[0]
    used = len({at for row in rows if len(row) >= width for at, cell in enumerate(row) if cell})
    top = list(enumerate(rows[: MAX_TITLE_ROWS + 1]))
    named = [at for at, row in top if has(row, wanted)]
    full = [at for at, row in top if not _is_title(row, width, used)]
    if named:
        return next((at for at in named if at in full), named[0])
    if not full:
        raise InputError(f"{name} has no header in its first {MAX_TITLE_ROWS} rows.")
    at = full[0]
    if value := _value_among_names(rows[at], rows[at + 1 :]):
        raise InputError(
            f"{name}, row {at + 1}: this should be the header, but holds {value}. If the file "
            "has no header, or such names, name the columns, in order, with "
            f"{option('columns')}. If the row is cut wrongly, give {option('separator')}."
        )
    return at


def _value_among_names(first: Row, below: list[Row]) -> str | None:
    """What shows that the first row is data. As names, its values would be shown to others."""
    numbers = [cell for cell in first if _NUMBERS.fullmatch(cell)]
    if numbers:
        return None if _counts_up(numbers) else f"the number {numbers[0]}"
    body = [row for row in below if len(row) == len(first) and row != first]
    values, names = [], 0
    for index, cell in enumerate(first):
        column = [row[index] for row in body if row[index].lower() not in MISSING]
        is_numeric = _mostly(NUMBER.fullmatch, column)
        if _DATE.fullmatch(cell) and not is_numeric:  # dates may name columns of numbers
            return f"the date {cell}"
        if cell.lower() in MISSING:
            continue
        is_category = 0 < 2 * len(set(column)) <= len(column)
        if is_numeric or _mostly(_DATE.fullmatch, column):
            names += len(first)  # a word above numbers outweighs all the rest
        elif _is_code_like(cell, column) or (is_category and cell in column):
            values.append(cell)
        elif is_category and len(set(column)) > 1:
            names += 1
    return f"{values[0]!r}, like the rows below" if len(values) > names else None


def _mostly(test: Callable[[str], object], column: list[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in column) > len(column)


def _is_code_like(cell: str, column: list[str]) -> bool:
    """Whether a cell such as MRN0012 or 120/80 differs from most others only in its digits."""
    pattern = _DIGITS.sub("0", cell)
    has_digits = sum(map(str.isdigit, cell)) >= 3
    return has_digits and _mostly(lambda other: _DIGITS.sub("0", other) == pattern, column)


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
        if has(row, columns):
            if [key(cell) for cell in row if cell] != list(map(key, columns)):
                raise InputError(
                    f"{name}, row {at + 1}: the file has a header, and {option('columns')} differs "
                    f"from it. Leave that option out. To choose columns, use {option('select')}."
                )
            return at + 1
    several = len(columns) > 1 and usual_width(rows)[0] > 1
    for at, row in enumerate(rows):
        if not any(row):
            continue
        # A spreadsheet pads a title with separators. The empty row below tells it from data.
        set_off = not any([*row[1:], *rows[min(at + 1, len(rows) - 1)], NUMBER.fullmatch(row[0])])
        if not (several and (len(row) == 1 or set_off or _is_remark(row, len(columns)))):
            return at
    return 0


def _is_remark(row: Row, width: int) -> bool:
    return row[0].startswith(("#", "sep=")) and (len(row) != width or row[0] == "sep=")
