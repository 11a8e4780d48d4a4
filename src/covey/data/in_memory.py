"""Clients whose data is in memory: one table, of which each client's dataset is a view."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from covey.core.dataset import Dataset
from covey.core.errors import add_context
from covey.core.table import Table, concatenate
from covey.core.types import Type
from covey.core.values import to_dataset
from covey.data import digest
from covey.data.client_data import ClientData
from covey.data.ids import ClientIds
from covey.data.structure import conformed


class InMemory(ClientData):
    """`table` holds the clients' rows one client after another, and `sizes` their numbers."""

    def __init__(self, client_ids: Iterable[str], table: Table, sizes: Iterable[int]) -> None:
        super().__init__(client_ids)
        self._table = Table(table.columns, table.row_type, shared=True)
        self._starts = list(itertools.accumulate(map(int, sizes), initial=0))

    @staticmethod
    def of_rows(
        client_ids: Iterable[str], table: Table, rows: np.ndarray, sizes: Iterable[int]
    ) -> InMemory:
        """Deals out copies of the given rows of `table`."""
        # concatenate() aligns the copy, so that the runtime can use it in place.
        columns = (
            concatenate([column.take(rows, axis=0)])
            if isinstance(column, np.ndarray)
            else column.take(rows)
            for column in table.columns
        )
        return InMemory(client_ids, Table(columns, table.row_type), sizes)

    @property
    def element_type(self) -> Type:
        return self._table.row_type

    def pooled(self) -> Dataset:
        return Dataset(self._table)

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        table, starts, positions = self._table, self._starts, self._ids.positions
        for client_id in client_ids:
            position = positions[client_id]
            yield Dataset(table, starts[position], starts[position + 1], None, client_id)

    def _sizes(self, client_ids: Sequence[str]) -> Sequence[int]:
        starts, positions = self._starts, map(self._ids.positions.__getitem__, client_ids)
        return [starts[position + 1] - starts[position] for position in positions]

    @functools.cached_property
    def _digest(self) -> str:
        return digest.of_json([self._starts, digest.of_dataset(self.pooled())])


class FromTensorSlicesClientData(InMemory):
    """Clients from a mapping of ids to columns, as `Dataset.from_tensor_slices` takes them.

    A client's value may also be a `Dataset` or a `tf.data.Dataset` of rows. The data is copied.

    >>> clients = FromTensorSlicesClientData({"b": {"x": [1.0, 2.0]}, "a": {"x": [3.0]}})
    >>> clients.client_ids, str(clients.element_type), len(clients.dataset("b"))
    (['b', 'a'], '<x=float32>', 2)
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        if not isinstance(data, Mapping):
            raise TypeError(
                f"Expected a dict from client ids to their data, but got a {type(data).__name__}."
            )
        ids = ClientIds(data)
        datasets = list(map(_rows_of, ids, data.values()))
        model = next((index for index, dataset in enumerate(datasets) if len(dataset)), 0)
        row_type = datasets[model].element_type
        cure = "Give every client the same fields, dtypes and shapes."
        parts = []
        for client_id, dataset in zip(ids, datasets, strict=True):
            if dataset.element_type is not row_type:
                dataset = conformed(dataset, client_id, row_type, ids[model], cure)
            parts.append((dataset._table, dataset._start, dataset._stop))
        super().__init__(ids, Table.concatenate(parts), (stop - start for _, start, stop in parts))


def _rows_of(client_id: str, value: Any) -> Dataset:
    if value is None or (isinstance(value, list | tuple | Mapping) and not value):
        raise ValueError(f"The client {client_id!r} has no data. Give it some, or leave it out.")
    try:
        if not isinstance(value, Dataset) and not hasattr(value, "element_spec"):
            return Dataset(Table.from_slices(value, copy=False))
        if (dataset := to_dataset(value))._cuts is None:
            return dataset
        raise ValueError(
            f"The elements {dataset.element_type} are batches. Pass rows and batch them with "
            "preprocess(), or use ClientData.from_function."
        )
    except (TypeError, ValueError) as error:
        add_context(error, f"  in the data of client {client_id!r}")
        raise
