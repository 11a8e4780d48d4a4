"""Holds out rows to test on. All rows of a person are on one side, if ids say whose they are."""

import zlib
from dataclasses import dataclass

import numpy as np

from covey import Dataset
from covey.core.errors import InputError, warn
from covey.data import ClientData, Split, held_out, split_across_clients, with_rows_by_client
from covey.queries import ID_PREFIX, OPEN, Rows, View, policy_of
from covey.tabular.inputs.counting import Holders
from covey.tabular.inputs.preprocessing import Json


@dataclass(frozen=True)
class Holdout:
    """A `fraction` of each client's people, or unless `by_person` of its rows. Where nobody has two
    rows, these are the same."""

    fraction: float
    seed: int
    by_person: bool

    @classmethod
    def of(cls, flags: Json) -> "Holdout":
        return cls(flags["test_fraction"], flags["seed"], flags.get("by_person", False))

    def view(self, test: bool) -> View:
        return (SplitByPerson if self.by_person else Split)(self.fraction, self.seed, test)

    def units(self, rows: Dataset) -> np.ndarray:
        """For each row the number of its person, in the order in which they first appear."""
        person = Rows(rows, OPEN).person if self.by_person else None
        if person is None:
            return np.arange(len(rows))
        first_rows = np.unique(person, return_index=True)[1]
        return np.argsort(np.argsort(first_rows))[person]

    def is_test(self, client_id: str, rows: Dataset) -> np.ndarray:
        units = self.units(rows)
        return held_out(client_id, units.max(initial=-1) + 1, self.fraction, self.seed)[units]


@dataclass(frozen=True)
class SplitByPerson(View):
    """Like `data.Split`, of people."""

    name = "data.split_by_person"
    fraction: float
    seed: int
    test: bool

    def derive(self, clients: ClientData) -> ClientData:
        holdout = Holdout(self.fraction, self.seed, by_person=True)
        return with_rows_by_client(clients, lambda *client: holdout.is_test(*client) == self.test)


@dataclass(frozen=True)
class Untrained(View):
    """The held-out rows of the clients that were `trained`, and all rows of the others."""

    holdout: Holdout
    trained: frozenset[str]

    def settings(self) -> Json:
        return super().settings() | {"trained": sorted(self.trained)}

    def derive(self, clients: ClientData) -> ClientData:
        def chosen(client_id: str, rows: Dataset) -> np.ndarray:
            if client_id in self.trained:
                return self.holdout.is_test(client_id, rows)
            return np.ones(len(rows), bool)

        return with_rows_by_client(clients, chosen) if self.trained else clients


def has_ids(clients: ClientData) -> bool:
    return any(name.startswith(ID_PREFIX) for name in clients.variables)


async def split(
    clients: ClientData, holdout: Holdout, hides_clients: bool
) -> tuple[ClientData, ClientData | None]:
    """The rows to train on, and those to test on."""
    if not holdout.fraction:
        return clients, None
    if policy_of(clients).is_open:
        if hides_clients:
            return _each_alone(clients, holdout, False), _each_alone(clients, holdout, True)
        holders = await Holders().ask(clients)
        is_single = holders["rows"] <= len(clients) or holdout.by_person
        if is_single and not holders["with_several_people"]:
            unit = "person" if holders["rows"] > len(clients) else "row"
            if len(clients) == 1:
                raise InputError(
                    f"The table has one {unit}, which is too few to train and to test on."
                )
            warn(f"Every client has one {unit}, so whole clients are held out.")
            return split_across_clients(clients, holdout.fraction, seed=holdout.seed)
    return holdout.view(test=False).of(clients), holdout.view(test=True).of(clients)


def _each_alone(clients: ClientData, holdout: Holdout, test: bool) -> ClientData:
    """No client's split depends on another's. One with a single person is held out by its id."""

    def chosen(client_id: str, rows: Dataset) -> np.ndarray:
        if holdout.units(rows).any():
            return holdout.is_test(client_id, rows) == test
        draw = np.random.default_rng([holdout.seed, zlib.crc32(ascii(client_id).encode())]).random()
        return np.full(len(rows), (draw < holdout.fraction) == test)

    return with_rows_by_client(clients, chosen)
