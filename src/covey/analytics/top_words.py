"""The commonest words across clients, exactly."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from covey.analytics import sparse
from covey.analytics.query import Column, apply, ask
from covey.analytics.text import count_words, fold, tokenize
from covey.core.checks import check_integer
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, InputTypeError
from covey.core.operators import federated_sum
from covey.core.tracing import Value

RANKING = "<words=str[?],counts=int64[?]>"


def top_k_words(
    clients: Any, k: int = 30, *, column: str | None = None, vocabulary: Iterable[str] | None = None
) -> Any:
    """The `k` commonest words as a list of (word, count), ties in alphabetical order.

    Each client sends its words with their counts. Given a `vocabulary`, it sends one count for
    each word of that, and other words are left out.

    >>> top_k_words([["To be, or not to be"], ["Let it be."]], k=2)
    [('be', 3), ('to', 2)]
    """
    k = check_k(k)
    known = None if vocabulary is None else _positions(vocabulary)

    def top_words(data: Value) -> Value:
        text = Column(data, column, "text")
        if known is not None:
            return _known_words(data, text, k, known)
        counts = apply("count_words", functools.partial(words_in, text), sparse.COUNTS, data)
        totals = sparse.federated_combine(counts)
        return apply("top_k", lambda t: rank(sparse.unpack(t[0]), t[1], k), RANKING, totals)

    return ask(clients, top_words, as_pairs)


def _known_words(data: Value, text: Column, k: int, known: dict[str, int]) -> Value:
    def count(dataset: Dataset) -> np.ndarray:
        words, counts = words_in(text, dataset)
        dense = np.zeros(len(known) + 1, np.int64)  # unknown words land in the last place
        dense[[known.get(word, -1) for word in sparse.unpack(words)]] = counts
        return dense[:-1]

    totals = federated_sum(apply("count_words", count, f"int64[{len(known)}]", data))
    return apply("top_k", lambda counts: rank(list(known), counts, k), RANKING, totals)


def check_k(k: int) -> int:
    return check_integer("The number of words, k,", k, least=1)


def words_in(text: Column, dataset: Dataset) -> sparse.Keyed:
    return count_words(text.read(dataset).to_pylist())


def rank(words: Sequence[str], counts: np.ndarray, k: int) -> tuple[list[str], list[int]]:
    """The first `k` of the words that occur, by falling count and then alphabetically."""
    least = np.partition(counts, -k)[-k] if k < len(counts) else 1
    kept = np.flatnonzero(counts >= max(least, 1)).tolist()
    best = sorted((-int(counts[index]), words[index]) for index in kept)[:k]
    return [word for _, word in best], [-count for count, _ in best]


def as_pairs(ranking: dict[str, np.ndarray]) -> list[tuple[str, int]]:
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
