"""Reads the cells of a column as categories or as numbers, and tells which are missing."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Column
from covey.data.readers.tables.columns import cells
from covey.data.readers.tables.names import category


def categories(column: Column) -> tuple[list[str], np.ndarray]:
    """The names that occur, perhaps some twice, and for each cell the position of its name."""
    if isinstance(column, np.ndarray):
        column = pa.array(column if column.dtype == bool else numbers(column) + 0.0)  # no -0
    encoded = column.dictionary_encode()
    names = [category(str(value)) for value in encoded.dictionary.to_pylist()]
    return names, encoded.indices.to_numpy()


def numbers(column: np.ndarray) -> np.ndarray:
    """As float64, in which infinity is missing too."""
    return np.where(np.isfinite(column), column, np.nan).astype(np.float64, copy=False)


def labelled(rows: Dataset, label: str) -> Dataset:
    """The rows that have a value in the column `label`. Infinity is none."""
    if isinstance(column := rows.columns()[label], np.ndarray):
        known = np.isfinite(column)
    else:
        names, codes = categories(column)
        known = np.array(names, object).astype(bool)[codes]
    return rows if known.all() else rows._select(np.flatnonzero(known))


def without(column: Column, missing: Sequence[str]) -> Column:
    """The column with "" or NaN for these ways to write a missing value."""
    if isinstance(column, np.ndarray):
        found = cells.without(pa.array(column), missing).to_numpy(zero_copy_only=False)
        return found.astype(np.float64) if column.dtype.kind in "iu" else found
    if column.type != pa.large_string():
        return column
    names, codes = categories(column)
    spellings = [category(text).lower() for text in missing]
    lower = pa.array([name.lower() for name in names], pa.large_string())
    return pc.if_else(cells.is_missing(lower, spellings, ".")[codes], "", column)
