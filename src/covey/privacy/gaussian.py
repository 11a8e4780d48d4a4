"""The Gaussian mechanism over many rounds: epsilon from the noise, and the noise from epsilon."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from covey.core.checks import check_choice, check_integer, check_number, require
from covey.core.errors import InputError


def epsilon(
    *,
    noise_multiplier: float,
    sampling_rate: float = 1.0,
    rounds: int = 1,
    delta: float,
    accountant: str = "rdp",
) -> float:
    """The epsilon of `rounds` noisy sums, each of which a client joins with probability
    `sampling_rate`, independently (Poisson sampling). Neighbours add or remove one client.

    The accountant is "rdp", or "pld", which is tighter and slower. For other ways to choose
    cohorts, see `spent`.

    >>> round(epsilon(noise_multiplier=1.3, sampling_rate=0.0025, rounds=6000, delta=1e-5), 6)
    0.724223
    """
    noise = check_number("noise_multiplier", noise_multiplier, "[0, inf)")
    rate = check_number("sampling_rate", sampling_rate, "[0, 1]")
    rounds, delta = check_integer("rounds", rounds), check_number("delta", delta, "(0, 1)")
    check_choice("accountant", accountant, ("rdp", "pld"))
    if rate == 0 or rounds == 0:
        return 0.0
    if noise == 0:
        return math.inf
    bound = _from_renyi(rounds * _renyi(noise, rate), delta)
    if accountant == "rdp" or bound > 1e6:
        return bound
    dp = _library()
    event = dp.GaussianDpEvent(noise)
    event = dp.PoissonSampledDpEvent(rate, event) if rate < 1 else event
    # The grid of privacy losses is rounded against us, so a coarser one is still a bound. It
    # grows with epsilon, or little noise would take gigabytes.
    pld = dp.pld.PLDAccountant(value_discretization_interval=1e-4 * max(1.0, bound / 10))
    return float(pld.compose(event, rounds).get_epsilon(delta))


def noise_multiplier(
    *,
    epsilon: float,
    delta: float,
    sampling_rate: float = 1.0,
    rounds: int = 1,
    accountant: str = "rdp",
) -> float:
    """The least noise multiplier, to within 0.01%, that spends no more than `epsilon`."""
    spend = functools.partial(
        _epsilon, sampling_rate=sampling_rate, rounds=rounds, delta=delta, accountant=accountant
    )
    return least_noise(lambda noise: spend(noise_multiplier=noise), epsilon)


_epsilon = epsilon


def epsilon_without_replacement(
    noise: float, size: int, population: int, rounds: int, delta: float
) -> float:
    """Like `epsilon`, for uniform cohorts of a fixed size. Neighbours replace one client, and
    `noise` is relative to the change that this can make."""
    if noise == 0 or rounds == 0:
        return math.inf if rounds else 0.0
    sampled = _renyi_without_replacement(noise, size, population)
    return _from_renyi(rounds * np.fmin(sampled, _renyi(noise, 1.0)), delta)


def least_noise(spend: Callable[[float], float], target: float) -> float:
    """Inverts a falling function. The result never spends more than `target`."""
    from scipy.optimize import brentq

    target, spend = check_number("epsilon", target), functools.cache(spend)
    if spend(0.0) <= target:
        return 0.0
    high = 1.0
    while spend(high) > target:
        high *= 2
        if high > 1e9:
            raise InputError(f"No noise reaches epsilon={target}. Raise epsilon or delta.")
    while spend(high / 2) <= target:
        high /= 2
    noise = brentq(lambda noise: spend(noise) - target, high / 2, high, rtol=2e-5)
    while spend(noise) > target:
        noise *= 1 + 2e-5
    return noise


def _library() -> Any:
    return require("dp_accounting", extra="privacy")


# Renyi divergences add up over rounds, so the costly part is done once for a whole run.
@functools.lru_cache(maxsize=256)
def _renyi(noise: float, rate: float) -> np.ndarray:
    dp = _library()
    event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    log = logging.getLogger("absl")
    log.addFilter(_worth_logging)
    try:
        return dp.rdp.RdpAccountant().compose(event).rdp
    finally:
        log.removeFilter(_worth_logging)


def _worth_logging(record: logging.LogRecord) -> bool:
    """The library warns of each order that it leaves out. The bound holds without them."""
    return "Excluding this order" not in str(record.msg)


@functools.lru_cache(maxsize=256)
def _renyi_without_replacement(noise: float, size: int, population: int) -> np.ndarray:
    dp = _library()
    event = dp.SampledWithoutReplacementDpEvent(population, size, dp.GaussianDpEvent(noise))
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    return accountant.compose(event).rdp


def _from_renyi(divergences: np.ndarray, delta: float) -> float:
    rdp = _library().rdp
    return float(rdp.compute_epsilon(rdp.RdpAccountant().orders, divergences, delta)[0])
