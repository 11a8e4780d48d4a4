"""A stage as one compiled loop over clients, which folds as it goes.

The loop's arguments have the same shapes for every cohort: there is room for a fixed number of
shards and clients, and the trip counts are arguments too. So it is compiled once.

A call returns each shard's state, and merges none. XLA flushes subnormal numbers and NumPy does
not, so a merge inside the call would make the bits depend on which shards shared a call.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.backends.evaluate import evaluate, trace_kernel
from covey.backends.jax import packing
from covey.backends.jax.xla import tuned_jit
from covey.compiler import fusion
from covey.compiler.stages import Stage
from covey.core.datasets.table import ALIGNMENT, aligned
from covey.core.datasets.views import Views
from covey.core.kernel import Kernel, Untraceable
from covey.core.representation import structs
from covey.core.representation.values import RuntimeValue
from covey.core.traversal import kernels
from covey.core.types import SequenceType, StructType
from covey.runtime.local import allocator
from covey.runtime.shards import LARGE, Chunk, Partial, Row, Strategy, owned

Values = list[RuntimeValue]
Columns = list[Sequence[RuntimeValue]]  # for each leaf of the data, one value for each client

# A call costs as much as copying some megabytes, so even clients with large tensors share one.
FEW, FEW_BYTES = 8, 16 << 20


class Declined(Untraceable):
    """A kernel wants to run these clients in its slower way."""


class FusedStage:
    """A stage's compiled loop. `fused` lists the aggregations that it folds itself; the uploads
    to the `unfused` ones come out of it, for Python to fold. It has `slots` for clients, and
    `room` for the states of so many shards."""

    chunk_bytes = 1 << 20  # for the tensors that go into and come out of one call
    max_room = 16
    resident_bytes, buffer_bytes = np.inf, packing.BUFFER_BYTES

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
        self.nested = any(isinstance(part, StructType) for part in self.takes)
        each = sum(leaf.nbytes or 0 for leaf in (*self.takes.leaves, *self.gives.leaves))
        few = min(FEW, FEW_BYTES // max(each, 1))
        self.slots = max(
            1,
            min(
                max_slots, max(few if strategy.lanes == 1 else 0, self.chunk_bytes // max(each, 1))
            ),
        )
        held = sum(stage.aggregations[i].zero.type_signature.nbytes or 0 for i in self.fused)
        small = self.slots > 1 and held * self.max_room <= self.chunk_bytes
        self.room = self.max_room if small else 1
        # Calls take JAX's arrays faster than NumPy's, but a few do not repay making them.
        self.on_host = self.room > 1 and strategy.platform == "cpu"
        self.names = [r.name for r in stage.broadcast]
        frozen = (each.name for each in stage.broadcast if any(stage.is_resident(each)))
        self.paths = {name: fusion.selections(stage, name) for name in frozen}
        accumulates = (stage.aggregations[index].accumulate for index in self.fused)
        self.x64 = fusion.needs_x64(stage.work, *accumulates)
        self.falls_back = any(kernel.falls_back for kernel in kernels(stage.work))
        self.untraceable: set[Any] = set()  # the layouts of data for which compiling failed

    def to_device(self, broadcast: dict[str, Any], zeros: Row) -> tuple[Values, Row]:
        """Moves what all shards share, once."""
        given = self._read(broadcast), [zeros[i] for i in self.fused]
        if self.on_host:
            shared, moved = jax.tree.map(_in_place, given)
        else:
            with jax.enable_x64(self.x64):
                shared, moved = jax.device_put(given, self.device)
        return shared, self._replaced(zeros, moved)

    def _read(self, broadcast: dict[str, Any]) -> Values:
        """Without frozen weights that only Python's part of the work reads: moving copies them."""
        return [_only(broadcast[name], self.paths.get(name, {()})) for name in self.names]

    def groups(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Groups clients so that each group fits the loop's slots and buffers."""
        group: list[Row] = []
        load = 0.0
        for row in rows:
            own = 0.0
            if self.sequences:
                leaves = structs.flatten(row) if self.nested else row
                for index in self.sequences:
                    if leaves[index].is_lazy:
                        own += 2  # it goes alone
                    elif not packing.may_stay(leaves[index]._table, self.resident_bytes):
                        own += packing.load([leaves[index]], self.buffer_bytes)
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

    def joined(self, chunks: Iterable[tuple[slice, Chunk]]) -> Iterator[list[Chunk]]:
        """Groups the chunks that are all of their shard, where they fit one call and each would
        run the same compiled code alone."""
        call: list[Chunk] = []
        kind, clients, load = None, 0, 0.0
        for shard, chunk in chunks:
            columns = self._columns([chunk])
            forms = [packing.form(columns[index], self.resident_bytes) for index in self.sequences]
            pairs = zip(self.sequences, forms, strict=True)
            own = sum(packing.load(columns[index]) for index, form in pairs if not form.table)
            whole = len(chunk.ids) == shard.stop - shard.start
            clients, load = clients + len(chunk.ids), load + own
            if call and not (whole and forms == kind and clients <= self.slots and load <= 1):
                yield call
                call, clients, load = [], len(chunk.ids), own
            call.append(chunk)
            kind = forms if whole and all(form.regular for form in forms) else None
        yield call

    def run(self, shared: Values, zeros: Row, states: Row, chunks: list[Chunk]) -> list[Partial]:
        """Folds each chunk into `states`. In the place of what clients keep, each result has their
        `<uploads left to fold, kept>`, or nothing if both are empty. Raises Untraceable if these
        clients must be run otherwise."""
        carried = [states[index] for index in self.fused]
        columns = self._columns(chunks)
        lists = (columns[i] for i in self.sequences if not isinstance(columns[i], Views))
        if self.falls_back and any(dataset.is_lazy for each in lists for dataset in each):
            raise Declined
        tables = (table for index in self.sequences for table in packing.tables(columns[index]))
        if not all(table.row_type.is_static for table in tables):
            raise Untraceable("the elements of a dataset differ in shape")
        edges = [0, *itertools.accumulate(len(chunk.ids) for chunk in chunks)]
        with jax.enable_x64(self.x64), jax.default_device(self.device):
            try:
                folded, results = self._call(shared, zeros, carried, columns, edges, sized=False)
            except Untraceable as obstacle:  # compile for just the sizes that each client has
                if len(chunks) > 1 or isinstance(obstacle, Declined):
                    raise
                folded, results = [carried], []
                for start in range(edges[-1]):
                    one = [column[start : start + 1] for column in columns]
                    folded, result = self._call(shared, zeros, folded[0], one, [0, 1], sized=True)
                    results += result
        pairs = zip(folded, itertools.pairwise(edges), strict=True)
        return [Partial(self._replaced(states, own), results[slice(*span)]) for own, span in pairs]

    def _columns(self, chunks: list[Chunk]) -> Columns:
        data = chunks[0].data
        if len(chunks) > 1:
            parts = zip(*(chunk.data for chunk in chunks), strict=True)
            data = [_concatenated(each) for each in parts]
        if not self.nested:
            return list(data)
        return list(zip(*map(structs.flatten, zip(*data, strict=True)), strict=True))

    def _call(
        self,
        shared: Values,
        zeros: Row,
        carried: Values,
        columns: Columns,
        edges: list[int],
        sized: bool,
    ) -> tuple[list[Values], Values]:
        data = [self._stack(index, column, sized) for index, column in enumerate(columns)]
        layouts = tuple(data[index].layout for index in self.sequences)
        if layouts in self.untraceable:
            raise Untraceable("it could not be compiled before")
        try:
            states, buffers = self._launch(shared, zeros, carried, data, edges)
        except Untraceable:
            self.untraceable.add(layouts)
            raise
        if self.falls_back:
            *buffers, doubts = buffers
            if np.ravel(doubts)[: edges[-1]].any():
                raise Declined
        if self.room > 1:
            stacks, tree = jax.tree.flatten(states)
            stacks = list(map(np.asarray, stacks))
            parts = ([x[i, ...] for x in stacks] for i in range(len(edges) - 1))
            folded = [jax.tree.unflatten(tree, part) for part in parts]
        else:
            folded = [jax.block_until_ready(states)]
        if not any(part.parts for part in self.gives):
            return folded, []
        clients: Iterable[Iterable[RuntimeValue]] = [map(np.asarray, buffers)]
        if self.slots > 1:
            filled = [np.asarray(buffer)[: edges[-1]] for buffer in buffers]
            uploads = len(self.gives.parts[0].leaves)  # a fold might keep whole buffers alive
            filled[:uploads] = map(np.array, filled[:uploads])
            clients = zip(*filled, strict=True) if filled else [()] * edges[-1]
        return folded, [structs.unflatten(leaves, self.gives) for leaves in clients]

    def _stack(self, index: int, column: Sequence[RuntimeValue], sized: bool) -> Any:
        if index in self.sequences:
            limits = self.resident_bytes, self.buffer_bytes
            return packing.pack(column, self.slots, self.device, sized, *limits)
        if self.slots == 1:
            return np.asarray(column[0])[None]  # it may be large, and needs no copy
        leaf = self.takes.leaves[index].tensors[0]
        stacked = aligned((self.slots, *leaf.dims), leaf.dtype)
        # NumPy cannot stack JAX's bfloat16 scalars.
        stacked[: len(column)] = list(map(np.asarray, column)) if leaf.dtype.kind == "V" else column
        return stacked

    def _launch(
        self, shared: Values, zeros: Row, carried: Values, data: Values, edges: list[int]
    ) -> Any:
        padded = np.array([*edges, *[0] * (self.room + 1 - len(edges)), len(edges) - 1], np.int32)
        return self._compiled(shared, carried, data, padded)

    @functools.cached_property
    def _compiled(self) -> Any:
        def stage(shared: Values, carried: Values, data: Values, edges: Any) -> Any:
            """`edges` has the position at which each shard starts, and last their number."""

            def client(position: Any, carry: Any) -> Any:
                uploads, results = self._work(shared, data, position)
                states = self._apply("accumulate", shared, carry[0], uploads)
                return states, _put(carry[1], results, position) if self.slots > 1 else results

            def shard(index: Any, carry: Any) -> Any:
                own = lax.fori_loop(edges[index], edges[index + 1], client, (carried, carry[1]))
                return _put(carry[0], own[0], index) if self.room > 1 else own[0], own[1]

            if self.slots == 1:  # without a loop, large tensors are not copied in and out of it
                return client(0, (carried, None))
            if self.room == 1:
                return shard(0, (None, self._buffers()))
            states = jax.tree.map(lambda x: jnp.zeros((self.room, *x.shape), x.dtype), carried)
            return lax.fori_loop(np.int32(0), edges[-1], shard, (states, self._buffers()))

        allocator.prepare()
        return tuned_jit(stage, platform=self.strategy.platform)

    def _buffers(self) -> Values:
        buffers = [jnp.zeros((self.slots, *leaf.dims), leaf.dtype) for leaf in self.gives.tensors]
        return [*buffers, jnp.zeros(self.slots, bool)] if self.falls_back else buffers

    def _work(self, shared: Values, data: Values, position: Any) -> tuple[Any, Values]:
        """Traces one client. Returns its uploads to fused folds, and the leaves of the rest.
        If a kernel `falls_back`, the last leaf says whether one doubts its result."""
        doubts = []

        def call(kernel: Kernel, argument: RuntimeValue) -> RuntimeValue:
            result = kernel.trace(argument)
            if kernel.falls_back:
                doubts.append(kernel.doubts(result))
            return result

        leaves = (
            each.dataset(position, type_.parts[0]) if type_.parts else each[position]
            for each, type_ in zip(data, self.takes.leaves, strict=True)
        )
        work = evaluate(self.stage.work, dict(zip(self.names, shared, strict=True)), call)
        uploads, kept = work(structs.unflatten(leaves, self.takes))
        rest = structs.flatten((tuple(uploads[index] for index in self.unfused), kept))
        if self.falls_back:
            rest.append(jnp.any(jnp.array(doubts)))
        return [uploads[index] for index in self.fused], [jnp.asarray(leaf) for leaf in rest]

    def _apply(self, part: str, shared: Values, left: Values, right: Values) -> Values:
        """Traces the `accumulate` or the `merge` of every fused fold."""
        names = dict(zip(self.names, shared, strict=True))
        nodes = (getattr(self.stage.aggregations[index], part) for index in self.fused)
        triples = zip(nodes, left, right, strict=True)
        return [evaluate(node, names, trace_kernel)((a, b)) for node, a, b in triples]

    def _replaced(self, states: Row, fused: Values) -> Row:
        new = dict(zip(self.fused, fused, strict=True))
        return tuple([new.get(index, state) for index, state in enumerate(states)])


def _only(value: RuntimeValue, paths: set[tuple[int, ...]]) -> RuntimeValue:
    """`value`, with None for each part to which no path leads."""
    if not paths:
        return None
    if () in paths:
        return value
    return tuple(_only(part, {p[1:] for p in paths if p[0] == i}) for i, part in enumerate(value))


def _put(stacks: Values, values: Values, position: Any) -> Values:
    def put(stack: jax.Array, x: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(stack, x, position, 0, allow_negative_indices=False)

    return jax.tree.map(put, stacks, values)


def _concatenated(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Views):
        fields = zip(*((part.starts, part.stops, part.owners) for part in parts), strict=True)
        return Views(parts[0].table, *map(_concatenated, fields))
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [*itertools.chain(*parts)]


def _in_place(tensor: RuntimeValue) -> np.ndarray:
    """An array that calls on the CPU read without copying it, unless it is small."""
    array = np.asarray(tensor)
    if array.nbytes < LARGE or (array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0):
        return array
    return owned(array)
