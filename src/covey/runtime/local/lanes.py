"""The strategy for accelerators: clients of like size run side by side, in vectorised lanes.

On a CPU this loses to one client at a time, whose weights stay in the cache. On a GPU one small
client cannot fill the card.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.backends.jax import gpu_rules
from covey.backends.jax.packing import device_of
from covey.backends.jax.xla import equations, rewritten, tuned_jit
from covey.compiler.stages import Stage
from covey.core.traversal import kernels
from covey.runtime.local.fused import FusedStage, Values
from covey.runtime.shards import Row, Strategy


class LanedStage(FusedStage):
    """Half of the memory budget is for the lanes, and a quarter each for the clients' rows and
    for the tensors that go in and out."""

    max_room = 1

    def __init__(self, stage: Stage, strategy: Strategy) -> None:
        available = (device_of(strategy.platform).memory_stats() or {}).get("bytes_limit", 4 << 30)
        self.budget = strategy.memory_budget or available * 3 // 4
        self.chunk_bytes = min(self.budget // 4, 64 << 20)
        self.resident_bytes = self.budget // 4
        self.buffer_bytes = self.chunk_bytes // 2  # it is rounded up to a power of two rows
        super().__init__(stage, strategy)
        folds = [stage.aggregations[index] for index in self.fused]
        self.may_reorder = all(fold.is_commutative for fold in folds)
        self.may_merge = not any(k.obstacle for fold in folds for k in kernels(fold.merge))
        self.widths: dict[Any, int] = {}
        self.client = jax.jit(rewritten(self._work, gpu_rules.LANES))  # so that it is traced once

    def to_device(self, broadcast: dict[str, Any], zeros: Row) -> tuple[Values, Row]:
        """States stay on the host between calls, or the server's code would follow them here."""
        with jax.enable_x64(self.x64):
            return jax.device_put(self._read(broadcast), self.device), zeros

    def _launch(
        self, shared: Values, zeros: Row, carried: Values, data: Values, edges: list[int]
    ) -> Any:
        layouts = tuple(data[index].layout for index in self.sequences)
        if layouts not in self.widths:
            self.widths[layouts] = self._width(shared, data)
        # Spare lanes cost time, and so does compiling for each size of cohort.
        count = edges[-1]
        width = min(self.widths[layouts], 4 ** max(2, count.bit_length() // 2))
        if width == 1 or not self.may_merge:
            return jax.device_get(super()._launch(shared, zeros, carried, data, edges))
        order = np.arange(count)
        if self.may_reorder and self.sequences:
            order = np.argsort(
                -sum(data[i].clients[:count, 2] for i in self.sequences), stable=True
            )
        # Spare lanes repeat the last client, so they are no slower than it and hold no junk.
        slots = -(-self.slots // width) * width
        schedule = (
            np.pad(order, (0, slots - len(order)), "edge").astype(np.int32).reshape(-1, width)
        )
        neutral = [zeros[index] for index in self.fused]
        found = self._vectorised(shared, neutral, carried, data, schedule, np.int32(count))
        return jax.device_get(found)

    def _width(self, shared: Values, data: Values) -> int:
        """The most lanes, a power of two, whose intermediate values all fit the budget at once."""
        jaxpr = jax.make_jaxpr(self.client)(shared, data, np.int32(0)).jaxpr
        arrays = (v.aval for e in equations(jaxpr) for v in e.outvars if hasattr(v.aval, "shape"))
        made = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)  # type: ignore[attr-defined]
        states = sum(self.stage.aggregations[i].zero.type_signature.nbytes or 0 for i in self.fused)
        fitting = self.budget // 2 // (made + 2 * states + 1)
        return 1 << (max(1, min(fitting, self.strategy.lanes, self.slots)).bit_length() - 1)

    @functools.cached_property
    def _vectorised(self) -> Any:
        def stage(
            shared: Any, zeros: Any, carried: Any, data: Any, schedule: Any, count: Any
        ) -> Any:
            width = schedule.shape[1]
            merge = functools.partial(self._apply, "merge", shared)

            def lane(position: Any, real: Any) -> Any:
                uploads, results = self.client(shared, data, position)
                states = self._apply("accumulate", shared, zeros, uploads)
                return jax.tree.map(functools.partial(jnp.where, real), states, zeros), results

            def group(number: Any, carry: Any) -> Any:
                positions = schedule[number]
                real = number * width + jnp.arange(width, dtype=jnp.int32) < count
                states, results = jax.vmap(lane)(positions, real)
                for size in (width >> level for level in range(1, width.bit_length())):
                    halves = (jax.tree.map(lambda x, i=i: x[i::2], states) for i in (0, 1))
                    states = jax.vmap(merge, axis_size=size)(*halves)
                buffers = [b.at[positions].set(r) for b, r in zip(carry[1], results, strict=True)]
                return merge(carry[0], jax.tree.map(lambda x: x[0], states)), buffers

            return lax.fori_loop(np.int32(0), -(-count // width), group, (carried, self._buffers()))

        return tuned_jit(stage, platform=self.strategy.platform)
