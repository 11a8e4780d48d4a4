"""A limit that follows a quantile of the clients' norms.

Andrew, Thakkar, McMahan and Ramaswamy, "Differentially private learning with adaptive clipping",
2021: each client says whether its norm is within the estimate, which then moves geometrically.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from covey.core.checks import check_number

_NORMS = "[1e-30, 1e30]"  # well inside float32


@dataclass(frozen=True)
class Quantile:
    """A norm that adapts: `multiplier` times a running estimate of the quantile `target`.

    The estimate starts at `initial`. Each round multiplies it by
    `exp(learning_rate * (target - the share of clients within it))`.
    """

    target: float
    _: KW_ONLY
    initial: float = 1.0
    learning_rate: float = 0.2
    multiplier: float = 1.0

    def __post_init__(self) -> None:
        limits = {"target": "(0, 1)", "initial": _NORMS}
        limits |= {"learning_rate": "(0, 10]", "multiplier": "[1e-6, 1e6]"}
        for name, interval in limits.items():
            object.__setattr__(self, name, check_number(name, getattr(self, name), interval))

    def moved(self, estimate: Any, share: float) -> Any:
        step = np.clip(self.learning_rate * (self.target - float(share)), -100, 100)
        return np.float32(np.clip(float(estimate) * np.exp(step), 1e-30, 1e30))


def check_norm(name: str, norm: float | Quantile) -> float | Quantile:
    return norm if isinstance(norm, Quantile) else check_number(name, norm, _NORMS)


def first_estimate(norm: float | Quantile) -> Any:
    """The state that a norm needs: none if it is fixed."""
    return np.float32(norm.initial) if isinstance(norm, Quantile) else ()


def limit_of(norm: float | Quantile, estimate: Any) -> Any:
    return estimate * np.float32(norm.multiplier) if isinstance(norm, Quantile) else norm
