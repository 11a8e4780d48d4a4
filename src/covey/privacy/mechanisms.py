"""The noise of a private aggregator, as the accountant needs to know it."""

from dataclasses import KW_ONLY, dataclass

from covey.core.checks import check_number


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
