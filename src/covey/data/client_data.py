"""A population of clients, each with a dataset."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from covey.core.datasets import elements
from covey.core.datasets.cohort import Cohort, Lasting
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table
from covey.core.errors import InputTypeError, add_context
from covey.core.types import SequenceType, Type
from covey.core.values import to_dataset
from covey.data import digest, tf_bridge
from covey.data.ids import ClientIds
from covey.data.structure import require_type


class ClientData(Lasting, abc.ABC):
    """Clients' datasets by id. All have one element type, and are read only when needed.

    >>> clients = ClientData.from_function(["a", "b"], lambda client_id: [client_id] * 2)
    >>> list(clients.dataset("b")), str(clients.element_type)
    (['b', 'b'], 'str')
    """

    _read_with: Mapping[str, Any] = MappingProxyType({})  # options of `read_table`, if it made them

    def __init__(self, client_ids: Iterable[str]) -> None:
        self._ids = client_ids if isinstance(client_ids, ClientIds) else ClientIds(client_ids)

    @staticmethod
    def from_function(
        client_ids: Iterable[str], make_dataset: Callable[[str], Any], *, element_type: Any = None
    ) -> ClientData:
        """Clients whose data `make_dataset(client_id)` makes on demand, perhaps on several threads.

        It returns a `Dataset`, a `tf.data.Dataset` or a list of elements. Give `element_type`
        where shapes differ between clients, or to have the data cast.
        """
        return _FromFunction(client_ids, make_dataset, element_type)

    @property
    def client_ids(self) -> list[str]:
        """The ids, in a list that cannot be changed."""
        return self._ids

    @property
    @abc.abstractmethod
    def element_type(self) -> Type:
        """The type of an element of any client's dataset."""

    def dataset(self, client_id: str) -> Dataset:
        """One client's data."""
        return self.datasets([client_id])[0]

    def datasets(self, client_ids: Iterable[str] | None = None) -> Cohort:
        """A lazy cohort of these clients, or of all. Pass it where `{T*}@CLIENTS` is expected."""
        return Cohort(self, self._ids if client_ids is None else self._ids.checked(client_ids))

    def pooled(self) -> Dataset:
        """All clients' elements in one dataset in memory, client after client."""
        parts = [dataset for dataset in self.datasets() if len(dataset)]
        if not parts:
            return Dataset.from_elements([], self.element_type)
        if len({part._cuts is None for part in parts}) > 1:
            return Dataset.from_elements(itertools.chain(*parts), self.element_type)
        table = Table.concatenate([(part._table, part._start, part._stop) for part in parts])
        if parts[0]._cuts is None:
            return Dataset(table)
        sizes = np.concatenate([np.diff(part._bounds()) for part in parts])
        return Dataset(table, cuts=elements.cuts_for(sizes))

    def preprocess(
        self, function: Callable[[Dataset], Any], *, element_type: Any = None
    ) -> ClientData:
        """These clients, with `function` applied to a dataset each time that it is read."""
        return _Preprocessed(self, function, element_type)

    def create_tf_dataset_for_client(self, client_id: str) -> Any:
        """One client's data as a `tf.data.Dataset`."""
        return tf_bridge.dataset(self.dataset(client_id).__iter__, self.element_type)

    def create_tf_dataset_from_all_clients(self, seed: int | None = None) -> Any:
        """All clients' elements as a `tf.data.Dataset`. With a seed, the clients are shuffled."""
        order = None if seed is None else np.random.default_rng(seed).permutation(len(self))
        cohort = self.datasets(None if order is None else [self._ids[i] for i in order])
        return tf_bridge.dataset(lambda: itertools.chain.from_iterable(cohort), self.element_type)

    @property
    def output_types(self) -> Any:
        """The TensorFlow dtypes of an element."""
        return tf_bridge.dtypes(self.element_type)

    @property
    def output_shapes(self) -> Any:
        """The TensorFlow shapes of an element."""
        return tf_bridge.shapes(self.element_type)

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"ClientData({len(self)} clients)"

    @abc.abstractmethod
    def _load(self, client_ids: Sequence[str]) -> Iterable[Dataset]:
        """Yields the datasets of these known clients, each owned by its client."""

    def _sizes(self, client_ids: Sequence[str]) -> Sequence[int] | None:
        return None

    def _fingerprint(self) -> dict[str, str]:
        """What differs when the data does. The keys are fit to be shown to a user.

        It covers all data in memory, and files up to 256 MB; of larger files, their size and 64
        samples. Of a user's function it sees only the result for the first client that has data.
        """
        return {
            "client ids": f"{len(self)} ids with the hash {digest.of_json(self._ids)[:16]}",
            "element type": str(self.element_type),
            "content": self._digest[:16],
        }

    @functools.cached_property
    def _digest(self) -> str:
        return digest.of_dataset(self._sample())

    def _sample(self) -> Dataset:
        """The first dataset that has elements, or else the last."""
        for client_id in self._ids:
            if len(dataset := self.dataset(client_id)):
                break
        return dataset


class _Computed(ClientData):
    """Data from a user's function. Unless it is declared, its type is the first one seen."""

    def __init__(
        self, client_ids: Iterable[str], function: Callable[[Any], Any], element_type: Any
    ) -> None:
        if not callable(function):
            raise InputTypeError(
                f"Expected a function that returns a dataset, but got {function!r}."
            )
        super().__init__(client_ids)
        self._function = function
        self._declared = None if element_type is None else SequenceType(element_type).element
        self._model: tuple[Type, str] | None = None

    @property
    def element_type(self) -> Type:
        if self._declared is not None:
            return self._declared
        return self._sample().element_type if self._model is None else self._model[0]

    @abc.abstractmethod
    def _arguments(self, client_ids: Sequence[str]) -> Iterable[Any]:
        """What the function is given for each client."""

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        row_type, unbatched = None, False  # of the last dataset that passed unchanged
        for client_id, argument in zip(client_ids, self._arguments(client_ids), strict=True):
            dataset = self._call(argument, client_id)
            if dataset._table.row_type is not row_type or (dataset._cuts is None) != unbatched:
                given, dataset = dataset, self._checked(dataset, client_id)
                if dataset is given and len(dataset):
                    row_type, unbatched = dataset._table.row_type, dataset._cuts is None
            yield dataset if dataset._owner == client_id else dataset._owned_by(client_id)

    def _call(self, argument: Any, client_id: str) -> Dataset:
        try:
            result = self._function(argument)
            if self._declared is not None:
                return to_dataset(result, self._declared)
            if type(result) is Dataset:
                return result
            empty = isinstance(result, list) and not result
            return to_dataset(result, SequenceType("int32").element if empty else None)
        except Exception as error:
            add_context(error, f"  in the data of client {client_id!r}")
            raise

    def _checked(self, dataset: Dataset, client_id: str) -> Dataset:
        if self._declared is not None:
            return dataset
        if self._model is None:
            if not len(dataset):
                return dataset
            self._model = dataset.element_type, client_id
        cure = "Make them alike, or pass an element_type= that holds both."
        require_type(dataset, client_id, *self._model, cure)
        return dataset._as(self._model[0])


class _FromFunction(_Computed):
    def _arguments(self, client_ids: Sequence[str]) -> Iterable[Any]:
        return client_ids


class _Preprocessed(_Computed):
    def __init__(self, source: ClientData, function: Callable[[Any], Any], element_type: Any):
        super().__init__(source._ids, function, element_type)
        self._source = source

    def _arguments(self, client_ids: Sequence[str]) -> Iterable[Any]:
        return self._source._load(client_ids)

    def _sizes(self, client_ids: Sequence[str]) -> Sequence[int] | None:
        return self._source._sizes(client_ids)

    @functools.cached_property
    def _digest(self) -> str:
        return digest.of_json([self._source._digest, digest.of_dataset(self._sample())])
