"""`Views`: many clients' datasets as arrays of offsets, so that no Python runs for each client."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table


@dataclass(frozen=True, eq=False)
class Views(Sequence[Dataset]):
    """Datasets of rows that are not batched: those of `table` from each start to each stop."""

    table: Table
    starts: np.ndarray
    stops: np.ndarray
    owners: Sequence[str]

    def __len__(self) -> int:
        return len(self.owners)

    def __iter__(self) -> Iterator[Dataset]:
        spans = zip(self.starts.tolist(), self.stops.tolist(), self.owners, strict=True)
        return (Dataset(self.table, start, stop, None, owner) for start, stop, owner in spans)

    def pooled(self) -> Dataset:
        """All their rows as one dataset. They are copied only if they are not side by side."""
        if np.array_equal(self.starts[1:], self.stops[:-1]):
            return Dataset(self.table, int(self.starts[0]), int(self.stops[-1]))
        sizes = self.stops - self.starts
        rows = np.arange(sizes.sum()) + np.repeat(self.stops - np.cumsum(sizes), sizes)
        return Dataset(self.table.take(rows))

    def __getitem__(self, index: Any) -> Any:
        start, stop, owner = self.starts[index], self.stops[index], self.owners[index]
        if isinstance(index, slice):
            return Views(self.table, start, stop, owner)
        return Dataset(self.table, int(start), int(stop), None, owner)
