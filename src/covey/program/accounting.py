"""The privacy that a run has spent, from the aggregator and the sampler that it really uses."""

import dataclasses
import warnings
from collections.abc import Sequence

from covey.core.checks import check_number
from covey.core.errors import InputError
from covey.privacy import guarantees
from covey.privacy.mechanisms import Mechanism
from covey.program.sampling import Sampler


@dataclasses.dataclass(frozen=True)
class Accountant:
    """Tells the privacy guarantee of a run after any number of rounds.

    `unprotected` names what the process and the run release beside the aggregator's results.
    """

    mechanism: Mechanism
    sampler: Sampler
    delta: float
    budget: float | None
    unprotected: Sequence[str]

    def spent(self, rounds: int, repeated: int = 0) -> guarantees.Guarantee:
        """The guarantee after `rounds` rounds, of which `repeated` were lost and run again."""
        found = guarantees.spent(
            self.mechanism, self.sampler.accounted_as(rounds), rounds, self.delta
        )
        names = [*found.unprotected, *self.unprotected]
        if repeated:
            names.append(
                f"what was seen of rounds that were lost in a crash and run again ({repeated})"
            )
        return dataclasses.replace(found, unprotected=tuple(dict.fromkeys(names)))


def accountant_for(
    process: object,
    sampler: Sampler,
    population: int,
    budget: float | None,
    delta: float | None,
    unprotected: Sequence[str],
) -> Accountant | None:
    """The accountant of a run, or None if its process is not private."""
    aggregator = getattr(process, "aggregator", None)
    mechanism = getattr(aggregator, "mechanism", None)
    if mechanism is None:
        if budget is None and delta is None:
            return None
        raise InputError(
            f"epsilon and delta need a private aggregator, but this process has {aggregator}. "
            "Build it with aggregator=covey.aggregators.private_mean(...)."
        )
    budget = None if budget is None else check_number("epsilon", budget, "(0, inf]")
    divisor, expected = mechanism.clients_per_round, sampler.expected_size
    if divisor and expected and not 0.5 <= expected / divisor <= 2:
        warnings.warn(
            f"The aggregator divides by {divisor:g} clients but a round has about {expected:g}, "
            f"which scales each update by {expected / divisor:.2g}. Make the two agree.",
            stacklevel=3,
        )
    delta = min(1e-5, 0.1 / population) if delta is None else delta
    unprotected = [*getattr(process, "unprotected", ()), *unprotected]
    accountant = Accountant(mechanism, sampler, delta, budget, unprotected)
    accountant.spent(0)  # refuses now what no bound covers
    return accountant
