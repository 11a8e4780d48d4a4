"""Aggregators that withstand corrupt clients: two medians, the trimmed mean and Krum.

Yin, Chen, Ramchandran and Bartlett, "Byzantine-robust distributed learning: towards optimal
statistical rates", 2018; Blanchard, El Mhamdi, Guerraoui and Stainer, "Machine learning with
adversaries: Byzantine tolerant gradient descent", 2017; Pillutla, Kakade and Harchaoui, "Robust
aggregation for federated learning", 2022.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from covey import TensorType, Value, federated_aggregate, federated_map, python_computation, to_type
from covey.aggregators.base import Aggregator
from covey.aggregators.common import conclude, member_type, starting, vectors_of
from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError
from covey.templates import MeasuredProcessOutput

_COLUMNS = 4096  # widened to float64 at a time
_BLOCKS = 8  # arrays of falling size that hold the gathered rows


def median() -> Aggregator:
    """The median of each coordinate. A client has one vote, or none if its weight is zero or its
    value is not finite. The server holds all values. Measures `voters` and `rejected`."""
    return gathering("median()", _median)


def trimmed_mean(fraction: float = 0.1) -> Aggregator:
    """The mean of each coordinate without the lowest and the highest `fraction` of the votes,
    rounded down. Clients vote as in `median`."""
    fraction = check_number("fraction", fraction, "[0, 0.5)")
    exact = Fraction(str(fraction))  # in floats, 0.29 * 100 is less than 29
    name = f"trimmed_mean({fraction})"
    return gathering(name, lambda rows: _trim(rows, math.floor(exact * len(rows))))


def _median(rows: np.ndarray) -> np.ndarray:
    """Of each column, which it sorts in place."""
    return _trim(rows, (len(rows) - 1) // 2)


def _trim(rows: np.ndarray, cut: int) -> np.ndarray:
    """Sorts each column in place, and averages all but `cut` rows at each end."""
    rows.sort(axis=0)
    return rows[cut : len(rows) - cut].mean(axis=0, dtype=np.float64)


def geometric_median() -> Aggregator:
    """The point with the least sum of distances to the values. Clients vote as in `median`."""
    return gathering("geometric_median()", _weiszfeld)


def _weiszfeld(rows: np.ndarray) -> np.ndarray:
    """Weiszfeld's iteration from the median of each coordinate, where no distance counts as less
    than a millionth of the usual. The point is held as a mix of the directions to the rows, so a
    step needs only their cosines."""
    centre = _median(rows.copy())
    lengths = np.array([_length(row - centre) for row in rows])
    if not (unit := np.median(lengths)):
        return centre
    parts = [slice(start, start + _COLUMNS) for start in range(0, len(centre), _COLUMNS)]

    def directions(part: slice) -> np.ndarray:
        return (rows[:, part] - centre[part]) / np.where(lengths, lengths, 1)[:, None]

    cosines = sum(each @ each.T for each in map(directions, parts))
    radii, mix = np.minimum(lengths, 1e100 * unit) / unit, np.zeros(len(rows))
    for _ in range(1000):
        along = cosines @ mix
        nearness = np.maximum(radii**2 - 2 * radii * along + mix @ along, 1e-12) ** -0.5
        mix, before = radii * nearness / nearness.sum(), mix
        if np.abs(mix - before).max() < 1e-9:
            break
    return centre + unit * np.concatenate([mix @ directions(part) for part in parts])


def _length(vector: np.ndarray) -> float:
    """Even where the squares would overflow or vanish."""
    unit = np.abs(vector).max()
    return float(unit and unit * np.linalg.norm(vector / unit))


def krum(corrupt: int, *, keep: int = 1) -> Aggregator:
    """The mean of the `keep` values that lie closest to their `voters - corrupt - 2` nearest
    neighbours. Ties go to the earlier client. Clients vote as in `median`.

    It withstands `corrupt` clients among `2 * corrupt + 3` voters or more. A smaller round
    withstands as many as it can, and never keeps more values than it takes to be honest.
    """
    corrupt, keep = check_integer("corrupt", corrupt), check_integer("keep", keep, 1)

    def select(rows: np.ndarray) -> np.ndarray:
        honest = len(rows) - min(corrupt, max(0, (len(rows) - 3) // 2))
        nearest = np.sort(_squared_distances(rows), axis=1)[:, : max(1, honest - 2)]
        best = np.argsort(nearest.sum(axis=1), kind="stable")[: min(keep, honest)]
        return rows[best].mean(axis=0, dtype=np.float64)

    return gathering(f"krum({corrupt}, keep={keep})", select)


@np.errstate(over="ignore", invalid="ignore")
def _squared_distances(rows: np.ndarray) -> np.ndarray:
    """Between all rows, and infinite from a row to itself. The rows are centred on their median,
    which no minority can move, so that the inner products do not cancel."""
    products = np.zeros((len(rows), len(rows)))
    for start in range(0, rows.shape[1], _COLUMNS):
        part = rows[:, start : start + _COLUMNS]
        centred = part - _median(part.copy())
        products += centred @ centred.T
    lengths = products.diagonal()
    distances = lengths[:, None] + lengths - 2 * products
    return np.where(np.isnan(distances) | np.eye(len(rows), dtype=bool), np.inf, distances)


def gathering(name: str, combine: Callable[[np.ndarray], np.ndarray]) -> Aggregator:
    """An aggregator that holds all values at the server, for rules that cannot fold them in.

    `combine` turns a NumPy matrix, with a row for each voter, into one row. A voter is a client
    with a weight and a finite value. There is at least one, and `combine` may overwrite the matrix.
    Measures `voters` and `rejected`.
    """

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = vectors_of(value)
        upload = federated_map(_send, (value, weight))
        matrix = TensorType(vectors.dtype, [None, vectors.size])
        held = to_type({"blocks": (matrix,) * _BLOCKS, "rejected": "int32", "clients": "int32"})
        no_rows = np.zeros((0, vectors.size), vectors.dtype)

        @python_computation(held, member_type(upload), returns=held)
        def hold(held: Any, upload: Any) -> Any:
            row = vectors.vector(upload["value"], np)
            finite = np.isfinite(row).all()
            return {
                "blocks": _append(
                    held["blocks"], [row[None]] if upload["counts"] and finite else []
                ),
                "rejected": held["rejected"] + (upload["counts"] & ~finite),
                "clients": held["clients"] + 1,
            }

        @python_computation(held, held, returns=held)
        def join(a: Any, b: Any) -> Any:
            counts = {name: a[name] + b[name] for name in ("rejected", "clients")}
            return {"blocks": _append(a["blocks"], b["blocks"]), **counts}

        def finish(state: Any, held: Any) -> Any:
            rows = np.concatenate(held["blocks"])
            result = combine(rows) if rows.size else np.zeros(vectors.size)
            if np.shape(result) != (vectors.size,):
                raise InputError(f"{name} must give one row, not the shape {np.shape(result)}.")
            found = {"voters": len(rows), "rejected": held["rejected"]}
            return state, vectors.from_vector(result), found

        zero = {"blocks": (no_rows,) * _BLOCKS, "rejected": 0, "clients": 0}
        report = python_computation(held, returns=held)(lambda held: held)
        total = federated_aggregate(upload, zero, hold, join, report)
        types = {"voters": "int32", "rejected": "int32"}
        return conclude(finish, state, total, upload=upload, result=vectors.type, measures=types)

    return Aggregator(starting(), update, name)


def _send(value: Any, weight: Any) -> Any:
    return {"value": value, "counts": weight != 0}


def _append(blocks: tuple[np.ndarray, ...], rows: Any) -> tuple[np.ndarray, ...]:
    """Adds rows after those of `blocks`, where each block has room for four times the rows of the
    next. A full block spills into the one before it, so a row is copied O(log n) times."""
    moving, index = [blocks[-1], *rows], _BLOCKS - 1
    while index and sum(map(len, moving)) >= 4 ** (_BLOCKS - index):
        index -= 1
        moving.insert(0, blocks[index])
    block = np.concatenate(moving)
    block.flags.writeable = False  # so that the runtime need not take a copy
    return (*blocks[:index], block, *[block[:0].copy()] * (_BLOCKS - 1 - index))
