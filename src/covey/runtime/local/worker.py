"""Runs a stage on consecutive clients, folding each one's result as soon as it exists."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from covey.backends.evaluate import evaluate
from covey.compiler import fusion
from covey.compiler.plan import Stage
from covey.core import ir
from covey.core.errors import add_context
from covey.core.kernel import Untraceable
from covey.runtime.shards import Ids, Partial, Row, Strategy, Task

if TYPE_CHECKING:
    from covey.runtime.local.fused import FusedStage


@dataclass(frozen=True)
class Chunk:
    """The clients of one call: their ids, and each one's data."""

    ids: Ids
    rows: list[Row]


class Worker:
    """A stage with its broadcast values. Several threads may use it at once."""

    def __init__(self, stage: Stage, task: Task, strategy: Strategy) -> None:
        self.zeros = task.zeros
        self.work = evaluate(stage.work, task.broadcast)
        self.accumulates = [evaluate(a.accumulate, task.broadcast) for a in stage.aggregations]
        self.merges = [evaluate(a.merge, task.broadcast) for a in stage.aggregations]
        if strategy not in stage.cache:
            stage.cache.setdefault(strategy, _compile(stage, strategy))
        self.fused: FusedStage | None
        head, self.fused = stage.cache[strategy]
        self.head = head and evaluate(head, task.broadcast)
        if self.fused:
            self.shared, self.zeros = self.fused.to_device(task.broadcast, task.zeros)

    def run(self, shard: Task) -> Partial:
        return functools.reduce(self.fold, self.chunks(shard), self.start())

    def start(self) -> Partial:
        """The result of no clients."""
        return Partial(self.zeros, [])

    def chunks(self, shard: Task) -> Iterator[Chunk]:
        """Fetches the shard's clients, a bounded number of bytes at a time."""
        rows = zip(*shard.data, strict=True) if shard.data else [()] * len(shard)
        start = 0
        grouped = self.fused.groups(rows) if self.fused and not self.head else None
        for group in grouped or ([row] for row in rows):
            yield Chunk(shard.ids[start : start + len(group)], group)
            start += len(group)

    def fold(self, partial: Partial, chunk: Chunk) -> Partial:
        states = list(partial.states)
        results, pending = None, range(len(states))
        if self.fused:
            with contextlib.suppress(Untraceable), naming(chunk.ids):
                rows = list(map(self.head, chunk.rows)) if self.head else chunk.rows
                states, results = self.fused.run(self.shared, self.zeros, states, rows)
                pending = self.fused.unfused  # type: ignore[assignment]
            if results == []:
                return Partial(tuple(states), partial.kept)
        for position, row in enumerate(chunk.rows):
            with naming(chunk.ids[position : position + 1]):
                uploads, kept = results[position] if results else self.work(row)
                for index, upload in zip(pending, uploads, strict=True):
                    states[index] = self.accumulates[index]((states[index], upload))
            if kept:
                partial.kept.append(kept)
        return Partial(tuple(states), partial.kept)

    def merge(self, a: Partial, b: Partial) -> Partial:
        pairs = zip(self.merges, a.states, b.states, strict=True)
        return Partial(tuple([merge((x, y)) for merge, x, y in pairs]), a.kept + b.kept)


def _compile(stage: Stage, strategy: Strategy) -> tuple[ir.Lambda | None, FusedStage | None]:
    """What Python must do for each client first, if anything, and the compiled loop, if any."""
    parts = (None, stage) if fusion.work_obstacle(stage) is None else fusion.split_tail(stage)
    if parts is None:
        return None, None
    from covey.runtime.local.fused import FusedStage
    from covey.runtime.local.lanes import LanedStage

    head, rest = parts
    if head:
        return head, FusedStage(rest, Strategy(), max_slots=1)
    return None, (LanedStage if strategy.lanes > 1 else FusedStage)(rest, strategy)


@contextlib.contextmanager
def naming(ids: Ids) -> Iterator[None]:
    """Adds these clients' ids to the message of any error."""
    try:
        yield
    except Exception as error:
        listed = ", ".join(map(repr, ids[:10])) + (", ..." if len(ids) > 10 else "")
        add_context(error, f"  in client {listed}" if len(ids) == 1 else f"  in clients {listed}")
        raise
