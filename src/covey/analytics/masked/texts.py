"""Counts the rows of each group, and the values or words that the sites have in common."""

import itertools

import numpy as np

from covey import Dataset, Type
from covey.analytics.columns import Column, Groups, distinct
from covey.analytics.tokenizer import words_in
from covey.data.built_ins import Measure, check_size, summed
from covey.queries import keyed as sparse


@summed("analytics.texts")
def count_texts(
    element: Type, *, columns: list[int], values: list[list[str]], by: str | None, keys: list[str]
) -> Measure:
    """For each group, whether a site has rows in it, and how many. Then for each column, each
    group's counts of these `values`, and last of all others."""
    check_size(len(keys), sum(len(own) + 1 for own in values))
    every, groups = Column.all_of(element), Groups(element, by)
    chosen = [every[index].checked("text") for index in columns]
    positions = [dict(zip(own, itertools.count())) for own in values]

    def measure(dataset: Dataset) -> tuple[np.ndarray, ...]:
        by_row = groups.places(dataset, keys)
        rows = np.bincount(by_row[by_row >= 0], minlength=len(keys))
        found = [np.column_stack([rows > 0, rows])]
        for column, known in zip(chosen, positions, strict=True):
            names, places = distinct(column.read(dataset))
            codes, width = column.repeat(dataset, by_row), len(known) + 1
            places = np.array([known.get(name, len(known)) for name in names], np.intp)[places]
            counts = np.bincount((codes * width + places)[codes >= 0], minlength=len(keys) * width)
            found.append(counts.reshape(len(keys), width))
        return tuple(counts.astype(np.int64) for counts in found)

    return measure


@summed("analytics.words")
def count_words(element: Type, *, column: str, words: list[str]) -> Measure:
    """How often each of these words occurs, and last all others."""
    text, known = Column.find(element, column, "text"), dict(zip(words, itertools.count()))

    def measure(dataset: Dataset) -> np.ndarray:
        own, counts = words_in(text, dataset)
        places = np.array([known.get(word, len(words)) for word in sparse.unpack(own)], np.intp)
        return sparse.add(places, len(words) + 1, counts)

    return measure
