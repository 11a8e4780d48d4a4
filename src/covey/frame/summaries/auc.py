"""The area under the ROC curve, from counts in narrow bins of a prediction."""

import math

import numpy as np


def auc_of_bins(without: np.ndarray, with_event: np.ndarray) -> tuple[float, float]:
    """The area and its standard error by DeLong, DeLong and Clarke-Pearson (1988), from each bin's
    rows without and with the event. The area needs one row of each, and the error two, or is NaN.

    >>> auc_of_bins(np.array([1, 1, 0]), np.array([0, 1, 1]))[0]
    0.875
    """
    controls, cases = without.sum(), with_event.sum()
    if not (controls and cases):
        return math.nan, math.nan
    lower = (np.cumsum(without) - without / 2) / controls
    higher = 1 - (np.cumsum(with_event) - with_event / 2) / cases
    auc = float(with_event @ lower / cases)
    if min(controls, cases) < 2:
        return auc, math.nan
    of_cases = with_event @ (lower - auc) ** 2 / (cases - 1) / cases
    of_controls = without @ (higher - auc) ** 2 / (controls - 1) / controls
    return auc, math.sqrt(of_cases + of_controls)
