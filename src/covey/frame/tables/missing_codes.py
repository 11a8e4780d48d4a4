"""Refuses a code for a missing value that only a few people have.

With and without such a code, two results would differ by just those people. So the table is also
read without each code, to count whose cells it blanks. If it cannot be read that way, as with a
word among numbers, there is no second result to compare.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from covey.core.errors import InputError, option
from covey.data import ClientData
from covey.data.readers.tables.missing import Codes
from covey.data.remote import RemoteClients
from covey.data.variables import columns_of
from covey.frame import cells
from covey.frame.tables.reading import Blanked
from covey.frame.tables.site_tables import OwnTable, Tallied, renamed
from covey.frame.tables.views import Identified
from covey.queries import Policy, Rows

Reader = Callable[[Codes], ClientData]


@dataclass(frozen=True)
class CodeMatches(Tallied):
    """For each of the `codes` and the `columns`, the people whose cells it blanks."""

    name = "data.CodeMatches"
    codes: list[str]
    columns: list[str]
    person: str | None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.codes), len(self.columns)

    def counts(self, table: OwnTable) -> np.ndarray:
        def read(codes: Codes) -> ClientData:
            again = table.again(missing=(codes.written, codes.own))
            text = [name for name in table.view.text if cells.find_column(again.variables, name)]
            return Blanked(tuple(text), tuple(codes.written)).derive(again)

        codes = Codes(*table.view.missing)
        return self.matches(read(codes), read, codes)

    def matches(self, clients: ClientData, read: Reader, codes: Codes) -> np.ndarray:
        """For `clients` that were read with all the `codes`."""
        person = self.person and cells.find_column(clients.variables, self.person)
        blanked = Identified(person, tuple(clients.variables)).derive(clients)
        types = renamed(columns_of(clients.element_type), self.columns)
        people = np.zeros(self.shape, np.int64)
        for code, by_column in zip(self.codes, people, strict=True):
            try:
                without = read(_without(codes, code))
            except InputError:
                continue
            datasets = blanked.datasets(), without.datasets(blanked.client_ids)
            for after, before in zip(*datasets, strict=True):
                rows = Rows(after, Policy())
                now, then = (renamed(c, self.columns) for c in (rows.columns, before.columns()))
                for position, name in enumerate(self.columns):
                    if name in now and types[name].shape == ():
                        changed = cells.is_known(then[name]) & ~cells.is_known(now[name])
                        by_column[position] += rows.count_where(changed).people
        return people


def check(
    clients: ClientData, policy: Policy, read: Reader, codes: Codes, person: str | None
) -> None:
    """For `clients` that `read` has given with these `codes`."""
    every = [*codes.written, *(code for some in codes.own.values() for code in some)]
    values = list(dict.fromkeys(map(_value_of, every)))
    if policy.min_rows < 2 or not values:
        return
    view = CodeMatches(values, list(columns_of(clients.element_type)), person)
    if isinstance(clients, RemoteClients):
        people = view.total(clients._changed(_steps=clients._steps[:1]))
    else:
        with warnings.catch_warnings(action="ignore"):  # the first reading has given them
            people = view.matches(clients, read, codes)
    for value, by_column in zip(values, people, strict=True):
        cure = "Leave it out, or give it as `missing` in the study's schema."
        policy.require_unnoticed(by_column, f"{value!r} in {option('missing')}", cure)


def _value_of(code: str) -> str:
    """The same for codes that match the same cells, whatever their columns."""
    text = cells.level_name(code.rpartition("=")[2]).casefold()
    try:
        return cells.level_name(float(text.replace(",", ".")) + 0.0)
    except ValueError:
        return text


def _without(codes: Codes, value: str) -> Codes:
    def others(some: Sequence[str]) -> list[str]:
        return [code for code in some if _value_of(code) != value]

    return Codes(others(codes.written), {name: others(some) for name, some in codes.own.items()})
