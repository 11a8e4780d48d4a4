"""Finds the values that columns have at the sites, except the rare ones.

Each site puts the values that at least `MIN_ROWS` of its rows have into a Bloom table, and only the
sum of the tables is decoded. How often a value occurs is a question of its own, in which the sites
count too where it is rare.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from covey import Dataset, Type
from covey.analytics.columns import Column, Groups, distinct, key_of
from covey.analytics.tokenizer import tokenize
from covey.core.checks import check_integer
from covey.core.errors import InputError, SiteError, warn
from covey.data.built_ins import Measure, check_size, summed
from covey.data.remote import MIN_ROWS, RemoteClients
from covey.frame.summaries import BloomTable

_WIDTHS = (24, 96, 768)  # bytes. Each has a table, and a longer value is withheld
_TRIES = 4
MOST_GROUPS = 1000


def discover(sites: RemoteClients, columns: list[int], words: bool = False) -> list[list[Any]]:
    """The values of the columns at these positions, or the words in them, in no set order."""
    about = {"columns": columns, "words": words}
    found: dict[int, list[Any]] = {column: [] for column in columns}
    for kind, count in enumerate(_how_many(sites, **about).tolist() if columns else ()):
        for entry in sorted(_decoded(sites, about, kind, count)) if count else ():
            column, value = json.loads(entry)
            found[column].append(value)
    return list(found.values())


def group_keys(sites: RemoteClients, groups: Groups) -> list[str]:
    """The groups to report, with a warning if some rows are in none that may be named."""
    if groups.column is None or groups.listed is not None:
        return groups.in_order(())
    keys = groups.in_order(map(key_of, discover(sites, [groups.column.index])[0]))
    if len(keys) > MOST_GROUPS:
        raise InputError(f"Sites report {MOST_GROUPS:,} groups at most, not {len(keys):,}.")
    if rest := int(_ungrouped(sites, by=groups.column.name, keys=keys)):
        warn(f"Rows of groups that are too small to be named by any site, left out: {rest:,}.")
    return keys


def unless_few(counts: Any, least: int) -> Any:
    """A count, or lists of them, with None for each that is above 0 and below `least`."""
    if isinstance(counts, list):
        return [unless_few(count, least) for count in counts]
    return None if 0 < counts < least else counts


def _decoded(sites: RemoteClients, about: dict[str, Any], kind: int, count: int) -> list[bytes]:
    for attempt in range(_TRIES):  # in a table of another size, other values share their cells
        capacity = max(count, 2500 * bool(attempt)) << attempt
        total = _table(sites, kind=kind, capacity=capacity, **about)
        entries, left = BloomTable(capacity, _WIDTHS[kind]).decode(total)
        if not left:
            return list(entries)
    raise SiteError("The sum of the sites' tables of values cannot be read. Ask again.")


@summed("analytics.how_many_values")
def _how_many(element: Type, *, columns: list[int], words: bool) -> Measure:
    entries = _entries(element, columns, words)
    return lambda dataset: np.array(list(map(len, entries(dataset))), np.int64)


@summed("analytics.values")
def _table(element: Type, *, columns: list[int], words: bool, kind: int, capacity: int) -> Measure:
    entries = _entries(element, columns, words)
    table = BloomTable(check_integer("capacity", capacity, least=1), _WIDTHS[kind])
    check_size(*table.shape)
    return lambda dataset: table.encode(own := entries(dataset)[kind], np.ones(len(own), np.int64))


@summed("analytics.ungrouped")
def _ungrouped(element: Type, *, by: str, keys: list[str]) -> Measure:
    groups = Groups(element, by)
    return lambda dataset: np.int64(np.count_nonzero(groups.places(dataset, keys) < 0))


def _entries(
    element: Type, columns: list[int], words: bool
) -> Callable[[Dataset], list[list[bytes]]]:
    """A site's common values, each with its column as JSON, for each of `_WIDTHS`."""
    every = Column.all_of(element)
    chosen = [every[index].checked("text" if words else None) for index in dict.fromkeys(columns)]

    def entries(dataset: Dataset) -> list[list[bytes]]:
        found: list[list[bytes]] = [[] for _ in range(len(_WIDTHS) + 1)]
        for column in chosen:
            for value in _common(column, dataset, words):
                entry = json.dumps([column.index, value], ensure_ascii=False).encode()
                found[np.searchsorted(_WIDTHS, len(entry))].append(entry)
        return found[:-1]

    return entries


def _common(column: Column, dataset: Dataset, words: bool) -> Iterator[Any]:
    """What occurs in enough rows. To be repeated within a row does not count."""
    values, places = distinct(column.read(dataset))
    rows = column.repeat(dataset, np.arange(dataset.num_examples))
    held: Counter[Any] = Counter()
    if words:
        cut = [set(tokenize(text)) for text in values]
        for own in np.split(places, np.flatnonzero(np.diff(rows)) + 1):
            held.update(set().union(*(cut[place] for place in own)))
    else:
        once = places if column.type.shape == () else np.unique([rows, places], axis=1)[1]
        held.update(dict(zip(values, np.bincount(once, minlength=len(values)), strict=True)))
    return (value for value, count in held.items() if count >= MIN_ROWS.get())
