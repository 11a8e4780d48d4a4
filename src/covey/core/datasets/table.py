"""`Table`: the columnar storage behind datasets. Many datasets can be views of one table."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from covey.core.errors import FederatedTypeError, InputError, add_context
from covey.core.representation import structs
from covey.core.representation.containers import Container, split
from covey.core.representation.tensors import cast, infer_tensor, is_jax_array
from covey.core.types import STRING, StructType, TensorType, Type, map_leaves

# A column is an Arrow array for scalar strings, an array of arrays where the rows' shapes differ,
# and otherwise a read-only NumPy array with the rows along its first axis.
Column = Any

ALIGNMENT = 64  # JAX reads a buffer that starts on this boundary without copying it


class Table:
    """One immutable column for each leaf of `row_type`.

    `shared` marks a table that holds many clients, and is worth keeping on the device. `multiplied`
    marks one in which several rows may come from one original, as after `Dataset.repeat`.
    """

    __slots__ = ("__weakref__", "cache", "columns", "length", "multiplied", "row_type", "shared")

    def __init__(
        self,
        columns: Iterable[Column],
        row_type: Type,
        shared: bool = False,
        multiplied: bool = False,
    ) -> None:
        self.columns = tuple(map(_seal, columns, row_type.tensors))
        self.row_type = row_type
        self.length = len(self.columns[0]) if self.columns else 0
        self.shared, self.multiplied = shared, multiplied
        self.cache: dict[Any, Any] = {}  # what is derived from the columns, so dies with them

    def __reduce__(self) -> tuple[Any, ...]:
        # A slice of an Arrow array would take all of that array along.
        columns = [c if isinstance(c, np.ndarray) else concatenate([c]) for c in self.columns]
        return Table, (columns, self.row_type, self.shared, self.multiplied)

    @staticmethod
    def from_slices(value: Any, copy: bool = True) -> Table:
        """Takes arrays or lists, alone or in containers, with the rows along their first axis."""
        columns: list[Column] = []
        row_type = _row_type(_collect(value, columns, copy))
        if not columns:
            raise InputError("A dataset needs at least one column.")
        if len(set(map(len, columns))) > 1:
            named = zip(structs.paths(row_type), columns, strict=True)
            lengths = ", ".join(f"{name} has {len(column)}" for name, column in named)
            raise InputError(f"All columns need the same number of rows, but {lengths}.")
        return Table(columns, row_type)

    @staticmethod
    def empty(row_type: Type) -> Table:
        return Table((stack([], leaf) for leaf in row_type.tensors), row_type)

    @staticmethod
    def concatenate(parts: Sequence[tuple[Table, int, int]], shared: bool = False) -> Table:
        """Joins the rows from start to stop of tables that have one row type."""
        first = parts[0][0]
        columns = (
            concatenate([table.columns[index][start:stop] for table, start, stop in parts])
            for index in range(len(first.columns))
        )
        return Table(columns, first.row_type, shared, any(part[0].multiplied for part in parts))

    def take(self, rows: np.ndarray) -> Table:
        taken = (c[rows] if isinstance(c, np.ndarray) else c.take(rows) for c in self.columns)
        return Table(taken, self.row_type, multiplied=self.multiplied)

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """Each column's rows as a NumPy array."""
        parts = (column[start:stop] for column in self.columns)
        return [p if isinstance(p, np.ndarray) else p.to_numpy(zero_copy_only=False) for p in parts]

    def converted(self, row_type: Type) -> Table:
        """This table with the column order, dtypes and containers of `row_type`. Made once."""
        if row_type.key == self.row_type.key:
            return self
        if row_type.key not in self.cache:
            indexes = structs.build(range(len(self.columns)), self.row_type)
            order = zip(structs.leaves_of(indexes, row_type), row_type.tensors, strict=True)
            columns = [self._cast(index, leaf) for index, leaf in order]
            self.cache[row_type.key] = Table(columns, row_type, self.shared, self.multiplied)
        return self.cache[row_type.key]

    def _cast(self, index: Any, want: TensorType) -> Column:
        if not isinstance(index, int):
            raise FederatedTypeError(f"Expected {want} but got a struct.")
        column, found = self.columns[index], self.row_type.tensors[index]
        if found == want:
            return column
        try:
            if not want.fits(found.shape):
                raise FederatedTypeError(f"Expected {want} but got {found}.")
            if not want.has_known_shape:
                return stack([cast(np.asarray(row), want) for row in column], want)
            if (index, want) not in self.cache:
                self.cache[index, want] = cast(_whole(np.asarray(column), want), want)
        except FederatedTypeError as error:
            if name := structs.paths(self.row_type)[index]:
                add_context(error, f"  in the column {name!r}")
            raise
        return self.cache[index, want]


def _whole(values: np.ndarray, want: TensorType) -> np.ndarray:
    """Files often write class numbers as 1.0. Those may be taken for integers, if floats of their
    width hold every integer up to them."""
    if values.dtype.kind != "f" or want.dtype.kind not in "iu":
        return values
    exact = (values == np.trunc(values)) & (np.abs(values) <= 2 ** np.finfo(values.dtype).nmant)
    return values.astype(np.int64) if exact.all() else values


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that JAX can use in place."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def concatenate(columns: Sequence[Column]) -> Column:
    first = columns[0]
    if not isinstance(first, np.ndarray):
        import pyarrow as pa

        if len({column.type for column in columns}) > 1:
            columns = [column.cast(pa.large_binary()) for column in columns]
        return pa.concat_arrays(columns)
    if first.dtype == object:
        return np.concatenate(columns)
    out = aligned((sum(map(len, columns)), *first.shape[1:]), first.dtype)
    return np.concatenate(columns, out=out)


def stack(rows: Sequence[Any], leaf: TensorType) -> Column:
    """Makes a column of values that all have the type `leaf`."""
    if not leaf.has_known_shape:
        return np.fromiter((read_only(np.array(row)) for row in rows), object, len(rows))
    if leaf.dtype == STRING and not leaf.shape:  # NumPy would keep 0-d arrays of text as they are
        rows = [row.item() if isinstance(row, np.ndarray) else row for row in rows]
    dtype = object if leaf.dtype == STRING else leaf.dtype
    return np.array(rows, dtype).reshape(len(rows), *leaf.dims)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def batch_type(row_type: Type) -> Type:
    """The type of any number of rows."""
    return _batch_type(row_type.key, row_type)


@functools.lru_cache(maxsize=256)
def _batch_type(key: str, row_type: Type) -> Type:
    return map_leaves(lambda leaf: TensorType(leaf.dtype, (None, *leaf.shape)), row_type)


def row_type_of(element: Type) -> Type | None:
    """The inverse of `batch_type`, or None where `element` is not the type of a batch."""
    return _row_type_of(element.key, element)


@functools.lru_cache(maxsize=256)
def _row_type_of(key: str, element: Type) -> Type | None:
    shapes = [leaf.shape for leaf in element.tensors]
    if shapes and all(shape and shape[0] is None and None not in shape[1:] for shape in shapes):
        return map_leaves(lambda leaf: TensorType(leaf.dtype, leaf.shape[1:]), element)
    return None


def _seal(column: Column, leaf: TensorType) -> Column:
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype == object and leaf.shape == ():
        import pyarrow as pa

        raw = bytes in set(map(type, column))
        return pa.array(column, pa.large_binary() if raw else pa.large_string())
    return read_only(column) if column.flags.writeable else column


def _collect(value: Any, columns: list[Column], copy: bool) -> Any:
    """Appends the columns in `value`, and returns a hashable outline of the row type."""
    if type(value) is not np.ndarray and (named := _named_columns(value)) is not None:
        value = named
    if not isinstance(value, list) and (parts := split(value)):
        return parts[0], tuple([_collect(child, columns, copy) for child in parts[1]])
    column = _to_column(value, copy)
    columns.append(column)
    return (column.dtype, column.shape[1:]) if isinstance(column, np.ndarray) else (STRING, ())


@functools.lru_cache(maxsize=256)
def _row_type(outline: Any) -> Type:
    if isinstance(outline[0], Container):
        return StructType.of(outline[0], map(_row_type, outline[1]))
    return TensorType(*outline)


def _named_columns(value: Any) -> dict[Any, Any] | None:
    """The columns of an Arrow or pandas table."""
    names = getattr(value, "column_names", None)
    if names is None and hasattr(value, "iloc"):
        names = getattr(value, "columns", None)
    return None if names is None else {name: value[name] for name in names}


def _to_column(value: Any, copy: bool) -> Column:
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return value.copy() if copy else value
    pa = sys.modules.get("pyarrow")
    if pa is not None and isinstance(value, pa.Array | pa.ChunkedArray):
        if value.null_count:
            raise InputError(f"A column has {value.null_count} missing values. Fill or drop them.")
        if isinstance(value, pa.ChunkedArray):
            value = value.combine_chunks()
        if value.type in (pa.string(), pa.large_string()):
            return value.cast(pa.large_string())
        if value.type in (pa.binary(), pa.large_binary()):
            return value.cast(pa.large_binary())
        value = value.to_numpy(zero_copy_only=False)
        value = list(value) if value.dtype == object else value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError("A column has masked values. Fill or drop them.")
    column = infer_tensor(list(value) if isinstance(value, range) else value)
    if not column.ndim:
        raise InputError(f"A column needs one entry for each row, but {value!r} is a single value.")
    return column.copy() if copy and not is_jax_array(value) else column
