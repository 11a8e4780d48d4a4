"""Aggregates rows whose keys nobody knows in advance, such as words with their counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from covey.analytics.query import local
from covey.core.dataset import Dataset
from covey.core.operators import federated_aggregate
from covey.core.table import concatenate
from covey.core.tracing import Value
from covey.core.types import StructType, unplaced

Columns = dict[str, Any]

_SLACK = 1 << 15  # rows that are cheaper to carry along than to combine


def federated_combine(rows: Value, combine: Callable[[Columns], Columns]) -> Value:
    """`{R*}@CLIENTS -> R*@SERVER`, where `combine` makes one row of all that share a key.

    Combining at every step would hash the whole state once for each client. So rows are appended,
    and combined whenever their number has doubled: the hashing is linear in what the clients
    send, and the memory in the number of keys.
    """
    sequence = unplaced(rows.type_signature)
    state = StructType([sequence, "int64"])  # the rows, and how many the last combining left

    def accumulate(total: tuple[Dataset, int], more: Dataset) -> tuple[Dataset, int]:
        before, distinct = total
        if not len(before):
            return more, distinct
        pairs = zip(before.columns().items(), more.columns().values(), strict=True)
        columns = {name: concatenate([old, new]) for (name, old), new in pairs}
        if len(before) + len(more) < 2 * distinct + _SLACK:
            return Dataset.from_tensor_slices(columns), distinct
        combined = Dataset.from_tensor_slices(combine(columns))
        return combined, len(combined)

    def merge(a: tuple[Dataset, int], b: tuple[Dataset, int]) -> tuple[Dataset, int]:
        return accumulate((a[0], a[1] + b[1]), b[0])

    def report(total: tuple[Dataset, int]) -> Dataset:
        return Dataset.from_tensor_slices(combine(total[0].columns()))

    return federated_aggregate(
        rows,
        local("no_rows", lambda: ([], 0), state).instance(None, spread=False),
        local("append", accumulate, state),
        local("merge", merge, state),
        local("combine", report, sequence),
    )
