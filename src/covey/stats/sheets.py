"""Writes a table as CSV that a spreadsheet opens as it is."""

import csv
import io
import itertools
from pathlib import Path
from typing import Any

from covey.core.errors import InputError
from covey.formats import files
from covey.program.store.logs import csv_cell

Row = dict[str, Any]


def write(path: Path, rows: list[Row]) -> None:
    if path.suffix.lower() != ".csv":
        raise InputError(f"The name of a table ends in .csv, but got {path}.")
    header = list(dict.fromkeys(itertools.chain(*rows)))
    lines: list[list[Any]] = [header, *([row.get(name) for name in header] for row in rows)]
    csv.writer(text := io.StringIO()).writerows(list(map(_cell, line)) for line in lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))


def _cell(value: Any) -> Any:
    """A dash alone is no formula."""
    return value if value == "-" else csv_cell(value)
