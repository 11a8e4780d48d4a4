"""Counts of rows, and of the values between edges."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.analytics.noise import Privacy, as_count
from covey.analytics.statistic import Statistic, estimate, tally
from covey.core.errors import InputError


class Histogram(NamedTuple):
    """A count for each bin, and for the values that are in none."""

    counts: list[int]
    below: int
    above: int
    missing: int


def count(
    clients: Any,
    *,
    by: str | None = None,
    groups: Iterable[Any] | None = None,
    privacy: Privacy | None = None,
) -> Any:
    """The number of rows. With `by`, a dict of it for each value of that column, or for those
    that `groups` lists."""
    statistic = Statistic(
        "count",
        "int64",
        lambda codes, size, _, weight: tally(codes, size, 0, 1, weight),
        lambda row: as_count(row[0]),
        reads_values=False,
    )
    return estimate(statistic, clients, None, by, groups, privacy)


def histogram(
    clients: Any,
    *,
    edges: Sequence[float],
    column: str | None = None,
    by: str | None = None,
    groups: Iterable[Any] | None = None,
    privacy: Privacy | None = None,
) -> Any:
    """The `Histogram` of a column of numbers. As in NumPy, a bin holds its lower edge, and the
    last holds both.

    >>> histogram([[1.0, 2.0], [4.0, 9.0]], edges=[0, 2, 4])
    Histogram(counts=[1, 2], below=0, above=1, missing=0)
    """
    cuts = np.array(edges, np.float64)
    if cuts.ndim != 1 or len(cuts) < 2 or not (cuts[1:] > cuts[:-1]).all():
        raise InputError(f"edges= is a list of two or more rising numbers, not {edges!r}.")
    width = len(cuts) + 2  # below, the bins, above, missing

    def measure(codes: np.ndarray, size: int, values: np.ndarray, weight: float) -> np.ndarray:
        values = values.astype(np.float64)
        bins = np.searchsorted(cuts, values, "right") - (values == cuts[-1])
        return tally(codes, size, np.where(np.isnan(values), width - 1, bins), width, weight)

    def finish(row: np.ndarray) -> tuple[Any, ...]:
        below, *counts, above, missing = as_count(row)
        return counts, below, above, missing

    result = Histogram._make([f"int64[{len(cuts) - 1}]", *["int64"] * 3])
    statistic = Statistic("histogram", result, measure, finish)
    return estimate(statistic, clients, column, by, groups, privacy)
