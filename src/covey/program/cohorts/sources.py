"""Sources of cohorts, for programs that write their own loop."""

import abc
import copy
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

from covey.core.checks import check_integer
from covey.core.datasets.cohort import Cohort
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, InputTypeError
from covey.core.representation.values import to_dataset
from covey.core.types import CLIENTS, FederatedType, SequenceType
from covey.data.ids import as_ids
from covey.formats import Format
from covey.program.cohorts import randomness, source_bytes

_RANDOM_STATE = struct.Struct(f">4sH?{randomness.KEY_BYTES}sQ")  # mark, version, seeded, key, calls
_MARK, _FORMAT = b"covy", Format("covey iterator", 1, bytes, cure="Save the iterator again.")


class FederatedDataSourceIterator(abc.ABC):
    """Chooses cohorts from a `FederatedDataSource`."""

    @property
    @abc.abstractmethod
    def federated_type(self) -> FederatedType:
        """The type of what `select` returns."""

    @abc.abstractmethod
    def select(self, k: int | None = None) -> Any:
        """The values of the next `k` clients."""

    @abc.abstractmethod
    def to_bytes(self) -> bytes:
        """Bytes from which `from_bytes` makes an iterator that continues as this one would."""

    @classmethod
    @abc.abstractmethod
    def from_bytes(cls, buffer: bytes) -> Self:
        """The inverse of `to_bytes`. Cut or corrupt bytes raise `ValueError`."""


class FederatedDataSource(abc.ABC):
    """A population of clients, from which iterators choose."""

    @property
    @abc.abstractmethod
    def federated_type(self) -> FederatedType:
        """The type of what its iterators select."""

    @abc.abstractmethod
    def iterator(self) -> FederatedDataSourceIterator:
        """A new iterator, at the start of its sequence."""


class _Uniform(FederatedDataSourceIterator):
    """Uniform, without replacement within a call, and independent between calls.

    Iterators are equal if their clients are and they will make the same choices. Two without a
    seed promise no particular choices, so only their clients are compared.
    """

    def __init__(self, population: Sequence[Any], seed: int | None) -> None:
        if not len(population):
            raise InputError("There are no clients to choose from. At least one is needed.")
        self._population = population
        self._key = randomness.key_for(seed)
        self._seeded = seed is not None
        self._calls = 0

    @abc.abstractmethod
    def _encoded(self) -> Iterable[bytes]:
        """Each member of the population."""

    @staticmethod
    @abc.abstractmethod
    def _decoded(members: list[bytes]) -> Any:
        """The population, as the constructor takes it."""

    def select(self, k: int | None = None) -> list[Any]:
        if k is None:
            raise InputError("Say how many clients to select: select(k).")
        k = check_integer("The number of clients to select, k,", k, 0, len(self._population))
        self._calls += 1
        stream = randomness.stream_for(self._key, "cohort", self._calls)
        return randomness.choose(stream, self._population, k)

    def to_bytes(self) -> bytes:
        body = source_bytes.pack(self._encoded())
        body += _RANDOM_STATE.pack(_MARK, _FORMAT.version, self._seeded, self._key, self._calls)
        return body + zlib.crc32(body).to_bytes(4)

    @classmethod
    def from_bytes(cls, buffer: bytes) -> Self:
        members, rest = source_bytes.unpack(buffer)
        if not rest:  # as TFF writes it, with no random state
            return cls(cls._decoded(members), seed=None)
        if rest[:4] == _MARK and len(rest) >= 6:
            _FORMAT.check_version(int.from_bytes(rest[4:6]), "The iterator's state")
        intact = zlib.crc32(buffer[:-4]).to_bytes(4) == rest[-4:]
        if len(rest) != _RANDOM_STATE.size + 4 or not intact:
            raise InputError("The bytes are cut or corrupt: their checksum does not match.")
        iterator = cls(cls._decoded(members), seed=None)
        iterator._seeded, iterator._key, iterator._calls = _RANDOM_STATE.unpack(rest[:-4])[2:]
        return iterator

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Uniform) or type(other) is not type(self):
            return NotImplemented
        ours, theirs = (it._seeded and (it._key, it._calls) for it in (self, other))
        return ours == theirs and list(self._encoded()) == list(other._encoded())


class ClientIdDataSourceIterator(_Uniform):
    """Selects lists of ids."""

    def __init__(self, client_ids: Iterable[str], *, seed: int | None = None) -> None:
        super().__init__(as_ids(client_ids), seed)

    @property
    def federated_type(self) -> FederatedType:
        return FederatedType("str", CLIENTS)

    def _encoded(self) -> Iterable[bytes]:
        return map(str.encode, self._population)

    @staticmethod
    def _decoded(members: list[bytes]) -> list[str]:
        return [member.decode() for member in members]


class DatasetDataSourceIterator(_Uniform):
    """Selects lists of datasets. Its bytes hold all the data."""

    def __init__(self, datasets: Iterable[Any], *, seed: int | None = None) -> None:
        if isinstance(datasets, Dataset) or not isinstance(datasets, Iterable):
            raise InputTypeError(
                f"Expected a list of datasets, or clients.datasets(), but got {datasets!r}."
            )
        if isinstance(datasets, Cohort):  # stays lazy, and has one type already
            super().__init__(datasets, seed)
            return
        super().__init__(list(map(to_dataset, datasets)), seed)
        first = self._population[0].element_type
        for position, dataset in enumerate(self._population):
            if dataset.element_type != first:
                raise InputError(
                    f"The datasets must have one element type, but the first has {first} and "
                    f"the one at position {position} has {dataset.element_type}."
                )

    @property
    def federated_type(self) -> FederatedType:
        return FederatedType(SequenceType(self._population[0].element_type), CLIENTS)

    def _encoded(self) -> Iterable[bytes]:
        return map(source_bytes.dump_dataset, self._population)

    @staticmethod
    def _decoded(members: list[bytes]) -> list[Dataset]:
        return list(map(source_bytes.load_dataset, members))


class _UniformSource(FederatedDataSource):
    _start: _Uniform

    @property
    def federated_type(self) -> FederatedType:
        return self._start.federated_type

    def iterator(self) -> FederatedDataSourceIterator:
        iterator = copy.copy(self._start)
        if not iterator._seeded:
            iterator._key = randomness.key_for(None)
        return iterator


class ClientIdDataSource(_UniformSource):
    """Clients' ids, of type `{str}@CLIENTS`. With a seed, all its iterators choose alike.

    >>> iterator = ClientIdDataSource(["a", "b", "c"], seed=0).iterator()
    >>> sorted(iterator.select(3))
    ['a', 'b', 'c']
    """

    def __init__(self, client_ids: Iterable[str], *, seed: int | None = None) -> None:
        self._start = ClientIdDataSourceIterator(client_ids, seed=seed)


class DatasetDataSource(_UniformSource):
    """Clients' datasets, of type `{T*}@CLIENTS`: a list of them, or `clients.datasets()`."""

    def __init__(self, datasets: Iterable[Any], *, seed: int | None = None) -> None:
        self._start = DatasetDataSourceIterator(datasets, seed=seed)
