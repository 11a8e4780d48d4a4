"""Top-k sparsification, without error feedback.

Aji and Heafield, "Sparse communication for distributed gradient descent", 2017.
"""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.aggregators.base import Aggregator
from covey.aggregators.compression import decoded_sum, message
from covey.aggregators.steps import conclude, divisor, if_counts, starting, vectors_of
from covey.core.checks import check_number
from covey.core.operators import federated_map
from covey.core.tracing import Value
from covey.templates import MeasuredProcessOutput


def top_k_mean(fraction: float) -> Aggregator:
    """The weighted mean, where each client sends only the largest `fraction` of its coordinates,
    rounded up, with their positions. The others count as zeros."""
    fraction = check_number("fraction", fraction, "(0, 1]")

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = vectors_of(value)
        k = math.ceil(Fraction(str(fraction)) * vectors.size)

        def sparsify(value: Any, weight: Any) -> Any:
            vector = if_counts(weight, vectors.vector(value))
            _, positions = jax.lax.top_k(jnp.abs(vector), k)
            return message((positions, vector[positions]), weight)

        def add(total: Any, code: Any, weight: Any) -> Any:
            return total.at[code[0]].add(code[1] * weight, unique_indices=True)

        def divide(state: Any, total: Any) -> Any:
            return state, vectors.from_vector(total["value"] / divisor(total["weight"])), {}

        upload = federated_map(sparsify, (value, weight))
        total = decoded_sum(upload, np.zeros(vectors.size, vectors.dtype), add)
        return conclude(divide, state, total, upload=upload, result=vectors.type)

    return Aggregator(starting(), update, f"top_k_mean({fraction})")
