"""`read_table`, from the flags."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from covey.cli.options import Columns, Format
from covey.cli.tabular import values
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table
from covey.core.errors import InputError
from covey.core.types import StructType
from covey.data import ClientData, read_table
from covey.data.readers.tables.names import key, listed


def read(
    path: Path,
    client: str | None,
    form: Format,
    columns: Columns,
    needed: Sequence[str] = (),
    verbatim: Sequence[str] = (),
) -> ClientData:
    """The columns `needed` are read whatever is selected, and those `verbatim` as written."""
    if clash := set(map(key, needed)) & set(map(key, columns.ignore or ())):
        named = [name for name in needed if key(name) in clash]
        raise InputError(f"The column {listed(named)} is needed. Take it out of --ignore.")
    if client is not None and key(client) in map(key, needed):
        raise InputError(f"The column {client!r} holds the clients' ids, and cannot be used twice.")
    select = list(columns.select or ())
    select += [name for name in needed if select and key(name) not in map(key, select)]
    clients = read_table(
        path,
        client,
        select=select or None,
        ignore=columns.ignore or (),
        text=[*(columns.categorical or ()), *verbatim],
        numbers=columns.numeric or (),
        missing=columns.missing or (),
        columns=form.columns or None,
        encoding=form.encoding,
        decimal=form.decimal.value if form.decimal else None,
    )
    if not (columns.missing and columns.categorical):
        return clients
    # `read_table` leaves the columns that it was told are text exactly as they are written.
    text = {_find(clients, name) for name in columns.categorical}

    def blanked(rows: Dataset) -> Dataset:
        cells = rows.columns()
        cells |= {n: values.without(cells[n], columns.missing or ()) for n in cells if n in text}
        return Dataset(Table(cells.values(), rows.element_type))

    return clients.preprocess(blanked)


def asked_for(clients: ClientData, columns: Columns) -> set[str]:
    """The columns that the user named, and so does not want left out."""
    named = [*(columns.select or ()), *(columns.numeric or ()), *(columns.categorical or ())]
    return {found for name in named if (found := _find(clients, name))}


def spelled(clients: ClientData, names: Iterable[str]) -> list[str]:
    """The columns as the clients' rows name them."""
    found = []
    for name in names:
        if (spelling := _find(clients, name)) is None:
            raise InputError(
                f"The table has no column {name!r}. "
                f"Its columns are {listed(column_names(clients))}."
            )
        found.append(spelling)
    return found


def _find(clients: ClientData, name: str) -> str | None:
    names = column_names(clients)
    return name if name in names else next((n for n in names if key(n) == key(name)), None)


def column_names(clients: ClientData) -> list[str]:
    row = clients.element_type
    assert isinstance(row, StructType)
    return list(map(str, row.names))
