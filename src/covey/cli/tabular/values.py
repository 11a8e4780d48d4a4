"""The cells of a column as categories or as numbers."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.data.readers.tables import cells

# Not "none" or "-", which are missing among numbers but make good categories.
_MISSING = frozenset(("?", "n/a", "n.a.", "#n/a", "na", "<na>", "nan", "null", "\\n"))
_WHOLE = re.compile(r"(-?\d+)[.,]00?")


@functools.lru_cache(maxsize=2**16)
def category(value: str) -> str:
    """One name for `1`, `1.0` and ` 1`, or for `TRUE` and `true`. Missing values are ""."""
    text = " ".join(unicodedata.normalize("NFKC", value).split())
    if (lower := text.lower()) in _MISSING:
        return ""
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else lower if lower in ("true", "false") else text


def categories(column: Any) -> tuple[list[str], np.ndarray]:
    """The names that occur, perhaps some twice, and for each cell the position of its name."""
    if isinstance(column, np.ndarray):
        column = pa.array(column if column.dtype == bool else numbers(column) + 0.0)  # no -0
    encoded = column.dictionary_encode()
    return [
        category(str(value)) for value in encoded.dictionary.to_pylist()
    ], encoded.indices.to_numpy()


def numbers(column: np.ndarray) -> np.ndarray:
    """As float64, in which infinity is missing too."""
    return np.where(np.isfinite(column), column, np.nan).astype(np.float64, copy=False)


def present(column: Any) -> np.ndarray:
    """Whether each cell has a value. Infinity is none."""
    if isinstance(column, np.ndarray):
        return np.isfinite(column)
    names, codes = categories(column)
    return np.array(names, object).astype(bool)[codes]


def without(column: Any, missing: Iterable[str]) -> Any:
    """A column of text, with "" for these ways to write a missing value."""
    names, codes = categories(column)
    spellings = [category(text).lower() for text in missing]
    lower = pa.array([name.lower() for name in names], pa.large_string())
    blank = cells.is_missing(lower, spellings, ".")[codes]
    return pc.if_else(blank, "", column)
