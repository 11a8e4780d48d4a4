"""Normal noise and samples from a cryptographic generator, of which no part predicts another."""

import hashlib
import math
import ssl
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from covey.core.entropy import secret_bytes

RandomBytes = Callable[[int], bytes]


def source(seed: Sequence[int] | None) -> RandomBytes:
    """OpenSSL's generator, which is several times as fast as the system's that seeds it. With a
    `seed` it is NumPy's, for experiments."""
    return ssl.RAND_bytes if seed is None else np.random.default_rng(list(map(int, seed))).bytes


def each_with_chance(random_bytes: RandomBytes, size: int, chance: float) -> np.ndarray:
    """A Poisson sample of the numbers below `size`. The chance is rounded down to 64 bits."""
    draws = np.frombuffer(random_bytes(8 * size), "<u8")
    return np.flatnonzero(draws < int(chance * 2**64))


def words(random_bytes: RandomBytes, pairs: int) -> np.ndarray:
    return np.frombuffer(random_bytes(8 * pairs), "<u4").reshape(2, pairs)


def normal_of(words: Any, xp: Any = np) -> Any:
    """Standard normal noise in float32, one for each of the random `words`, in NumPy or in JAX.

    It is Box and Muller's transform. With 40 bits for the radius, it reaches 7.5 deviations. The
    angle lies in half a circle, where short series give its sine and cosine: XLA's own take ten
    times as long.
    """
    high, low = words
    uniform = high.astype(np.float32) + ((low & 255).astype(np.float32) + 0.5) / 256
    radius = xp.sqrt(-2 * xp.log(uniform * 2.0**-32))
    radius = xp.where(low & 256, radius, -radius)
    angle = ((low >> 9).astype(np.float32) + (0.5 - 2**22)) * (np.pi / 2**23)
    cos = sin = 0.0
    for power in range(12, -1, -2):
        cos = 1 / math.factorial(power) - cos * angle**2
        sin = 1 / math.factorial(power + 1) - sin * angle**2
    return xp.concatenate([radius * cos, radius * sin * angle])


def fresh_normal(size: int) -> np.ndarray:
    """Standard normal noise from the operating system's generator."""
    return _normal(secret_bytes, size)


def keyed_normal(key: bytes, size: int) -> np.ndarray:
    """Standard normal noise that follows from a secret key, by SHAKE-256."""
    return _normal(hashlib.shake_256(key).digest, size)


def _normal(random_bytes: RandomBytes, size: int) -> np.ndarray:
    """Box and Muller's transform. With 64 bits for the radius, it reaches 9.4 deviations."""
    pairs = (size + 1) // 2
    uniform = (np.frombuffer(random_bytes(16 * pairs), "<u8").reshape(2, pairs) + 0.5) / 2.0**64
    radius, angle = np.sqrt(-2 * np.log(uniform[0])), 2 * np.pi * uniform[1]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size]
