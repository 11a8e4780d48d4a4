"""Makes clients of whatever the caller gave: a file, a table in memory, or clients."""

import os
from collections.abc import Collection
from typing import Any

from covey.core.errors import InputError, InputTypeError
from covey.core.types import TensorType
from covey.data import ClientData
from covey.data.readers.tables.codebook import Codebook, Definition
from covey.data.readers.tables.names import key, listed
from covey.data.readers.tables.read import TableLike
from covey.data.remote import RemoteClients, columns_of
from covey.frame.options import Columns
from covey.frame.reading import read_columns

Data = TableLike | ClientData


read = read_columns


def schema_of(clients: ClientData) -> dict[str, Any] | None:
    """The content of the schema that the clients were read with, or that their study has."""
    if isinstance(clients, RemoteClients):
        return clients._link.rules.schema
    return clients._read_with.get("schema")


def variables(clients: ClientData) -> dict[str, Definition]:
    """What the schema says of each column, if there is one. Give it what `read` returns."""
    agreed = Codebook.of(schema).variables if (schema := schema_of(clients)) else {}
    by_key = {key(name): variable for name, variable in agreed.items()}
    return {n: by_key[key(n)] for n in column_types(clients) if key(n) in by_key} if agreed else {}


def levels(clients: ClientData) -> dict[str, list[str]]:
    """The levels of each column that the schema has as a category, in their order."""
    return {name: list(v.levels) for name, v in variables(clients).items() if v.levels}


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def by_client_allowed(clients: ClientData) -> bool:
    return not isinstance(clients, RemoteClients) or clients._link.rules.by_site


def fewest_rows(clients: ClientData) -> int:
    """So many rows must lie behind whatever is shown."""
    return clients._link.rules.min_rows if isinstance(clients, RemoteClients) else 0


def withheld(clients: ClientData, by_client: bool = True) -> dict[str, str]:
    """For a result from sites, its entry that says what it lacks."""
    if not isinstance(clients, RemoteClients):
        return {}
    if by_client and not by_client_allowed(clients):
        lacks = "Results by site, which the study does not allow, and whatever"
    else:
        lacks = "Whatever"
    least = clients._link.rules.min_rows
    return {"withheld": f"{lacks} rests on fewer than {least} rows, or on too few for its site."}


def asked_for(clients: ClientData, columns: Columns) -> set[str]:
    """The columns that the user named, and so does not want left out."""
    named = [*(columns.select or ()), *(columns.numeric or ()), *(columns.categorical or ())]
    keys = set(map(key, named))
    return {name for name in column_types(clients) if key(name) in keys}


def spelled(names: Collection[str], name: str) -> str:
    """The one of these columns that `name` means."""
    if not isinstance(name, str):
        raise InputTypeError(f"Expected the name of a column, but got a {type(name).__name__}.")
    if matches := [name] if name in names else [n for n in names if key(n) == key(name)]:
        return matches[0]
    raise InputError(f"The table has no column {name!r}. Its columns are {listed(names)}.")


def column_types(clients: ClientData) -> dict[str, TensorType]:
    row = clients.element_type
    if not (types := columns_of(row)):
        raise InputTypeError(f"The clients' elements must be rows of named columns, not {row}.")
    return types
