"""The noise of a private aggregator or of private steps, as the accountant needs to know it."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError
from covey.privacy import buffered


@dataclass(frozen=True)
class Mechanism:
    """`noise_multiplier` is the noise's standard deviation over the most that one client adds.

    `clients_per_round` is the fixed denominator of the mean: it affects accuracy, not privacy.
    `unprotected` names what the aggregator releases, or keeps in its state, outside the guarantee.
    With `SEED` among them, the noise is known to repeat unless a round hands the state on.
    """

    SEED = "the aggregator's seed, from which all the noise follows"

    noise_multiplier: float
    _: KW_ONLY
    clients_per_round: float | None = None
    unprotected: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_number("noise_multiplier", self.noise_multiplier, "[0, inf)")


@dataclass(frozen=True)
class Gaussian(Mechanism):
    """Independent Gaussian noise on each round's sum."""


@dataclass(frozen=True)
class Tree(Mechanism):
    """Gaussian noise on each node of a binary tree whose leaves are the rounds."""


@dataclass(frozen=True, kw_only=True)
class Buffered(Mechanism):
    """Gaussian noise of which later rounds take back a part, by one buffer for each of the `decays`
    and `scales`. Without any, the accountant takes the best for the cohorts that it is given."""

    decays: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for value in (*self.decays, *self.scales, sum(self.scales)):
            check_number("Each decay and scale, and the sum of the scales,", value, "[0, 1]")
        if len(self.decays) != len(self.scales):
            raise InputError("Give one scale for each decay.")

    @staticmethod
    def best(rounds: int, participations: int, separation: int) -> tuple[tuple[float, ...], ...]:
        """The decays and scales with the least error, for cohorts as `HandPicked` describes."""
        rounds = check_integer("rounds", rounds, 1, buffered.MOST_ROUNDS)
        return buffered.best(rounds, participations, separation)


class RowNoise(NamedTuple):
    """So many `steps` of DP-SGD. A kernel that has one as its `row_noise` promises to learn of its
    dataset only by those steps, and the number of rows."""

    noise_multiplier: float
    sampling_rate: float
    steps: int
    seed: int | None = None
