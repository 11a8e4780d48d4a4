"""Counts, histograms, and quantiles from a hierarchical histogram.

The hierarchy's noisy counts are made consistent as in Hay, Rastogi, Miklau and Suciu (2010),
"Boosting the Accuracy of Differentially Private Histograms Through Consistency".
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.analytics import by_sums
from covey.analytics.noise import Privacy, as_count
from covey.analytics.query import Clients
from covey.analytics.statistic import GroupSums, Statistic, check_bounds
from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError, InputTypeError
from covey.frame import summaries
from covey.queries import Count, Policy

_FAN = 16  # the bins that one bin splits into


class Histogram(NamedTuple):
    """A count for each bin, and for the values that are in none."""

    counts: list[int]
    below: int
    above: int
    missing: int


def count(
    clients: Clients,
    *,
    by: str | None = None,
    groups: Iterable[Any] | None = None,
    privacy: Privacy | None = None,
    min_rows: int | None = None,
) -> Any:
    """The number of rows. With `by`, a dict of it for each value of that column, or for those
    that `groups` lists."""
    return RowCounts().answer(clients, None, by, groups, privacy, min_rows)


@dataclass(frozen=True)
class RowCounts(GroupSums):
    sends = "Counts of the rows in each group"

    def statistic(self) -> Statistic:
        return Statistic(
            "count",
            "int64",
            lambda codes, size, _, weight: _tally(codes, size, 0, 1, weight),
            lambda row: as_count(row[0]),
            sensitivity=1.0,
            reads_values=False,
        )


def histogram(
    clients: Clients,
    *,
    edges: Sequence[float],
    column: str | None = None,
    by: str | None = None,
    groups: Iterable[Any] | None = None,
    privacy: Privacy | None = None,
    min_rows: int | None = None,
) -> Any:
    """The `Histogram` of a column of numbers. As in NumPy, a bin holds its lower edge, and the
    last holds both.

    >>> histogram([[1.0, 2.0], [4.0, 9.0]], edges=[0, 2, 4])
    Histogram(counts=[1, 2], below=0, above=1, missing=0)
    """
    query = BinCounts(np.array(edges, np.float64).tolist())
    return query.answer(clients, column, by, groups, privacy, min_rows)


@dataclass(frozen=True)
class BinCounts(GroupSums):
    """A row has the counts below the `edges`, between them, above them, and of missing values."""

    sends = "Counts of a column's values in some bins, in each group"
    edges: list[float]

    def __post_init__(self) -> None:
        cuts = np.array(self.edges, np.float64)
        if cuts.ndim != 1 or len(cuts) < 2 or not (cuts[1:] > cuts[:-1]).all():
            raise InputError(f"edges= is a list of two or more rising numbers, not {self.edges!r}.")

    def cells(self, values: np.ndarray) -> tuple[np.ndarray, int]:
        values, width = values.astype(np.float64), len(self.edges) + 2
        bins = np.searchsorted(self.edges, values, "right") - (values == self.edges[-1])
        return np.where(np.isnan(values), width - 1, bins), width

    def statistic(self) -> Statistic:
        def measure(codes: np.ndarray, size: int, values: np.ndarray, weight: float) -> np.ndarray:
            return _tally(codes, size, *self.cells(values), weight)

        def finish(row: np.ndarray) -> tuple[Any, ...]:
            below, *counts, above, missing = as_count(row)
            return counts, below, above, missing

        result = Histogram._make([f"int64[{len(self.edges) - 1}]", *["int64"] * 3])
        return Statistic("histogram", result, measure, finish, sensitivity=1.0)

    async def shown(
        self, answers: list[Any], counts: Count, groups: summaries.Groups, policy: Policy
    ) -> list[Any]:
        bins, histograms = counts[:, :-1], []
        hidden = policy.withholds_cells(bins if len(answers) > 1 else bins[0])
        for answer, row in zip(answers, np.where(hidden, None, bins.rows).tolist(), strict=True):  # type: ignore[call-overload]
            histograms.append(Histogram(row[1:-1], row[0], row[-1], answer.missing))
        return histograms

    def withheld(self) -> Any:
        return Histogram._make([[None] * (len(self.edges) - 1), None, None, None])


def quantiles(
    clients: Clients,
    q: Sequence[float] = (0.25, 0.5, 0.75),
    *,
    bounds: tuple[float, float],
    column: str | None = None,
    depth: int = 3,
    by: str | None = None,
    groups: Iterable[Any] | None = None,
    privacy: Privacy | None = None,
    min_rows: int | None = None,
) -> Any:
    """For each share in `q`, the least value that this share of all values does not exceed.

    Values are clipped to `bounds`, which are cut into `16**depth` bins. Without noise, an answer
    is off by one bin at most.
    """
    if np.ndim(q) != 1 or not len(q):
        raise InputTypeError(f"q is a list of shares, such as [0.5] for the median, not {q!r}.")
    shares = [check_number("A share in q", share, "[0, 1]") for share in q]
    depth = check_integer("depth", depth, least=1, most=5)
    query = TreeCounts(shares, check_bounds(bounds), depth, noisy=privacy is not None)
    return query.answer(clients, column, by, groups, privacy, min_rows)


@dataclass(frozen=True)
class TreeCounts(GroupSums):
    sends = "Counts of a column's values in a tree of fine bins, in each group"
    q: list[float]
    bounds: tuple[float, float]
    depth: int
    noisy: bool

    def statistic(self) -> Statistic:
        return _quantiles(self.q, self.bounds, self.depth, self.noisy)

    async def shown(
        self, answers: list[Any], counts: Count, groups: summaries.Groups, policy: Policy
    ) -> list[Any]:
        """A quantile is withheld where the exact one is."""
        first = await summaries.first_pass(groups.model, [by_sums.VALUE])
        exact = await summaries.summarise(groups.model, first, self.q, interpolated=False)
        hidden = np.isnan(exact[by_sums.VALUE].quantiles[groups.cells])
        return np.where(hidden, np.nan, answers).tolist()

    def withheld(self) -> Any:
        return [math.nan] * len(self.q)


def _quantiles(q: list[float], bounds: tuple[float, float], depth: int, noisy: bool) -> Statistic:
    shares = np.array(q)
    low, high = check_bounds(bounds)
    depth = check_integer("depth", depth, least=1, most=5)
    sizes = [_FAN**level for level in range(1, depth + 1)]

    def measure(codes: np.ndarray, size: int, values: np.ndarray, weight: float) -> np.ndarray:
        present = ~np.isnan(values)
        place = (np.clip(values[present].astype(np.float64), low, high) - low) / (high - low)
        bins = np.minimum(place * sizes[-1], sizes[-1] - 1).astype(np.intp)
        leaves = _tally(codes[present], size, bins, sizes[-1], weight)
        return np.hstack([leaves.reshape(size, n, sizes[-1] // n).sum(axis=2) for n in sizes])

    def finish(tree: np.ndarray) -> np.ndarray:
        levels = np.split(tree, np.cumsum(sizes[:-1], dtype=int))
        leaves = _consistent(levels) if noisy else levels[-1]
        return low + (high - low) * _invert(leaves, shares)

    gives = f"float64[{len(shares)}]"
    return Statistic("quantiles", gives, measure, finish, sensitivity=math.sqrt(depth))


def _tally(
    codes: np.ndarray, size: int, bins: np.ndarray | int, width: int, weight: float
) -> np.ndarray:
    """For each group, the weight of its values in each of `width` bins."""
    return weight * np.bincount(codes * width + bins, minlength=size * width).reshape(size, width)


def _consistent(levels: list[np.ndarray]) -> np.ndarray:
    """The least-squares estimate of the leaves, from levels with equal noise, coarsest first."""

    def children(level: np.ndarray) -> np.ndarray:
        return level.reshape(-1, _FAN).sum(axis=1)

    upward, variance = [levels[-1]], 1.0  # each node's estimate from itself and all below it
    for level in reversed(levels[:-1]):
        variance = _FAN * variance / (_FAN * variance + 1)
        upward.append(variance * level + (1 - variance) * children(upward[-1]))
    best = upward.pop()
    for level in reversed(upward):
        best = level + np.repeat(best - children(level), _FAN) / _FAN
    return best


def _invert(leaves: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Where, from 0 to 1, the running total reaches each share of the whole."""
    running = np.cumsum(leaves)
    total = running[-1]
    if total <= 0:
        return np.full(len(shares), np.nan)
    # Noise can make it fall. The mean of its rising envelopes leans to neither side.
    rising = (np.maximum.accumulate(running) + np.minimum.accumulate(running[::-1])[::-1]) / 2
    rising = np.append(0, np.clip(rising, 0, total))
    wanted = np.maximum(shares * total, total * 1e-18)
    after = np.searchsorted(rising, wanted)
    within = (wanted - rising[after - 1]) / (rising[after] - rising[after - 1])
    return (after - 1 + within) / len(leaves)
