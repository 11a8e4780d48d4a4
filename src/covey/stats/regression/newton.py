"""Newton's method, and the diagnosis where a likelihood has no maximum."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import InputError

MOST_STEPS = 40
# The change of the linear predictor, as a root mean square, below which a fit has converged. The
# errors are then right to about this, and the estimates to its square.
TOLERANCE = 3e-7
_NEARLY = 3e-3  # after a step below this, the next evaluation may well be the last
# The share of a column that the others must leave unexplained. Below it, rounding would reach the
# sixth digit of the results.
_INDEPENDENT = 1e-10


@dataclass(frozen=True)
class Point:
    """A log-likelihood with its derivatives. Each field is a sum over rows.

    `diagonal` is that of the `information` before anything cancels. `curvature` is the information
    that a column of ones would have. `meat` adds up the products of the scores for robust errors,
    and `more` has what else a likelihood reports.
    """

    value: Any
    score: np.ndarray
    information: np.ndarray
    diagonal: np.ndarray
    curvature: Any
    meat: np.ndarray
    more: dict[str, Any]

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for part in (self.value, self.score, self.information))

    def of_columns(self, columns: np.ndarray) -> "Point":
        """With the other coefficients held where they are."""
        both = np.ix_(columns, columns)
        derivatives = self.score[columns], self.information[both], self.diagonal[columns]
        meat = self.meat[both] if self.meat.size else self.meat
        return Point(self.value, *derivatives, self.curvature, meat, self.more)


@dataclass(frozen=True)
class Maximum:
    """The estimates, the `point` just before them, and the number of evaluations."""

    beta: np.ndarray
    point: Point
    steps: int


# It takes the coefficients, and whether the evaluation may be the last, which then needs the meat.
Evaluate = Callable[[np.ndarray, bool], Awaitable[Point]]


class NoEstimate(InputError):
    """The data does not determine a coefficient."""


class Separation(NoEstimate):
    """A coefficient is infinite."""


def dependent(point: Point) -> dict[int, list[int]]:
    """The columns that earlier ones explain, each with those."""
    unit = np.sqrt(np.where(point.diagonal > 0, point.diagonal, 1))
    left, explained = point.information / np.outer(unit, unit), {}
    mixes = np.eye(len(left))  # what is left of each column, as a mix of the columns
    for at in range(len(left)):
        if left[at, at] < _INDEPENDENT:
            shares = np.abs(mixes[at, :at])
            explained[at] = np.flatnonzero(shares > 1e-5 * shares.max(initial=1)).tolist()
            continue
        shares = left[at + 1 :, at] / left[at, at]
        mixes[at + 1 :] -= np.outer(shares, mixes[at])
        left[at + 1 :] -= np.outer(shares, left[at])
    return explained


def inverse(information: np.ndarray) -> np.ndarray:
    """Raises `LinAlgError` unless it is positive definite."""
    if not (np.diag(information) > 0).all():
        raise np.linalg.LinAlgError
    unit = np.sqrt(np.diag(information))
    half = np.linalg.inv(np.linalg.cholesky(information / np.outer(unit, unit))) / unit
    return half.T @ half


async def maximise(
    evaluate: Evaluate,
    beta: np.ndarray,
    first: Point,
    names: Sequence[str],
    *,
    quadratic: bool = False,
    tolerance: float = TOLERANCE,
    reach: Any = 0,
) -> Maximum:
    """Of a concave log-likelihood, whose `first` point is at `beta`. For a `quadratic` one that
    must have been evaluated as the last. The `reach` of a level's column is how far its coefficient
    moves the few rows that have it, which the mean change would miss."""
    point, step, earlier_gain = first, np.zeros_like(beta), np.inf
    steps, was_last = 1, quadratic
    while steps < MOST_STEPS:
        try:
            step = inverse(point.information) @ point.score
        except np.linalg.LinAlgError:
            break
        gain = step @ point.score  # twice what is left to gain, were the likelihood quadratic
        length = step @ first.information @ step
        # Towards a maximum the gain falls ever faster. Towards infinity it falls by a steady
        # factor, along a direction in which the curvature vanishes.
        if 0.1 * earlier_gain < gain < 1e-7 * first.diagonal.max() and length > 1e6 * gain:
            break
        if quadratic:
            converged = steps > 1 or gain <= tolerance**2 * -2 * point.value
            nearly = True
        else:
            change = np.sqrt(max(gain / point.curvature, length / first.curvature / 100))
            change = max(change, np.abs(step * reach).max())
            converged, nearly = change < tolerance, change < max(_NEARLY, tolerance**0.5)
        if converged and was_last:
            return Maximum(beta + step, point, steps)
        slack = 1e-10 * (abs(point.value) + first.diagonal.max())
        while steps < MOST_STEPS:
            steps += 1
            trial = await evaluate(beta + step, bool(nearly))
            if trial.is_finite and (quadratic or trial.value >= point.value - slack):
                beta, point, earlier_gain, was_last = beta + step, trial, gain, nearly
                break
            step = step / (2 if trial.is_finite else 16)
    raise _diagnosis(step, first, point, names, steps)


async def climb(
    evaluate: Callable[[np.ndarray], Awaitable[Point]], start: np.ndarray, what: str
) -> Maximum:
    """Like `maximise`, for a likelihood that is concave only near its maximum, and whose
    derivatives are approximate. Where it bends the wrong way, the step goes uphill all the same."""
    beta, point, steps = start, await evaluate(start), 1
    while steps < MOST_STEPS and point.is_finite:
        unit = np.sqrt(np.abs(np.diag(point.information))) + 1e-12
        sizes, axes = np.linalg.eigh(point.information / np.outer(unit, unit))
        step = axes @ (axes.T @ (point.score / unit) / np.maximum(np.abs(sizes), 1e-9)) / unit
        if step @ point.score < 1e-6 and sizes.min() > -1e-3:
            return Maximum(beta + step, point, steps)
        step /= max(np.abs(step).max() / max(np.abs(beta).max(), 1), 1)
        while steps < MOST_STEPS:
            steps += 1
            trial = await evaluate(beta + step)
            if trial.is_finite and trial.value >= point.value - 1e-4 - 1e-7 * abs(point.value):
                beta, point = beta + step, trial
                break
            step = step / 3
    raise NoEstimate(
        f"The fit did not converge in {steps} steps. {what} may rest on too few groups or events. "
        "Use fewer random terms, or merge levels."
    )


def _diagnosis(
    step: np.ndarray, first: Point, last: Point, names: Sequence[str], steps: int
) -> NoEstimate:
    moves = np.abs(step) * np.sqrt(np.diag(first.information))
    moves[[name == "Intercept" and len(names) > 1 for name in names]] = 0
    moving = ", ".join(names[at] for at in np.argsort(-moves)[:10] if moves[at] >= moves.max() / 5)
    if step @ last.information @ step < 1e-3 * (step @ first.information @ step):
        return Separation(
            f"Separation: the estimate for {moving} grows without end, because it predicts the "
            "outcome of some rows perfectly, as a level without events does. Merge levels, or "
            "leave the term out."
        )
    return NoEstimate(
        f"The fit did not converge in {steps} steps: the estimate for {moving} still changes. Look "
        "for extreme values or codes for missing ones in it, or leave the term out."
    )
