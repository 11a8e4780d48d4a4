"""Count, sum, mean and variance in one pass.

Partial results are merged by the update of Chan, Golub and LeVeque (1979). Their means are kept
relative to their least values, so rounding errors go with the data's range and not its size.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from covey import queries
from covey.analytics import by_sums
from covey.analytics.columns import Column, split_integers
from covey.analytics.noise import Privacy, as_count
from covey.analytics.query import Clients
from covey.analytics.statistic import GroupSums, Statistic, check_bounds
from covey.core.errors import InputError
from covey.data import ClientData
from covey.frame import summaries
from covey.queries.keyed import add, scatter


class Moments(NamedTuple):
    """`count` values are present and `missing` are NaN. The variance divides by `count`."""

    count: int  # type: ignore[assignment]
    missing: int
    sum: float
    mean: float
    variance: float
    min: float
    max: float


_TYPE = Moments._make(["int64"] * 2 + ["float64"] * 5)

# A partial result. OFFSET is the mean less the least value; SQUARES adds up squared deviations.
WIDTH = 7
COUNT, MISSING, SUM, LEAST, GREATEST, OFFSET, SQUARES = range(WIDTH)


def moments(
    clients: Clients,
    *,
    column: str | None = None,
    by: str | None = None,
    groups: Iterable[Any] | None = None,
    bounds: tuple[float, float] | None = None,
    privacy: Privacy | None = None,
    min_rows: int | None = None,
) -> Any:
    """The `Moments` of a column of numbers, whose values are clipped to `bounds` if given.

    A private answer needs `bounds`, and has NaN for `min` and `max`.

    >>> moments([[1.0, 2.0], [6.0, float("nan")]])[:4]
    (3, 1, 9.0, 3.0)
    """
    limits = None if bounds is None else check_bounds(bounds)

    def measure(codes: np.ndarray, size: int, values: np.ndarray, _: float) -> np.ndarray:
        values = values if limits is None else np.clip(values.astype(np.float64), *limits)
        return merge(codes, size, partials(values))

    if privacy is not None:
        if limits is None:
            raise InputError(
                "Private moments need bounds=(low, high) to limit what one client can change. "
                "Choose them from what you know of the column, without looking at the data."
            )
        return BoundedSums(limits).answer(clients, column, by, groups, privacy, min_rows)
    restricted = by_sums.restricted(clients, min_rows)
    if restricted is not None:
        return queries.run(_by_sums(restricted, column, by, groups, limits))
    statistic = Statistic("moments", _TYPE, measure, finish, reduce=merge)
    return statistic(clients, column=column, by=by, groups=groups)


async def _by_sums(
    clients: ClientData,
    column: str | None,
    by: str | None,
    groups: Iterable[Any] | None,
    bounds: tuple[float, float] | None,
) -> Any:
    def as_moments(summary: summaries.NumberSummary) -> Moments:
        return Moments._make(astuple(summary)[: len(Moments._fields)])

    numbers = Column.find(clients.element_type, column, "numbers", but=by)
    grouping = await by_sums.Grouping.of(clients, by, groups)
    described = await by_sums.describe(grouping, [numbers], bounds=bounds)
    shown = map(as_moments, described[numbers.name])
    return grouping.answer(shown, as_moments(summaries.withheld_numbers()))


def partials(values: np.ndarray) -> np.ndarray:
    """The partial result of each value by itself."""
    floats = values.astype(np.float64)
    missing = np.isnan(floats)
    rows = np.zeros((WIDTH, len(values)))
    rows[COUNT], rows[MISSING], rows[SUM] = ~missing, missing, np.where(missing, 0, floats)
    rows[LEAST] = rows[GREATEST] = floats
    if values.dtype.kind in "iu" and values.itemsize == 8:
        rounded, low_bits = split_integers(values)
        rows[OFFSET] = rounded - floats + low_bits
    return rows.T


def merge(codes: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
    """Merges the partial results, along the last axis, that have the same code."""
    count, missing, total, least, greatest, offset, squares = np.moveaxis(rows, -1, 0)
    with np.errstate(invalid="ignore", over="ignore"):  # infinite values have no variance
        new_count = add(codes, size, count)
        new_least = scatter(np.fmin, np.nan, codes, size, least)
        offset = np.where(count > 0, least - new_least[codes] + offset, 0)
        new_offset = add(codes, size, count * offset) / np.maximum(new_count, 1)
        between = count * np.where(count > 0, offset - new_offset[codes], 0) ** 2
        merged = (
            new_count,
            add(codes, size, missing),
            add(codes, size, total),
            new_least,
            scatter(np.fmax, np.nan, codes, size, greatest),
            new_offset,
            add(codes, size, squares + between),
        )
    return np.stack(merged, axis=-1)


def finish(row: np.ndarray) -> Moments:
    count, missing, total, least, greatest, _, squares = row.tolist()
    mean = float(np.clip(total / count, least, greatest)) if count else math.nan
    variance = squares / count if count else math.nan
    return Moments(int(count), int(missing), total, mean, variance, least, greatest)


@dataclass(frozen=True)
class BoundedSums(GroupSums):
    sends = "Sums of a column's clipped values and of their squares, in each group"
    bounds: tuple[float, float]

    def statistic(self) -> Statistic:
        return _bounded(self.bounds)


def _bounded(bounds: tuple[float, float]) -> Statistic:
    """Sums in which a value, scaled to z in [-1, 1], is (1, 0, z, 2z² - 1), and NaN is
    (0, 1, 0, 0). Both terms in z are centred, which makes the most of the noise."""
    low, high = check_bounds(bounds)
    radius = (high - low) / 2
    centre = low + radius

    def measure(codes: np.ndarray, size: int, values: np.ndarray, weight: float) -> np.ndarray:
        z = np.clip((np.clip(values.astype(np.float64), low, high) - centre) / radius, -1, 1)
        terms = np.stack([~np.isnan(z), np.isnan(z), z, 2 * z**2 - 1], axis=-1)
        return weight * add(codes, size, np.nan_to_num(terms))

    def finish(row: np.ndarray) -> Moments:
        count, missing, first, second = row
        mean, square = np.clip(np.array([first, second]) / max(count, 1), -1, 1)
        variance = radius**2 * max((square + 1) / 2 - mean**2, 0)
        mean, variance = (centre + radius * mean, variance) if as_count(count) else (math.nan,) * 2
        total = centre * count + radius * first
        return Moments(
            as_count(count), as_count(missing), total, mean, variance, math.nan, math.nan
        )

    return Statistic("moments", _TYPE, measure, finish, sensitivity=math.sqrt(3))
