"""What a run has spent, given its aggregator's noise and the way its cohorts were chosen.

A client that drops out, or whose update is rejected, adds zero to a sum with a fixed denominator.
That is one of the values it could have sent, so every bound here survives, provided that nobody
takes its place and that its leaving does not depend on who else was chosen. Give the sampling as
it was before any dropout.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from covey.core.checks import check_choice, check_integer, check_number
from covey.core.errors import InputError, InputTypeError
from covey.privacy import buffered, gaussian
from covey.privacy.mechanisms import Buffered, Gaussian, Mechanism, RowNoise, Tree


@dataclass(frozen=True)
class Poisson:
    """Each client joins each round with probability `rate`, independently."""

    rate: float

    def __post_init__(self) -> None:
        check_number("rate", self.rate, "[0, 1]")


@dataclass(frozen=True)
class FixedSize:
    """Each round draws `size` different clients of `population`, uniformly and afresh."""

    size: int
    population: int

    def __post_init__(self) -> None:
        check_integer("size", self.size, 1, check_integer("population", self.population, 1))


@dataclass(frozen=True)
class HandPicked:
    """Cohorts chosen in any way that ignores the clients' data, even in public.

    No client takes part more than `participations` times, nor twice in one round. The numbers of
    any two rounds of one client differ by at least `separation`, which helps noise that cancels.
    """

    participations: int
    _: KW_ONLY
    separation: int = 1

    def __post_init__(self) -> None:
        check_integer("participations", self.participations)
        check_integer("separation", self.separation, 1)


Sampling = Poisson | FixedSize | HandPicked


@dataclass(frozen=True)
class Guarantee:
    """(`epsilon`, `delta`)-differential privacy between any two `neighbours`, by `bound`.

    `unprotected` names what must be kept secret for it to hold.
    """

    epsilon: float
    delta: float
    bound: str
    neighbours: str
    unprotected: tuple[str, ...] = ()

    @property
    def hides_clients(self) -> bool:
        """Whether it hides whole clients, and not single rows."""
        return self.neighbours != _ONE_ROW


_ONE_ROW = "one row of a client's data is there or is blank"
_SECRET_COHORTS = "who was sampled in each round, and the sampler's seed or state, which tells it"


def spent(
    mechanism: Mechanism, sampling: Sampling, rounds: int, delta: float, *, accountant: str = "pld"
) -> Guarantee:
    """The guarantee after `rounds` rounds. Raises ValueError if no bound here is valid for them.

    `mechanism` is an aggregator's. Only the first call for a mechanism and a sampling is slow. The
    accountant "pld" gives the tightest bound known here, and "rdp" keeps to Renyi divergences.
    """
    rounds, delta = check_integer("rounds", rounds), check_number("delta", delta, "(0, 1)")
    tight = check_choice("accountant", accountant, ("pld", "rdp")) == "pld"
    if not isinstance(mechanism, Gaussian | Tree | Buffered):
        raise InputError(
            f"An aggregator whose mechanism is {mechanism!r} has no privacy guarantee. "
            "Use covey.aggregators.private_mean."
        )
    noise, unprotected = float(mechanism.noise_multiplier), mechanism.unprotected

    def account(noise: float, rate: float, rounds: int) -> tuple[float, str]:
        if tight:
            return gaussian.tight_epsilon(noise, rate, rounds, delta)
        plan: dict[str, Any] = {"sampling_rate": rate, "rounds": rounds, "delta": delta}
        return gaussian.epsilon(noise_multiplier=noise, **plan), "RDP"

    match mechanism, sampling:
        case _, HandPicked(participations):
            if participations > rounds:
                raise InputError(
                    f"A client cannot take part {participations} times in {rounds} rounds. "
                    "Put each client in a cohort at most once."
                )
            releases, name = participations, "the Gaussian mechanism"
            if isinstance(mechanism, Tree):
                releases, name = _tree_sensitivity_squared(sampling, rounds), "tree aggregation"
            elif isinstance(mechanism, Buffered) and participations:
                pattern = rounds, participations, sampling.separation
                own = mechanism.decays, mechanism.scales
                matrix = own if mechanism.decays else buffered.best(*pattern)
                noise /= buffered.sensitivity_squared(*matrix, *pattern) ** 0.5
                releases, name = 1, "buffered matrix-factorisation noise"
            epsilon, by = account(noise, 1.0, releases)
            bound = (
                f"{by} of {name} without sampling, each client in at most {participations} of the "
                "rounds"
            )
            neighbours = "one client's data is there or is empty"
        case Gaussian(), Poisson(rate):
            epsilon, by = account(noise, float(rate), rounds)
            bound = f"{by} of the Gaussian mechanism with Poisson sampling at rate {rate:.6g}"
            neighbours = "one client is added or removed"
            unprotected += (_SECRET_COHORTS,) * (rate < 1)
        case Gaussian(), FixedSize(size, population):
            # Replacing a client can turn its update around, which moves the sum by two clips.
            epsilon = gaussian.epsilon_without_replacement(
                noise / 2, size, population, rounds, delta
            )
            unsampled, by = account(noise / 2, 1.0, rounds)  # lower if most clients take part
            epsilon, by = (unsampled, by) if tight and unsampled < epsilon else (epsilon, "RDP")
            bound = (
                f"{by} of the Gaussian mechanism with {size} of {population} clients sampled "
                "without replacement"
            )
            neighbours = "one client's data is replaced by any other"
            unprotected += (_SECRET_COHORTS,) * (size < population)
        case Tree() | Buffered(), Poisson() | FixedSize():
            raise InputError(
                "Noise that cancels over rounds gains nothing from random sampling: its bound "
                "needs the most rounds that any client joins. Pick the cohorts yourself, or use "
                "private_mean."
            )
        case _:
            raise InputTypeError(
                f"sampling is a Poisson, FixedSize or HandPicked, not {sampling!r}."
            )
    return Guarantee(epsilon, delta, bound, neighbours, unprotected)


def spent_on_rows(uses: Iterable[RowNoise], delta: float) -> Guarantee:
    """The guarantee for each row of a client that has taken all these steps."""
    steps, unprotected = Counter[tuple[float, float]](), ["the number of each client's rows"]
    for use in uses:
        steps[use.noise_multiplier, use.sampling_rate] += use.steps
        unprotected += ["the seed, from which samples and noise follow"] * (use.seed is not None)
    epsilon, by = gaussian.mixed_epsilon(+steps, check_number("delta", delta, "(0, 1)"))
    rates = " and ".join(dict.fromkeys(f"{rate:.6g}" for _, rate in steps)) or "0"
    bound = (
        f"{by} of the Gaussian mechanism with Poisson sampling of rows at rate {rates}, in at most "
        f"{steps.total()} steps of any client"
    )
    return Guarantee(epsilon, delta, bound, _ONE_ROW, tuple(dict.fromkeys(unprotected)))


def noise_for(
    sampling: Sampling,
    *,
    epsilon: float,
    delta: float,
    rounds: int,
    mechanism: type[Mechanism] = Gaussian,
    accountant: str = "pld",
) -> float:
    """The least noise multiplier, to within 0.01%, for which `spent` stays within `epsilon`.

    For `build_dp_sgd`, give `Poisson(sampling_rate)`, and as `rounds` all the steps of one client.
    """
    return gaussian.least_noise(
        lambda noise: (
            spent(mechanism(noise), sampling, rounds, delta, accountant=accountant).epsilon
        ),
        epsilon,
    )


def _tree_sensitivity_squared(sampling: HandPicked, rounds: int) -> int:
    """A bound on the sum, over the tree's finished nodes, of the squared number of one client's
    rounds under each (Kairouz et al. 2021, appendix D). At each level the worst client fills as
    few nodes as it can."""
    total = 0
    for level in range(rounds.bit_length()):
        nodes, room = rounds >> level, math.ceil(2**level / sampling.separation)
        full, rest = divmod(min(sampling.participations, nodes * room), room)
        total += full * room**2 + rest**2
    return total
