"""Sums and means through a secure sum. That takes only bounded integers, so floats are rounded.

Bonawitz et al., "Practical secure aggregation for privacy-preserving machine learning", 2017.
Real sites mask these sums, as they do all others. A simulation checks the range and computes the
same sum, with nothing to hide it from.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

import covey
from covey import Value
from covey.aggregators import common
from covey.aggregators.base import Aggregator
from covey.core.checks import check_integer, check_number
from covey.templates import MeasuredProcessOutput


def secure_sum(bound: float, *, bits: int = 16, seed: int = 0) -> Aggregator:
    """The sum of values that are clamped to `[-bound, bound]` and rounded at random to `bits` bits.

    A client counts once, unless its weight is zero or its value is not finite. The sum has 32 bits:
    over `2**(32 - bits)` clients may raise OverflowError. Measures `clamped` and `rejected`.
    """
    return _secure("secure_sum", bound, bits, seed)


def secure_mean(bound: float, *, bits: int = 16, seed: int = 0) -> Aggregator:
    """`secure_sum`, divided by the number of clients that count."""
    return _secure("secure_mean", bound, bits, seed)


def _secure(name: str, bound: float, bits: int, seed: int) -> Aggregator:
    bound = check_number("bound", bound, "[1e-30, 1e30]")
    bits, seed = check_integer("bits", bits, 2, 24), common.check_seed(seed)
    middle = 2 ** (bits - 1) - 1  # the level that stands for zero

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = common.vectors_of(value)

        def encode(value: Any, weight: Any, round_number: Any, index: Any) -> Any:
            vector = common.if_counts(weight, vectors.vector(value))
            finite = jnp.isfinite(vector).all()
            vector = jnp.where(finite, vector, 0)
            exact = jnp.clip(vector / bound, -1, 1) * middle
            levels = common.round_at_random(common.key_of(seed, round_number, index), exact)
            upload = {
                "value": levels + middle,
                "voters": finite & (weight != 0),
                "clamped": (jnp.abs(vector) > bound).any(),
                "rejected": ~finite,
                "clients": 1,
            }
            return {key: jnp.asarray(part).astype(np.uint32) for key, part in upload.items()}

        def decode(round_number: Any, total: Any) -> Any:
            levels = total["value"].astype(np.int64) - middle * int(total["clients"])
            count = common.divisor(int(total["voters"])) if name == "secure_mean" else 1
            found = {key: total[key] for key in ("clamped", "rejected")}
            return round_number + 1, vectors.from_vector(levels * (bound / middle / count)), found

        given = value, weight, covey.federated_broadcast(state), covey.federated_index()
        upload = covey.federated_map(encode, given)
        total = covey.federated_secure_sum_bitwidth(upload, bits)
        types = {"clamped": "int32", "rejected": "int32"}
        return common.conclude(
            decode, state, total, upload=upload, result=vectors.type, measures=types
        )

    return Aggregator(common.starting(0), update, f"{name}({bound}, bits={bits}, seed={seed})")
