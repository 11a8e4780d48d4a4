"""Writes CSV that a spreadsheet opens as it is, and in which it finds no formula to run."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from covey.core.errors import InputError
from covey.formats import files, records
from covey.report.blocks import Table
from covey.report.wording import NONE


def lines(rows: Iterable[Iterable[Any]], line_end: str = "\r\n") -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def write(path: Path, table: Table) -> None:
    """With a byte order mark, by which Excel knows UTF-8."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"The name of a table ends in .csv, but got {path}.")
    header, rows = table.unrounded()
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, lines([header, *rows]).encode("utf-8-sig", "backslashreplace"))


def cell(value: Any) -> Any:
    """Text that begins as a formula does gets an apostrophe before it."""
    if isinstance(value, list):
        return records.to_json(value)
    if isinstance(value, str) and value != NONE and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return None if isinstance(value, float) and math.isnan(value) else value
