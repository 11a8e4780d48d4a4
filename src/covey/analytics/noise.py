"""The settings of a differentially private answer, and its noise."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.checks import check_instance, check_integer, check_number
from covey.privacy import fresh_normal, noise_multiplier


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Makes one answer (epsilon, delta)-private against adding or removing one client.

    No client counts for more than `per_client` values or words. The noise comes from the system's
    entropy. A `seed` is for tests: whoever knows it can subtract the noise.
    """

    epsilon: float
    delta: float
    per_client: int
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)
        check_number("delta", self.delta, "(0, 1)")
        check_integer("per_client", self.per_client, least=1)
        if self.seed is not None:
            check_integer("seed", self.seed)

    @functools.cached_property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation for an answer that one client can move by 1 (in L2)."""
        return noise_multiplier(epsilon=self.epsilon, delta=self.delta)


def check_privacy(privacy: object) -> None:
    check_instance("privacy=", privacy, Privacy, "analytics.Privacy(epsilon=, delta=, per_client=)")


def gaussian(stddev: float, seed: int | None) -> Callable[[np.ndarray], np.ndarray]:
    """A function that adds noise, which is new at each call."""
    if seed is None:
        return lambda exact: exact + stddev * fresh_normal(np.size(exact)).reshape(np.shape(exact))
    seeded = np.random.default_rng(seed)
    return lambda exact: seeded.normal(exact, stddev)


def as_count(estimate: Any) -> Any:
    """The nearest count."""
    return np.maximum(np.rint(estimate), 0).astype(np.int64)
