"""Splits clients' data into a part to train on and a part to test on."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from covey.core.checks import check_integer, check_number
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.permutation import mix, to_key
from covey.core.errors import InputError, InputTypeError
from covey.core.types import Type
from covey.data import digest
from covey.data.client_data import ClientData
from covey.data.in_memory import InMemory
from covey.data.remote import RemoteClients
from covey.data.requests import View


def split_within_clients(
    clients: ClientData, test_fraction: float = 0.2, *, seed: int = 0
) -> tuple[ClientData, ClientData]:
    """Holds out a random part of every client's elements, and returns (train, test).

    Both have all the ids. A client with one element trains on it, and any other has some on each
    side. A client's split depends on its id, its size and the seed, not on the other clients.
    """
    _check(clients, test_fraction, seed)
    if not isinstance(clients, InMemory):
        parts = (Split(float(test_fraction), int(seed), test) for test in (False, True))
        return next(parts).of(clients), next(parts).of(clients)
    ids, sizes = clients._ids, np.diff(clients._starts)
    test = _held_out(ids, sizes, test_fraction, seed)
    held = _test_sizes(sizes, test_fraction)
    first = InMemory.of_rows(ids, clients._table, np.flatnonzero(~test), sizes - held)
    second = InMemory.of_rows(ids, clients._table, np.flatnonzero(test), held)
    return first._inherit(clients), second._inherit(clients)


def split_across_clients(
    clients: ClientData, test_fraction: float = 0.2, *, seed: int = 0
) -> tuple[ClientData, ClientData]:
    """Holds out whole clients at random, at least one on each side, and returns (train, test)."""
    _check(clients, test_fraction, seed)
    if len(clients) < 2:
        raise InputError("One client cannot be split across clients. Use split_within_clients.")
    ids = np.array(clients.client_ids, object)
    test = _held_out([""], np.array([len(ids)]), test_fraction, seed)
    if isinstance(clients, RemoteClients):
        return clients._only(ids[~test]), clients._only(ids[test])
    return _Subset(clients, ids[~test]), _Subset(clients, ids[test])


def held_out(client_id: str, size: int, test_fraction: float, seed: int) -> np.ndarray:
    """Which of a client's `size` elements `split_within_clients` holds out."""
    return _held_out([client_id], np.array([size]), test_fraction, seed)


@dataclass(frozen=True)
class Split(View):
    """One of the two parts of `split_within_clients`."""

    name = "data.split"
    fraction: float
    seed: int
    test: bool

    def derive(self, clients: ClientData) -> ClientData:
        _check(clients, self.fraction, self.seed)
        if isinstance(clients, InMemory):
            return split_within_clients(clients, self.fraction, seed=self.seed)[self.test]
        return _Part(clients, self.fraction, self.seed, self.test)


class _Subset(ClientData):
    def __init__(self, source: ClientData, client_ids: Iterable[str]) -> None:
        super().__init__(client_ids)
        self._source = source
        self._inherit(source)

    @property
    def element_type(self) -> Type:
        return self._source.element_type

    def _load(self, client_ids: Sequence[str]) -> Iterable[Dataset]:
        return self._source._load(client_ids)

    def _sizes(self, client_ids: Sequence[str]) -> Sequence[int] | None:
        return self._source._sizes(client_ids)

    def _as_objects(self) -> ClientData:
        source = self._source._as_objects()
        return self if source is self._source else _Subset(source, self._ids)

    @functools.cached_property
    def _digest(self) -> str:
        return self._source._digest

    @property
    def _function_digest(self) -> str | None:
        return self._source._function_digest


class _Part(_Subset):
    def __init__(self, source: ClientData, fraction: float, seed: int, is_test: bool) -> None:
        super().__init__(source, source._ids)
        self._fraction, self._seed, self._is_test = float(fraction), int(seed), is_test

    def _as_objects(self) -> ClientData:
        return self  # only datasets can be split

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        for client_id, dataset in zip(client_ids, self._source._load(client_ids), strict=True):
            test = held_out(client_id, len(dataset), self._fraction, self._seed)
            yield dataset._select(np.flatnonzero(test == self._is_test))

    @functools.cached_property
    def _digest(self) -> str:
        return digest.of_json([self._source._digest, self._fraction, self._seed, self._is_test])


def _check(clients: ClientData, fraction: float, seed: int) -> None:
    if not isinstance(clients, ClientData):
        raise InputTypeError(f"Expected a ClientData but got a {type(clients).__name__}.")
    if clients._needs_round:
        raise InputError("Split the clients first, and call preprocess_by_round on a part.")
    check_number("test_fraction", fraction, "(0, 1)")
    check_integer("The seed", seed)


def _test_sizes(sizes: np.ndarray, fraction: float) -> np.ndarray:
    nearest = np.floor(sizes * fraction + 0.5).astype(np.int64)
    return np.where(sizes > 1, np.clip(nearest, 1, sizes - 1), 0)


def _held_out(ids: Sequence[str], sizes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Whether each row, client after client, is for testing: those with the lowest hashes are."""
    keys = np.fromiter((zlib.crc32(ascii(client_id).encode()) for client_id in ids), np.uint32)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    positions = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
    hashes = mix(mix(positions.astype(np.uint32) ^ to_key(seed)) + mix(keys)[owners])
    order = np.argsort(owners.astype(np.uint64) << np.uint64(32) | hashes)
    test = np.empty(len(owners), bool)
    test[order] = positions < _test_sizes(sizes, fraction)[owners]
    return test
