"""The commonest words across clients: exactly, through a secure sum, or with privacy."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from covey import Dataset, TensorType, Value, federated_secure_sum, federated_sum, queries
from covey.analytics import by_sums
from covey.analytics.columns import Column
from covey.analytics.noise import Privacy, as_count, check_privacy, gaussian
from covey.analytics.query import Clients, apply, ask
from covey.analytics.tokenizer import fold, tokenize, words_in
from covey.core.checks import check_integer
from covey.core.errors import InputError, InputTypeError, warn
from covey.data import ClientData
from covey.frame import summaries
from covey.frame.summaries import PRIME, BloomTable
from covey.queries import keyed as sparse

_RANKING = "<words=str[?],counts=int64[?]>"


def top_k_words(
    clients: Clients,
    k: int = 30,
    *,
    column: str | None = None,
    vocabulary: Iterable[str] | None = None,
    min_rows: int | None = None,
) -> Any:
    """The `k` commonest words as a list of (word, count), ties in alphabetical order.

    Each client sends its words with their counts. Given a `vocabulary`, it sends one count for
    each word of that, and other words are left out.

    >>> top_k_words([["To be, or not to be"], ["Let it be."]], k=2)
    [('be', 3), ('to', 2)]
    """
    k = _check_k(k)
    known = None if vocabulary is None else _positions(vocabulary)
    restricted = by_sums.restricted(clients, min_rows)
    if restricted is not None:
        return queries.run(commonest_words(restricted, k, column, known))

    def top_words(data: Value) -> Value:
        text = Column.find(data, column, "text")
        if known is not None:
            return _known_words(data, text, k, known)
        count = functools.partial(words_in, text)
        counts = apply("count_words", count, sparse.COUNTS, data, additive=True)
        totals = sparse.aggregate_by_key(counts)
        return apply("top_k", lambda t: _rank(sparse.unpack(t[0]), t[1], k), _RANKING, totals)

    return ask(clients, top_words, _as_pairs)


def _known_words(data: Value, text: Column, k: int, known: dict[str, int]) -> Value:
    def count(dataset: Dataset) -> np.ndarray:
        words, counts = words_in(text, dataset)
        dense = np.zeros(len(known) + 1, np.int64)  # unknown words land in the last place
        dense[[known.get(word, -1) for word in sparse.unpack(words)]] = counts
        return dense[:-1]

    totals = federated_sum(apply("count_words", count, f"int64[{len(known)}]", data, additive=True))
    return apply("top_k", lambda counts: _rank(list(known), counts, k), _RANKING, totals)


async def commonest_words(
    clients: ClientData, k: int, column: str | None, vocabulary: Iterable[str] | None = None
) -> list[tuple[str, int]]:
    """`top_k_words` as an analysis to await, for clients that hold a policy."""
    words = await by_sums.count_words(clients, column, vocabulary)
    if words.withheld and vocabulary is None:
        warn(
            f"Words that are too rare to leave the sites are withheld. They occur "
            f"{words.withheld:,} times in all. The other words' counts are exact."
        )
    return list(words.counts.items())[: _check_k(k)]


def word_requests(column: str) -> list[queries.Request]:
    """All that `commonest_words` may ask of a site."""
    return [by_sums.Words(column), *summaries.requests(by_sums.frame_for(1, False))]


def _check_k(k: int) -> int:
    return check_integer("The number of words, k,", k, least=1)


def _rank(words: Sequence[str], counts: np.ndarray, k: int) -> tuple[list[str], list[int]]:
    """The first `k` of the words that occur, by falling count and then alphabetically."""
    least = np.partition(counts, -k)[-k] if k < len(counts) else 1
    kept = np.flatnonzero(counts >= max(least, 1)).tolist()
    best = sorted((-int(counts[index]), words[index]) for index in kept)[:k]
    return [word for _, word in best], [-count for count, _ in best]


def _as_pairs(ranking: dict[str, np.ndarray]) -> list[tuple[str, int]]:
    return list(zip(ranking["words"].tolist(), ranking["counts"].tolist(), strict=True))


def _positions(vocabulary: Iterable[str]) -> dict[str, int]:
    if isinstance(vocabulary, str):
        raise InputTypeError("The vocabulary is a list of words, not one string. Split it first.")
    positions: dict[str, int] = {}
    for entry in vocabulary:
        words = tokenize(entry)
        if words != [fold(entry).strip()]:
            raise InputError(
                f"The vocabulary's entry {entry!r} can never be counted, because tokenize makes "
                f"{words} of it. List single words only."
            )
        positions.setdefault(words[0], len(positions))
    return positions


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
    clients: Clients,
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
    k, max_bytes = _check_k(k), check_integer("max_bytes", max_bytes, least=1)
    table = BloomTable(check_integer("capacity", capacity, least=1), max_bytes)

    def decode(total: tuple[np.ndarray, int]) -> tuple[Any, int, int]:
        decoded, undecoded = table.decode(total[0])
        counts = np.array(list(decoded.values()), np.int64)
        return _rank([word.decode() for word in decoded], counts, k), undecoded, total[1]

    def hitters(data: Value) -> Value:
        text = Column.find(data, column, "text")

        def encode(dataset: Dataset) -> tuple[np.ndarray, int]:
            packed, counts = words_in(text, dataset)
            words = packed.encode().split()
            fits = np.array([len(word) <= max_bytes for word in words], bool)
            cells = table.encode(list(itertools.compress(words, fits)), counts[fits])
            cells.flags.writeable = False  # so that the runtime need not take a copy
            return cells, counts[~fits].sum()

        tables = apply("encode", encode, (TensorType("int64", table.shape), "int64"), data)
        total = federated_secure_sum(tables, PRIME - 1)
        return apply("decode", decode, HeavyHitters._make([_RANKING, "int64", "int64"]), total)

    return ask(clients, hitters, lambda r: HeavyHitters(_as_pairs(r[0]), int(r[1]), int(r[2])))


def private_heavy_hitters(
    clients: Clients, k: int = 30, *, privacy: Privacy, column: str | None = None
) -> Any:
    """At most `k` words that many clients use, as `PrivateHeavyHitters`.

    Each client votes once for each of its `privacy.per_client` commonest words. The votes get
    Gaussian noise, and a word is released only above a threshold.

    The votes are added up exactly and not in a Bloom table: whether that decodes depends on single
    clients, and no noise added afterwards would hide it.
    """
    k = _check_k(k)
    check_privacy(privacy)
    stddev, threshold = _calibrate(privacy)
    noise = gaussian(stddev, privacy.seed)

    def release(total: sparse.Keyed) -> tuple[Any, float, float]:
        noisy = noise(total[1])
        counts = np.where(noisy > threshold, as_count(noisy), 0)
        return _rank(sparse.unpack(total[0]), counts, k), stddev, threshold

    def private_hitters(data: Value) -> Value:
        text = Column.find(data, column, "text")

        def vote(dataset: Dataset) -> sparse.Keyed:
            words, counts = words_in(text, dataset)
            chosen, _ = _rank(sparse.unpack(words), counts, privacy.per_client)
            return sparse.pack(chosen), np.ones(len(chosen), np.int64)

        total = sparse.aggregate_by_key(apply("vote", vote, sparse.COUNTS, data))
        gives = PrivateHeavyHitters._make([_RANKING, "float64", "float64"])
        return apply("release", release, gives, total, pure=False)

    return ask(
        clients, private_hitters, lambda r: PrivateHeavyHitters(_as_pairs(r[0]), stddev, threshold)
    )


def _calibrate(privacy: Privacy) -> tuple[float, float]:
    """The noise and the threshold. Half of delta goes to the noise, which hides a client's votes
    for words that others have too. The other half is the chance that any word of its own passes."""
    half = dataclasses.replace(privacy, delta=privacy.delta / 2)
    stddev = half.noise_multiplier * math.sqrt(privacy.per_client)
    return stddev, 1 - stddev * NormalDist().inv_cdf(half.delta / privacy.per_client)
