"""Makes a chunk of columns whose values have types: lists, or the arrays of any library."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from covey.core.errors import InputError
from covey.data.readers.limits import MAX_NESTING
from covey.data.readers.tables.columns.arrays import as_text, unnest
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources import base
from covey.data.readers.tables.sources.base import Chunk, Source, too_deep
from covey.data.variables import SECONDS, Variable

_MOST_LEVELS = 10_000  # a larger dictionary only compresses text


def to_chunk(columns: list[tuple[str, Any]], origin: Source, options: Options) -> Chunk:
    """Makes Arrow arrays of the columns. A struct's fields become columns like `outer.inner`."""
    unread = options.unread([name for name, _ in columns])
    names, arrays, untyped, variables = [], [], [], {}
    pending = [(name, values, 0) for name, values in reversed(columns)]
    while pending:
        name, values, depth = pending.pop()
        place = f"{origin.name}, column {name!r}"
        if depth > MAX_NESTING:
            raise too_deep(place)
        if name in unread and not _is_scalar(values):
            values = pa.nulls(len(values))
        elif name in unread:
            continue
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
        if variable := _variable(array):
            variables[name] = variable
    base.check_width(len(names), origin)
    if len(set(map(len, arrays))) > 1:
        lengths = ", ".join(f"{n!r} has {len(a)}" for n, a in zip(names, arrays, strict=True))
        raise InputError(f"All columns need the same number of rows, but {lengths}.")
    return Chunk(names, arrays, untyped, len(arrays[0]) if arrays else 0, variables)


def _variable(array: pa.Array) -> Variable | None:
    """What the array's type says that a dataset's dtype will not."""
    is_dictionary = pa.types.is_dictionary(array.type)
    values = array.dictionary if is_dictionary else array
    if pa.types.is_date(values.type) or pa.types.is_timestamp(values.type):
        return Variable("date")
    if pa.types.is_duration(values.type):
        return Variable("number", unit=SECONDS)
    is_plain = not (pa.types.is_nested(values.type) or "binary" in str(values.type))
    if is_dictionary and is_plain and len(values) <= _MOST_LEVELS:
        levels = as_text(unnest(values, None)[0]).to_pylist()
        return Variable("category", tuple(dict.fromkeys(levels)))
    return None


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
        return pa.DictionaryArray.from_arrays(array.indices, _as_pandas_shows(array.dictionary))
    values = array.type.to_pandas_dtype().__from_arrow__(array)
    return pa.array(map(str, values), pa.large_string()).take(
        pa.array(np.arange(len(values)), mask=values.isna())
    )
