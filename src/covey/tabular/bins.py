"""Cuts a column's numbers into bins of like size, from sums of counts."""

import numpy as np

import covey
from covey.data import ClientData
from covey.data.built_ins import check_size, given, question
from covey.tabular import reading

_MARKS, _PASSES, _FEWEST = 1024, 3, 5
_FIRST = np.sinh(np.linspace(-10, 10, _MARKS // 2)) / 8  # deviations from the mean
_SAMPLE = 200_000  # about so many rows are counted


def cuts(counts: np.ndarray, most: int, least: int) -> list[int]:
    """Where to cut a row of counts into at `most` so many groups of at `least` so many rows.
    A cut lies in the middle of the empty cells, if any, between two groups."""
    used = np.flatnonzero(counts)
    below, found, done = np.cumsum(counts[used]).tolist(), list[int](), 0
    for at, count in enumerate(below[:-1]):
        left = most - len(found)
        size = (below[-1] - done) / left if len(used) - at > left else 0
        if left > 1 and count - done >= max(size, least) and below[-1] - count >= least:
            found.append(int(used[at] + used[at + 1] + 1) // 2)
            done = count
    return found


def edges(
    clients: ClientData, scales: dict[str, tuple[float, float]], rows: int, most: int
) -> list[list[float]]:
    """For each column, given its mean and deviation, the edges between at `most` so many bins.

    Each pass divides the crowded cells further. No edge is a value of the data, but by chance.
    """
    least = max(reading.fewest_rows(clients), _FEWEST)
    ask = _counts(element=str(clients.element_type), columns=list(scales), step=-(-rows // _SAMPLE))
    marks = [np.unique(mean + deviation * _FIRST) for mean, deviation in scales.values()]
    for later in range(_PASSES - 1, -1, -1):
        padded = np.array([np.pad(own, (0, _MARKS - len(own)), "edge") for own in marks])
        below = ask(padded, clients.datasets())["below"]
        counts = [np.diff([0, *n[: len(own)], n[-1]]) for n, own in zip(below, marks, strict=True)]
        if later:
            marks = [_finer(*pair, least) for pair in zip(marks, counts, strict=True)]
    return [
        own[np.array(cuts(n, most, least), int) - 1].tolist()
        for own, n in zip(marks, counts, strict=True)
    ]


def _finer(marks: np.ndarray, counts: np.ndarray, least: int) -> np.ndarray:
    crowded = np.where(counts[1:-1] > max(counts.sum() / _MARKS, 2 * least), counts[1:-1], 0)
    kept = marks[(counts[:-1] > 0) | (counts[1:] > 0)] if counts.any() else marks
    parts = crowded * (_MARKS - len(kept)) // max(crowded.sum(), 1)
    parts = np.minimum(parts, crowded // least)  # no finer than need be, or values would show
    more = (np.linspace(marks[at], marks[at + 1], parts[at] + 2) for at in np.flatnonzero(parts))
    return np.unique(np.concatenate([kept, *more]))


@question("tabular.bins")
def _counts(*, element: str, columns: list[str], step: int) -> covey.Computation:
    """How many values lie below each mark, and last how many there are."""
    check_size(len(columns), _MARKS + 1)

    def bins(marks: np.ndarray, rows: covey.Dataset) -> dict[str, np.ndarray]:
        found, cells = [], rows.columns()
        for name, own in zip(columns, marks, strict=True):
            column = np.sort(cells[name][::step].astype(np.float64))
            found.append(np.searchsorted(column[np.isfinite(column)], [*own, np.inf]))
        return {"below": np.array(found, np.int64)}

    gives = {"below": np.zeros((len(columns), _MARKS + 1), np.int64)}
    return given(bins, f"float64[{len(columns)},{_MARKS}]", covey.to_type(element), gives)
