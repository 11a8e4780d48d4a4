"""Clients with other columns or fewer rows, by a function of whole columns that treats each row by
itself. So clients in memory need one call for all of them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Column, Table
from covey.core.types import STRING, StructType, TensorType, Type
from covey.data import digest
from covey.data.client_data import ClientData
from covey.data.in_memory import InMemory
from covey.data.variables import Variable, columns_of

Columns = dict[str, Column]


def with_columns(
    clients: ClientData,
    change: Callable[[Columns], Columns],
    variables: Mapping[str, Variable] | None = None,
) -> ClientData:
    """`change` gives the new columns. `variables` says what those mean that the clients lack."""
    types = columns_of(clients.element_type)

    def changed(rows: Dataset) -> Dataset:
        before = rows.columns()
        columns = change(before)
        leaves = {
            name: types[name] if column is before.get(name) else _type_of(column)
            for name, column in columns.items()
        }
        return Dataset(Table(columns.values(), StructType(leaves)))

    if isinstance(clients, InMemory):
        sizes = np.diff(clients._bounds)
        result: ClientData = InMemory(clients._ids, changed(clients.pooled())._table, sizes)
    else:
        result = _Changed(clients, changed)
    result._inherit(clients)._variables = {**clients._variables, **(variables or {})}
    return result


def with_rows(clients: ClientData, chosen: Callable[[Columns], np.ndarray]) -> ClientData:
    """`chosen` gives a mask of the rows to keep."""

    def changed(rows: Dataset) -> Dataset:
        mask = chosen(rows.columns())
        return rows if mask.all() else rows._select(np.flatnonzero(mask))

    if not isinstance(clients, InMemory):
        return _Changed(clients, changed)._inherit(clients)
    return _kept(clients, chosen(clients.pooled().columns()))


def with_rows_by_client(
    clients: ClientData, chosen: Callable[[str, Dataset], np.ndarray]
) -> ClientData:
    """Like `with_rows`, for a mask that depends on a client's id, or on its other rows."""

    def changed(rows: Dataset) -> Dataset:
        return rows._select(np.flatnonzero(chosen(str(rows._owner), rows))) if len(rows) else rows

    if not isinstance(clients, InMemory):
        return _Changed(clients, changed)._inherit(clients)
    masks = map(chosen, clients.client_ids, clients.datasets())
    return _kept(clients, np.concatenate(list(masks)))


def _kept(clients: InMemory, mask: np.ndarray) -> ClientData:
    if mask.all():
        return clients
    kept = np.flatnonzero(mask)
    sizes = np.diff(np.searchsorted(kept, clients._bounds))
    return InMemory.of_rows(clients._ids, clients._table, kept, sizes)._inherit(clients)


def _type_of(column: Column) -> TensorType:
    if isinstance(column, np.ndarray):
        return TensorType(column.dtype, column.shape[1:])
    return TensorType(STRING)


class _Changed(ClientData):
    def __init__(self, source: ClientData, change: Callable[[Dataset], Dataset]) -> None:
        super().__init__(source._ids)
        self._source, self._change = source, change

    @functools.cached_property
    def element_type(self) -> Type:  # type: ignore[override]
        return self._change(Dataset.from_elements([], self._source.element_type)).element_type

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        for client_id, rows in zip(client_ids, self._source._load(client_ids), strict=True):
            yield self._change(rows)._owned_by(client_id)

    @functools.cached_property
    def _digest(self) -> str:
        return digest.of_json([self._source._digest, digest.of_dataset(self._sample())])
