"""Decides whether a column with a name like `patient` or `subject` says whose each row is, and
whether one like `encounter` or `visit` numbers the rows.

Such a name does not settle it, as `patient_id` does: it may mark the cases, a topic, or the first
to fifth visit. So the clients add up what its values look like.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from covey import queries
from covey.data import ClientData, Variable
from covey.data.readers.tables.names import key, may_number_rows
from covey.data.variables import is_id, may_be_id
from covey.frame import cells
from covey.frame.tables.views import Identified, visible_ids
from covey.queries import Query, Rows, policy_of

_CODE = re.compile(r"(?!-?\d*\.\d+$)\S*\d\S*")  # like 17 or P-017, and no fraction
# Of the names of ids, those that cannot mean a row or a visit, as `id` can.
_SURELY_A_PERSON = re.compile("pat|person|subj|participant|mrn|ssn|nhs", re.IGNORECASE)
_MANY = 10  # values at one client, which are more than a category usually has
_UNIQUE = 0.9  # serial numbers have at least this many different values for each row


@dataclass(frozen=True)
class IdMarks(Query):
    name = "data.IdMarks"
    sends = "Whether a column with a name like `patient` or `visit` has values like ids"
    columns: tuple[str, ...]

    def measure(self, rows: Rows) -> tuple[dict[str, int], ...]:
        people = 0 if rows.person is None else int(rows.person.max(initial=-1)) + 1
        return tuple(_marks(rows.columns[name]) | {"people": people} for name in self.columns)


def _marks(column: cells.Column) -> dict[str, int]:
    """Of the different values. Rows would let one frequent word outweigh all ids."""
    names, positions = cells.categories(column)
    values = set(filter(None, names))
    whole = [value for value in values if value.isdecimal()]
    has_value = np.array([name != "" for name in names], bool)
    codes = set(filter(_CODE.fullmatch, values))
    return {
        "values": len(values),
        "codes": len(codes),
        "beyond_flags": bool(codes - {"0", "1", "2"}),
        "many": len(values) >= _MANY,
        "whole": len(whole),
        "beyond_digits": any(len(value) > 1 for value in whole),
        "rows": int(has_value[positions].sum()),
    }


def put_ids_away(
    clients: ClientData,
    person: str | None = None,
    declared: Sequence[str] = (),
    asked_for: Collection[str] | None = None,
) -> ClientData:
    """The clients with their ids `Identified`. The user has `declared` some columns as numbers or
    categories, whatever their values. Those that are not `asked_for` were read only as ids."""
    variables, hides_ids = clients.variables, policy_of(clients).hides_ids()
    asked_for = variables if asked_for is None else asked_for
    named = [] if person is None else [person]
    undecided = [
        name
        for name, variable in variables.items()
        if may_be_id(name, variable) or (name in asked_for and _may_be_serial(name, variable))
        if not is_id(name, variable) and cells.find_column([*named, *declared], name) is None
    ]
    found = _by_values(clients, undecided) if undecided else ()
    serial = tuple(filter(may_number_rows, found))
    by_values = tuple(name for name in found if name not in serial)
    ids = [*visible_ids(clients), *found]
    unwanted = tuple(name for name in undecided if name not in ids and name not in asked_for)
    if not (named or ids or unwanted):
        return clients
    keep = (name for name in ids if name in asked_for and not cells.find_column(named, name))
    view = Identified(person, () if hides_ids else tuple(keep), by_values, unwanted, serial)
    return view.of(clients)


def _may_be_serial(name: str, variable: Variable) -> bool:
    return may_number_rows(name) and variable.type == "number" and not variable.from_schema


def _by_values(clients: ClientData, columns: list[str]) -> tuple[str, ...]:
    answers = queries.run(IdMarks(tuple(columns)).ask(Identified().of(clients)))
    has_person = any(_SURELY_A_PERSON.search(name) for name in visible_ids(clients))
    by_name = zip(columns, answers, strict=True)
    return tuple(name for name, marks in by_name if _are_ids(name, marks, has_person))


def _are_ids(name: str, marks: dict[str, np.ndarray], has_person: bool) -> bool:
    if may_number_rows(name):
        return bool(marks["beyond_digits"] and marks["whole"] >= _UNIQUE * marks["rows"])
    are_codes = bool(marks["beyond_flags"] and 2 * marks["codes"] > marks["values"])
    if key(name) == "subject":  # words are topics
        return are_codes
    if key(name).startswith("study"):  # a few codes are studies, as are those of several people
        has_several_people = has_person and 2 * marks["values"] <= marks["people"]
        return are_codes and bool(marks["many"]) and not has_several_people
    return are_codes or bool(marks["many"])
