"""Finds the formulas that a workbook holds without their results, as when a program wrote it.

Calamine gives such a cell as empty, and does not say which cells have a formula.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from covey.data.readers.tables.sources import open_document

Place = tuple[int, int]  # a cell's row from 1, and its column from 0

_FORMULA = re.compile(rb"<(\w+:)?f[ >/]")


def unsaved_formulas(path: Path, sheet: str) -> list[Place]:
    """Those of a sheet in an .xlsx, .xlsm or .ods file."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as book:
        if "content.xml" in book.namelist():
            places = open_document.unsaved_formulas(book.read("content.xml"), sheet)
            return [(row + 1, column) for row, column in places]
        if "xl/workbook.xml" in book.namelist():
            return _in_excel(book, sheet)
    return []


def _in_excel(book: zipfile.ZipFile, sheet: str) -> list[Place]:
    workbook = ElementTree.fromstring(book.read("xl/workbook.xml"))
    part = _part_of(book, workbook, sheet)
    if not _FORMULA.search(book.read(part)):
        return []
    empty, zeros, has_results = [], [], False
    for place, cell in _excel_cells(book, part):
        if cell.find("{*}f") is None:
            continue
        result = cell.findtext("{*}v")
        is_text = cell.find("{*}is") is not None or (cell.get("t") == "str" and result is not None)
        if result == "0":
            zeros.append(place)
        elif result or is_text:
            has_results = True
        else:
            empty.append(place)
    # XlsxWriter stores 0 for every result, and asks the spreadsheet to calculate them.
    calculation = workbook.find("{*}calcPr")
    is_pending = calculation is not None and calculation.get("fullCalcOnLoad") in ("1", "true")
    return sorted(empty + zeros) if is_pending and not has_results else empty


def _part_of(book: zipfile.ZipFile, workbook: ElementTree.Element, sheet: str) -> str:
    """The name of a sheet's file in the archive."""
    entry = next(each for each in workbook.iterfind(".//{*}sheet") if each.get("name") == sheet)
    link = next(value for name, value in entry.items() if name.endswith("}id"))
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
    part = "xl/" + target.removeprefix("/").removeprefix("xl/")
    return next(name for name in book.namelist() if name.lower() == part.lower())


def _excel_cells(book: zipfile.ZipFile, part: str) -> Iterator[tuple[Place, ElementTree.Element]]:
    """A row or a cell that does not give its position follows the one before."""
    row = 0
    with book.open(part) as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag.rpartition("}")[2] != "row":
                continue
            row, column = int(element.get("r", row + 1)), -1
            for cell in element.iterfind("{*}c"):
                column = _column_of(cell.attrib["r"]) if "r" in cell.attrib else column + 1
                yield (row, column), cell
            element.clear()


def _column_of(reference: str) -> int:
    """
    >>> _column_of("A7"), _column_of("AB12")
    (0, 27)
    """
    number = 0
    for letter in reference.rstrip("0123456789").upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1
