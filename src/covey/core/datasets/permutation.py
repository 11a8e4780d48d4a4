"""A seeded shuffle that can be computed for one position at a time.

A compiled loop cannot sort a client's rows, because their number is not known when it is compiled.
The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012) needs only arithmetic on the position.
These functions take NumPy or JAX uint32 arrays, so both give one order for one seed.
"""

from typing import Any

import numpy as np

from covey.core.errors import InputTypeError

ROUNDS = 32  # two positions take the same swaps, and so stay related, with chance 2**-ROUNDS
_GOLDEN = np.uint32(0x9E3779B9)


def mix(word: Any) -> Any:
    """MurmurHash3's finaliser: a bijection on uint32 in which every bit affects every other."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def to_key(seed: Any) -> Any:
    """Folds an integer, or an array of them such as a JAX key's data, into one uint32."""
    if isinstance(seed, int | np.integer):
        seed = np.array(divmod(int(seed) % 2**64, 2**32))
    if not hasattr(seed, "dtype") or seed.dtype.kind not in "iu":
        raise InputTypeError(f"A seed is an integer or an array of integers, not {seed!r}.")
    key: Any = np.uint32(0)
    with np.errstate(over="ignore"):
        for word in seed.astype(np.uint32).reshape(-1):
            key = mix(key ^ word)
    return key


def subkey(key: Any, number: Any) -> Any:
    return mix(key + (number + np.uint32(1)) * _GOLDEN)


def swap(xp: Any, position: Any, size: Any, key: Any) -> Any:
    """One round: positions are paired up, and each pair swaps or not."""
    pivot = key % size
    partner = xp.where(position <= pivot, pivot - position, pivot + size - position)
    return xp.where(mix(xp.maximum(position, partner) ^ mix(key)) & 1, partner, position)


def permutation(size: int, key: Any, epoch: int = 0) -> np.ndarray:
    """For each place of the shuffled order, the place that it reads from."""
    places = order = np.arange(size, dtype=np.uint32)
    with np.errstate(over="ignore"):
        keys = subkey(subkey(key, np.uint32(epoch)), np.arange(ROUNDS, dtype=np.uint32))[:, None]
    together = max(1, 2**16 // max(size, 1))  # small clients work out all their rounds at once
    for first in range(0, ROUNDS if size > 1 else 0, together):
        for moves in swap(np, places, np.uint32(size), keys[first : first + together]):
            order = moves.take(order)
    return order.astype(np.intp)
