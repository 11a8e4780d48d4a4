"""A random-effects summary of the sites' estimates (DerSimonian and Laird, 1986)."""

from collections.abc import Sequence

import numpy as np
from scipy import special


def random_effects(estimates: Sequence[float], errors: Sequence[float]) -> dict[str, float]:
    """The summary's `estimate` and `se`, the variance `tau2` between sites, the share `i2` of the
    spread that is beyond chance, and Cochran's `q` with its `p`."""
    y, variances, df = np.array(estimates), np.square(errors), len(estimates) - 1
    weights = 1 / variances
    q = float(weights @ (y - np.average(y, weights=weights)) ** 2)
    tau2 = max(q - df, 0) / float(weights.sum() - weights @ weights / weights.sum())
    weights = 1 / (variances + tau2)
    return {
        "sites": len(y),
        "estimate": float(np.average(y, weights=weights)),
        "se": float(weights.sum() ** -0.5),
        "tau2": tau2,
        "i2": 1 - df / max(q, df),
        "q": q,
        "p": float(special.chdtrc(df, q)),
    }
