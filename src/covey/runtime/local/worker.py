"""Runs a stage on consecutive clients, folding each one's result as soon as it exists."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from covey.backends.evaluate import prepared
from covey.compiler import fusion
from covey.compiler.stages import Stage
from covey.core import ir
from covey.core.datasets.views import Views
from covey.core.errors import add_context
from covey.core.kernel import PLATFORM, Untraceable
from covey.runtime.shards import Chunk, Ids, Partial, Row, Strategy, Task, owned

if TYPE_CHECKING:
    from covey.runtime.local.fused import FusedStage

POOLED_ROWS = 1 << 16  # about the most that an additive computation gets from several clients


class Worker:
    """A stage with its broadcast values. Several threads may use it at once."""

    def __init__(self, stage: Stage, task: Task, strategy: Strategy) -> None:
        def values(*nodes: ir.Node) -> Row:
            return tuple([code(task.broadcast) for code in prepared(stage, *nodes)])

        self.platform = strategy.platform
        (self.work,) = values(stage.work)
        self.zeros = values(*(each.zero for each in stage.aggregations))
        self.accumulates = values(*(each.accumulate for each in stage.aggregations))
        self.merges = values(*(each.merge for each in stage.aggregations))
        if strategy not in stage.cache:
            stage.cache.setdefault(
                strategy, (*_compile(stage, strategy), fusion.is_additive(stage))
            )
        self.fused: FusedStage | None
        head, self.fused, self.additive = stage.cache[strategy]
        self.head = head and values(head)[0]
        if self.fused:
            self.shared, self.zeros = self.fused.to_device(task.broadcast, self.zeros)

    def run(self, shard: Task) -> Partial:
        partial = self.start()
        for chunks in self.calls(shard.viewed(), [slice(0, len(shard))]):
            (partial,) = self.fold(partial, chunks)
        return partial

    def start(self) -> Partial:
        """The result of no clients."""
        return Partial(self.zeros, [])

    def calls(self, task: Task, shards: list[slice]) -> Iterator[list[Chunk]]:
        """Fetches consecutive shards, a bounded number of bytes at a time. Yields the clients of
        each call: a part of one shard, or several whole shards."""
        whole = task.shard(slice(shards[0].start, shards[-1].stop))
        rows = zip(*whole.data, strict=True) if whole.data else itertools.repeat(())
        fused = None if self.head else self.fused
        arrays = all(isinstance(each, np.ndarray | Views) for each in task.data)

        def chunks(shard: slice) -> Iterator[Chunk]:
            if arrays and (fused or self.additive):  # no Python need run for each client
                step = fused.slots if fused else _poolable(task.shard(shard))
                for start in range(shard.start, shard.stop, step):
                    part = task.shard(slice(start, stop := min(start + step, shard.stop)))
                    yield Chunk(part.ids, part.data, stop)
                return
            start, own = shard.start, itertools.islice(rows, shard.stop - shard.start)
            for group in fused.groups(own) if fused else ([row] for row in own):
                stop = start + len(group)
                yield Chunk(task.ids[start:stop], list(zip(*group, strict=True)), stop)
                start = stop

        if fused and len(shards) > 1:
            return fused.joined((shard, chunk) for shard in shards for chunk in chunks(shard))
        return ([chunk] for shard in shards for chunk in chunks(shard))

    def fold(self, partial: Partial, chunks: list[Chunk]) -> list[Partial]:
        """For each chunk, `partial` with its clients added."""
        token = PLATFORM.set(self.platform)
        try:
            return self._fold(partial, chunks)
        finally:
            PLATFORM.reset(token)

    def _fold(self, partial: Partial, chunks: list[Chunk]) -> list[Partial]:
        found = None
        if self.fused:
            ids = chunks[0].ids if len(chunks) == 1 else [i for each in chunks for i in each.ids]
            with contextlib.suppress(Untraceable), naming(ids):
                given = chunks
                if self.head:
                    rows = map(self.head, chunks[0].rows())
                    given = [chunks[0]._replace(data=list(zip(*rows, strict=True)))]
                found = self.fused.run(self.shared, self.zeros, partial.states, given)
        elif (
            self.additive
            and len(chunks[0].ids) > 1
            and isinstance(views := chunks[0].data[0], Views)
        ):
            with contextlib.suppress(Exception):  # running them one by one names the one at fault
                pooled = Chunk(chunks[0].ids[:1], [[views.pooled()]], chunks[0].stop)
                return [self._finish(partial, pooled, None)]
        if len(chunks) == 1:
            return [self._finish(partial, chunks[0], found[0] if found else None)]
        if found is None:  # each shard gets the way of running that it would get alone
            return [self.fold(self.start(), [chunk])[0] for chunk in chunks]
        return [self._finish(self.start(), *pair) for pair in zip(chunks, found, strict=True)]

    def _finish(self, partial: Partial, chunk: Chunk, found: Partial | None) -> Partial:
        """Does in Python what the compiled loop, which has `found` this, has left undone."""
        if found and not found.kept:
            return Partial(found.states, partial.kept)
        states = list((found or partial).states)
        pending = self.fused.unfused if self.fused and found else range(len(states))
        for position, row in enumerate(found.kept if found else chunk.rows()):
            with naming(chunk.ids[position : position + 1]):
                uploads, kept = row if found else self.work(row)
                for index, upload in zip(pending, uploads, strict=True):
                    states[index] = self.accumulates[index]((states[index], upload))
            if kept:
                partial.kept.append(owned(kept))
        return Partial(tuple(states), partial.kept)

    def merge(self, a: Partial, b: Partial) -> Partial:
        pairs = zip(self.merges, a.states, b.states, strict=True)
        return Partial(tuple([merge((x, y)) for merge, x, y in pairs]), a.kept + b.kept)


def _compile(stage: Stage, strategy: Strategy) -> tuple[ir.Lambda | None, FusedStage | None]:
    """What Python must do for each client first, if anything, and the compiled loop, if any."""
    on_gpu = strategy.platform != "cpu"
    stage = fusion.for_gpu(stage) if on_gpu else stage
    parts = (None, stage) if fusion.work_obstacle(stage) is None else fusion.split_tail(stage)
    if parts is None:
        return None, None
    from covey.runtime.local.fused import FusedStage
    from covey.runtime.local.lanes import LanedStage

    head, rest = parts
    if head:
        return head, FusedStage(rest, Strategy(), max_slots=1)
    return None, (LanedStage if on_gpu or strategy.lanes > 1 else FusedStage)(rest, strategy)


def _poolable(shard: Task) -> int:
    """How many of a shard's clients to take as one."""
    return max(1, POOLED_ROWS * len(shard) // (sum(shard.sizes() or ()) + 1))


@contextlib.contextmanager
def naming(ids: Ids) -> Iterator[None]:
    """Adds these clients' ids to the message of any error."""
    try:
        yield
    except Exception as error:
        listed = ", ".join(map(repr, ids[:10])) + (", ..." if len(ids) > 10 else "")
        add_context(error, f"  in client {listed}" if len(ids) == 1 else f"  in clients {listed}")
        raise
