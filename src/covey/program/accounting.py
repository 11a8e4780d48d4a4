"""The privacy that a run has spent, from the round and the sampler that it really uses."""

import contextlib
import dataclasses
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from covey.compiler.staging import to_stages
from covey.core.checks import check_number
from covey.core.computation import Computation
from covey.core.errors import InputError, RunError, warn
from covey.core.traversal import kernels
from covey.formats import PathLike
from covey.learning import LearningProcess
from covey.privacy import flow, gaussian, guarantees
from covey.privacy.mechanisms import Mechanism, RowNoise
from covey.program.cohorts.sampling import Sampler
from covey.program.store.folder import Folder

_PYTHON = "its next is plain Python, through which the clients' data cannot be followed"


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
    method: str

    def spent(
        self, rounds: int, repeated: int = 0, key: bytes | None = None
    ) -> guarantees.Guarantee:
        """The guarantee after `rounds` rounds, of which `repeated` were lost and run again.
        `key` is the sampler's."""
        sampling = self.sampler.accounted_as(rounds)
        found = guarantees.spent(
            self.mechanism, sampling, rounds, self.delta, accountant=self.method
        )
        just_over = self.budget and self.budget < found.epsilon < 1.002 * self.budget
        if just_over and self.method == "pld" and isinstance(sampling, guarantees.Poisson):
            # Noise that was chosen on the slower, finer grid must last for all its rounds.
            finer = gaussian.epsilon(
                noise_multiplier=self.mechanism.noise_multiplier,
                sampling_rate=sampling.rate,
                rounds=rounds,
                delta=self.delta,
                accountant="pld",
            )
            found = dataclasses.replace(found, epsilon=min(finer, found.epsilon))
        names = [*found.unprotected, *self.unprotected]
        if repeated:
            names.append(
                f"what was seen of rounds that were lost in a crash and run again ({repeated})"
            )
        return dataclasses.replace(found, unprotected=tuple(dict.fromkeys(names)))


@dataclasses.dataclass(frozen=True)
class RowAccountant(Accountant):
    """For a process whose clients take the private steps in `uses` in each round that they join.

    The server knows the cohorts, so their being random gains nothing. It has also seen the rounds
    that were lost in a crash, so those count, unless a seed made them the same again.
    """

    uses: Sequence[RowNoise]
    _joined: Counter[str] = dataclasses.field(default_factory=Counter)
    _most: list[int] = dataclasses.field(default_factory=lambda: [0])  # by number of rounds
    _lost: set[int] = dataclasses.field(default_factory=set)

    def spent(
        self, rounds: int, repeated: int = 0, key: bytes | None = None
    ) -> guarantees.Guarantee:
        self._lost.add(repeated * any(use.seed is None for use in self.uses))
        times = self._most_joined(rounds, key) + max(self._lost)
        uses = (use._replace(steps=use.steps * times) for use in self.uses)
        found = guarantees.spent_on_rows(uses, self.delta)
        return dataclasses.replace(found, unprotected=(*found.unprotected, *self.unprotected))

    def _most_joined(self, rounds: int, key: bytes | None) -> int:
        sampling = self.sampler.accounted_as(rounds)
        if isinstance(sampling, guarantees.HandPicked):
            return sampling.participations
        while key is not None and len(self._most) <= rounds:
            self._joined.update(cohort := self.sampler.cohort(key, len(self._most)))
            self._most.append(max([self._most[-1], *map(self._joined.__getitem__, cohort)]))
        return self._most[rounds] if rounds < len(self._most) else rounds


def method_for(directory: PathLike | None) -> str:
    """A run keeps the accountant that it began with."""
    with contextlib.suppress(RunError, KeyError):
        if directory is not None and (folder := Folder(directory)).has_begun():
            return folder.settings()["privacy"]["accountant"]
    return "pld"


def round_of(process: object) -> Computation | None:
    """The computation that is all of a process's `next`, or None if that is other Python."""
    next_ = getattr(process, "next", None)
    if getattr(next_, "__func__", None) is LearningProcess._next_with_clients:
        return next_.__self__.round  # type: ignore[union-attr]
    return next_ if isinstance(next_, Computation) else None


def claims_privacy(process: object) -> bool:
    return _mechanism(process) is not None or _has_private_steps(round_of(process))


def hides_clients(process: object) -> bool:
    return _mechanism(process) is not None


def has_seeded_noise(process: object) -> bool:
    if hides_clients(process):
        return Mechanism.SEED in _mechanism(process).unprotected
    round_ = round_of(process)
    if round_ is None or not _has_private_steps(round_):
        return False
    return any(noise.seed is not None for noise in flow.row_noises(to_stages(round_)))


def _mechanism(process: object) -> Any:
    return getattr(getattr(process, "aggregator", None), "mechanism", None)


def _has_private_steps(round_: Computation | None) -> bool:
    return round_ is not None and any(hasattr(each, "row_noise") for each in kernels(round_.node))


def accountant_for(
    process: object,
    sampler: Sampler,
    population: int,
    budget: float | None,
    delta: float | None,
    unprotected: Sequence[str],
    method: str,
) -> Accountant | None:
    """The accountant of a run, or None if its process is not private."""
    aggregator: Any = getattr(process, "aggregator", None)
    if not claims_privacy(process):
        if budget is None and delta is None:
            return None
        raise InputError(
            f"epsilon and delta need a private aggregator, but this process has {aggregator}. "
            "Build it with aggregator=covey.aggregators.private_mean(...), or to protect each "
            "row, with covey.learning.build_dp_sgd."
        )
    mechanism, round_, asked = (
        _mechanism(process),
        round_of(process),
        (budget, delta) != (None,) * 2,
    )
    budget = None if budget is None else check_number("epsilon", budget, "(0, inf]")
    delta = min(1e-5, 0.1 / population) if delta is None else check_number("delta", delta, "(0, 1)")

    def without_guarantee(why: str, cure: str) -> None:
        message = f"The process {why}. So the run has no privacy guarantee. For one, {cure}."
        if asked:
            raise InputError(message)
        warn(message)

    if mechanism is None:
        assert round_ is not None
        if uses := [use for stage in flow.row_costs(to_stages(round_)) or () for use in stage]:
            noise = Mechanism(uses[0].noise_multiplier)
            return RowAccountant(noise, sampler, delta, budget, unprotected, "pld", uses)
        why = "takes private steps, but its round also uses the rows outside them"
        without_guarantee(why, "hand each dataset to those steps as it is, and to nothing else")
        return None
    flaw, exact = flow.audit(round_, mechanism) if round_ else (_PYTHON, ())
    if flaw:
        without_guarantee(
            f"names the private aggregator {aggregator}, but {flaw}",
            "let the state learn of the clients only through one call of that aggregator's "
            "update, in a federated computation",
        )
        return None
    divisor, expected = mechanism.clients_per_round, sampler.expected_size
    if divisor and expected and not 0.5 <= expected / divisor <= 2:
        warnings.warn(
            f"The aggregator divides by {divisor:g} clients but a round has about {expected:g}, "
            f"which scales each update by {expected / divisor:.2g}. Make the two agree.",
            stacklevel=3,
        )
    unprotected = [*getattr(process, "unprotected", ()), *exact, *unprotected]
    accountant = Accountant(mechanism, sampler, delta, budget, unprotected, method)
    accountant.spent(0)  # refuses now what no bound covers
    return accountant
