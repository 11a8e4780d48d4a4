"""A stage as one compiled loop over clients, which folds as it goes.

The loop's arguments have the same shapes for every cohort: there is room for a fixed number of
clients, and the trip counts are arguments too. So it is compiled once.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.backends.evaluate import evaluate, trace_kernel
from covey.backends.jax import packing
from covey.backends.jax.xla import tuned_jit
from covey.compiler import fusion
from covey.compiler.plan import Stage
from covey.core import structs
from covey.core.datasets.table import aligned
from covey.core.kernel import Untraceable
from covey.core.types import SequenceType, StructType
from covey.core.values import RuntimeValue
from covey.runtime.shards import Row, Strategy

Values = list[RuntimeValue]


class FusedStage:
    """A stage's compiled loop. `fused` lists the aggregations that it folds itself; the uploads
    to the `unfused` ones come out of it, for Python to fold. It has `slots` for clients."""

    chunk_bytes = 1 << 20  # for the tensors that go into and come out of one call
    resident_bytes = np.inf

    def __init__(self, stage: Stage, strategy: Strategy, max_slots: int = 1024) -> None:
        self.stage, self.strategy = stage, strategy
        self.device = packing.device_of(strategy.platform)
        indexes = range(len(stage.aggregations))
        self.unfused = [i for i in indexes if fusion.fold_obstacle(stage.aggregations[i])]
        self.fused = [i for i in indexes if i not in self.unfused]
        uploads, kept = stage.work.body.type_signature.parts
        self.takes = StructType(reference.type_signature for reference in stage.data)
        self.gives = StructType([StructType(uploads.parts[i] for i in self.unfused), kept])
        self.sequences = [i for i, t in enumerate(self.takes.leaves) if isinstance(t, SequenceType)]
        each = sum(leaf.nbytes or 0 for leaf in (*self.takes.leaves, *self.gives.leaves))
        self.slots = max(1, min(max_slots, self.chunk_bytes // max(each, 1)))
        self.names = [r.name for r in stage.broadcast]
        accumulates = (stage.aggregations[index].accumulate for index in self.fused)
        self.x64 = fusion.needs_x64(stage.work, *accumulates)
        self.untraceable: set[Any] = set()  # the layouts of data for which compiling failed

    def to_device(self, broadcast: dict[str, Any], zeros: Row) -> tuple[Values, Row]:
        """Moves what all shards share, once."""
        shared = [broadcast[name] for name in self.names]
        with jax.enable_x64(self.x64):
            shared, moved = jax.device_put((shared, [zeros[i] for i in self.fused]), self.device)
        return shared, tuple(self._replaced(zeros, moved))

    def groups(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Groups clients so that each group fits the loop's slots and buffers."""
        group: list[Row] = []
        load = 0.0
        for row in rows:
            leaves = structs.flatten(row) if self.sequences else []
            copied = (leaves[i] for i in self.sequences if not leaves[i]._table.shared)
            own = sum(ds.num_examples / packing.capacity(ds._table.row_type) for ds in copied)
            if group and load + own > 1:
                yield group
                group, load = [], 0.0
            group.append(row)
            load += own
            if len(group) == self.slots:
                yield group
                group, load = [], 0.0
        if group:
            yield group

    def run(
        self, shared: Values, zeros: Row, states: Values, rows: list[Row]
    ) -> tuple[Values, Values]:
        """Returns the new states, and for each client `<uploads left to fold, kept>` unless
        both are empty. Raises Untraceable if these clients must be run from Python."""
        carried = [states[index] for index in self.fused]
        flat = [structs.flatten(row) for row in rows]
        if not all(packing.is_packable(row[i]) for row in flat for i in self.sequences):
            raise Untraceable("the elements of a dataset differ in shape")
        with jax.enable_x64(self.x64), jax.default_device(self.device):
            try:
                carried, results = self._call(shared, zeros, carried, flat, sized=False)
            except Untraceable:  # compile for just the batch sizes that each client has
                results = []
                for row in flat:
                    carried, result = self._call(shared, zeros, carried, [row], sized=True)
                    results += result
        return self._replaced(states, carried), results

    def _call(
        self, shared: Values, zeros: Row, carried: Values, rows: Values, sized: bool
    ) -> tuple[Values, Values]:
        data = [self._stack(index, rows, sized) for index in range(len(self.takes.leaves))]
        layouts = tuple(data[index].layout for index in self.sequences)
        if layouts in self.untraceable:
            raise Untraceable("it could not be compiled before")
        try:
            output = self._launch(shared, zeros, carried, data, rows)
        except Untraceable:
            self.untraceable.add(layouts)
            raise
        carried, buffers = jax.block_until_ready(output)
        if not any(part.parts for part in self.gives):
            return carried, []
        columns = [np.array(np.asarray(buffer)[: len(rows)]) for buffer in buffers]
        clients = zip(*columns, strict=True) if columns else [()] * len(rows)
        return carried, [structs.unflatten(leaves, self.gives) for leaves in clients]

    def _stack(self, index: int, rows: Values, sized: bool) -> Any:
        column = [row[index] for row in rows]
        if index in self.sequences:
            return packing.pack(column, self.slots, self.device, sized, self.resident_bytes)
        if self.slots == 1:
            return np.asarray(column[0])[None]  # it may be large, and needs no copy
        leaf = self.takes.leaves[index].tensors[0]
        stacked = aligned((self.slots, *leaf.dims), leaf.dtype)
        # NumPy cannot stack JAX's bfloat16 scalars.
        stacked[: len(rows)] = list(map(np.asarray, column)) if leaf.dtype.kind == "V" else column
        return stacked

    def _launch(
        self, shared: Values, zeros: Row, carried: Values, data: Values, rows: Values
    ) -> Any:
        return self._compiled(shared, carried, data, np.int32(len(rows)))

    @functools.cached_property
    def _compiled(self) -> Any:
        def stage(shared: Values, carried: Values, data: Values, count: Any) -> Any:
            def client(position: Any, carry: Any) -> Any:
                states, buffers = carry
                uploads, results = self._work(shared, data, position)
                pairs = zip(buffers, results, strict=True)
                buffers = [lax.dynamic_update_index_in_dim(b, r, position, 0) for b, r in pairs]
                return self._apply("accumulate", shared, states, uploads), buffers

            return lax.fori_loop(np.int32(0), count, client, (carried, self._buffers()))

        return tuned_jit(stage, platform=self.strategy.platform)

    def _buffers(self) -> Values:
        return [jnp.zeros((self.slots, *leaf.dims), leaf.dtype) for leaf in self.gives.tensors]

    def _work(self, shared: Values, data: Values, position: Any) -> tuple[Any, Values]:
        """Traces one client. Returns its uploads to fused folds, and the leaves of the rest."""
        leaves = (
            each.dataset(position, type_.parts[0]) if type_.parts else each[position]
            for each, type_ in zip(data, self.takes.leaves, strict=True)
        )
        work = evaluate(self.stage.work, dict(zip(self.names, shared, strict=True)), trace_kernel)
        uploads, kept = work(structs.unflatten(leaves, self.takes))
        rest = structs.flatten((tuple(uploads[index] for index in self.unfused), kept))
        return [uploads[index] for index in self.fused], [jnp.asarray(leaf) for leaf in rest]

    def _apply(self, part: str, shared: Values, left: Values, right: Values) -> Values:
        """Traces the `accumulate` or the `merge` of every fused fold."""
        names = dict(zip(self.names, shared, strict=True))
        nodes = (getattr(self.stage.aggregations[index], part) for index in self.fused)
        triples = zip(nodes, left, right, strict=True)
        return [evaluate(node, names, trace_kernel)((a, b)) for node, a, b in triples]

    def _replaced(self, states: Iterable[Any], fused: Values) -> Values:
        new = dict(zip(self.fused, fused, strict=True))
        return [new.get(index, state) for index, state in enumerate(states)]
