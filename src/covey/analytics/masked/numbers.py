"""Moments and ranks of columns of numbers. A cell is one column in one group of rows.

A rank is found digit by digit: each pass counts the values below some marks within the range that
holds it. No site sends a value, and the search ends where too few values lie on one side.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from covey import Dataset, Type
from covey.analytics.columns import Column, Groups
from covey.core.checks import check_integer
from covey.data.built_ins import Measure, check_size, summed
from covey.data.remote import RemoteClients

_BITS = 8  # of a digit
_MARKS = 4096  # in one request
_SIGN = np.uint64(1 << 63)

Reader = Callable[[Dataset], Iterator[tuple[np.ndarray, np.ndarray]]]


class Cells:
    """The cells of some columns, numbered `column * groups + group`. With `bounds`, their values
    are clipped. What rests on fewer than the study's `min_rows` values is not asked for."""

    def __init__(
        self,
        sites: RemoteClients,
        columns: Sequence[Column],
        by: str | None,
        keys: list[str],
        bounds: tuple[float, float] | None = None,
    ) -> None:
        self._sites, self._least = sites, max(sites._link.rules.min_rows, 1)
        indexes = [column.index for column in columns]
        self._about = {"columns": indexes, "by": by, "keys": keys, "bounds": bounds}
        self.count, self.missing = _present(sites, **self._about).T.tolist()

    def moments(self, extremes: bool = True) -> list[tuple[Any, ...]]:
        """The fields of `Moments` for each cell. Without `extremes`, the least and the greatest
        value are known only where all values are one."""
        count = np.array(self.count, np.float64)
        shown = count >= self._least
        with np.errstate(all="ignore"):
            (total,) = self._deviations(np.where(shown, 0, np.nan), 1).T
            total[~shown & (count > 0)] = np.nan
            mean = total / count
            first, second = (self._deviations(mean, 2) / count[:, None]).T
            variance = np.where(np.isfinite(mean), np.maximum(second - first**2, 0), np.nan)
        low = high = np.where(variance == 0, mean + first, np.nan)
        if extremes:
            low, high = self.ranked([[0, count - 1] for count in self.count]).T
        mean = np.where(low == high, low, mean)
        fields = np.column_stack([total, mean, variance, low, high]).tolist()
        return [
            (n, gaps, *rest) for n, gaps, rest in zip(self.count, self.missing, fields, strict=True)
        ]

    def ranked(self, ranks: ArrayLike) -> np.ndarray:
        """Each cell's values of these ranks, counted from 0. NaN stands for one that has fewer
        than `min_rows` values on either side, counting those equal to it."""
        ranks = np.asarray(ranks, np.int64)
        found = np.full(ranks.shape, np.nan)
        # For each search: where its range starts, and how many values lie below the range's end.
        searches = {(cell, at): (0, self.count[cell]) for cell, at in np.ndindex(found.shape)}
        searches = {key: start for key, start in searches.items() if start[1] >= self._least}
        for shift in range(64 - _BITS, -1, -_BITS):
            ranges = sorted({(cell, start) for (cell, _), (start, _) in searches.items()})
            counts = dict(zip(ranges, self._below(ranges, shift, _BITS), strict=True))
            for (cell, at), (start, end) in list(searches.items()):
                below = [*counts[cell, start].tolist(), end]
                digit = int(np.searchsorted(below, ranks[cell, at], "right")) - 1
                searches[cell, at] = start + (digit << shift), below[digit + 1]
                if min(below[digit + 1], self.count[cell] - below[digit]) < self._least:
                    del searches[cell, at]
        for place, (start, _) in searches.items():
            found[place] = _value(start)
        return found

    def histograms(self, edges: Sequence[Sequence[float]]) -> list[list[int]]:
        """Each cell's counts between its edges, which span its values, or are none."""
        marks = [(c, int(k)) for c, own in enumerate(edges) for k in _ordered(np.array(own[:-1]))]
        below = iter(self._below(marks, 0, 0).ravel().tolist())
        each = zip(edges, self.count, strict=True)
        return [np.diff([*(next(below) for _ in own[:-1]), count]).tolist() for own, count in each]

    def _below(self, marks: list[tuple[int, int]], shift: int, bits: int) -> np.ndarray:
        parts = (marks[start : start + _MARKS] for start in range(0, len(marks), _MARKS))
        found = (_below(self._sites, marks=p, shift=shift, bits=bits, **self._about) for p in parts)
        return np.concatenate([np.zeros((0, 1 << bits), np.int64), *found])

    def _deviations(self, centres: np.ndarray, powers: int) -> np.ndarray:
        listed = [centre if math.isfinite(centre) else None for centre in centres.tolist()]
        odd, *pieces = _deviations(self._sites, centres=listed, powers=powers, **self._about)
        sums = np.reshape(pieces, odd.shape[1:])
        for counts, value in zip(odd, (np.inf, -np.inf, np.nan), strict=True):
            sums = sums + np.where(counts, value, 0)
        return sums.swapaxes(1, 2).reshape(-1, powers)


@summed("analytics.present")
def _present(element: Type, **about: Any) -> Measure:
    read, groups = _reader(element, **about), len(about["keys"])

    def measure(dataset: Dataset) -> np.ndarray:
        each = (2 * codes + np.isnan(values) for codes, values in read(dataset))
        return np.array([np.bincount(c, minlength=2 * groups) for c in each], np.int64).reshape(
            -1, 2
        )

    return measure


@summed("analytics.deviations")
def _deviations(
    element: Type, *, centres: list[float | None], powers: int, **about: Any
) -> Measure:
    """The sums of the first `powers` powers of the distances from each cell's centre, if it has
    one. Only finite numbers can be masked, so those that are not are counted."""
    read, powers = _reader(element, **about), check_integer("powers", powers, 1, 2)
    by_column = np.array(centres, np.float64).reshape(len(about["columns"]), -1)

    def measure(dataset: Dataset) -> tuple[np.ndarray, ...]:
        sums = []
        for (codes, values), centre in zip(read(dataset), by_column, strict=True):
            kept = ~np.isnan(values) & ~np.isnan(centre[codes])
            codes, values = codes[kept], values[kept]
            low = values & 0x7FF if values.dtype in ("int64", "uint64") else 0  # float64 drops bits
            with np.errstate(all="ignore"):
                away = (values - low).astype(np.float64) - centre[codes] + low
                sums.append([np.bincount(codes, away**n, len(centre)) for n in (1, 2)[:powers]])
        flat = np.array(sums, np.float64)
        odd = np.array([flat == np.inf, flat == -np.inf, np.isnan(flat)], np.int64)
        # A large tensor has one scale, so each column's powers get tensors of their own.
        return odd, *np.where(np.isfinite(flat), flat, 0).reshape(-1, by_column.shape[1])

    return measure


@summed("analytics.below")
def _below(
    element: Type, *, marks: list[list[int]], shift: int, bits: int, **about: Any
) -> Measure:
    """For each cell and mark, how many values lie below it, and below each step after it."""
    read, groups = _reader(element, **about), len(about["keys"])
    check_size(len(marks), 1 << check_integer("bits", bits, 0, _BITS))
    steps = np.arange(1 << bits, dtype=np.uint64) << np.uint64(check_integer("shift", shift, 0, 63))
    cells, starts = np.array(marks, np.uint64).T

    def measure(dataset: Dataset) -> np.ndarray:
        found = np.zeros((len(marks), len(steps)), np.int64)
        for column, (codes, values) in enumerate(read(dataset)):
            for cell in np.unique(cells[cells // groups == column]):
                own = np.sort(_ordered(values[(codes == cell % groups) & ~np.isnan(values)]))
                found[cells == cell] = np.searchsorted(own, starts[cells == cell, None] + steps)
        return found

    return measure


def _reader(
    element: Type,
    *,
    columns: list[int],
    by: str | None,
    keys: list[str],
    bounds: list[float] | None,
) -> Reader:
    """Gives each column's values that are in some group, after their groups."""
    check_size(len(columns), len(keys), 8)
    every, groups = Column.all_of(element), Groups(element, by)
    chosen = [every[index].checked("numbers") for index in columns]

    def read(dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        by_row = groups.places(dataset, keys)
        for column, values in zip(chosen, Column.read_each(chosen, dataset), strict=True):
            codes = column.repeat(dataset, by_row)
            values = np.clip(values.astype(np.float64), bounds[0], bounds[1]) if bounds else values
            yield codes[codes >= 0], values[codes >= 0]

    return read


def _ordered(values: np.ndarray) -> np.ndarray:
    """Integers that are in the order of the floats."""
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)  # -0.0 is 0.0
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _value(ordered: int) -> float:
    bits = np.uint64(ordered)
    return float((bits ^ _SIGN if bits & _SIGN else ~bits).view(np.float64))
