"""Hands many clients' datasets to compiled code as a few arrays whose shapes do not depend on them.

Each column is one buffer, and a client is an offset and a length in it. A table that holds many
clients is that buffer already, and stays on the device. Other rows are copied into a buffer whose
capacity is generous and a power of two, so that the code is rarely compiled again.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from covey.backends.jax.traced_dataset import Batches, TracedDataset, regular_span
from covey.core.datasets.dataset import Dataset, padded_size, seed_of
from covey.core.datasets.table import ALIGNMENT, Table, aligned
from covey.core.datasets.views import Views
from covey.core.errors import InputError
from covey.core.types import Type

BUFFER_BYTES = 4 << 20  # memory that is never written to costs nothing


@dataclass(frozen=True)
class Layout:
    """What the code is compiled for. `width` is None for rows that are not batched."""

    width: int | None
    batch_size: int | None = None
    sizes: tuple[int, ...] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Several clients' datasets, as the arrays that compiled code takes."""

    columns: list[Any]
    clients: Any  # for each: its first row, its numbers of rows and of elements, and its seed
    starts: Any  # where batches differ in size: each one's first row, stored from the client's own
    layout: Layout = field(metadata={"static": True})

    def dataset(
        self, client: Array | int, element_type: Type, observer: Any = None
    ) -> TracedDataset:
        first, rows, size, seed = jnp.asarray(self.clients)[client]

        def row(position: Array) -> list[Array]:
            return [_at(column, first + position) for column in self.columns]

        def listed_span(index: Array) -> tuple[Array, Array]:
            start = _at(self.starts, first + index)
            stop = jnp.where(index + 1 < size, _at(self.starts, first + index + 1), rows)
            return start, stop - start

        batches, layout = None, self.layout
        if layout.width is not None:
            span = regular_span(layout.width, rows) if self.starts is None else listed_span
            batches = Batches(span, layout.width, layout.batch_size, layout.sizes, rows)
        seed = lax.bitcast_convert_type(seed, jnp.uint32)
        return TracedDataset(element_type, size, seed, row, batches, observer)


def _at(column: Any, row: Array) -> Array:
    return lax.dynamic_index_in_dim(column, row, keepdims=False, allow_negative_indices=False)


class Form(NamedTuple):
    """How datasets are packed. `table` is the one that stays on the device, if they use it."""

    layout: Layout
    regular: bool  # whether the batches are cut by one size
    table: Table | None


def form(datasets: Sequence[Dataset], resident_bytes: float, sized: bool = False) -> Form:
    layout, table = _layout(datasets, sized), datasets[0]._table
    regular = layout.width is None or layout.batch_size is not None
    stays = regular and may_stay(table, resident_bytes) and len(tables(datasets)) == 1
    return Form(layout, regular, table if stays else None)


def may_stay(table: Table, resident_bytes: float) -> bool:
    return table.shared and table.length * (table.row_type.nbytes or 0) <= resident_bytes


def tables(datasets: Sequence[Dataset]) -> set[Table]:
    return {datasets.table} if isinstance(datasets, Views) else {ds._table for ds in datasets}


def is_packable(dataset: Dataset) -> bool:
    return dataset._table.row_type.is_static


def load(datasets: Sequence[Dataset], buffer_bytes: int = BUFFER_BYTES) -> float:
    """The part of a buffer that their rows fill."""
    return sum(ds.num_examples for ds in datasets) / capacity(
        datasets[0]._table.row_type, buffer_bytes
    )


def capacity(row_type: Type, buffer_bytes: int = BUFFER_BYTES) -> int:
    """The number of rows that a buffer has room for at least."""
    return _power_of_two(buffer_bytes // max(row_type.nbytes or 0, 4))


def pack(
    datasets: Sequence[Dataset],
    slots: int,
    device: Any,
    sized: bool = False,
    resident_bytes: float = np.inf,
    buffer_bytes: int = BUFFER_BYTES,
) -> Packed:
    """Packs datasets of one type, with room for `slots` of them.

    With `sized`, the code is compiled for just the batch sizes that occur. A shared table larger
    than `resident_bytes` is not moved to the device whole.
    """
    layout, regular, resident = form(datasets, resident_bytes, sized)
    table = datasets[0]._table
    clients = np.zeros((slots, 4), np.uint32)
    clients[: len(datasets)] = _spans(datasets)
    clients = clients.view(np.int32)
    if resident:
        return Packed(_resident(table, device), clients, None, layout)
    lengths = clients[: len(datasets), 1]
    clients[: len(datasets), 0] = offsets = np.cumsum(lengths) - lengths
    rows = max(capacity(table.row_type, buffer_bytes), _power_of_two(int(lengths.sum())))
    columns = [
        _filled(rows, [ds._table.columns[index][ds._start : ds._stop] for ds in datasets])
        for index in range(len(table.columns))
    ]
    starts = None
    if not regular:
        starts = aligned((rows,), np.dtype(np.int32))
        for offset, dataset in zip(offsets, datasets, strict=True):
            starts[offset : offset + len(dataset)] = dataset._bounds()[:-1]
    return Packed(jax.device_put(columns, device, may_alias=True), clients, starts, layout)


def _spans(datasets: Sequence[Dataset]) -> Any:
    if not isinstance(datasets, Views):
        return [(ds._start, ds._stop - ds._start, len(ds), seed_of(ds._owner)) for ds in datasets]
    rows, seeds = datasets.stops - datasets.starts, list(map(seed_of, datasets.owners))
    return np.stack([datasets.starts, rows, rows, seeds], axis=1)


def _layout(datasets: Sequence[Dataset], sized: bool) -> Layout:
    if datasets[0]._cuts is None:
        return Layout(None)
    declared = {ds._cuts if isinstance(ds._cuts, int) else None for ds in datasets}
    sizes = None
    if sized:
        found = {int(size) for ds in datasets for size in np.diff(ds._bounds())}
        sizes = tuple(sorted(found or {1}, reverse=True))
    return Layout(padded_size(datasets), declared.pop() if len(declared) == 1 else None, sizes)


def _resident(table: Table, device: Any) -> list[Array]:
    key = "resident", device
    if key not in table.cache:
        rows = max(capacity(table.row_type), table.length)
        usable = (len(c) == rows and c.ctypes.data % ALIGNMENT == 0 for c in table.columns)
        pairs = zip(table.columns, usable, strict=True)
        columns = [column if as_is else _filled(rows, [column]) for column, as_is in pairs]
        table.cache[key] = jax.device_put(columns, device, may_alias=True)
    return table.cache[key]


def _filled(rows: int, parts: list[np.ndarray]) -> np.ndarray:
    buffer = aligned((rows, *parts[0].shape[1:]), parts[0].dtype)
    np.concatenate(parts, out=buffer[: sum(map(len, parts))])
    return buffer


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@functools.cache
def device_of(platform: str) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError as error:
        raise InputError(
            f"JAX finds no {platform.upper()} here. Install JAX's build for it "
            '(such as "jax[cuda13]"), or use device="cpu".'
        ) from error
