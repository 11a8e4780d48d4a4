"""A sheet of an Excel or OpenDocument workbook."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from covey.core.errors import InputError, option, warn
from covey.data.readers.tables.columns import arrays, cells
from covey.data.readers.tables.names import key, listed
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources import header
from covey.data.readers.tables.sources.base import Chunk, Source

_PADDING = re.compile(rb'formatCode="0[-0\\ ]*0"')


class Workbook(Source):
    """Cells have the values that they store, whatever their format shows. An error is empty."""

    keeps_zeros = True

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path)
        self.options = options

    def chunks(self) -> Iterator[Chunk]:
        names, rows = self._table()
        named = set(map(key, [self.options.client or "", *self.options.text])) - {""}
        columns, untyped = [], []
        for name, values in zip(names, zip(*rows.values(), strict=True), strict=bool(rows)):
            kinds = {type(value) for value in values if value != ""}
            if kinds & {int, float} and key(name) in named:
                self._warn_of_padding(name)
            untyped.append(not (kinds == {bool} or (bool(kinds) and kinds <= {int, float})))
            array = pa.array(map(_text, values), pa.large_string()) if untyped[-1] else None
            if array and float in kinds and key(name) not in named:
                array = self._without_marks(name, names, values, array)
            columns.append(array or _typed(values))
        if rows:
            chunk = Chunk(names, columns, untyped, len(rows))
            header.refuse_totals(chunk, self, len(rows))
            yield chunk

    def row_number(self, record: int) -> int:
        return list(self._table()[1])[record]

    def _table(self) -> tuple[list[str], dict[int, list[Any]]]:
        """The columns' names, and the rows of data by their numbers."""
        try:
            with CalamineWorkbook.from_path(self.path) as book:
                sheet = self._sheet(book)
        except CalamineError as error:
            raise InputError(
                f"{self.name} cannot be read as a workbook ({error}). Save it again as .xlsx, "
                "without a password."
            ) from None
        rows = _cells(sheet)
        above = sheet.start[0] if sheet.start else 0
        head: list[header.Row] = [[] for _ in range(above)]
        head += [list(map(_text, row)) for row in rows[: header.HEAD_ROWS]]
        names, skip = header.find_header(head, self.name, self.options)
        if len(names) != sheet.width:
            raise InputError(
                f"{self.name}: {option('columns')} names {len(names)} columns, but the sheet has "
                f"{sheet.width}."
            )
        numbered = enumerate(rows, above + 1)
        filled = {at: row for at, row in numbered if at > skip and row.count("") < len(row)}
        return names, self._without_notes(filled)

    def _without_notes(self, rows: dict[int, list[Any]]) -> dict[int, list[Any]]:
        """Lines of text under a blank row, such as "Source: registry", are no data."""
        last = max((at for at, row in rows.items() if row.count("") < len(row) - 1), default=None)
        notes = [at for at in rows if last is not None and at > last + 1 and last + 1 not in rows]
        if not notes or not all(isinstance(cell, str) for at in notes for cell in rows[at]):
            return rows
        text = "".join(rows[notes[0]])
        warn(f"{self.name}: from row {notes[0]} on ({text!r}) it has notes, which are left out.")
        return {at: row for at, row in rows.items() if at < notes[0]}

    def _sheet(self, book: CalamineWorkbook) -> CalamineSheet:
        if (wanted := self.options.sheet) is not None:
            names = [name for name in book.sheet_names if key(name) == key(wanted)]
            if wanted not in names and len(names) != 1:
                sheets = listed(book.sheet_names)
                raise InputError(f"{self.name} has no sheet {wanted!r}. Its sheets are {sheets}.")
            return book.get_sheet_by_name(wanted if wanted in names else names[0])
        shown = (each for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible)
        filled = [sheet for each in shown if (sheet := book.get_sheet_by_name(each.name)).height]
        if not filled:
            raise InputError(f"{self.name} has no rows.")
        if len(filled) == 1:
            return filled[0]
        fitting = [sheet for sheet in filled if self._has_named_columns(sheet)]
        several = f"{self.name} has several sheets: {listed(sheet.name for sheet in filled)}."
        cure = option("sheet", (fitting or filled)[0].name)
        if len(fitting) != 1:
            raise InputError(f"{several} Choose one, as in {cure}.")
        warn(f"{several} Only one has the columns you named, and it alone is read, as with {cure}.")
        return fitting[0]

    def _has_named_columns(self, sheet: CalamineSheet) -> bool:
        head = sheet.to_python(nrows=header.HEAD_ROWS)
        return any(header.has(list(map(_text, row)), self.options.named) for row in head)

    def _without_marks(
        self, name: str, names: list[str], values: tuple[Any, ...], texts: pa.Array
    ) -> pa.Array:
        """Among numbers a stored 2.5 becomes 25e-1: it does not show what a typed 1,234 means."""
        kinds = cells.classify(texts, self.options.missing.of(name, names))
        words = 2 * (kinds == cells.Kind.WORD).sum() > (kinds != cells.Kind.MISSING).sum()
        if (words or cells.has_padding(texts)) and key(name) not in map(key, self.options.numbers):
            return texts
        written = texts.to_pylist()
        for at, value in enumerate(values):
            if isinstance(value, float) and "." in written[at]:
                exponent = int((number := Decimal(written[at])).as_tuple().exponent)
                written[at] = f"{int(number.scaleb(-exponent))}e{exponent}"
        return pa.array(written, pa.large_string())

    def _warn_of_padding(self, column: str) -> None:
        """Calamine does not say which cells have which format."""
        if not zipfile.is_zipfile(self.path):
            return
        styles = zipfile.Path(self.path, "xl/styles.xml")
        if styles.exists() and _PADDING.search(styles.read_bytes()):
            warn(
                f"{self.name} has a number format that adds zeros in front. If the column "
                f"{column!r} shows 007, it holds 7 and is read as '7'. To keep the zeros, store "
                "its cells as text."
            )


def _cells(sheet: CalamineSheet) -> list[list[Any]]:
    """Text loses the spaces around it. A cell that is merged down counts in each of its rows."""
    rows = [[c.strip() if isinstance(c, str) else c for c in row] for row in sheet.to_python()]
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        if first >= top and 0 <= column - left < sheet.width:
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    return rows


def _typed(values: tuple[Any, ...]) -> pa.Array:
    array = pa.array([None if value == "" else value for value in values])
    return arrays.whole_as_integers(array)


def _text(value: Any) -> str:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)
