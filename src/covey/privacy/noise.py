"""Normal noise from a cryptographic generator, of which no part predicts another."""

import hashlib
import os
from collections.abc import Callable

import numpy as np


def fresh_normal(size: int) -> np.ndarray:
    """Standard normal noise from the operating system's generator."""
    return _normal(os.urandom, size)


def keyed_normal(key: bytes, size: int) -> np.ndarray:
    """Standard normal noise that follows from a secret key, by SHAKE-256."""
    return _normal(hashlib.shake_256(key).digest, size)


def _normal(random_bytes: Callable[[int], bytes], size: int) -> np.ndarray:
    """Box and Muller's transform. With 64 bits for the radius, it reaches 9.4 deviations."""
    pairs = (size + 1) // 2
    uniform = (np.frombuffer(random_bytes(16 * pairs), "<u8").reshape(2, pairs) + 0.5) / 2.0**64
    radius, angle = np.sqrt(-2 * np.log(uniform[0])), 2 * np.pi * uniform[1]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size]
