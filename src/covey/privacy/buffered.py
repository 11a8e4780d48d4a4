"""Noise that is correlated over rounds by a buffered linear Toeplitz (BLT) matrix.

McMahan, Xu and Zhang, "A hassle-free algorithm for private learning in practice: don't use tree
aggregation, use BLTs", 2024. The server in effect releases `C x + z` for the rounds' sums `x`. `C`
is lower triangular, with 1 on its diagonal and `sum(scales * decays ** (k - 1))` on the k-th below.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

_BUFFERS = 3  # a fourth lowers the error by under 1% in up to 10,000 rounds
MOST_ROUNDS = 100_000


def sensitivity_squared(
    decays: Sequence[float], scales: Sequence[float], rounds: int, times: int, separation: int
) -> float:
    """Of `C x`, to a client that joins at most so many `times`. As the diagonals of `C` fall and
    are not negative, the worst one joins as early and as often as it can."""
    separation = min(separation, max(rounds, 1))
    column = _column(np.array(decays), np.array(scales), rounds)
    running = np.pad(column, (0, -rounds % separation)).reshape(-1, separation).cumsum(0).ravel()
    later = np.pad(running, (min(times * separation, rounds), 0))
    return float(np.square(running[:rounds] - later[:rounds]).sum())


def error_squared(decays: np.ndarray, scales: np.ndarray, rounds: int) -> float:
    """The variance of the noise in the sum of all rounds' results, if `z` has a variance of 1."""
    root = np.sqrt(scales)  # the inverse of C has the same form, whose decays are eigenvalues
    values, vectors = np.linalg.eigh(np.diag(decays) - np.outer(root, root))
    return float(np.square(_column(values, -np.square(root @ vectors), rounds).cumsum()).sum())


@functools.lru_cache(maxsize=64)
def best(rounds: int, times: int, separation: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The decays and scales that leave the least noise in the last model, at any given epsilon."""
    from scipy.optimize import minimize

    def parameters(free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        odds = np.exp(free).reshape(2, -1)
        return odds[0] / (1 + odds[0]), odds[1] / (1 + odds[1].sum())

    def loss(free: np.ndarray) -> float:
        decays, scales = parameters(free)
        reach = sensitivity_squared(list(decays), list(scales), rounds, max(times, 1), separation)
        return math.log(reach * error_squared(decays, scales, rounds))

    memory = np.linspace(
        0, math.log(rounds if times < 2 else min(separation, rounds)) + 1, _BUFFERS
    )
    start = np.concatenate([memory, -0.5 - memory / 2])
    decays, scales = parameters(minimize(loss, start, bounds=[(-12, 12)] * len(start)).x)
    return tuple(round(1 - _down(1 - x), 12) for x in decays.tolist()), tuple(map(_down, scales))


def _down(value: float) -> float:
    """Three digits, so that another processor finds the same. The scales' sum stays below 1."""
    digits = 2 - math.floor(math.log10(value))
    return math.floor(value * 10**digits) / 10**digits


def _column(decays: np.ndarray, scales: np.ndarray, rounds: int) -> np.ndarray:
    return np.append(1, decays ** np.arange(max(rounds - 1, 0))[:, None] @ scales)[:rounds]
