"""The weighted mean of values that travel in a smaller form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.aggregators.steps import ONE
from covey.core.operators import federated_aggregate
from covey.core.tracing import Value


def message(code: Any, weight: Any) -> dict[str, Any]:
    return {"code": code, "weight": weight, "clients": ONE}


def decoded_sum(upload: Value, zero: np.ndarray, add: Callable[[Any, Any, Any], Any]) -> Value:
    """Folds each `message` in as it arrives, with `add(sum, code, weight)`. Only the code leaves
    a client, so `explain` shows its size."""

    def decode(total: Any, upload: Any) -> Any:
        counts = {name: total[name] + upload[name] for name in ("weight", "clients")}
        return {"value": add(total["value"], upload["code"], upload["weight"]), **counts}

    def merge(a: Any, b: Any) -> Any:
        return jax.tree.map(jnp.add, a, b)

    start = {"value": zero, "weight": np.float32(0), "clients": np.float32(0)}
    return federated_aggregate(upload, start, decode, merge, lambda total: total)
