"""Who takes part in each round of `train`, and what the privacy accountant is told of that."""

import dataclasses
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError, InputTypeError
from covey.data.ids import ClientIds
from covey.privacy import guarantees
from covey.program.cohorts import randomness

Cohorts = Sequence[Iterable[str]] | Callable[[int], Iterable[str]]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """A way to choose cohorts. Rounds are counted from 1.

    `cohort(key, round)` gives the clients that are invited. `accounted_as(rounds)` describes the
    first rounds to the privacy accountant, once their cohorts have been asked for. `digest(rounds)`
    is a hash of those cohorts, if the settings and the key do not determine them.
    """

    settings: dict[str, Any]
    expected_size: float | None
    cohort: Callable[[bytes, int], Sequence[str]]
    accounted_as: Callable[[int], guarantees.Sampling]
    digest: Callable[[int], str | None] = lambda rounds: None


def sampler_for(
    ids: ClientIds, rounds: int, size: int | None, rate: float | None, cohorts: Cohorts | None
) -> Sampler:
    """The sampler that the arguments of `train` ask for."""
    if sum(choice is not None for choice in (size, rate, cohorts)) > 1:
        raise InputError("Give only one of clients_per_round, sampling_rate and cohorts.")
    if size is not None:
        return _fixed_size(ids, check_integer("clients_per_round", size, least=1))
    if rate is not None:
        return _poisson(ids, check_number("sampling_rate", rate, "(0, 1]"))
    if cohorts is None:
        return Sampler({"kind": "all clients"}, len(ids), lambda *_: ids, guarantees.HandPicked)
    own = _HandPicked(ids, cohorts, rounds)
    return Sampler({"kind": "hand-picked"}, None, own.cohort, own.accounts.__getitem__, own.digest)


def _fixed_size(ids: ClientIds, size: int) -> Sampler:
    if size > len(ids):
        raise InputError(f"clients_per_round is {size}, but there are only {len(ids)} clients.")

    def cohort(key: bytes, number: int) -> list[str]:
        return randomness.choose(randomness.stream_for(key, "cohort", number), ids, size)

    settings = {"kind": "fixed size", "clients_per_round": size}
    return Sampler(settings, size, cohort, lambda _: guarantees.FixedSize(size, len(ids)))


def _poisson(ids: ClientIds, rate: float) -> Sampler:
    def cohort(key: bytes, number: int) -> list[str]:
        return randomness.each_with_chance(randomness.stream_for(key, "cohort", number), ids, rate)

    settings = {"kind": "Poisson", "sampling_rate": rate}
    return Sampler(settings, rate * len(ids), cohort, lambda _: guarantees.Poisson(rate))


class _HandPicked:
    """The user's own cohorts. It reads them from the first on, to count each client's rounds."""

    def __init__(self, ids: ClientIds, cohorts: Cohorts, rounds: int) -> None:
        if isinstance(cohorts, Sequence) and len(cohorts) < rounds:
            raise InputError(f"{rounds} rounds need {rounds} cohorts, but got {len(cohorts)}.")
        if not isinstance(cohorts, Sequence) and not callable(cohorts):
            raise InputTypeError(
                "cohorts is a list with the client ids of each round, or a function of the round "
                f"number that returns them, not {cohorts!r}."
            )
        self._ids, self._cohorts = ids, cohorts
        self._digests = [""]
        self.accounts = [
            guarantees.HandPicked(0)
        ]  # like the digests, one for each number of rounds
        self._joined: Counter[str] = Counter()
        self._last_joined: dict[str, int] = {}
        self._most_joined, self._least_gap = 0, sys.maxsize

    def cohort(self, key: bytes, round_number: int) -> Sequence[str]:
        self.digest(round_number - 1)
        return self._follow()

    def digest(self, rounds: int) -> str:
        while len(self._digests) <= rounds:
            self._follow()
        return self._digests[rounds]

    def _follow(self) -> list[str]:
        number, given = len(self._digests), self._cohorts
        picked = given(number) if callable(given) else given[number - 1]
        cohort = self._ids.checked(
            sorted(picked) if isinstance(picked, set | frozenset) else picked
        )
        for client_id in cohort:
            if (last := self._last_joined.get(client_id)) == number:
                raise InputError(f"The cohort of round {number} has {client_id!r} more than once.")
            if last is not None:
                self._least_gap = min(self._least_gap, number - last)
            self._last_joined[client_id] = number
            self._joined[client_id] += 1
            self._most_joined = max(self._most_joined, self._joined[client_id])
        gap = self._least_gap if self._most_joined > 1 else 1
        self.accounts.append(guarantees.HandPicked(self._most_joined, separation=gap))
        chained = json.dumps([self._digests[-1], cohort]).encode()
        self._digests.append(hashlib.sha256(chained).hexdigest())
        return cohort


def remaining(cohort: Sequence[str], dropout: float, key: bytes, number: int) -> Sequence[str]:
    """Those who do not drop out. Nobody takes the place of one who does."""
    if not dropout:
        return cohort
    return randomness.each_with_chance(
        randomness.stream_for(key, "dropout", number), cohort, 1 - dropout
    )
