"""Stochastic quantisation after a random rotation.

Suresh, Yu, Kumar and McMahan, "Distributed mean estimation with limited communication", 2017.
The rotation, random signs and then a Hadamard transform, spreads large coordinates over their
block, which narrows the range that the levels must cover. All clients of a round share it, so the
server undoes it once, on the sum.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.aggregators import steps
from covey.aggregators.base import Aggregator
from covey.aggregators.compression import decoded_sum, message
from covey.core.checks import check_integer
from covey.core.errors import InputError
from covey.core.operators import federated_broadcast, federated_index, federated_map
from covey.core.tracing import Value
from covey.templates import MeasuredProcessOutput

_BLOCK = 1024


def quantized_mean(bits: int = 8, *, seed: int = 0) -> Aggregator:
    """An unbiased estimate of the weighted mean, from 1, 2, 4, 8 or 16 bits for each coordinate,
    and two floats for each block of 1,024."""
    if check_integer("bits", bits) not in (1, 2, 4, 8, 16):
        raise InputError(f"bits must be 1, 2, 4, 8 or 16, but is {bits}.")
    bits, seed = int(bits), steps.check_seed(seed)
    top = 2**bits - 1
    word = np.uint16 if bits == 16 else np.uint8
    shifts = np.arange(0, 8, bits, dtype=word)  # where the codes lie in a word

    def add(total: Any, code: Any, weight: Any) -> Any:
        words, low, step = code
        levels = ((words[..., None] >> shifts) & word(top)).reshape(total.shape)
        return total + (low + levels.astype(total.dtype) * step) * weight

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = steps.vectors_of(value)
        width = min(_BLOCK, max(8, 1 << (vectors.size - 1).bit_length()))
        shape = (max(1, math.ceil(vectors.size / width)), width)

        def signs(round_number: Any) -> Any:
            key = steps.key_of(seed, round_number, -1)  # no client's
            flips = jnp.unpackbits(jax.random.bits(key, (shape[0], width // 8), np.uint8), axis=1)
            return 1 - 2 * flips.astype(vectors.dtype)

        def quantize(value: Any, weight: Any, round_number: Any, index: Any) -> Any:
            vector = steps.if_counts(weight, vectors.vector(value))
            blocks = jnp.pad(vector, (0, math.prod(shape) - vectors.size)).reshape(shape)
            rotated = hadamard(blocks * signs(round_number))
            low = rotated.min(axis=1, keepdims=True)
            step = (rotated.max(axis=1, keepdims=True) - low) / top
            exact = jnp.clip((rotated - low) / jnp.where(step == 0, 1, step), 0, top)
            levels = steps.round_at_random(steps.key_of(seed, round_number, index), exact)
            grouped = levels.astype(word).reshape(shape[0], width // len(shifts), len(shifts))
            return message((jnp.sum(grouped << shifts, axis=2, dtype=word), low, step), weight)

        def unrotate(total: Any, round_number: Any) -> Any:
            return {**total, "value": (hadamard(total["value"]) * signs(round_number)).ravel()}

        def divide(round_number: Any, total: Any) -> Any:
            result = vectors.from_vector(total["value"] / steps.divisor(total["weight"]))
            return round_number + 1, result, {}

        given = value, weight, federated_broadcast(state), federated_index()
        upload = federated_map(quantize, given)
        total = decoded_sum(upload, np.zeros(shape, vectors.dtype), add)
        total = federated_map(unrotate, (total, state))
        return steps.conclude(divide, state, total, upload=upload, result=vectors.type)

    return Aggregator(steps.starting(0), update, f"quantized_mean({bits}, seed={seed})")


def hadamard(rows: Any) -> Any:
    """The orthonormal Walsh-Hadamard transform of each row, which is its own inverse. Its matrix
    is the Kronecker product of two small ones."""
    order = rows.shape[1].bit_length() - 1
    left, right = (_matrix(half).astype(rows.dtype) for half in (order // 2, order - order // 2))
    tiles = rows.reshape(len(rows), len(left), len(right))
    return jnp.einsum("ab,nbc,cd->nad", left, tiles, right, precision="highest").reshape(rows.shape)


def _matrix(order: int) -> np.ndarray:
    return functools.reduce(np.kron, [np.array([[1, 1], [1, -1]]) / 2**0.5] * order)
