"""The commonest words across clients, exactly."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from covey.analytics.query import Column, apply, ask
from covey.analytics.sparse import Columns, federated_combine
from covey.analytics.text import add_up, count_words, fold, tokenize
from covey.core.dataset import Dataset, check_count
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
    k = check_count("number of words, k,", k, least=1)
    known = None if vocabulary is None else _positions(vocabulary)

    def top_words(data: Value) -> Value:
        text = Column(data, column, "text")
        if known is None:
            return _any_words(data, text, k)
        return _known_words(data, text, k, known)

    return ask(clients, top_words, as_pairs)


def _any_words(data: Value, text: Column, k: int) -> Value:
    def count(dataset: Dataset) -> Dataset:
        return Dataset.from_tensor_slices(_named(*count_words(text.read(dataset).to_pylist())))

    counts = apply("count_words", count, "<words=str,counts=int64>*", data)
    totals = federated_combine(counts, lambda rows: _named(*add_up(**rows)))
    return apply("top_k", lambda rows: rank(**rows.columns(), k=k), RANKING, totals)


def _known_words(data: Value, text: Column, k: int, known: dict[str, int]) -> Value:
    def count(dataset: Dataset) -> np.ndarray:
        words, counts = count_words(text.read(dataset).to_pylist())
        dense = np.zeros(len(known) + 1, np.int64)  # unknown words land in the last place
        dense[[known.get(word, -1) for word in words.to_pylist()]] = counts
        return dense[:-1]

    totals = federated_sum(apply("count_words", count, f"int64[{len(known)}]", data))
    words = pa.array(list(known), pa.large_string())
    return apply("top_k", lambda counts: rank(words, counts, k), RANKING, totals)


def rank(words: pa.Array, counts: np.ndarray, k: int | None) -> Columns:
    """The first `k` of the words that occur, by falling count and then alphabetically."""
    least = np.partition(counts, -k)[-k] if k and k < len(counts) else 1
    kept = np.flatnonzero(counts >= max(least, 1))
    best = sorted(zip((-counts[kept]).tolist(), words.take(kept).to_pylist(), strict=True))[:k]
    return _named([word for _, word in best], [-count for count, _ in best])


def as_pairs(ranking: Columns) -> list[tuple[str, int]]:
    return list(zip(ranking["words"].tolist(), ranking["counts"].tolist(), strict=True))


def _named(words: Any, counts: Any) -> Columns:
    return {"words": words, "counts": counts}


def _positions(vocabulary: Iterable[str]) -> dict[str, int]:
    if isinstance(vocabulary, str):
        raise TypeError("The vocabulary is a list of words, not one string. Split it first.")
    positions: dict[str, int] = {}
    for entry in vocabulary:
        words = tokenize(entry)
        if words != [fold(entry).strip()]:
            raise ValueError(
                f"The vocabulary's entry {entry!r} can never be counted, because tokenize makes "
                f"{words} of it. List single words only."
            )
        positions.setdefault(words[0], len(positions))
    return positions
