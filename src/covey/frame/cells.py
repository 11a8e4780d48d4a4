"""Finds a column by its name, and reads its cells as numbers or as categories."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from covey.core.datasets.table import Column
from covey.core.errors import InputError, InputTypeError
from covey.data.readers.tables.names import category, key, listed

__all__ = [
    "Column",
    "as_text",
    "categories",
    "find_column",
    "in_order",
    "is_known",
    "key",
    "level_name",
    "listed",
    "numbers",
    "spelled",
]


def find_column(columns: Collection[str], name: str) -> str | None:
    """The one of these columns that `name` means, whatever its case, spaces and underscores."""
    if name in columns:
        return name
    return next((column for column in columns if key(column) == key(name)), None)


def spelled(columns: Collection[str], name: str) -> str:
    """Like `find_column`, but a name that means none is an error."""
    if not isinstance(name, str):
        raise InputTypeError(f"Expected the name of a column, but got a {type(name).__name__}.")
    column = find_column(columns, name)
    if column is None:
        raise InputError(f"The table has no column {name!r}. Its columns are {listed(columns)}.")
    return column


def is_text(column: Column) -> bool:
    return not isinstance(column, np.ndarray)


def as_text(values: Iterable[str]) -> Column:
    return pa.array(values, pa.large_string())


def level_name(value: Any) -> str:
    """One name for `1`, `1.0` and ` 1`, or for `TRUE` and `true`. A missing value is ""."""
    return category(str(value))


def hashed(name: str) -> int:
    """A number of 56 bits for a name, the same in every process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


def in_order(levels: Iterable[str]) -> list[str]:
    """Sorted, as numbers if all are."""
    levels = list(levels)
    try:
        return sorted(levels, key=lambda level: (float(level) if level else -np.inf, level))
    except ValueError:
        return sorted(levels)


def categories(column: Column) -> tuple[list[str], np.ndarray]:
    """The names that occur, perhaps some twice, and for each cell the position of its name."""
    if isinstance(column, np.ndarray):
        column = pa.array(column if column.dtype == bool else numbers(column) + 0.0)  # no -0
    encoded = column.dictionary_encode()
    return list(map(level_name, encoded.dictionary.to_pylist())), encoded.indices.to_numpy()


def positions(names: Sequence[str], codes: np.ndarray, levels: Iterable[Any]) -> np.ndarray:
    """For each cell, given as by `categories`, the position of its level, or -1 if it has none."""
    places = {level: position for position, level in enumerate(levels)}
    for number, boolean in (("0", "false"), ("1", "true")):  # booleans with gaps are numbers
        if boolean in places:
            places.setdefault(number, places[boolean])
    return np.array([places.get(name, -1) for name in names], np.intp)[codes]


def numbers(column: np.ndarray) -> np.ndarray:
    """As float64, in which infinity is missing too."""
    values = column.astype(np.float64, copy=False)
    if column.dtype.kind == "f" and not np.isfinite(values.sum()):
        return np.where(np.isinf(values), np.nan, values)
    return values


def is_known(column: Column) -> np.ndarray:
    """Which cells have a value."""
    if isinstance(column, np.ndarray):
        return np.isfinite(column)
    names, codes = categories(column)
    return np.array(list(map(bool, names)), bool)[codes]


def without_rounding_errors(values: Any, significant: int = 12) -> np.ndarray:
    """Fractions at so many significant digits, so that 0.1 + 0.2 is 0.3."""
    values = np.asarray(values, np.float64)
    if (values == np.trunc(values)).all():
        return values
    with np.errstate(all="ignore"):
        digits = np.clip(significant - 1 - np.floor(np.log10(np.abs(values))), 0, 22)
        rounded = np.round(values * 10.0**digits) / 10.0**digits
    return np.where((digits > 0) & (digits < 22), rounded, values)
