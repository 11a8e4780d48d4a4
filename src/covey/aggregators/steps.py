"""Steps that many aggregators take.

Each client's upload includes a 1 under "clients", so that the server learns how many there were.
The server's part is NumPy: it needs no compiling, and counts bytes in 64 bits while the clients
stay in 32.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.aggregators.vectors import Vectors
from covey.backends import python_computation
from covey.core.checks import check_integer
from covey.core.operators import federated_map, federated_value
from covey.core.tracing import Value
from covey.core.types import SERVER, StructType, Type, unplaced
from covey.templates import MeasuredProcessOutput

ONE = np.float32(1)  # a sum of floats has no overflow to check, and counts exactly to 16 million


def starting(state: Any = ()) -> Callable[[Type], Value]:
    """An `init` that checks the values' type, and gives a constant."""

    def init(value_type: Type) -> Value:
        Vectors(value_type)
        return federated_value(state, SERVER)

    return init


def vectors_of(value: Value) -> Vectors:
    return Vectors(unplaced(value.type_signature))


def bytes_of(upload: Value) -> int:
    """The size of one client's upload, as `explain` gives it."""
    return unplaced(upload.type_signature).nbytes or 0


def in_numpy(function: Any, returns: Any, *arguments: Value, pure: bool = True) -> Value:
    """Applies Python code at the server."""
    return federated_map(python_computation(returns=returns, pure=pure)(function), arguments)


def conclude(
    finish: Callable[[Any, Any], tuple[Any, Any, dict[str, Any]]],
    state: Value,
    total: Value,
    *,
    upload: Value,
    result: Type,
    pure: bool = True,
    **measured: Any,
) -> MeasuredProcessOutput:
    """Ends a round with one call of `finish(state, total) -> (state, result, measurements)`, and
    adds `bytes_uploaded`. The remaining keywords give the types of the measurements."""
    size = bytes_of(upload)
    measured["bytes_uploaded"] = "int64"

    def aggregate(state: Any, total: Any) -> Any:
        state, result, found = finish(state, total)
        return state, result, {**found, "bytes_uploaded": int(total["clients"]) * size}

    returns = StructType([unplaced(state.type_signature), result, measured])
    state, combined, found = in_numpy(aggregate, returns, state, total, pure=pure)
    return MeasuredProcessOutput(state, combined, {name: found[name] for name in measured})


def divisor(weight: Any) -> Any:
    """Where no client counts, the sum is zeros and so is the mean."""
    return weight if weight != 0 else 1


def if_counts(weight: Any, tensor: Any) -> Any:
    """Zeros for a client of weight zero, even in place of a NaN."""
    return jnp.where(weight != 0, tensor, 0)


def check_seed(seed: Any) -> int:
    return check_integer("seed", seed, 0, 2**32 - 1)


def key_of(seed: int, round_number: Any, index: Any) -> Any:
    """The random key of one client in one round."""
    key = jax.random.fold_in(jax.random.key(np.uint32(seed)), round_number)
    return jax.random.fold_in(key, index + 1)


def round_at_random(key: Any, x: Any) -> Any:
    """Up or down to a whole number, so that the expected result is `x`."""
    below = jnp.floor(x)
    return below + (jax.random.uniform(key, x.shape, x.dtype) < x - below)
