"""The median and the trimmed mean, coordinate by coordinate.

Yin, Chen, Ramchandran and Bartlett, "Byzantine-robust distributed learning: towards optimal
statistical rates", 2018.
"""

import math
from fractions import Fraction

import numpy as np

from covey.aggregators.base import Aggregator
from covey.aggregators.gathering import gathering
from covey.core.checks import check_number


def median() -> Aggregator:
    """The median of each coordinate. A client has one vote, or none if its weight is zero or its
    value is not finite. The server holds all values. Measures `voters` and `rejected`."""
    return gathering("median()", lambda rows: trim(rows, (len(rows) - 1) // 2))


def trimmed_mean(fraction: float = 0.1) -> Aggregator:
    """The mean of each coordinate without the lowest and the highest `fraction` of the votes,
    rounded down. Clients vote as in `median`."""
    fraction = check_number("fraction", fraction, "[0, 0.5)")
    exact = Fraction(str(fraction))  # in floats, 0.29 * 100 is less than 29
    name = f"trimmed_mean({fraction})"
    return gathering(name, lambda rows: trim(rows, math.floor(exact * len(rows))))


def trim(rows: np.ndarray, cut: int) -> np.ndarray:
    """Sorts each column in place, and averages all but `cut` rows at each end."""
    rows.sort(axis=0)
    return rows[cut : len(rows) - cut].mean(axis=0, dtype=np.float64)
