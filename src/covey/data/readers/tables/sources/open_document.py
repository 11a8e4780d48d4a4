"""Reads from an OpenDocument spreadsheet what Calamine does not give."""

from collections.abc import Iterator
from xml.etree import ElementTree

Place = tuple[int, int]  # a cell's row and column, from 0

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"


def unsaved_formulas(content: bytes, sheet: str) -> Iterator[Place]:
    """`content` is the file's content.xml."""
    if b":formula=" not in content:
        return
    for place, cell in _cells(content, sheet):
        has_result = f"{_OFFICE}value-type" in cell.attrib or len(cell) > 0
        if f"{_TABLE}formula" in cell.attrib and not has_result:
            yield place


def merged_down(content: bytes, sheet: str) -> Iterator[tuple[Place, Place]]:
    """The first and the last place of each cell that spans several rows."""
    if b":number-rows-spanned=" not in content:
        return
    for (row, column), cell in _cells(content, sheet):
        if (rows := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1:
            yield (row, column), (row + rows - 1, column)


def _cells(content: bytes, sheet: str) -> Iterator[tuple[Place, ElementTree.Element]]:
    """A cell that is repeated comes once."""
    tables = ElementTree.fromstring(content).iter(f"{_TABLE}table")
    table = next(each for each in tables if each.get(f"{_TABLE}name") == sheet)
    row = 0
    for element in table.iter(f"{_TABLE}table-row"):
        column = 0
        for cell in element:
            yield (row, column), cell
            column += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
        row += int(element.get(f"{_TABLE}number-rows-repeated", 1))
