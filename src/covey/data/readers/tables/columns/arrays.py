"""Converts Arrow's arrays to a dataset's columns. Lists become tensors."""

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.datasets import table
from covey.core.errors import InputError, option
from covey.core.types import STRING, TensorType
from covey.data import conversions
from covey.data.readers.limits import MAX_NESTING
from covey.data.readers.tables.sources.base import Cell, too_deep

Shape = tuple[int | None, ...]

_TICKS_A_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def unnest(
    array: pa.Array, cell: Callable[[int], Cell] | None
) -> tuple[pa.Array, Shape, Callable[[int], int]]:
    """The values inside any lists, the shape of a row, and the row that a value belongs to.

    The values are numbers, large strings, large binaries or nulls. Unless `cell` is None, what
    no dataset can hold is refused there.
    """
    levels: list[pa.Array] = []
    shape: list[int | None] = []

    def row(at: int) -> int:
        for level in reversed(levels):
            at = int(np.searchsorted(np.cumsum(_lengths(level)), at, side="right"))
        return at

    while isinstance(array.type, _LISTS) and not pa.types.is_map(array.type):
        lengths = _lengths(array)
        uneven = np.flatnonzero(lengths != lengths[:1])
        if cell and len(levels) == MAX_NESTING:
            raise too_deep(str(cell(0)))
        if cell and array.null_count:
            raise no_list(cell(row(pc.index(array.is_null(), True).as_py())))
        if cell and levels and len(uneven):
            place = cell(row(uneven[0]))
            raise InputError(f"{place}: the inner lists differ in length. Only the outer one may.")
        shape.append(None if len(uneven) else int(lengths.max(initial=0)))
        levels.append(array)
        array = array.flatten()
    try:
        return _simplified(array), tuple(shape), row
    except pa.ArrowException as error:
        assert cell is not None
        raise InputError(
            f"{cell(0)}: a dataset cannot hold values of type {array.type}. Choose the other "
            f"columns with {option('select')}."
        ) from error


def no_list(cell: Cell) -> InputError:
    return InputError(f"{cell}: the list is missing. Write an empty list, or leave the row out.")


def nest(values: pa.Array, original: pa.Array, leaf: TensorType) -> pa.Array:
    """Groups a column's values by row again, in lists of one level."""
    if not leaf.shape:
        return values
    sizes = _lengths(original) * math.prod(leaf.dims[1:])
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(sizes)]), values)


def to_column(chunks: list[pa.Array], leaf: TensorType) -> table.Column:
    """Copies arrays made by `nest` into one column. Nulls become NaN."""
    if leaf.dtype == STRING and not leaf.shape:
        return pa.concat_arrays(chunks)
    flat = [chunk.flatten() if leaf.shape else chunk for chunk in chunks]
    values = table.concatenate([part.to_numpy(zero_copy_only=False) for part in flat])
    if leaf.has_known_shape:
        return values.reshape(sum(map(len, chunks)), *leaf.dims)
    ends = np.cumsum(np.concatenate(list(map(_lengths, chunks))))
    inner = leaf.dims[1:]
    rows = np.split(values, ends[:-1])
    return table.stack(
        [row.reshape(len(row) // (math.prod(inner) or 1), *inner) for row in rows], leaf
    )


def as_text(values: pa.Array) -> pa.Array:
    """Any values as text. What is missing becomes the empty string."""
    if pa.types.is_floating(values.type):
        values = whole_as_integers(pc.if_else(pc.is_nan(values), None, values))  # 1e+10 is no id
    return values.cast(pa.large_string()).fill_null("")


def whole_as_integers(values: pa.Array) -> pa.Array:
    """For formats, and columns with a missing value, that hold every number as a float."""
    if not pa.types.is_floating(values.type):
        return values
    whole = pc.and_(pc.equal(pc.trunc(values), values), pc.less(pc.abs(values), 2.0**53))
    return values if whole.false_count else values.cast(pa.int64())


def as_decimals(values: pa.Array) -> pa.Array:
    """32-bit floats become the decimals that they show, in 64 bits. All else stays."""
    if values.type != pa.float32():
        return values
    return pa.array(
        conversions.as_decimals(values.to_numpy(zero_copy_only=False)), from_pandas=True
    )


def dtype_of(type_: pa.DataType) -> np.dtype:
    return pa.nulls(0, type_).to_numpy(zero_copy_only=False).dtype


def _simplified(array: pa.Array) -> pa.Array:
    is_ = pa.types
    if is_.is_dictionary(array.type):
        return _simplified(array.dictionary_decode())
    if is_.is_decimal(array.type):
        return array.cast(pa.large_string()).cast(pa.float64() if array.type.scale else pa.int64())
    if is_.is_duration(array.type):
        ticks = array.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, _TICKS_A_SECOND[array.type.unit])
    if is_.is_float16(array.type):
        return array.cast(pa.float32())
    if is_.is_integer(array.type) or is_.is_floating(array.type) or array.type in ("bool", "null"):
        return array
    raw = "binary" in str(array.type) and not array.type.num_fields
    return array.cast(pa.large_binary() if raw else pa.large_string())


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
