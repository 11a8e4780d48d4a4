"""Makes clients of whatever the caller gave: a file, a table in memory, clients or real sites."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.datasets.table import Column
from covey.core.errors import InputError, InputTypeError, Refusal, option, spelling_options
from covey.core.types import STRING, TensorType
from covey.data import ClientData, read_table, with_columns
from covey.data.readers.tables.columns import arrays
from covey.data.readers.tables.columns import cells as written
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import category, key, listed
from covey.data.readers.tables.read import TableLike
from covey.data.remote import RemoteClients
from covey.data.variables import columns_of, may_be_id
from covey.frame import cells
from covey.frame.options import Columns, FileOptions
from covey.frame.tables import site_tables
from covey.queries import ID_PREFIX, View, ViewSpec

Data = TableLike | ClientData


def read_columns(
    data: Data,
    client: str | None,
    form: FileOptions,
    columns: Columns,
    needed: Sequence[str] = (),
    verbatim: Sequence[str] = (),
    codes: Codes | None = None,
    ids: bool = False,
) -> ClientData:
    """The columns `needed` are read whatever is selected, and those `verbatim` as written. With
    `ids`, so are record numbers. A model gives the `codes` for missing values that it was trained
    with."""
    ignore, text = columns.ignore or [], columns.categorical or []
    codes = codes or Codes.parse(columns.missing or [])
    _check_needed(needed, ignore, client)
    select = list(columns.select or ())
    if select:
        select += [name for name in needed if key(name) not in map(key, select)]
    if isinstance(data, ClientData):
        _refuse_options_for_files(data, client, form)
    numbers = columns.numeric or ()
    with spelling_options(text="categorical", numbers="numeric"):
        if isinstance(data, RemoteClients):
            clients: ClientData = site_tables.read(data, select, ignore, text, numbers, codes, ids)
        elif isinstance(data, ClientData):
            codes.check(column_types(data))
            return _converted(data, replace(columns, select=select), codes, ids, blank_all=True)
        else:
            clients = read_table(
                data,
                client,
                select=select or None,
                ignore=ignore,
                text=[*text, *verbatim],
                numbers=numbers,
                missing=codes,
                ids=ids,
                **vars(form),
            )
    if codes.written and text:
        return Blanked(tuple(text), tuple(codes.written)).of(clients)
    return clients


@dataclass(frozen=True)
class Blanked(View):
    """Blanks the `missing` codes in columns of `text`, which a reader leaves as they are
    written."""

    name = "data.Blanked"
    text: tuple[str, ...]
    missing: tuple[str, ...]

    def derive(self, clients: ClientData) -> ClientData:
        columns = Columns(categorical=list(self.text))
        return _converted(clients, columns, Codes(self.missing), True, blank_all=False)

    def recipe(self, earlier: list[ViewSpec]) -> list[ViewSpec]:
        return [*earlier, ("tabular.blanked", self.settings())]


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def is_remote(data: Data) -> bool:
    """Whether these are real sites. An analysis needs this only to say where it was run."""
    return isinstance(data, RemoteClients)


def require_open_questions(method: str, arguments: Mapping[str, Any]) -> None:
    """Refuses a call whose `data` are sites that answer only their plan."""
    data = arguments["data"]
    if isinstance(data, RemoteClients):
        data._link.require_open_questions(
            method, {k: v for k, v in arguments.items() if k != "data"}
        )


def column_types(clients: ClientData) -> dict[str, TensorType]:
    """The types of the columns that a query sees."""
    row = clients.element_type
    types = columns_of(row)
    if not types:
        raise InputTypeError(f"The clients' elements must be rows of named columns, not {row}.")
    return {name: leaf for name, leaf in types.items() if not name.startswith(ID_PREFIX)}


def without(column: Column, missing: Sequence[str]) -> Column:
    """The column with "" or NaN for these ways to write a missing value."""
    if isinstance(column, np.ndarray):
        blanked = written.without(pa.array(column), missing).to_numpy(zero_copy_only=False)
        return blanked.astype(np.float64) if column.dtype.kind in "iu" else blanked
    if column.type != pa.large_string():
        return column
    names, codes = cells.categories(column)
    spellings = [category(text).lower() for text in missing]
    lower = cells.as_text(name.lower() for name in names)
    return pc.if_else(written.is_missing(lower, spellings, ".")[codes], "", column)


def _check_needed(needed: Collection[str], ignore: Collection[str], client: str | None) -> None:
    clash = [name for name in needed if key(name) in map(key, ignore)]
    if clash:
        raise InputError(
            f"The column {listed(clash)} is needed. Take it out of {option('ignore')}."
        )
    if isinstance(client, str) and key(client) in map(key, needed):
        raise InputError(f"The column {client!r} holds the clients' ids, and cannot be used twice.")


def _refuse_options_for_files(clients: ClientData, client: str | None, form: FileOptions) -> None:
    given = list(form.given())
    if client is not None:
        given.insert(0, "client")
    options = " and ".join(map(option, given))
    if given and is_remote(clients):
        schema = "A schema is part of the study. " if "schema" in given else ""
        raise Refusal(
            "Each site is one client, and says itself how its file is written. "
            f"{schema}Leave out {options}."
        )
    if given:
        raise InputError(
            f"The data has been read already. Give {options} to read_table, or pass the table "
            "itself."
        )


def _converted(
    clients: ClientData, columns: Columns, codes: Codes, ids: bool, *, blank_all: bool
) -> ClientData:
    """Does to clients what these options do to a table. The ways to write a missing value count in
    all columns, or only in the categorical ones."""
    types, variables = column_types(clients), clients.variables
    if columns == Columns() and codes == Codes():
        return clients
    as_text, numbers, ignored = (
        {cells.spelled(types, name) for name in some or ()}
        for some in (columns.categorical, columns.numeric, columns.ignore)
    )
    words = sorted(name for name in numbers if types[name].dtype == STRING)
    if words:
        raise InputError(f"The column {listed(words)} holds text. Give read_table numbers=.")
    selected = {name: cells.spelled(types, name) for name in columns.select or types}
    sources = {name: source for name, source in selected.items() if source not in ignored}
    if not sources:
        raise InputError(f"There is no column to read besides those in {option('ignore')}.")
    for name, variable in variables.items():
        is_kept = name.startswith(ID_PREFIX) or (ids and may_be_id(name, variable))
        if is_kept and name not in sources.values():
            sources[name] = name

    def convert(name: str, column: Column) -> Column:
        if name not in types or types[name].shape != ():
            return column
        if name in as_text and isinstance(column, np.ndarray):
            column = arrays.as_text(pa.array(column))
        everywhere = codes.written if blank_all or name in as_text else ()
        missing = [*everywhere, *codes.only_in(name, types)]
        return without(column, missing) if missing else column

    return with_columns(
        clients,
        lambda before: {name: convert(source, before[source]) for name, source in sources.items()},
        {name: variables[source] for name, source in sources.items()},
    )
