"""A sparse histogram of many columns, from which their quartiles and rough shapes are read.

As in DDSketch (Masson, Rim and Lee, 2019) the bins widen with their distance from an origin, so
outliers cost no precision. The origin is the point of a column's range that is nearest to zero.
A bin keeps its least value, so a quartile is always a value that occurs. For exact quartiles a
further pass lists the values in the few bins that hold them.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from covey.queries import keyed as sparse

TYPE = "<str,float64[?,2]>"  # for each bin, its count and its least value

SHARES = np.array([0.25, 0.5, 0.75])
_COARSE = 10
_FINE_BITS = 22  # of a float64: the sign, the exponent and 10 more
_CELL_SHIFT = _FINE_BITS + 4


def of(
    values: np.ndarray,
    cells: np.ndarray,
    least: np.ndarray,
    most: np.ndarray,
    only: np.ndarray | None = None,
) -> sparse.Keyed:
    """The sketch of values that each belong to a cell, given each cell's range. With `only`, it
    covers just those bins, and has a row for each different value in them."""
    present = ~np.isnan(values)
    values, cells = values[present], cells[present]
    coarse = np.zeros(len(values), np.int8)
    with np.errstate(invalid="ignore", over="ignore"):  # an infinite range has no coarse bins
        for index in range(1, _COARSE):
            coarse += values >= _edge(least, most, index).take(cells)
        distance = values - np.clip(0, least, most).take(cells)
    fine = (distance.view(np.uint64) >> (64 - _FINE_BITS)).astype(np.int64)
    bins = cells << _CELL_SHIFT | coarse.astype(np.int64) << _FINE_BITS | fine
    if only is None:
        bins, codes = np.unique(bins, return_inverse=True)
    else:
        chosen = only.take(np.searchsorted(only, bins), mode="clip") == bins
        values = values[chosen]
        pairs = np.column_stack([bins[chosen], values.view(np.int64)])
        bins, codes = np.unique(pairs, axis=0, return_inverse=True)
    keys = bins.astype(">i8").tobytes().hex("\n", 8 * bins.ndim) + "\n" if len(bins) else ""
    codes = codes.reshape(-1)
    return keys, merge(codes, len(bins), np.column_stack([np.ones(len(values)), values]))


def merge(codes: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
    least = sparse.scatter(np.minimum, np.inf, codes, size, rows[:, 1])
    return np.column_stack([sparse.add(codes, size, rows[:, 0]), least])


def deciding_bins(sketch: sparse.Keyed, cells: int) -> np.ndarray:
    """The bins of the values on either side of each quartile, in order, after one that is none."""
    each = _by_cell(_bins(sketch), sketch[1], cells)
    deciding = [bins[_neighbours(counts)[0]].ravel() for bins, counts, _ in each if len(bins)]
    return np.unique(np.concatenate([[-1], *deciding]))


def read(
    sketch: sparse.Keyed, cells: int, listed: sparse.Keyed | None = None
) -> Iterator[tuple[list[float], list[int]]]:
    """Each cell's quartiles, and its counts in ten equal bins. If the `deciding_bins` are
    `listed`, the quartiles are exact, and interpolated as in definition 7 of Hyndman and Fan
    (1996)."""
    bins, rows = _bins(sketch), sketch[1]
    if listed is not None:
        finer = _bins(listed)[::2]
        kept = ~np.isin(bins, finer)
        bins, rows = np.append(bins[kept], finer), np.concatenate([rows[kept], listed[1]])
    for cell_bins, counts, values in _by_cell(bins, rows, cells):
        if not len(cell_bins):
            quartiles = [math.nan] * 3
        elif listed is None:
            quartiles = values[np.searchsorted(counts.cumsum(), counts.sum() * SHARES)].tolist()
        else:
            places, shares = _neighbours(counts)
            lower, upper = values[places].tolist()
            quartiles = _between(lower, upper, shares.tolist())
        coarse = np.bincount(cell_bins >> _FINE_BITS & 15, counts, _COARSE)
        yield quartiles, coarse.astype(np.int64).tolist()


def _between(lower: list[float], upper: list[float], shares: list[float]) -> list[float]:
    triples = zip(lower, upper, shares, strict=True)
    return [a if a == b else (1 - share) * a + share * b for a, b, share in triples]


def _bins(sketch: sparse.Keyed) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(sketch[0]), ">i8").astype(np.int64)


def _by_cell(bins: np.ndarray, rows: np.ndarray, cells: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Each cell's bins, counts and values, in the order of the values."""
    order = np.lexsort([rows[:, 1], bins >> _CELL_SHIFT])
    bins, (counts, values) = bins[order], rows[order].T
    starts = np.searchsorted(bins >> _CELL_SHIFT, np.arange(cells + 1))
    for cell in itertools.starmap(slice, itertools.pairwise(starts)):
        yield bins[cell], counts[cell], values[cell]


def _neighbours(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows just below and just above each quartile, and how far between them it lies."""
    ranks = (counts.sum() - 1) * SHARES
    return np.searchsorted(counts.cumsum(), [np.floor(ranks), np.ceil(ranks)], "right"), ranks % 1


def _edge(low: Any, high: Any, index: int) -> Any:
    return low + (high - low) * index / _COARSE
