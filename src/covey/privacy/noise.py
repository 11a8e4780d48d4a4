"""Normal noise and samples from a cryptographic generator, of which no part predicts another."""

import hashlib
import os
import ssl
from collections.abc import Callable, Sequence

import numpy as np

RandomBytes = Callable[[int], bytes]


def source(seed: Sequence[int] | None) -> RandomBytes:
    """OpenSSL's generator, which is several times as fast as the system's that seeds it. With a
    `seed` it is NumPy's, for experiments."""
    return ssl.RAND_bytes if seed is None else np.random.default_rng(list(map(int, seed))).bytes


def each_with_chance(random_bytes: RandomBytes, size: int, chance: float) -> np.ndarray:
    """A Poisson sample of the numbers below `size`. The chance is rounded down to 64 bits."""
    draws = np.frombuffer(random_bytes(8 * size), "<u8")
    return np.flatnonzero(draws < int(chance * 2**64))


def quick_normal(random_bytes: RandomBytes, size: int) -> np.ndarray:
    """Standard normal noise in float32. With 40 bits for the radius, it reaches 7.5 deviations."""
    pairs = (size + 1) // 2
    high, low = np.frombuffer(random_bytes(8 * pairs), "<u4").reshape(2, pairs)
    uniform = high.astype(np.float32) + ((low & 255).astype(np.float32) + 0.5) / 256
    radius = np.sqrt(-2 * np.log(uniform * 2.0**-32))
    angle = (low >> 8).astype(np.float32) * (2 * np.pi / 2**24)
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size]


def fresh_normal(size: int) -> np.ndarray:
    """Standard normal noise from the operating system's generator."""
    return _normal(os.urandom, size)


def keyed_normal(key: bytes, size: int) -> np.ndarray:
    """Standard normal noise that follows from a secret key, by SHAKE-256."""
    return _normal(hashlib.shake_256(key).digest, size)


def _normal(random_bytes: RandomBytes, size: int) -> np.ndarray:
    """Box and Muller's transform. With 64 bits for the radius, it reaches 9.4 deviations."""
    pairs = (size + 1) // 2
    uniform = (np.frombuffer(random_bytes(16 * pairs), "<u8").reshape(2, pairs) + 0.5) / 2.0**64
    radius, angle = np.sqrt(-2 * np.log(uniform[0])), 2 * np.pi * uniform[1]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size]
