"""The steps of a round that the built-in aggregators share.

Each client's upload includes a 1 under "clients", so that the server learns how many there were.
The server's part is NumPy: it needs no compiling, and counts bytes in 64 bits while the clients
stay in 32.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import covey
from covey import SERVER, Type, Value
from covey.aggregators.vectors import Array, Vectors
from covey.core.checks import check_integer
from covey.templates import MeasuredProcessOutput

ONE = np.float32(1)  # a sum of floats has no overflow to check, and counts exactly to 16 million


def starting(state: Any = ()) -> Callable[[Type], Value]:
    """An `init` that checks the values' type, and gives a constant."""

    def init(value_type: Type) -> Value:
        Vectors(value_type)
        return covey.federated_value(state, SERVER)

    return init


def member_type(value: Value) -> Type:
    """The type that a placed value, or a struct of them, has in its place."""
    return covey.federated_zip(value).type_signature.parts[0]


def vectors_of(value: Value) -> Vectors:
    return Vectors(member_type(value))


def bytes_of(upload: Value) -> int:
    """The size of one client's upload, as `explain` gives it."""
    return member_type(upload).nbytes or 0


def conclude(
    finish: Callable[[Any, Any], tuple[Any, Any, dict[str, Any]]],
    state: Value,
    total: Value,
    *,
    upload: Value,
    result: Type,
    measures: Mapping[str, Type | str] | None = None,
    pure: bool = True,
) -> MeasuredProcessOutput:
    """The server's step: calls `finish(state, total) -> (state, result, measurements)` in NumPy,
    and adds `bytes_uploaded`. `measures` has the types of the other measurements."""
    size = bytes_of(upload)
    measured = {**(measures or {}), "bytes_uploaded": "int64"}

    def aggregate(state: Any, total: Any) -> Any:
        state, result, found = finish(state, total)
        return state, result, {**found, "bytes_uploaded": int(total["clients"]) * size}

    returns = member_type(state), result, measured
    step = covey.python_computation(aggregate, returns=returns, pure=pure)
    state, combined, found = covey.federated_map(step, (state, total))
    return MeasuredProcessOutput(state, combined, {name: found[name] for name in measured})


def divisor(weight: Any) -> Any:
    """A total weight to divide by. If no client counts it is 1, so that the mean is zeros."""
    return weight if weight != 0 else 1


def if_counts(weight: Array, tensor: Array) -> Array:
    """`tensor`, or zeros for a client of weight zero. Multiplying by zero would keep a NaN."""
    return jnp.where(weight != 0, tensor, 0)


def check_seed(seed: int) -> int:
    return check_integer("seed", seed, 0, 2**32 - 1)


def key_of(seed: int, round_number: Array, index: Array | int) -> jax.Array:
    """The random key of one client in one round."""
    key = jax.random.fold_in(jax.random.key(np.uint32(seed)), round_number)
    return jax.random.fold_in(key, index + 1)


def round_at_random(key: jax.Array, x: jax.Array) -> jax.Array:
    """Up or down to a whole number, so that the expected result is `x`."""
    below = jnp.floor(x)
    return below + (jax.random.uniform(key, x.shape, x.dtype) < x - below)
