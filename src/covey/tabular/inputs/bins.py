"""Cuts a column's numbers into bins of like size, from sums of counts."""

import numpy as np

from covey.data import ClientData
from covey.frame import Frame, summaries

_MARKS, _PASSES, _FEWEST = 1024, 3, 5
_FIRST = np.sinh(np.linspace(-10, 10, _MARKS // 2)) / 8  # deviations from the mean


def cuts(counts: np.ndarray, most: int, least: int) -> list[int]:
    """Where to cut a row of counts into at `most` so many groups of at `least` so many rows.
    A cut lies in the middle of the empty cells, if any, between two groups."""
    used = np.flatnonzero(counts)
    below, ends, done = np.cumsum(counts[used]).tolist(), list[int](), 0
    for at, count in enumerate(below[:-1]):
        left = most - len(ends)
        size = (below[-1] - done) / left if len(used) - at > left else 0
        if left > 1 and count - done >= max(size, least) and below[-1] - count >= least:
            ends.append(int(used[at] + used[at + 1] + 1) // 2)
            done = count
    return ends


async def edges(
    clients: ClientData,
    described: Frame,
    scales: dict[str, tuple[float, float]],
    most: int,
    least: int,
) -> list[list[float]]:
    """For each column, given its mean and deviation, the edges between at `most` so many bins of at
    `least` so many rows.

    Each pass divides the crowded cells further. No edge is a value of the data, but by chance.
    """
    least = max(least, _FEWEST)
    marks = [np.unique(mean + deviation * _FIRST) for mean, deviation in scales.values()]
    for later in range(_PASSES - 1, -1, -1):
        padded = [np.pad(row, (0, _MARKS + 1 - len(row)), constant_values=np.inf) for row in marks]
        below = await summaries.count_below(clients, described, list(scales), np.array(padded))
        counts = [np.diff([0, *n[: len(row) + 1]]) for n, row in zip(below, marks, strict=True)]
        if later:
            marks = [_finer(*pair, least) for pair in zip(marks, counts, strict=True)]
    return [
        row[np.array(cuts(n, most, least), int) - 1].tolist()
        for row, n in zip(marks, counts, strict=True)
    ]


def _finer(marks: np.ndarray, counts: np.ndarray, least: int) -> np.ndarray:
    crowded = np.where(counts[1:-1] > max(counts.sum() / _MARKS, 2 * least), counts[1:-1], 0)
    kept = marks[(counts[:-1] > 0) | (counts[1:] > 0)] if counts.any() else marks
    parts = crowded * (_MARKS - len(kept)) // max(crowded.sum(), 1)
    parts = np.minimum(parts, crowded // least)  # no finer than need be, or values would show
    more = (np.linspace(marks[at], marks[at + 1], parts[at] + 2) for at in np.flatnonzero(parts))
    return np.unique(np.concatenate([kept, *more]))
