"""Holds all the clients' values at the server, for the aggregators that cannot fold them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from covey.aggregators.base import Aggregator
from covey.aggregators.steps import conclude, starting, vectors_of
from covey.backends import python_computation
from covey.core.operators import federated_aggregate, federated_map
from covey.core.tracing import Value
from covey.core.types import TensorType, to_type, unplaced
from covey.templates import MeasuredProcessOutput

_BLOCKS = 8


def gathering(name: str, combine: Callable[[np.ndarray], np.ndarray]) -> Aggregator:
    """An aggregator that gives `combine` a matrix with one row for each voter: a client with a
    weight and a finite value. There is at least one, and `combine` may overwrite the matrix."""

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = vectors_of(value)
        upload = federated_map(_send, (value, weight))
        matrix = TensorType(vectors.dtype, [None, vectors.size])
        held = to_type({"blocks": (matrix,) * _BLOCKS, "rejected": "int32", "clients": "int32"})
        no_rows = np.zeros((0, vectors.size), vectors.dtype)

        @python_computation(held, unplaced(upload.type_signature), returns=held)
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
            found = {"voters": len(rows), "rejected": held["rejected"]}
            return state, vectors.from_vector(result), found

        zero = {"blocks": (no_rows,) * _BLOCKS, "rejected": 0, "clients": 0}
        report = python_computation(held, returns=held)(lambda held: held)
        total = federated_aggregate(upload, zero, hold, join, report)
        types: dict[str, Any] = {"voters": "int32", "rejected": "int32"}
        return conclude(finish, state, total, upload=upload, result=vectors.type, **types)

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
