"""A sheet of an Excel or OpenDocument workbook."""

import datetime
import re
import zipfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from covey.core.errors import EmptyTableError, InputError, option, warn
from covey.data.readers.tables.columns import arrays, cells
from covey.data.readers.tables.names import key, listed
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources import header, open_document
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.readers.tables.sources.unsaved_formulas import unsaved_formulas
from covey.data.variables import SECONDS, Variable

_PADDING = re.compile(rb'formatCode="0[-0\\ ]*0"')
_DURATIONS = (datetime.timedelta, datetime.time)
_FIRST_YEARS = (1900, 1904)  # of Excel's two calendars
_Range = tuple[tuple[int, int], tuple[int, int]]  # its first and last row and column


class Workbook(Source):
    """Cells have the values that they store, whatever their format shows. An error is empty."""

    keeps_zeros = True

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path)
        self.options, self._is_open_document = options, path.suffix.lower() == ".ods"

    def chunks(self) -> Iterator[Chunk]:
        names, rows = self._table()
        unread, numbers = self.options.unread(names), list(rows)
        columns, untyped, variables = [], [], {}
        for index, name in enumerate(names):
            values = [row[index] for row in rows.values()]
            if name not in unread and (variable := self._time_variable(name, values, numbers)):
                variables[name] = variable
                values = list(map(_seconds, values)) if variable.unit else values
            array, is_untyped = self._array(name, names, values)
            columns.append(array)
            untyped.append(is_untyped)
        chunk = Chunk(names, columns, untyped, len(rows), variables)
        if rows:
            header.refuse_totals(chunk, self, len(rows))
        yield chunk

    def row_number(self, record: int) -> int:
        return list(self._table()[1])[record]

    def _array(self, name: str, names: list[str], values: list[Any]) -> tuple[pa.Array, bool]:
        """A column, and whether it is text that may stand for numbers."""
        kinds = {type(value) for value in values if value != ""}
        if kinds & {int, float} and self._is_named_as_text(name):
            self._warn_of_padding(name)
        if kinds == {bool} or (kinds and kinds <= {int, float}):
            return _typed(values), False
        texts = pa.array(map(_text, values), pa.large_string())
        if float in kinds and not self._is_named_as_text(name):
            texts = self._without_marks(name, names, values, texts)
        return texts, True

    def _is_named_as_text(self, name: str) -> bool:
        named = filter(None, [self.options.client, *self.options.text])
        return key(name) in map(key, named)

    def _time_variable(self, name: str, values: list[Any], rows: list[int]) -> Variable | None:
        """Dates, or durations, which are also the times without a date."""
        dates = [value for value in values if isinstance(value, datetime.date)]
        if any(date.year not in _FIRST_YEARS for date in dates):
            return Variable("date")
        if self._is_named_as_text(name) or not any(isinstance(v, _DURATIONS) for v in values):
            return None
        codes = cells.codes(tuple(self.options.missing.of(name, [name])))
        for row, value in zip(rows, values, strict=True):
            place = f"{self.name}, row {row}, column {name!r}"
            if isinstance(value, datetime.date):
                raise InputError(
                    f"{place}: this is 24 hours or more, in a format for times of day. Give the "
                    "column the format [h]:mm:ss, which keeps the days."
                )
            if type(value) in (int, float) and value and value not in codes:
                raise InputError(
                    f"{place}: {value:g} is a plain number among durations. Give the whole column "
                    f"one format, or name the number in {option('missing')}."
                )
        return Variable("number", unit=SECONDS)

    def _table(self) -> tuple[list[str], dict[int, list[Any]]]:
        """The columns' names, and the rows of data by their numbers."""
        try:
            with CalamineWorkbook.from_path(self.path) as book:
                sheet = self._sheet(book)
        except (CalamineError, OSError) as error:
            raise InputError(
                f"{self.name} cannot be read as a workbook ({error}). Save it again as .xlsx, "
                "without a password."
            ) from None
        rows = _cells(sheet, self._merged(sheet))
        above = sheet.start[0] if sheet.start else 0
        head: list[header.Row] = [[] for _ in range(above)]
        head += [list(map(_text, row)) for row in rows[: header.HEAD_ROWS]]
        names, skip = header.find_header(head, self.name, self.options)
        if len(names) != sheet.width:
            raise InputError(
                f"{self.name}: {option('columns')} names {len(names)} columns, but the sheet has "
                f"{sheet.width}."
            )
        self._refuse_unsaved_formulas(sheet, names, skip)
        numbered = enumerate(rows, above + 1)
        filled = {at: row for at, row in numbered if at > skip and row.count("") < len(row)}
        return names, self._without_notes(filled)

    def _refuse_unsaved_formulas(self, sheet: CalamineSheet, names: list[str], skip: int) -> None:
        """From the header down, in the columns that are read."""
        left, unread = sheet.start[1] if sheet.start else 0, self.options.unread(names)
        for row, column in unsaved_formulas(self.path, sheet.name):
            name = names[column - left] if 0 <= column - left < len(names) else ""
            is_read = name not in unread if name else self.options.only is None
            if row >= skip and is_read:
                raise InputError(
                    f"{self.name}, row {row}, column {name or column + 1!r}: the formula was saved "
                    "without its result. Open the file in a spreadsheet program, let it "
                    "recalculate, and save it again."
                )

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
        worksheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        if (wanted := self.options.sheet) is not None:
            names = [each.name for each in worksheets if key(each.name) == key(wanted)]
            if wanted not in names and len(names) != 1:
                sheets = listed(each.name for each in worksheets)
                raise InputError(f"{self.name} has no sheet {wanted!r}. Its sheets are {sheets}.")
            return self._read(book, wanted if wanted in names else names[0])
        shown = (each for each in worksheets if each.visible == SheetVisibleEnum.Visible)
        filled = [sheet for each in shown if (sheet := self._read(book, each.name)).height]
        if not filled:
            raise EmptyTableError(f"{self.name} has no rows.")
        if len(filled) == 1:
            return filled[0]
        fitting = [sheet for sheet in filled if self._has_named_columns(sheet)]
        several = f"{self.name} has several sheets: {listed(sheet.name for sheet in filled)}."
        cure = option("sheet", (fitting or filled)[0].name)
        if len(fitting) != 1:
            raise InputError(f"{several} Choose one, as in {cure}.")
        warn(f"{several} Only one has the columns you named, and it alone is read, as with {cure}.")
        return fitting[0]

    def _read(self, book: CalamineWorkbook, sheet: str) -> CalamineSheet:
        return book.get_sheet_by_name(sheet, load_merged_cells=not self._is_open_document)

    def _merged(self, sheet: CalamineSheet) -> Iterable[_Range]:
        if not self._is_open_document:
            return sheet.merged_cell_ranges
        with zipfile.ZipFile(self.path) as book:
            return open_document.merged_down(book.read("content.xml"), sheet.name)

    def _has_named_columns(self, sheet: CalamineSheet) -> bool:
        head = sheet.to_python(nrows=header.HEAD_ROWS)
        return any(header.has(list(map(_text, row)), self.options.named) for row in head)

    def _without_marks(
        self, name: str, names: list[str], values: list[Any], texts: pa.Array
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


def _cells(sheet: CalamineSheet, merged: Iterable[_Range]) -> list[list[Any]]:
    """Text loses the spaces around it. A cell that is merged down counts in each of its rows."""
    rows = [[c.strip() if isinstance(c, str) else c for c in row] for row in sheet.to_python()]
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in merged:
        if first >= top and 0 <= column - left < sheet.width:
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    return rows


def _typed(values: list[Any]) -> pa.Array:
    array = pa.array([None if value == "" else value for value in values])
    return arrays.whole_as_integers(array)


def _seconds(value: Any) -> Any:
    """A duration as seconds. All else stays."""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def _text(value: Any) -> str:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)
