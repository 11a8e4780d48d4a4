"""The commonest words with no known vocabulary: through a secure sum, or with privacy."""

from __future__ import annotations

import dataclasses
import itertools
import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from covey.analytics import sparse
from covey.analytics.bloom import PRIME, BloomTable
from covey.analytics.noise import Privacy, as_count, check_privacy, gaussian
from covey.analytics.query import Column, apply, ask
from covey.analytics.top_words import RANKING, as_pairs, check_k, rank, words_in
from covey.core.checks import check_integer
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import read_only
from covey.core.operators import federated_secure_sum
from covey.core.tracing import Value
from covey.core.types import TensorType


class HeavyHitters(NamedTuple):
    """Words with their exact counts, and how many occurrences of other words were lost: because
    the table was overloaded, or because the word was too long."""

    words: list[tuple[str, int]]
    undecoded: int
    too_long: int


class PrivateHeavyHitters(NamedTuple):
    """Words with noisy numbers of clients, the noise's standard deviation, and the number that a
    word had to pass."""

    words: list[tuple[str, int]]
    stddev: float
    threshold: float


def heavy_hitters(
    clients: Any,
    k: int = 30,
    *,
    column: str | None = None,
    capacity: int = 20_000,
    max_bytes: int = 30,
) -> Any:
    """The `k` commonest words as `HeavyHitters`. The server sees only a secure sum of tables.

    `capacity` is the number of distinct words, across all clients, that the table is made for.
    `max_bytes` is the length of the longest, in UTF-8.

    >>> heavy_hitters([["to be or not to be"], ["be"]], k=2, capacity=100)
    HeavyHitters(words=[('be', 3), ('to', 2)], undecoded=0, too_long=0)
    """
    k, max_bytes = check_k(k), check_integer("max_bytes", max_bytes, least=1)
    table = BloomTable(check_integer("capacity", capacity, least=1), max_bytes)

    def decode(total: tuple[np.ndarray, int]) -> tuple[Any, int, int]:
        found, undecoded = table.decode(total[0])
        counts = np.array(list(found.values()), np.int64)
        return rank([word.decode() for word in found], counts, k), undecoded, total[1]

    def hitters(data: Value) -> Value:
        text = Column(data, column, "text")

        def encode(dataset: Dataset) -> tuple[np.ndarray, int]:
            packed, counts = words_in(text, dataset)
            words = packed.encode().split()
            fits = np.array([len(word) <= max_bytes for word in words], bool)
            cells = table.encode(list(itertools.compress(words, fits)), counts[fits])
            return read_only(cells), counts[~fits].sum()

        tables = apply("encode", encode, (TensorType("int64", table.shape), "int64"), data)
        total = federated_secure_sum(tables, PRIME - 1)
        return apply("decode", decode, HeavyHitters._make([RANKING, "int64", "int64"]), total)

    return ask(clients, hitters, lambda r: HeavyHitters(as_pairs(r[0]), int(r[1]), int(r[2])))


def private_heavy_hitters(
    clients: Any, k: int = 30, *, privacy: Privacy, column: str | None = None
) -> Any:
    """At most `k` words that many clients use, as `PrivateHeavyHitters`.

    Each client votes once for each of its `privacy.per_client` commonest words. The votes get
    Gaussian noise, and a word is released only above a threshold.

    The votes are added up exactly and not in a Bloom table: whether that decodes depends on single
    clients, and no noise added afterwards would hide it.
    """
    k = check_k(k)
    check_privacy(privacy)
    stddev, threshold = _calibrate(privacy)
    noise = gaussian(stddev, privacy.seed)

    def release(total: sparse.Keyed) -> tuple[Any, float, float]:
        noisy = noise(total[1])
        counts = np.where(noisy > threshold, as_count(noisy), 0)
        return rank(sparse.unpack(total[0]), counts, k), stddev, threshold

    def private_hitters(data: Value) -> Value:
        text = Column(data, column, "text")

        def vote(dataset: Dataset) -> sparse.Keyed:
            words, counts = words_in(text, dataset)
            chosen, _ = rank(sparse.unpack(words), counts, privacy.per_client)
            return sparse.pack(chosen), np.ones(len(chosen), np.int64)

        total = sparse.federated_combine(apply("vote", vote, sparse.COUNTS, data))
        gives = PrivateHeavyHitters._make([RANKING, "float64", "float64"])
        return apply("release", release, gives, total, pure=False)

    return ask(
        clients, private_hitters, lambda r: PrivateHeavyHitters(as_pairs(r[0]), stddev, threshold)
    )


def _calibrate(privacy: Privacy) -> tuple[float, float]:
    """The noise and the threshold. Half of delta goes to the noise, which hides a client's votes
    for words that others have too. The other half is the chance that any word of its own passes."""
    half = dataclasses.replace(privacy, delta=privacy.delta / 2)
    stddev = half.noise_multiplier * math.sqrt(privacy.per_client)
    return stddev, 1 - stddev * NormalDist().inv_cdf(half.delta / privacy.per_client)
