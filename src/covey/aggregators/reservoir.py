"""A uniform sample of the clients' values, in memory that does not grow with the cohort.

Each client draws a random priority, and the highest are kept (Efraimidis and Spirakis, "Weighted
random sampling with a reservoir", 2006, with equal weights).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import covey
from covey import StructType, TensorType, Type, Value
from covey.aggregators import common
from covey.aggregators.base import Aggregator
from covey.core.checks import check_integer
from covey.templates import MeasuredProcessOutput


def sample(size: int, *, seed: int = 0) -> Aggregator:
    """The plain mean of `size` clients, drawn anew each round from those that have a weight.

    The measurement `sample` has their values, stacked along a new first axis.
    """
    size, seed = check_integer("size", size, 1), common.check_seed(seed)

    def merge(a: Any, b: Any) -> Any:
        both = {name: jnp.concatenate([a[name], b[name]]) for name in ("priorities", "rows")}
        _, best = jax.lax.top_k(both["priorities"], size)
        return {**{name: both[name][best] for name in both}, "clients": a["clients"] + b["clients"]}

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = common.vectors_of(value)

        def draw(value: Any, weight: Any, round_number: Any, index: Any) -> Any:
            key = common.key_of(seed, round_number, index)
            priority = jax.random.bits(key, (), np.uint32) | 1  # zero marks an empty place
            return {"value": value, "priority": common.if_counts(weight, priority)}

        def keep(held: Any, upload: Any) -> Any:
            priorities, rows = held["priorities"], held["rows"]
            last = jnp.argmin(priorities)
            wins = upload["priority"] > priorities[last]
            row = jnp.where(wins, vectors.vector(upload["value"]), rows[last])
            return {
                "priorities": priorities.at[last].max(upload["priority"]),
                "rows": rows.at[last].set(row),
                "clients": held["clients"] + 1,
            }

        def finish(round_number: Any, held: Any) -> Any:
            order = np.argsort(held["priorities"], kind="stable")
            rows = held["rows"][order[held["priorities"][order] > 0]]
            mean = rows.sum(axis=0, dtype=np.float64) / common.divisor(len(rows))
            found = {"sample": vectors.from_vector(rows)}
            return round_number + 1, vectors.from_vector(mean), found

        upload = covey.federated_map(
            draw, (value, weight, covey.federated_broadcast(state), covey.federated_index())
        )
        zero = {
            "priorities": np.zeros(size, np.uint32),
            "rows": np.zeros((size, vectors.size), vectors.dtype),
            "clients": np.int32(0),
        }
        held = covey.federated_aggregate(upload, zero, keep, merge, lambda held: held)
        types = {"sample": _stacked(vectors.type)}
        return common.conclude(
            finish, state, held, upload=upload, result=vectors.type, measures=types
        )

    return Aggregator(common.starting(0), update, f"sample({size}, seed={seed})")


def _stacked(type_: Type) -> Type:
    """The type of any number of such values, stacked along a new first axis."""
    if isinstance(type_, StructType):
        return type_.with_members(map(_stacked, type_))
    return TensorType(type_.tensors[0].dtype, [None, *type_.tensors[0].dims])
