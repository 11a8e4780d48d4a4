"""`Cohort`: the datasets of one round's clients, each loaded only when a worker reaches it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.views import Views


class Lasting:
    """A marker base class for large, immutable objects. Ray sends them to each worker only once."""


class Source(Protocol):
    """Where a cohort's data comes from. Several threads may use it at once."""

    def _load(self, client_ids: Sequence[str]) -> Iterable[Dataset]:
        """Yields these clients' datasets in order, holding few of them at a time."""

    def _sizes(self, client_ids: Sequence[str]) -> Sequence[int] | None:
        """Each client's number of rows if the data is in memory, else None.

        Sizes only steer scheduling. Data without them is fetched ahead on another thread.
        """

    def _views(self, client_ids: Sequence[str]) -> Views | None:
        """The same datasets as `_load` gives, if they are all rows of one table in memory."""


class Cohort(Sequence[Dataset]):
    """A lazy list of clients' datasets. Pass it wherever `{T*}@CLIENTS` is expected."""

    def __init__(self, source: Source, client_ids: Sequence[str]) -> None:
        self.source = source
        self.client_ids = client_ids

    @property
    def runtime(self) -> Any:
        """If the rows stay at real sites, what handles a call of a computation on them."""
        return getattr(self.source, "_link", None)

    def __len__(self) -> int:
        return len(self.client_ids)

    def __iter__(self) -> Iterator[Dataset]:
        loaded = self.source._load(self.client_ids)
        for client_id, dataset in zip(self.client_ids, loaded, strict=True):
            yield dataset if dataset._owner == client_id else dataset._owned_by(client_id)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Cohort(self.source, self.client_ids[index])
        return next(iter(Cohort(self.source, [self.client_ids[index]])))

    def __repr__(self) -> str:
        return f"Cohort({len(self)} clients)"
