"""Clients whose data is in memory: one table, of which each client's dataset is a view."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from covey.core.datasets import from_pytorch
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Column, Table, aligned
from covey.core.datasets.views import Views
from covey.core.errors import InputError, InputTypeError, add_context
from covey.core.representation.values import to_dataset
from covey.core.types import Type
from covey.data import digest
from covey.data.client_data import ClientData, require_type
from covey.data.ids import ClientIds


class InMemory(ClientData):
    """`table` holds the clients' rows one client after another, and `sizes` their numbers."""

    def __init__(self, client_ids: Iterable[str], table: Table, sizes: Iterable[int]) -> None:
        super().__init__(client_ids)
        self._table = Table(table.columns, table.row_type, shared=True, multiplied=table.multiplied)
        self._starts = list(itertools.accumulate(map(int, sizes), initial=0))

    @staticmethod
    def of_rows(
        client_ids: Iterable[str], table: Table, rows: np.ndarray, sizes: Iterable[int]
    ) -> InMemory:
        """Clients that hold copies of these rows of `table`, so many each as `sizes` says."""
        columns = (_taken(column, rows) for column in table.columns)
        return InMemory(
            client_ids, Table(columns, table.row_type, multiplied=table.multiplied), sizes
        )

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

    def _views(self, client_ids: Sequence[str]) -> Views:
        if client_ids is self._ids:
            return Views(self._table, self._bounds[:-1], self._bounds[1:], client_ids)
        positions = np.fromiter(map(self._ids.positions.__getitem__, client_ids), np.intp)
        return Views(self._table, self._bounds[positions], self._bounds[positions + 1], client_ids)

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        return np.array(self._starts)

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
            raise InputTypeError(
                f"Expected a dict from client ids to their data, but got a {type(data).__name__}."
            )
        ids = ClientIds(data)
        datasets = list(map(_client_rows, ids, data.values()))
        model = next((index for index, dataset in enumerate(datasets) if len(dataset)), 0)
        row_type = datasets[model].element_type
        cure = "Give every client the same fields, dtypes and shapes."
        parts = []
        for client_id, dataset in zip(ids, datasets, strict=True):
            table = dataset._table
            if table.row_type is not row_type:
                require_type(dataset, client_id, row_type, ids[model], cure)
                table = table.converted(row_type) if len(dataset) else Table.empty(row_type)
            parts.append((table, dataset._start, dataset._stop))
        super().__init__(ids, Table.concatenate(parts), map(len, datasets))


def rows_of(value: Any) -> Dataset:
    """`value` as a dataset of rows, whether it is one or is columns. Nothing is copied."""
    is_dataset = isinstance(value, Dataset) or from_pytorch.is_pytorch_data(value)
    if not is_dataset and not hasattr(value, "element_spec"):
        return Dataset(Table.from_slices(value, copy=False))
    if (dataset := to_dataset(value)).batch_size is not None:
        raise InputError(
            f"The elements {dataset.element_type} are batches. Pass rows, and batch them "
            "afterwards with preprocess()."
        )
    return dataset


def _client_rows(client_id: str, value: Any) -> Dataset:
    if value is None or (isinstance(value, list | tuple | Mapping) and not value):
        raise InputError(f"The client {client_id!r} has no data. Give it some, or leave it out.")
    try:
        if (rows := rows_of(value)).is_lazy:
            raise InputError(
                "A copy of a PyTorch Dataset would keep one draw of its augmentation for good. "
                "Use ClientData.from_function, which reads it anew for each pass."
            )
        return rows
    except (TypeError, ValueError) as error:
        add_context(error, f"  in the data of client {client_id!r}")
        raise


def _taken(column: Column, rows: np.ndarray) -> Column:
    if not isinstance(column, np.ndarray) or column.dtype == object:
        return column[rows] if isinstance(column, np.ndarray) else column.take(rows)
    out = aligned((len(rows), *column.shape[1:]), column.dtype)  # the runtime uses it in place
    return column.take(rows, axis=0, out=out, mode="clip")
