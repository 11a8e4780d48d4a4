"""The views that make a cohort of a table: its ids put away, derived columns, and conditions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.core.errors import InputError, option
from covey.data import ClientData, Variable, with_columns, with_rows
from covey.data.variables import is_id
from covey.frame import cells
from covey.frame.formulas.expressions import Expression
from covey.queries import ID_PREFIX, PERSON_PREFIX, View, ViewSpec, policy_of

_HIDDEN = re.compile(f"^({re.escape(PERSON_PREFIX)}|{re.escape(ID_PREFIX)})")


def variables_of(clients: ClientData) -> dict[str, Variable]:
    """What an expression can name. An id that has been put away is there too, to be refused."""
    variables: dict[str, Variable] = {}
    for name, variable in clients.variables.items():
        if name.startswith(ID_PREFIX):
            variables.setdefault(_HIDDEN.sub("", name), replace(variable, type="id"))
        elif is_id(name, variable) and policy_of(clients).hides_ids():
            variables[name] = replace(variable, type="id")
        else:
            variables[name] = variable
    return variables


def person_of(clients: ClientData) -> str | None:
    """The column that was named as `person`."""
    named = (name for name in clients.variables if name.startswith(PERSON_PREFIX))
    return next((name.removeprefix(PERSON_PREFIX) for name in named), None)


def visible_ids(clients: ClientData) -> list[str]:
    """The columns of record numbers that a query could read."""
    variables = clients.variables.items()
    return [n for n, variable in variables if is_id(n, variable) and not n.startswith(ID_PREFIX)]


@dataclass(frozen=True)
class Identified(View):
    """Puts the ids away, where they serve only to count people. `person` is one more, which
    outranks the others. Those to `keep` also stay as columns, unless the policy hides ids. Of the
    columns whose names do not settle it, some are ids `by_values`, and some `unwanted` were read
    only to find that out. Those with `serial` numbers of the rows say nothing of people, so only
    their names are put away."""

    name = "data.Identified"
    person: str | None = None
    keep: tuple[str, ...] = ()
    by_values: tuple[str, ...] = ()
    unwanted: tuple[str, ...] = ()
    serial: tuple[str, ...] = ()

    def derive(self, clients: ClientData) -> ClientData:
        ids = [*visible_ids(clients), *self.by_values, *self.serial]
        hidden = {name: ID_PREFIX + name for name in ids}
        if self.person is not None:
            by_name = {_HIDDEN.sub("", name): name for name in clients.variables}
            person = cells.spelled(by_name, self.person)
            hidden[by_name[person]] = PERSON_PREFIX + person
        keep = () if policy_of(clients).hides_ids() else self.keep

        gone = {*self.unwanted, *hidden}.difference(keep)

        def change(columns: dict[str, Any]) -> dict[str, Any]:
            kept = {name: columns[name] for name in columns if name not in gone}
            blank = {name: np.full(len(columns[name]), np.nan) for name in self.serial}
            put_away = columns | blank
            return kept | {new_name: put_away[name] for name, new_name in hidden.items()}

        if not hidden and not gone:
            return clients
        variables = {new_name: clients.variables[name] for name, new_name in hidden.items()}
        return with_columns(clients, change, variables)

    def recipe(self, earlier: list[ViewSpec]) -> list[ViewSpec]:
        """By itself it changes no row."""
        return earlier if self.person is None else super().recipe(earlier)


@dataclass(frozen=True)
class Derived(View):
    """One more `column`, computed by an `expression`."""

    name = "data.Derived"
    column: str
    expression: str
    description: str = ""
    unit: str = ""

    def derive(self, clients: ClientData) -> ClientData:
        variables = variables_of(clients)
        if cells.find_column(variables, self.column) is not None:
            raise InputError(f"There is a variable {self.column!r} already. Choose another name.")
        expression = Expression.of(self.expression, variables)
        kind = expression.kind(variables)
        if kind not in ("number", "boolean"):
            raise InputError(
                f"{self.expression!r} gives {'a date' if kind == 'date' else 'text'}. A derived "
                "variable is a number or a condition."
            )
        variable = Variable(kind, description=self.description, unit=self.unit, from_schema=True)

        def change(columns: dict[str, Any]) -> dict[str, Any]:
            return columns | {self.column: cells.numbers(expression.numbers(columns))}

        return with_columns(clients, change, {self.column: variable})


@dataclass(frozen=True)
class Where(View):
    """The rows for which all `conditions` are true."""

    name = "data.Where"
    conditions: tuple[str, ...]

    def expressions(self, clients: ClientData) -> list[Expression]:
        variables = variables_of(clients)
        expressions = [Expression.of(text, variables) for text in self.conditions]
        for expression in expressions:
            if expression.kind(variables) != "boolean":
                raise InputError(
                    f"{expression.label!r} in {option('where')} is no condition. Write one like "
                    "'age >= 18', \"sex == 'f'\", 'stage in [1, 2]' or 'bmi is not missing'."
                )
        return expressions

    def derive(self, clients: ClientData) -> ClientData:
        expressions = self.expressions(clients)

        def chosen(columns: Mapping[str, Any]) -> np.ndarray:
            return np.all([expression.numbers(columns) == 1 for expression in expressions], axis=0)

        return with_rows(clients, chosen)
