"""Aggregates values whose keys nobody knows in advance, such as words with their counts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from covey.analytics.query import local
from covey.core.operators import federated_aggregate
from covey.core.tracing import Value
from covey.core.types import StructType, unplaced

# Keys and one row of values for each. The keys are the lines of one string, which is far cheaper
# to check, append to and hand to Arrow than an array of strings.
Keyed = tuple[str, np.ndarray]
# Takes each row's key as a number, how many keys there are, and the rows. Gives a row for each key.
Reducer = Callable[[np.ndarray, int, np.ndarray], np.ndarray]

COUNTS = "<str,int64[?]>"

_SLACK = 1 << 14  # numbers that are cheaper to carry along than to combine


def pack(keys: Iterable[str]) -> str:
    return "".join([key + "\n" for key in keys])


def unpack(keys: str) -> list[str]:
    return keys.split("\n")[:-1]


def to_arrow(lines: bytes) -> pa.Array:
    """A view of each line, with its line end."""
    ends = (np.frombuffer(lines, np.uint8) == ord("\n")).nonzero()[0]
    offsets = np.zeros(len(ends) + 1, np.int64)
    np.add(ends, 1, out=offsets[1:])
    return pa.LargeStringArray.from_buffers(len(ends), pa.py_buffer(offsets), pa.py_buffer(lines))


def from_arrow(lines: pa.Array) -> str:
    """The inverse of `to_arrow`, for an array that is no slice."""
    return str(lines.buffers()[2], "utf-8") if len(lines) else ""


def scatter(
    operation: np.ufunc, start: float, codes: np.ndarray, size: int, rows: np.ndarray
) -> np.ndarray:
    """Folds the rows that have the same code, element by element, from `start`."""
    result = np.full((size, *rows.shape[1:]), start, rows.dtype)
    if rows.ndim > 1:  # ufunc.at is fast in one dimension only
        width = math.prod(rows.shape[1:])
        codes = (codes[:, None].astype(np.intp) * width + np.arange(width)).ravel()
    operation.at(result.reshape(-1), codes, rows.ravel())
    return result


add = functools.partial(scatter, np.add, 0)


def combine(keys: str, rows: np.ndarray, reduce: Reducer = add) -> Keyed:
    """Each key once, in the order of first appearance."""
    encoded = to_arrow(keys.encode()).dictionary_encode()
    distinct = encoded.dictionary
    return from_arrow(distinct), reduce(encoded.indices.to_numpy(), len(distinct), rows)


def federated_combine(keyed: Value, reduce: Reducer = add) -> Value:
    """Brings the clients' `Keyed` values to the server, with one row for each key.

    Combining at every step would hash the whole state once for each client. So rows are appended,
    and combined whenever their number has doubled: the hashing is linear in what the clients
    send, and the memory in the number of keys.
    """
    member = unplaced(keyed.type_signature)
    rows = member.tensors[1]
    shape = rows.dims[1:]
    slack = _SLACK // max(math.prod(shape), 1)
    state = StructType(["str", rows, "int64"])  # last, how many rows the latest combining left

    def append(total: tuple[str, np.ndarray, int], more: Keyed) -> tuple[str, np.ndarray, int]:
        keys, distinct = total[0] + more[0], total[2]
        # Unlike np.concatenate this keeps the GIL, and being read-only it is not copied again.
        values = np.frombuffer(total[1].tobytes() + more[1].tobytes(), rows.dtype)
        values = values.reshape(len(total[1]) + len(more[1]), *shape)
        if len(values) >= 2 * int(distinct) + slack:
            keys, values = combine(keys, values, reduce)
            distinct = len(values)
        return keys, values, distinct

    return federated_aggregate(
        keyed,
        ("", np.zeros((0, *shape), rows.dtype), np.int64(0)),
        local("append", append, state),
        local("merge", lambda a, b: append((*a[:2], max(a[2], b[2])), b[:2]), state),
        local("combine", lambda total: combine(total[0], total[1], reduce), member),
    )
