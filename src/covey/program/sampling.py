"""Who takes part in each round of `train`, and how the accountant must see that."""

import abc
import hashlib
import json
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from covey.core.errors import InputError, InputTypeError
from covey.data.ids import ClientIds
from covey.privacy import ledger
from covey.program import draws

Cohorts = Sequence[Iterable[str]] | Callable[[int], Iterable[str]]


class Sampler(abc.ABC):
    """`settings` say what it does, and `expected_size` is None where that is not known."""

    settings: dict[str, Any]
    expected_size: float | None = None

    @abc.abstractmethod
    def cohort(self, key: bytes, round_number: int) -> Sequence[str]:
        """The clients invited to a round, counted from 1."""

    @abc.abstractmethod
    def accounted_as(self, rounds: int) -> ledger.Sampling:
        """The sampling of the first `rounds` rounds, whose cohorts have been asked for."""

    def digest(self, rounds: int) -> str | None:
        """A hash of the first cohorts, if the settings and the key do not determine them."""
        return None


class Everyone(Sampler):
    def __init__(self, ids: ClientIds) -> None:
        self._ids = ids
        self.settings = {"kind": "all clients"}
        self.expected_size = len(ids)

    def cohort(self, key: bytes, round_number: int) -> Sequence[str]:
        return self._ids

    def accounted_as(self, rounds: int) -> ledger.Sampling:
        return ledger.HandPicked(rounds)


class FixedSize(Sampler):
    def __init__(self, ids: ClientIds, size: int) -> None:
        self._ids, self._size = ids, draws.whole_number("clients_per_round", size, least=1)
        if size > len(ids):
            raise InputError(f"clients_per_round is {size}, but there are only {len(ids)} clients.")
        self.settings = {"kind": "fixed size", "clients_per_round": self._size}
        self.expected_size = self._size

    def cohort(self, key: bytes, round_number: int) -> Sequence[str]:
        stream = draws.words(key, "cohort", round_number)
        return [self._ids[i] for i in draws.choose(stream, len(self._ids), self._size)]

    def accounted_as(self, rounds: int) -> ledger.Sampling:
        return ledger.FixedSize(self._size, len(self._ids))


class Poisson(Sampler):
    def __init__(self, ids: ClientIds, rate: Any) -> None:
        if not isinstance(rate, numbers.Real) or not 0 < float(rate) <= 1:
            raise InputError(f"sampling_rate is a chance above 0 and at most 1, not {rate!r}.")
        self._ids: ClientIds = ids
        self._rate: float = float(rate)
        self.settings = {"kind": "Poisson", "sampling_rate": self._rate}
        self.expected_size = self._rate * len(ids)

    def cohort(self, key: bytes, round_number: int) -> Sequence[str]:
        stream = draws.words(key, "cohort", round_number)
        return [self._ids[i] for i in draws.each_with_chance(stream, len(self._ids), self._rate)]

    def accounted_as(self, rounds: int) -> ledger.Sampling:
        return ledger.Poisson(self._rate)


class HandPicked(Sampler):
    """Follows the user's cohorts from the first on, to know how often any client has joined."""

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
        self._accounts = [ledger.HandPicked(0)]  # like the digests, one for each number of rounds
        self._joined: Counter[str] = Counter()
        self._last_joined: dict[str, int] = {}
        self._most_joined, self._least_gap = 0, sys.maxsize
        self.settings = {"kind": "hand-picked"}

    def cohort(self, key: bytes, round_number: int) -> Sequence[str]:
        self.digest(round_number - 1)
        return self._follow()

    def accounted_as(self, rounds: int) -> ledger.Sampling:
        return self._accounts[rounds]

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
        self._accounts.append(ledger.HandPicked(self._most_joined, separation=gap))
        chained = json.dumps([self._digests[-1], cohort]).encode()
        self._digests.append(hashlib.sha256(chained).hexdigest())
        return cohort


def sampler_for(
    ids: ClientIds, rounds: int, size: int | None, rate: float | None, cohorts: Cohorts | None
) -> Sampler:
    if sum(choice is not None for choice in (size, rate, cohorts)) > 1:
        raise InputError("Give only one of clients_per_round, sampling_rate and cohorts.")
    if size is not None:
        return FixedSize(ids, size)
    if rate is not None:
        return Poisson(ids, rate)
    return Everyone(ids) if cohorts is None else HandPicked(ids, cohorts, rounds)


def remaining(cohort: Sequence[str], dropout: float, key: bytes, number: int) -> Sequence[str]:
    """Those who do not drop out. Nobody takes the place of one who does."""
    if not dropout:
        return cohort
    stream = draws.words(key, "dropout", number)
    return [cohort[i] for i in draws.each_with_chance(stream, len(cohort), 1 - dropout)]
