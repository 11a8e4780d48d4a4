"""The sum and the weighted mean."""

from typing import Any

import jax
import jax.numpy as jnp

from covey.aggregators.base import Aggregator, no_state
from covey.core.operators import federated_map, federated_sum
from covey.core.tracing import Value
from covey.templates import MeasuredProcessOutput


def mean() -> Aggregator:
    """The mean of the clients' values, weighted."""

    def weigh(value: Any, weight: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.promote_types(x, "float32")) * weight, value)

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        def divide(total: Any, weight: Any) -> Any:
            return jax.tree.map(lambda x: x / jnp.where(weight == 0, 1, weight), total)

        total = federated_sum(federated_map(weigh, (value, weight)))
        result = federated_map(divide, (total, federated_sum(weight)))
        return MeasuredProcessOutput(state, result, {})

    return Aggregator(no_state, update, "mean()")
