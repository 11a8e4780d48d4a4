"""A sparse histogram of many columns, from which their quartiles and rough shapes are read.

As in DDSketch (Masson, Rim and Lee, 2019) the bins widen with their distance from an origin, so
outliers cost no precision. The origin is the point of a column's range that is nearest to zero.
A bin keeps its least value, so a quartile is always a value that occurs.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from covey.analytics import sparse

TYPE = "<str,float64[?,2]>"  # for each bin, its count and its least value

_COARSE = 10
_FINE_BITS = 22  # of a float64: the sign, the exponent and 10 more
_CELL_SHIFT = _FINE_BITS + 4


def of(values: np.ndarray, cells: np.ndarray, least: np.ndarray, most: np.ndarray) -> sparse.Keyed:
    """The sketch of values that each belong to a cell, given each cell's range."""
    present = ~np.isnan(values)
    values, cells = values[present], cells[present]
    coarse = np.zeros(len(values), np.int8)
    with np.errstate(invalid="ignore", over="ignore"):  # an infinite range has no coarse bins
        for index in range(1, _COARSE):
            coarse += values >= _edge(least, most, index).take(cells)
        distance = values - np.clip(0, least, most).take(cells)
    fine = (distance.view(np.uint64) >> (64 - _FINE_BITS)).astype(np.int64)
    bins = cells << _CELL_SHIFT | coarse.astype(np.int64) << _FINE_BITS | fine
    bins, codes = np.unique(bins, return_inverse=True)
    keys = bins.astype(">i8").tobytes().hex("\n", 8) + "\n" if len(bins) else ""
    return keys, merge(codes, len(bins), np.column_stack([np.ones(len(values)), values]))


def merge(codes: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
    least = sparse.scatter(np.minimum, np.inf, codes, size, rows[:, 1])
    return np.column_stack([sparse.add(codes, size, rows[:, 0]), least])


def read(sketch: sparse.Keyed, cells: int) -> Iterator[tuple[list[float], list[int]]]:
    """Each cell's quartiles, and its counts between `edges`."""
    bins = np.frombuffer(bytes.fromhex(sketch[0]), ">i8").astype(np.int64)
    order = np.lexsort([sketch[1][:, 1], bins >> _CELL_SHIFT])
    bins, (counts, values) = bins[order], sketch[1][order].T
    starts = np.searchsorted(bins >> _CELL_SHIFT, np.arange(cells + 1))
    for own in itertools.starmap(slice, itertools.pairwise(starts)):
        running, quartiles = np.cumsum(counts[own]), [math.nan] * 3
        if len(running):
            ranks = running[-1] * np.array([0.25, 0.5, 0.75])
            quartiles = values[own][np.searchsorted(running, ranks)].tolist()
        coarse = np.bincount(bins[own] >> _FINE_BITS & 15, counts[own], _COARSE)
        yield quartiles, coarse.astype(np.int64).tolist()


def edges(low: float, high: float) -> list[float]:
    """The edges of ten equal bins, or none if the range is not finite."""
    finite = math.isfinite(high - low)
    return [*(_edge(low, high, index) for index in range(_COARSE)), high] if finite else []


def _edge(low: Any, high: Any, index: int) -> Any:
    return low + (high - low) * index / _COARSE
