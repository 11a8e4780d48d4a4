"""Makes clients of whatever the caller gave: a file, a table in memory, or clients."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Column, Table
from covey.core.errors import InputError, InputTypeError, Refusal, option, spelling_options
from covey.core.types import STRING, StructType, TensorType
from covey.data import ClientData, read_table, site_tables
from covey.data.built_ins import view
from covey.data.readers.tables.codebook import Codebook, Definition
from covey.data.readers.tables.columns import arrays
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import key, listed
from covey.data.readers.tables.read import TableLike
from covey.data.remote import RemoteClients, columns_of
from covey.tabular import values
from covey.tabular.options import Columns, Format

Data = TableLike | ClientData


def read(
    data: Data,
    client: str | None,
    form: Format,
    columns: Columns,
    needed: Sequence[str] = (),
    verbatim: Sequence[str] = (),
    codes: Codes | None = None,
) -> ClientData:
    """The columns `needed` are read whatever is selected, and those `verbatim` as written.

    A model gives the `codes` for missing values that it was trained with.
    """
    ignore, text = columns.ignore or [], columns.categorical or []
    codes = codes or Codes.parse(columns.missing or [])
    if clash := [name for name in needed if key(name) in map(key, ignore)]:
        raise InputError(
            f"The column {listed(clash)} is needed. Take it out of {option('ignore')}."
        )
    if isinstance(client, str) and key(client) in map(key, needed):
        raise InputError(f"The column {client!r} holds the clients' ids, and cannot be used twice.")
    select = list(columns.select or ())
    select += [name for name in needed if select and key(name) not in map(key, select)]
    if isinstance(data, ClientData) and (client is not None or form != Format()):
        given = ["client"] * (client is not None)
        given += [name for name, value in vars(form).items() if value != getattr(Format, name)]
        options = " and ".join(map(option, given))
        if isinstance(data, RemoteClients):
            raise Refusal(
                "Each site is one client, and says itself how its file is written. "
                f"{'A schema is part of the study. ' * ('schema' in given)}Leave out {options}."
            )
        raise InputError(
            f"The data has been read already. Give {options} to read_table, or pass the table "
            "itself."
        )
    numbers = columns.numeric or ()
    with spelling_options(text="categorical", numbers="numeric"):
        if isinstance(data, RemoteClients):
            clients: ClientData = site_tables.read(data, select, ignore, text, numbers, codes)
        elif not isinstance(data, ClientData):
            clients = read_table(
                data,
                client,
                select=select or None,
                ignore=ignore,
                text=[*text, *verbatim],
                numbers=numbers,
                missing=codes,
                **vars(form),
            )
        else:
            codes.check(column_types(data))
            return _converted(data, replace(columns, select=select), codes, blank_all=True)
    if codes.written and text:
        clients = _blanked(clients, text=text, missing=codes.written)
    return clients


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


@view("tabular.blanked")
def _blanked(clients: ClientData, *, text: list[str], missing: Sequence[str]) -> ClientData:
    """`read_table` leaves the columns that it was told are text exactly as they are written."""
    return _converted(clients, Columns(categorical=text), Codes(missing), blank_all=False)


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


def _converted(
    clients: ClientData, columns: Columns, codes: Codes, *, blank_all: bool
) -> ClientData:
    """Does to clients what these options do to a table.

    The ways to write a missing value count in all columns, or only in the categorical ones.
    """
    types = column_types(clients)
    if columns == Columns() and codes == Codes():
        return clients
    as_text, numbers, ignored = (
        {spelled(types, name) for name in some or ()}
        for some in (columns.categorical, columns.numeric, columns.ignore)
    )
    if words := sorted(name for name in numbers if types[name].dtype == STRING):
        raise InputError(f"The column {listed(words)} holds text. Give read_table numbers=.")
    sources = {name: spelled(types, name) for name in columns.select or types}
    if not (names := {name: at for name, at in sources.items() if at not in ignored}):
        raise InputError(f"There is no column to read besides those in {option('ignore')}.")

    def convert(name: str, column: Column) -> tuple[Column, TensorType]:
        if types[name].shape != ():
            return column, types[name]
        if name in as_text and isinstance(column, np.ndarray):
            column = arrays.as_text(pa.array(column))
        everywhere = codes.written if blank_all or name in as_text else ()
        if missing := [*everywhere, *codes.only_in(name, types)]:
            column = values.without(column, missing)
        return column, TensorType(column.dtype if isinstance(column, np.ndarray) else STRING)

    def of_client(rows: Dataset) -> Dataset:
        found = rows.columns()
        columns, leaves = zip(*(convert(at, found[at]) for at in names.values()), strict=True)
        return Dataset(Table(columns, StructType(dict(zip(names, leaves, strict=True)))))

    converted, known = clients.preprocess(of_client)._inherit(clients), clients.variables
    converted._variables = {name: known[at] for name, at in names.items()}
    return converted
