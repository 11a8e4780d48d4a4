"""Weighted means whose uploads are compressed, by quantisation or by top-k sparsification.

Suresh, Yu, Kumar and McMahan, "Distributed mean estimation with limited communication", 2017;
Aji and Heafield, "Sparse communication for distributed gradient descent", 2017.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import Value, federated_aggregate, federated_broadcast, federated_index, federated_map
from covey.aggregators import common
from covey.aggregators.base import Aggregator
from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError
from covey.templates import MeasuredProcessOutput

_BLOCK = 1024


def quantized_mean(bits: int = 8, *, seed: int = 0) -> Aggregator:
    """An unbiased estimate of the weighted mean, from 1, 2, 4, 8 or 16 bits for each coordinate,
    and two floats for each block of 1,024.

    Each block is first rotated, by random signs and a Hadamard transform. That spreads its large
    coordinates out, which narrows the range that the levels must cover. All clients of a round
    share the rotation, so the server undoes it once, on the sum.
    """
    if check_integer("bits", bits) not in (1, 2, 4, 8, 16):
        raise InputError(f"bits must be 1, 2, 4, 8 or 16, but is {bits}.")
    bits, seed = int(bits), common.check_seed(seed)
    top = 2**bits - 1
    word = np.uint16 if bits == 16 else np.uint8
    shifts = np.arange(0, 8, bits, dtype=word)  # where the codes lie in a word

    def add(total: Any, code: Any, weight: Any) -> Any:
        words, low, step = code
        levels = ((words[..., None] >> shifts) & word(top)).reshape(total.shape)
        return total + (low + levels.astype(total.dtype) * step) * weight

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = common.vectors_of(value)
        width = min(_BLOCK, max(8, 1 << (vectors.size - 1).bit_length()))
        shape = (max(1, math.ceil(vectors.size / width)), width)

        def signs(round_number: Any) -> Any:
            key = common.key_of(seed, round_number, -1)  # no client's
            flips = jnp.unpackbits(jax.random.bits(key, (shape[0], width // 8), np.uint8), axis=1)
            return 1 - 2 * flips.astype(vectors.dtype)

        def quantize(value: Any, weight: Any, round_number: Any, index: Any) -> Any:
            vector = common.if_counts(weight, vectors.vector(value))
            blocks = jnp.pad(vector, (0, math.prod(shape) - vectors.size)).reshape(shape)
            rotated = hadamard(blocks * signs(round_number))
            low = rotated.min(axis=1, keepdims=True)
            step = (rotated.max(axis=1, keepdims=True) - low) / top
            exact = jnp.clip((rotated - low) / jnp.where(step == 0, 1, step), 0, top)
            levels = common.round_at_random(common.key_of(seed, round_number, index), exact)
            grouped = levels.astype(word).reshape(shape[0], width // len(shifts), len(shifts))
            return _message((jnp.sum(grouped << shifts, axis=2, dtype=word), low, step), weight)

        def unrotate(total: Any, round_number: Any) -> Any:
            return {**total, "value": (hadamard(total["value"]) * signs(round_number)).ravel()}

        def divide(round_number: Any, total: Any) -> Any:
            result = vectors.from_vector(total["value"] / common.divisor(total["weight"]))
            return round_number + 1, result, {}

        given = value, weight, federated_broadcast(state), federated_index()
        upload = federated_map(quantize, given)
        total = _decoded_sum(upload, np.zeros(shape, vectors.dtype), add)
        total = federated_map(unrotate, (total, state))
        return common.conclude(divide, state, total, upload=upload, result=vectors.type)

    return Aggregator(common.starting(0), update, f"quantized_mean({bits}, seed={seed})")


def hadamard(rows: Any) -> Any:
    """The orthonormal Walsh-Hadamard transform of each row, which is its own inverse. Its matrix
    is the Kronecker product of two small ones."""
    order = rows.shape[1].bit_length() - 1
    left, right = (_matrix(half).astype(rows.dtype) for half in (order // 2, order - order // 2))
    tiles = rows.reshape(len(rows), len(left), len(right))
    return jnp.einsum("ab,nbc,cd->nad", left, tiles, right, precision="highest").reshape(rows.shape)


def _matrix(order: int) -> np.ndarray:
    return functools.reduce(np.kron, [np.array([[1, 1], [1, -1]]) / 2**0.5] * order)


def top_k_mean(fraction: float) -> Aggregator:
    """The weighted mean, where each client sends only the largest `fraction` of its coordinates,
    rounded up, with their positions. The others count as zeros, with no error feedback."""
    fraction = check_number("fraction", fraction, "(0, 1]")

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = common.vectors_of(value)
        k = math.ceil(Fraction(str(fraction)) * vectors.size)

        def sparsify(value: Any, weight: Any) -> Any:
            vector = common.if_counts(weight, vectors.vector(value))
            _, positions = jax.lax.top_k(jnp.abs(vector), k)
            return _message((positions, vector[positions]), weight)

        def add(total: Any, code: Any, weight: Any) -> Any:
            return total.at[code[0]].add(code[1] * weight, unique_indices=True)

        def divide(state: Any, total: Any) -> Any:
            return state, vectors.from_vector(total["value"] / common.divisor(total["weight"])), {}

        upload = federated_map(sparsify, (value, weight))
        total = _decoded_sum(upload, np.zeros(vectors.size, vectors.dtype), add)
        return common.conclude(divide, state, total, upload=upload, result=vectors.type)

    return Aggregator(common.starting(), update, f"top_k_mean({fraction})")


def _message(code: Any, weight: Any) -> dict[str, Any]:
    return {"code": code, "weight": weight, "clients": common.ONE}


def _decoded_sum(upload: Value, zero: np.ndarray, add: Callable[[Any, Any, Any], Any]) -> Value:
    """Folds each `_message` in as it arrives, with `add(sum, code, weight)`. Only the code leaves
    a client, so `explain` shows its size."""

    def decode(total: Any, upload: Any) -> Any:
        counts = {name: total[name] + upload[name] for name in ("weight", "clients")}
        return {"value": add(total["value"], upload["code"], upload["weight"]), **counts}

    def merge(a: Any, b: Any) -> Any:
        return jax.tree.map(jnp.add, a, b)

    start = {"value": zero, "weight": np.float32(0), "clients": np.float32(0)}
    return federated_aggregate(upload, start, decode, merge, lambda total: total)
