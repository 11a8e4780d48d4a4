"""Newton's method, and the diagnosis where a likelihood has no maximum."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from covey.core.errors import InputError

_MOST_STEPS = 80
# The share of a column that the others must leave unexplained. Below it, rounding would reach the
# sixth digit of the results.
_INDEPENDENT = 1e-10


class Point(NamedTuple):
    """A log-likelihood with its derivatives. `spread` is the size of each diagonal entry of the
    `information` before anything cancels."""

    value: float
    score: np.ndarray
    information: np.ndarray
    spread: np.ndarray


class NoEstimate(InputError):
    """The data does not determine a coefficient."""


def dependent(point: Point) -> dict[int, list[int]]:
    """The columns that earlier ones explain, each with those."""
    unit = np.sqrt(np.where(point.spread > 0, point.spread, 1))
    left, found = point.information / np.outer(unit, unit), {}
    mixes = np.eye(len(left))  # what is left of each column, as a mix of the columns
    for at in range(len(left)):
        if left[at, at] < _INDEPENDENT:
            shares = np.abs(mixes[at, :at])
            found[at] = np.flatnonzero(shares > 1e-5 * shares.max(initial=1)).tolist()
            continue
        shares = left[at + 1 :, at] / left[at, at]
        mixes[at + 1 :] -= np.outer(shares, mixes[at])
        left[at + 1 :] -= np.outer(shares, left[at])
    return found


def inverse(information: np.ndarray) -> np.ndarray:
    """Raises `LinAlgError` unless it is positive definite."""
    if not (np.diag(information) > 0).all():
        raise np.linalg.LinAlgError
    unit = np.sqrt(np.diag(information))
    half = np.linalg.inv(np.linalg.cholesky(information / np.outer(unit, unit))) / unit
    return half.T @ half


def maximise(
    evaluate: Callable[[np.ndarray], Point | None],
    beta: np.ndarray,
    first: Point,
    names: Sequence[str],
    *,
    weight: float,
    quadratic: bool,
) -> tuple[np.ndarray, Point, int]:
    """The estimates, the last point and the number of evaluations. `evaluate` gives None where it
    overflows. `first` is the point at `beta`, and `weight` that of a typical row."""
    point, step, before, count = first, np.zeros_like(beta), np.inf, 1
    flat = 1e-10 * first.spread.max()
    while count < _MOST_STEPS:
        try:
            step = inverse(point.information) @ point.score
        except np.linalg.LinAlgError:
            break
        gain = step @ point.score  # twice what is left to gain, were the likelihood quadratic
        # Towards a maximum the gain falls ever faster. Towards infinity it falls by a steady
        # factor, along a direction in which the curvature vanishes.
        if 0.1 * before < gain < flat and step @ first.information @ step > 1e6 * gain:
            break
        if count > 1 if quadratic else gain < 1e-14 * weight:
            return beta + step, point, count
        slack = 1e-10 * (abs(point.value) + first.spread.max())
        while (count := count + 1) <= _MOST_STEPS:
            trial = evaluate(beta + step)
            if trial and (quadratic or trial.value >= point.value - slack):
                beta, point, before = beta + step, trial, gain
                break
            step = step / (2 if trial else 16)
    moves = np.abs(step) * np.sqrt(np.diag(first.information))
    moves[[name == "Intercept" and len(names) > 1 for name in names]] = 0
    moving = ", ".join(names[at] for at in np.argsort(-moves)[:10] if moves[at] >= moves.max() / 5)
    if step @ point.information @ step < 1e-3 * (step @ first.information @ step):
        raise NoEstimate(
            f"Separation: the estimate for {moving} grows without end, because it predicts the "
            "outcome of some rows perfectly, as a level without events does. Merge levels, or "
            "leave the term out."
        )
    raise NoEstimate(
        f"The fit did not converge in {count} steps: the estimate for {moving} still changes. Look "
        "for extreme values or codes for missing ones in it, or leave the term out."
    )
