"""Ways to combine the clients' unfinalised metrics.

Each takes `finalize`, a local function, and the metrics at the clients.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from covey.backends import python_computation
from covey.core.errors import RangeError
from covey.core.operators import federated_map, federated_secure_sum_bitwidth, federated_sum
from covey.core.representation import structs
from covey.core.tracing import Value
from covey.core.types import unplaced
from covey.learning.trees import leaves

_FRACTION = 2.0**36
_BITS = 48


def sum_then_finalize(finalize: Any, metrics: Value) -> Value:
    """The metrics of all clients' examples together."""
    return federated_map(finalize, federated_sum(metrics))


def finalize_per_client(finalize: Any, metrics: Value) -> dict[str, Value]:
    """Each client's own metrics under "clients", in the cohort's order, beside the "overall"
    ones. The means of a client without examples are NaN."""
    return {
        "overall": sum_then_finalize(finalize, metrics),
        "clients": federated_map(finalize, metrics),
    }


def secure_sum_then_finalize(finalize: Any, metrics: Value) -> Value:
    """`sum_then_finalize` through a secure sum. Floats are sent in steps of 2**-36, and nothing
    is clipped: a client's value beyond 2**48 in size is an error."""
    type_ = unplaced(metrics.type_signature)

    @python_computation(returns=type_)
    def from_fixed_point(sums: Any) -> Any:
        return structs.build(map(_decode, sums, type_.tensors), type_)

    sums = federated_secure_sum_bitwidth(federated_map(to_fixed_point, metrics), _BITS)
    return federated_map(finalize, federated_map(from_fixed_point, sums))


def to_fixed_point(metrics: Any) -> list[Any]:
    return [_encode(leaf) for leaf in leaves(metrics)]


def _encode(value: Any) -> Any:
    """Natural numbers: the whole part above and below zero, and for floats the fraction and
    whether the value is not finite."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        whole = value.astype(jnp.int64)
        return jnp.stack([jnp.maximum(whole, 0), jnp.maximum(-whole, 0)])
    finite = jnp.isfinite(value)
    # Beyond the secure sum's range, which refuses it, but within int64's.
    value = jnp.clip(jnp.where(finite, value, 0).astype(jnp.float64), -(2.0**62), 2.0**62)
    whole = jnp.floor(value)
    rest = jnp.stack([jnp.round((value - whole) * _FRACTION), ~finite]).astype(jnp.int64)
    return jnp.concatenate([_encode(whole.astype(jnp.int64)), rest])


def _decode(sums: np.ndarray, type_: Any) -> Any:
    whole = sums[0] - sums[1]
    if len(sums) > 2:
        return np.where(sums[3], np.nan, whole + sums[2] / _FRACTION).astype(type_.dtype)
    if np.any(whole.astype(type_.dtype) != whole):
        raise RangeError(f"A sum of metrics does not fit {type_}. Count in int64.")
    return whole.astype(type_.dtype)
