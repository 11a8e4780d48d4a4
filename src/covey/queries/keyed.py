"""Sparse aggregation: rows by keys that nobody knows in advance, such as counts by word."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from covey.backends import python_computation
from covey.core.errors import FederatedTypeError, InputError
from covey.core.operators import federated_aggregate, federated_zip
from covey.core.tracing import Value
from covey.core.types import StructType

__all__ = [
    "COUNTS",
    "Keyed",
    "Reducer",
    "add",
    "aggregate_by_key",
    "combine",
    "pack",
    "scatter",
    "to_arrow",
    "unpack",
]

# Keys and one row of values for each. The keys are the lines of one string, which is far cheaper
# to check, append to and hand to Arrow than an array of strings.
Keyed = tuple[str, np.ndarray]
# Takes each row's key as a number, how many keys there are, and the rows. Gives a row for each key.
Reducer = Callable[[np.ndarray, int, np.ndarray], np.ndarray]

COUNTS = "<str,int64[?]>"

_SLACK = 1 << 14  # numbers that are cheaper to carry along than to combine


def pack(keys: Iterable[str]) -> str:
    """The keys of a `Keyed`: one string with a line for each."""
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


def add(codes: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
    """The `Reducer` that adds rows up."""
    return scatter(np.add, 0, codes, size, rows)


def combine(keys: str, rows: np.ndarray, reduce: Reducer = add) -> Keyed:
    """Each key once, in the order of first appearance."""
    encoded = to_arrow(keys.encode()).dictionary_encode()
    distinct = encoded.dictionary
    return from_arrow(distinct), reduce(encoded.indices.to_numpy(), len(distinct), rows)


def aggregate_by_key(keyed: Value, reduce: Reducer = add) -> Value:
    """Adds up the clients' rows key by key, for keys that nobody knows in advance.

    Each client has a pair: one string in which every key ends in a newline, and an int64 or float64
    array with a row for each key. The server gets such a pair, with each key once. In place of the
    sum, `reduce(codes, size, rows)` makes `size` rows, row i out of those whose code is i. It is
    also applied to its own results.
    """
    member = federated_zip(keyed).type_signature.parts[0]
    if not re.fullmatch(r"<str,(int|float)64\[\?(,\d+)*\]>", str(member)):
        raise FederatedTypeError(
            f"Expected keys and rows, such as {COUNTS}, in int64 or float64, but got {member}."
        )
    rows = member.tensors[1]
    shape = rows.dims[1:]
    slack = _SLACK // max(math.prod(shape), 1)
    state = StructType(["str", rows, "int64"])  # last, how many rows the latest combining left

    # Combining at every step would hash the whole state once for each client. So rows are appended,
    # and combined whenever their number has doubled: the hashing is linear in what the clients
    # send, and the memory in the number of keys.
    def append(total: tuple[str, np.ndarray, int], more: Keyed) -> tuple[str, np.ndarray, int]:
        if more[0].count("\n") != len(more[1]) or more[0][-1:] not in "\n":
            raise InputError("Give one key for each row. End each in a newline, with none inside.")
        keys, distinct = total[0] + more[0], total[2]
        # Unlike np.concatenate this keeps the GIL, and being read-only it is not copied again.
        values = np.frombuffer(total[1].tobytes() + more[1].tobytes(), rows.dtype)
        values = values.reshape(len(total[1]) + len(more[1]), *shape)
        if len(values) >= 2 * int(distinct) + slack:
            keys, values = combine(keys, values, reduce)
            distinct = len(values)
        return keys, values, distinct

    def merge(first: Any, second: Any) -> tuple[str, np.ndarray, int]:
        return append((*first[:2], max(first[2], second[2])), second[:2])

    def report(total: tuple[str, np.ndarray, int]) -> Keyed:
        return combine(total[0], total[1], reduce)

    return federated_aggregate(
        keyed,
        ("", np.zeros((0, *shape), rows.dtype), np.int64(0)),
        python_computation(returns=state, additive=reduce is add)(append),
        python_computation(returns=state)(merge),
        python_computation(returns=member)(report),
    )
