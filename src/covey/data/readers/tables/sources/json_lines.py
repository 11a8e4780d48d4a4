"""JSON Lines: an object on each line."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from covey.core.errors import InputError
from covey.data.readers.limits import MAX_NESTING
from covey.data.readers.tables.names import Spellings
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources import base
from covey.data.readers.tables.sources.base import Chunk, Source, too_deep
from covey.data.readers.tables.sources.typed_columns import to_chunk


class JsonLines(Source):
    def __init__(self, path: Path, encoding: str, options: Options) -> None:
        super().__init__(path)
        self.encoding, self.options = encoding, options

    def chunks(self) -> Iterator[Chunk]:
        spellings = Spellings()
        columns: dict[str, list[Any]] = {}
        length = size = 0
        for number, line in self._lines():
            row = self._parse(number, line)
            for name, value in zip(spellings.resolve(list(row)), row.values(), strict=True):
                values = columns.setdefault(name, [])
                values += [None] * (length - len(values))
                values.append(value)
            base.check_width(len(columns), self)
            length, size = length + 1, size + len(line)
            if size > base.CHUNK_BYTES:
                yield self._padded(columns, length)
                columns, length, size = {}, 0, 0
        if length:
            yield self._padded(columns, length)

    def row_number(self, record: int) -> int:
        return next(number for at, (number, _) in enumerate(self._lines()) if at == record)

    def _lines(self) -> Iterator[tuple[int, str]]:
        with base.open_text(self.path, self.encoding) as file:
            yield from (
                item for item in enumerate(base.lines(file, self.path), 1) if item[1].strip()
            )

    def _parse(self, number: int, line: str) -> dict[str, Any]:
        place, cure = f"{self.name}, row {number}", "JSON Lines has one whole object on each line."
        try:
            row = json.loads(line)
            flat = _flat(row) if type(row) is dict and dict in map(type, row.values()) else row
        except RecursionError:
            raise too_deep(place) from None
        except ValueError as error:
            problem = f"{error.msg} at character {error.colno}" if hasattr(error, "msg") else error  # type: ignore[attr-defined]
            raise InputError(f"{place}: this is not valid JSON ({problem}). {cure}") from None
        if type(row) is not dict or not row:
            raise InputError(f"{place}: this is not a JSON object with fields. {cure}")
        if number == 1:
            self._refuse_document(row)
        return flat

    def _refuse_document(self, first: dict[str, Any]) -> None:
        """Refuses a whole table on one line, which would pass for one row."""
        if {"users", "user_data"} <= first.keys():
            raise InputError(
                f"{self.name} is a LEAF file, not a table. Read it with covey.data.read_leaf."
            )
        nested = all(isinstance(value, list | dict) for value in first.values())
        if nested and ".json" in self.path.suffixes and len(list(islice(self._lines(), 2))) == 1:
            raise InputError(
                f"{self.name} is one JSON document, and not a row on each line. Save it as JSON "
                "Lines; in pandas, with to_json(orient='records', lines=True)."
            )

    def _padded(self, columns: dict[str, list[Any]], length: int) -> Chunk:
        padded = [(name, each + [None] * (length - len(each))) for name, each in columns.items()]
        return to_chunk(padded, self, self.options)


def _flat(row: dict[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    if depth > MAX_NESTING:
        raise RecursionError
    flat: dict[str, Any] = {}
    for name, value in row.items():
        inner = type(value) is dict
        flat |= _flat(value, f"{prefix}{name}.", depth + 1) if inner else {prefix + name: value}
    return flat
