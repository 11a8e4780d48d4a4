"""A client's data as `fit` and `evaluate` get it."""

import operator
from typing import Any

import numpy as np

from covey.core.datasets import from_pytorch
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.lazy import LazyDataset
from covey.core.representation.containers import split


class IndexedRows(Dataset):
    """Rows that PyTorch's `DataLoader` can read."""

    __slots__ = ()

    def __getitem__(self, index: int) -> Any:
        start = range(self._start, self._stop)[operator.index(index)]
        rows = (column[0] for column in self._table.read(start, start + 1))
        return self._element(x.copy() if isinstance(x, np.ndarray) else x for x in rows)


def for_own_code(data: Any) -> Any:
    """A partition of PyTorch's dataset is one again. The caller seeds what is read from it."""
    if isinstance(data, from_pytorch.Rows):
        return data.source
    if isinstance(data, from_pytorch.Batches):
        return data.loader
    if isinstance(data, LazyDataset):
        return data.unseeded()
    if type(data) is Dataset and data.batch_size is None:
        return IndexedRows(data._table, data._start, data._stop, None, data._owner)
    return data


def generators_of(data: Any) -> list[Any]:
    """Those of PyTorch's loaders and datasets, which may come several in a tuple or a dict."""
    parts = split(data)
    sources = list(filter(from_pytorch.is_pytorch_data, [data] if parts is None else parts[1]))
    return from_pytorch.generators_of(sources) if sources else []
