"""The Gaussian mechanism over many rounds: epsilon from the noise, and the noise from epsilon."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from covey.core.checks import check_choice, check_integer, check_number, require
from covey.core.errors import InputError

_LEAST = 1e-30  # less noise counts as none, before the library's arithmetic overflows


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
    if noise < _LEAST or rounds == 0:
        return math.inf if rounds else 0.0
    sampled = _renyi_without_replacement(noise, size, population)
    return _from_renyi(rounds * np.fmin(sampled, _renyi(noise, 1.0)), delta)


def tight_epsilon(noise: float, rate: float, rounds: int, delta: float) -> tuple[float, str]:
    """Like `epsilon` with "pld", within about 0.01%, and quick enough to ask in every round. Also
    names the accountant, which is RDP where that is lower."""
    from scipy.optimize import brentq

    loose = epsilon(noise_multiplier=noise, sampling_rate=rate, rounds=rounds, delta=delta)
    if not 0 < loose < math.inf:
        return loose, "PLD"
    if rate == 1:  # the rounds are one Gaussian release, whose loss has a closed form
        return float(_library().get_epsilon_gaussian(noise / rounds**0.5, delta)) + 1e-11, "PLD"
    if loose > 200:  # it promises nothing either way, and the grid would be vast
        return loose, "RDP"
    losses = _losses(noise, rate, rounds, _grid(noise, rate))

    @functools.cache
    def excess(bound: float) -> float:
        return math.log(max(losses.get_delta_for_epsilon(bound), 1e-300) / delta)

    if excess(loose) >= 0:
        return loose, "RDP"
    if excess(0.0) <= 0:
        return 0.0, "PLD"
    return min(loose, brentq(excess, 0.0, loose, xtol=1e-9) + 2e-9), "PLD"


def mixed_epsilon(rounds: Mapping[tuple[float, float], int], delta: float) -> tuple[float, str]:
    """Like `tight_epsilon`, for so many rounds of each noise and rate."""
    if len(rounds) < 2:
        ((noise, rate), count), *_ = *rounds.items(), ((1.0, 1.0), 0)
        return tight_epsilon(noise, rate, count, delta)
    if any(noise == 0 for noise, _ in rounds):
        return math.inf, "PLD"
    loose = _from_renyi(np.sum([count * _renyi(*kind) for kind, count in rounds.items()], 0), delta)
    if loose > 200:
        return loose, "RDP"
    grid = max(min(_grid(*kind) for kind in rounds), loose / 20_000)
    grid = 2.0 ** math.ceil(math.log2(grid))  # so that it seldom changes, and the caches serve
    parts = (_losses(*kind, count, grid) for kind, count in rounds.items())
    tight = functools.reduce(lambda a, b: a.compose(b), parts).get_epsilon_for_delta(delta)
    return min((loose, "RDP"), (float(tight), "PLD"))


@functools.lru_cache(maxsize=64)
def _losses(noise: float, rate: float, rounds: int, grid: float) -> Any:
    """The privacy loss distribution of so many rounds, put together by their binary digits. So a
    run's next round costs one convolution, and a resumed run gets the very same figures."""
    if rounds > 1:
        last = min(rounds & -rounds, rounds // 2)
        before, after = (_losses(noise, rate, part, grid) for part in (rounds - last, last))
        return before.compose(after, tail_mass_truncation=1e-14)  # what is cut off counts as lost
    return _library().pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=grid
    )


def _grid(noise: float, rate: float) -> float:
    """Any grid gives a bound. This one is fine beside the spread of one round's loss."""
    spread = rate * math.expm1(min(noise**-2, 50)) ** 0.5
    return max(min(spread / 30, 0.005), 1e-4 / noise**2, 1e-6)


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
    noise = min(noise, 1e30) * (noise >= _LEAST)  # with less noise it is still a bound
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
    """The library would turn one that is NaN, or negative by rounding, into an epsilon of 0."""
    rdp, safe = _library().rdp, np.where(np.isnan(divergences), np.inf, np.abs(divergences))
    return float(rdp.compute_epsilon(rdp.RdpAccountant().orders, safe, delta)[0])
