"""The local runtime: one thread for each core, each taking the next shard as it gets free."""

import concurrent.futures as futures
import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

from covey.compiler.stages import Stage
from covey.core.checks import check_integer
from covey.runtime import shards
from covey.runtime.executor import StagedRuntime
from covey.runtime.local.worker import Worker
from covey.runtime.shards import Chunk, Partial, Strategy, Task

T = TypeVar("T")

_inside = threading.local()  # marks the pools' threads, which must not wait for a pool


class LocalRuntime(StagedRuntime):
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
        task = task.viewed()
        worker = Worker(stage, task, self.strategy)
        cuts = self.strategy.cut(len(task))
        sizes = task.sizes()
        bundles = shards.bundled(
            cuts, sizes, self.workers, worker.fused.room if worker.fused else 1
        )
        spans = [slice(bundle[0].start, bundle[-1].stop) for bundle in bundles]
        waiting = deque(shards.running_order(spans, sizes, self.workers))
        ends = {cut.stop: index for index, cut in enumerate(cuts)}
        tree = shards.MergeTree(len(cuts), worker.merge)
        stop = threading.Event()

        def claimed() -> Iterator[list[Chunk]]:
            """Yields the calls of one bundle after another."""
            while not stop.is_set():
                try:
                    index = waiting.popleft()
                except IndexError:
                    return
                yield from worker.calls(task, bundles[index])

        def work(ahead: bool) -> None:
            partial = worker.start()
            for chunks in self._fetched_ahead(claimed()) if ahead else claimed():
                if stop.is_set():
                    return
                for chunk, partial in zip(chunks, worker.fold(partial, chunks), strict=True):  # noqa: B020
                    if chunk.stop in ends:
                        tree.add(ends[chunk.stop], partial)
                        partial = worker.start()

        if getattr(_inside, "marked", False):
            work(ahead=False)
            return tree.result
        try:
            jobs = [self._pool.submit(work, sizes is None) for _ in bundles[: self.workers]]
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


def _cores() -> int:
    with contextlib.suppress(AttributeError):  # only some systems say which cores are ours
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
