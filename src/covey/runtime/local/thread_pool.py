"""The local runtime: one thread for each core, each taking the next shard as it gets free."""

import concurrent.futures as futures
import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

from covey.compiler.plan import Stage
from covey.core.checks import check_integer
from covey.core.errors import InputError
from covey.runtime import shards
from covey.runtime.base import PlanRuntime
from covey.runtime.shards import Partial, Task
from covey.runtime.worker import Chunk, Strategy, Worker

T = TypeVar("T")

_inside = threading.local()  # marks the pools' threads, which must not wait for a pool

GPU_LANES = 64
CLIENTS_PER_LANED_SHARD = 1024


class LocalRuntime(PlanRuntime):
    def __init__(self, workers: int | None, num_clients: int | None, strategy: Strategy) -> None:
        super().__init__(num_clients)
        self.strategy = strategy
        if workers is None:
            workers = 1 if strategy.lanes > 1 else _cores()  # each would take a memory budget
        self.workers = check_integer("The number of workers", workers, least=1)
        mark = functools.partial(setattr, _inside, "marked", True)
        self._pool = futures.ThreadPoolExecutor(self.workers, "covey-worker", mark)
        self._fetchers = futures.ThreadPoolExecutor(self.workers, "covey-fetcher", mark)

    def _run(self, stage: Stage, task: Task) -> Partial:
        worker = Worker(stage, task, self.strategy)
        cuts = cut_for(self.strategy, len(task))
        sizes = task.sizes()
        waiting = deque(shards.running_order(cuts, sizes, self.workers))
        tree = shards.MergeTree(len(cuts), worker.merge)
        stop = threading.Event()

        def claimed() -> Iterator[tuple[int | None, Chunk]]:
            """Yields the chunks of one shard after another. A shard's last comes with its index."""
            while not stop.is_set():
                try:
                    index = waiting.popleft()
                except IndexError:
                    return
                shard = task.shard(cuts[index])
                left = len(shard)
                for chunk in worker.chunks(shard):
                    left -= len(chunk.rows)
                    yield (None if left else index), chunk

        def work(ahead: bool) -> None:
            partial = worker.start()
            for finished, chunk in self._fetched_ahead(claimed()) if ahead else claimed():
                if stop.is_set():
                    return
                partial = worker.fold(partial, chunk)
                if finished is not None:
                    tree.add(finished, partial)
                    partial = worker.start()

        if getattr(_inside, "marked", False):
            work(ahead=False)
            return tree.result
        try:
            jobs = [self._pool.submit(work, sizes is None) for _ in cuts[: self.workers]]
            # Waiting in short spells lets Ctrl-C through on every system.
            while (state := futures.wait(jobs, 0.1, futures.FIRST_EXCEPTION)).not_done:
                if any(job.exception() for job in state.done):
                    stop.set()
                    futures.wait(jobs, 0.1)  # the wait above now returns at once
            for job in jobs:
                job.result()
        finally:
            stop.set()
        return tree.result

    def _fetched_ahead(self, items: Iterator[T]) -> Iterator[T]:
        """Makes each item on another thread while the one before it is in use."""
        coming = self._fetchers.submit(next, items, None)  # type: ignore[arg-type]
        while (item := coming.result()) is not None:
            coming = self._fetchers.submit(next, items, None)  # type: ignore[arg-type]
            yield item


def cut_for(strategy: Strategy, clients: int) -> list[slice]:
    laned = -(-clients // CLIENTS_PER_LANED_SHARD) if strategy.lanes > 1 else None
    return shards.cut(clients, laned)


def choose_strategy(device: str, lanes: int | None, memory_budget: int | None) -> Strategy:
    if device not in ("cpu", "gpu"):
        raise InputError(f'The device is "cpu" or "gpu", not {device!r}.')
    if lanes is None:
        lanes = GPU_LANES if device == "gpu" else 1
    if memory_budget is not None:
        memory_budget = check_integer("The memory budget, in bytes,", memory_budget, least=1)
    return Strategy(device, check_integer("The number of lanes", lanes, least=1), memory_budget)


def _cores() -> int:
    with contextlib.suppress(AttributeError):  # only some systems say which cores are ours
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
