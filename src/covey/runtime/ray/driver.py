"""`RayRuntime`, the driver: sends a stage's shards to the workers, and merges their results."""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

from covey.compiler.stages import Stage
from covey.core.computation import use_context
from covey.core.errors import add_context
from covey.runtime import shards
from covey.runtime.executor import StagedRuntime
from covey.runtime.local.worker import Worker, naming
from covey.runtime.ray import tasks
from covey.runtime.ray.actor import Failure, Round, Settings
from covey.runtime.ray.connection import connected
from covey.runtime.ray.pool import Done, Options, Pool
from covey.runtime.ray.serialization import Parcel, Store, on_host
from covey.runtime.shards import Partial, Strategy, Task


class RayRuntime(StagedRuntime):
    """Has its workers from the start of the outermost `with` block to its end."""

    def __init__(self, num_clients: int | None, strategy: Strategy, options: Options) -> None:
        super().__init__(num_clients)
        self.strategy, self.options = strategy, options
        self._store = Store()
        self._lock = threading.Lock()  # threads take turns, a stage each
        self._blocks = 0

    def __enter__(self) -> Self:
        with self._lock:
            if not self._blocks:
                self._open()
            self._blocks += 1
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._resources.close()

    @property
    def _spread(self) -> Callable[..., Iterator[Any]] | None:
        """Runs whole jobs side by side, unless the workers of a `with` block hold the cluster."""
        run = functools.partial(tasks.run_all, options=self.options, strategy=self.strategy)
        return None if self._blocks else run

    def _open(self) -> None:
        with contextlib.ExitStack() as resources:
            resources.enter_context(connected(self.options.address, self.options.timeout))
            resources.callback(self._store.clear)
            self._pool = resources.enter_context(contextlib.closing(Pool(self.options)))
            self._pool.expect(len(self.strategy.cut(100)))
            while not self._pool.free(0):
                list(self._pool.events())
            self._resources = resources.pop_all()

    def _run(self, stage: Stage, task: Task) -> Partial:
        cuts = self.strategy.cut(len(task))
        # As on the local runtime's threads, a computation that a merge calls runs in place.
        with self._lock, use_context(None):
            merger = Worker(stage, task, replace(self.strategy, platform="cpu"))
            tree = shards.MergeTree(len(cuts), merger.merge)
            try:
                for index, reply in self._replies(stage, task, cuts):
                    # What clients keep is copied, so that it does not fill Ray's store.
                    tree.add(index, Partial(*reply.open(copy=bool(stage.kept))))
            except BaseException as error:
                self._pool.abandon(kill=not isinstance(error, Exception))
                raise
        return tree.result

    def _replies(self, stage: Stage, task: Task, cuts: list[slice]) -> Iterator[tuple[int, Parcel]]:
        """Yields each shard's result once, however often the shard had to be run."""
        pool, store = self._pool, self._store
        pool.expect(len(cuts))
        broadcast = {name: on_host(value) for name, value in task.broadcast.items()}
        shared = Task(broadcast, [], ())
        round_ = Round(stage, shared, self.strategy, Settings.of_driver())
        with _explaining_pickle():
            stored = store.put(round_)
        waiting = deque(shards.running_order(cuts, task.sizes(), len(pool.members)))
        losses: Counter[int] = Counter()

        def deal() -> None:
            # A worker has its next shard at hand, but the last ones go to whoever is free first.
            for load, held_back in (0, 0), (1, len(pool.members)):
                for member in pool.free(load)[: max(0, len(waiting) - held_back)]:
                    shard = task.shard(cuts[index := waiting.popleft()])
                    with _explaining_pickle():
                        packed = store.pack((on_host(shard.data), shard.ids))
                    member.send(index, stored, *packed)

        left = len(cuts)
        deal()
        while left:
            replies = []
            for event in pool.events():
                if isinstance(event, Done):
                    if isinstance(event.reply, Failure):
                        raise event.reply.error()
                    replies.append((event.shard, event.reply))
                elif event.indexes:
                    losses[suspect := event.indexes[0]] += 1
                    if losses[suspect] > self.options.retries:
                        with naming(task.ids[cuts[suspect]]):
                            raise _too_many_losses(losses[suspect]) from event.cause
                    waiting.extendleft(reversed(event.indexes))
            deal()  # before merging, so that no worker waits for that
            left -= len(replies)
            yield from replies


def _too_many_losses(count: int) -> Exception:
    return ChildProcessError(
        f"The same clients have lost their Ray worker {count} time{'s' * (count > 1)}. Their code "
        "may crash or run out of memory. If it is the nodes that come and go, raise retries=."
    )


@contextlib.contextmanager
def _explaining_pickle() -> Iterator[None]:
    try:
        yield
    except (TypeError, pickle.PicklingError) as error:
        add_context(
            error,
            "  in sending the clients' code and data to Ray's workers. Open files, locks and "
            "connections cannot be sent: make them inside the function that uses them.",
        )
        raise
