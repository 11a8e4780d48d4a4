"""Shards: runs of consecutive clients, which are the workers' units of work.

How a cohort is cut, and the order in which results are merged, depend on the number of clients
alone. So results are the same to the bit for any number of workers and any order of finishing.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import aligned
from covey.core.datasets.views import Views
from covey.core.representation import resident
from covey.core.representation.tensors import is_jax_array
from covey.core.representation.values import LazyClients, RuntimeValue

T = TypeVar("T")
Row = tuple[RuntimeValue, ...]  # one value for each of a stage's inputs, or of its aggregations
Ids = Sequence[str | int]  # the clients' ids, or their positions where they have none

CLIENTS_PER_LANED_SHARD = 1024
LARGE = 1 << 14  # bytes. Aligning a smaller array costs more than JAX takes to copy it.


@dataclass(frozen=True)
class Task:
    """The inputs of one stage. `data` has, for each of `Stage.data`, one value for each client."""

    broadcast: dict[str, RuntimeValue]
    data: list[Sequence[RuntimeValue]]
    ids: Ids

    def __len__(self) -> int:
        return len(self.ids)

    def shard(self, clients: slice) -> Task:
        return Task(self.broadcast, [each[clients] for each in self.data], self.ids[clients])

    def viewed(self) -> Task:
        """This task with `Views` for the cohorts that can be had so."""
        data = [(isinstance(each, LazyClients) and each.views()) or each for each in self.data]
        return Task(self.broadcast, data, self.ids)

    def sizes(self) -> Sequence[int] | None:
        """Each client's number of rows, or None if its data has yet to be fetched."""
        for each in self.data:
            if isinstance(each, LazyClients):
                return each.cohort.source._sizes(each.cohort.client_ids)
            if isinstance(each, Views):
                return (each.stops - each.starts).tolist()
            if isinstance(each[0], Dataset):
                is_lazy = any(dataset.is_lazy for dataset in each)
                return None if is_lazy else [dataset.num_examples for dataset in each]
        return [1] * len(self)


class Chunk(NamedTuple):
    """Consecutive clients of one shard, with their data at hand as `Task.data` has it. `stop` is
    the position after the last of them."""

    ids: Ids
    data: Sequence[Sequence[RuntimeValue]]
    stop: int

    def rows(self) -> Iterable[Row]:
        return zip(*self.data, strict=True) if self.data else [()] * len(self.ids)


class Partial(NamedTuple):
    """The result of consecutive clients: each aggregation's state, and what each client keeps."""

    states: Row
    kept: list[Row]


def owned(value: RuntimeValue) -> RuntimeValue:
    """A copy that the caller may change, and that compiled code can read in place if it returns."""
    if type(value) is tuple:
        return tuple([owned(part) for part in value])
    if not (isinstance(value, np.ndarray) or is_jax_array(value)):
        return value
    if (held := resident.held(value)) is not None:
        return held
    array = np.asarray(value)
    if array.nbytes < LARGE or array.dtype == object:
        return array.copy() if array.ndim else array[()]
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


@dataclass(frozen=True)
class Strategy:
    """The device of the compiled loops, and how many clients (`lanes`) they take at once."""

    platform: str = "cpu"
    lanes: int = 1
    memory_budget: int | None = None

    def cut(self, clients: int) -> list[slice]:
        """Enough shards to keep many workers busy, and few enough to cost little each."""
        count = min(clients, max(16, math.isqrt(clients)))
        if self.lanes > 1:
            count = -(-clients // CLIENTS_PER_LANED_SHARD)
        edges = [clients * index // count for index in range(count + 1)]
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def bundled(
    shards: list[slice], sizes: Sequence[int] | None, workers: int, most: int
) -> list[list[slice]]:
    """Groups consecutive shards, at `most` so many, for a worker to take at once. Each costs a
    call, so a worker gets about two: a large one, and a small one so that all finish together."""
    if sizes is None or most == 1:
        return [[shard] for shard in shards]
    loads = [sum(sizes[shard]) + shard.stop - shard.start for shard in shards]
    bundles: list[list[slice]] = []
    left = total = sum(loads)
    room = 0.0
    for shard, load in zip(shards, loads, strict=True):
        if load / 2 >= room or len(bundles[-1]) == most:
            bundles.append([])
            room = total / workers * (0.8 if left > 0.4 * total else 0.2)
        bundles[-1].append(shard)
        left, room = left - load, room - load
    return bundles


def running_order(shards: list[slice], sizes: Sequence[int] | None, workers: int) -> list[int]:
    """The order in which to run shards: as listed, so that results are merged and freed early,
    but the last few largest first, so that the workers finish together."""
    order = list(range(len(shards)))
    tail = max(10, 3 * workers)
    if sizes is not None:
        order[-tail:] = sorted(order[-tail:], key=lambda index: -sum(sizes[shards[index]]))
    return order


class MergeTree(Generic[T]):
    """Merges `count` results pairwise, each pair as soon as both are there. Thread-safe."""

    result: T

    def __init__(self, count: int, merge: Callable[[T, T], T]) -> None:
        self._count = count
        self._merge = merge
        self._waiting: dict[tuple[int, int], T] = {}
        self._lock = threading.Lock()

    def add(self, index: int, value: T) -> None:
        count = self._count
        while count > 1:
            if index ^ 1 < count:
                with self._lock:
                    other = self._waiting.pop((count, index ^ 1), None)
                    if other is None:
                        self._waiting[count, index] = value
                        return
                value = self._merge(other, value) if index & 1 else self._merge(value, other)
            index, count = index // 2, (count + 1) // 2
        self.result = value
