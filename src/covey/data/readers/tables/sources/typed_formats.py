"""Formats whose values have types: Parquet, JSON Lines, and tables in memory."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from covey.core.checks import require
from covey.core.errors import InputError
from covey.data.readers.limits import MAX_NESTING
from covey.data.readers.tables.names import Spellings, key
from covey.data.readers.tables.sources import base
from covey.data.readers.tables.sources.base import Chunk, Source


class Parquet(Source):
    def __init__(self, path: Path, wanted: Sequence[str] | None) -> None:
        """Reads no more than it must to give the columns `wanted`."""
        super().__init__(path)
        self.wanted = wanted

    def chunks(self) -> Iterator[Chunk]:
        import pyarrow.parquet as pq

        try:
            _register_pandas_types(pq.read_schema(self.path))
            with pa.OSFile(str(self.path)) as raw, pq.ParquetFile(raw, pre_buffer=False) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                row_bytes = sum(g.total_byte_size for g in groups) / max(file.metadata.num_rows, 1)
                names = self._needed(file.schema_arrow.names)
                for batch in file.iter_batches(base.rows_per_chunk(8 * row_bytes), columns=names):
                    yield _chunk(list(zip(batch.schema.names, batch.columns, strict=True)), self)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.name} cannot be read as Parquet: {error}") from error

    def _needed(self, names: list[str]) -> list[str] | None:
        keys = set(map(key, self.wanted or ()))
        needed = [name for name in names if key(name) in keys]
        return needed if keys and keys == set(map(key, needed)) else None


class JsonLines(Source):
    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self.encoding = encoding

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
        return _chunk([(n, v + [None] * (length - len(v))) for n, v in columns.items()], self)


class Frame(Source):
    """A pandas or Arrow table, or a mapping from names to columns."""

    def __init__(self, table: Any, wanted: Sequence[str] | None, name: str = "The table") -> None:
        super().__init__(name)
        if hasattr(table, "iloc"):
            levels = [(n, table.index.get_level_values(n)) for n in table.index.names if n]
            self.columns = [*(item for item in levels if item[0] not in table), *table.items()]
        elif isinstance(table, Mapping):
            self.columns = list(table.items())
        else:
            table = pa.table(table)
            self.columns = list(zip(table.column_names, table.columns, strict=True))
        keys = set(map(key, wanted or ()))
        needed = [(name, values) for name, values in self.columns if key(str(name)) in keys]
        if keys and len(needed) >= len(keys):
            self.columns = needed

    def chunks(self) -> Iterator[Chunk]:
        if self.columns:
            yield _chunk([(str(name), values) for name, values in self.columns], self)


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested deeper than the limit of {MAX_NESTING} levels.")


def _flat(row: dict[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    if depth > MAX_NESTING:
        raise RecursionError
    flat: dict[str, Any] = {}
    for name, value in row.items():
        inner = type(value) is dict
        flat |= _flat(value, f"{prefix}{name}.", depth + 1) if inner else {prefix + name: value}
    return flat


def _chunk(columns: list[tuple[str, Any]], origin: Source) -> Chunk:
    """Makes Arrow arrays of the columns. A struct's fields become columns like `outer.inner`."""
    names, arrays, untyped = [], [], []
    pending = [(name, values, 0) for name, values in reversed(columns)]
    while pending:
        name, values, depth = pending.pop()
        place = f"{origin.name}, column {name!r}"
        if depth > MAX_NESTING:
            raise too_deep(place)
        array, mixed = _to_arrow(values, place)
        if _is_pandas(array.type):
            array = _as_pandas_shows(array)
        if pa.types.is_struct(array.type):
            fields = zip(array.type, array.flatten(), strict=True)
            pending += reversed([(f"{name}.{f.name}", child, depth + 1) for f, child in fields])
            continue
        names.append(name)
        arrays.append(array)
        untyped.append(mixed)
    base.check_width(len(names), origin)
    if len(set(map(len, arrays))) > 1:
        lengths = ", ".join(f"{n!r} has {len(a)}" for n, a in zip(names, arrays, strict=True))
        raise InputError(f"All columns need the same number of rows, but {lengths}.")
    return Chunk(names, arrays, untyped, len(arrays[0]) if arrays else 0)


def _to_arrow(values: Any, place: str) -> tuple[Any, bool]:
    """The column as one array, and whether its values were of mixed types and are now text."""
    if isinstance(values, pa.ChunkedArray):
        wide = values.cast(pa.large_string()) if values.type == pa.string() else values
        return wide.combine_chunks(), False
    if isinstance(values, pa.Array):
        return values, False
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise InputError(f"{place}: expected a value for each row, but got {values!r}.")
    if getattr(values, "ndim", 1) > 1:
        array = _to_arrow(np.ravel(values), place)[0]
        for size in reversed(values.shape[1:]):
            array = pa.FixedSizeListArray.from_arrays(array, size)
        return array, False
    if hasattr(values, "__dlpack__"):
        values = np.asanyarray(values)
        if values.dtype.kind == "m" and np.datetime_data(values.dtype)[0] in ("W", "D", "h", "m"):
            values = values.astype("m8[s]")  # Arrow has no longer unit
    try:
        # Arrow would take True for 1.0 in a list that also holds floats.
        if not isinstance(values, list) or not {bool, float} <= set(map(type, values)):
            return _to_arrow(pa.array(values), place)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        if isinstance(error, UnicodeError) or not all(map(_is_scalar, values)):
            raise InputError(f"{place}: the values are not of one type ({error}).") from None
    return pa.array(map(_as_cell, values), pa.large_string()), True


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str) or not hasattr(value, "__len__")


def _as_cell(value: Any) -> str:
    absent = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if absent or type(value).__name__ == "NAType" else str(value).strip()


def _is_pandas(type_: pa.DataType) -> bool:
    """Whether these are pandas' intervals or periods, which Arrow holds as plain numbers."""
    values = type_.value_type if pa.types.is_dictionary(type_) else type_
    return getattr(values, "extension_name", "").startswith("pandas.")


def _as_pandas_shows(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return _as_pandas_shows(array.dictionary).take(array.indices)
    values = array.type.to_pandas_dtype().__from_arrow__(array)
    return pa.array(map(str, values), pa.large_string()).take(
        pa.array(np.arange(len(values)), mask=values.isna())
    )


def _register_pandas_types(schema: pa.Schema) -> None:
    """Arrow knows pandas' own types only once pandas has converted a value of one."""
    if any(b"pandas." in (f.metadata or {}).get(b"ARROW:extension:name", b"") for f in schema):
        pa.array(require("pandas", extra="pandas").array([], "period[D]"))
