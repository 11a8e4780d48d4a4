"""Finds the levels of categories that no schema lists.

Under a policy, only a name that enough people at enough sites have may leave. So sites first add up
a count-min sketch, which has no names. Then each puts those of its names that pass into a Bloom
table, and only the sum of the tables is decoded. How often a level occurs is a question of its own.
"""

import json
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.data import ClientData
from covey.frame import cells
from covey.frame.design import Frame
from covey.frame.summaries.bloom_table import BloomTable
from covey.queries import Count, Query, Request, Rows, check_size, policy_of

_HASHES, _CELLS = 3, 2048  # of a sketch
_FULLEST = 0.1  # where a larger share of its cells pass, a rare name would too often pass by chance
_WIDTHS = (24, 96, 768)  # bytes of an entry. A longer one is withheld


@dataclass(frozen=True)
class _AboutLevels(Query):
    """Its broadcast `labels` name some of the frame's categories, groups or described variables."""

    frame: Frame
    most_asks = BloomTable.TRIES * 2

    def counted(self, rows: Rows, labels: Sequence[str]) -> Iterator[tuple[list[str], Count]]:
        """For each label, its different names at this client with their counts."""
        design = self.frame.design(rows.columns)
        allowed = {label: design.factors[label] for label in self.frame.categories}
        allowed |= {expression.label: expression for expression in design.grouping}
        for label in labels:
            names, codes = design.categories((allowed | design.described)[label], rows)
            levels = list(filter(None, dict.fromkeys(names)))
            yield levels, rows.count(cells.positions(names, codes, levels), len(levels))


@dataclass(frozen=True)
class LevelNames(_AboutLevels):
    sends = "The names of its categories, which a real site never sends"
    release = "by_key"

    def measure(self, rows: Rows, labels: Sequence[str]) -> dict[str, int]:
        return {
            f"{position} {name}": 1
            for position, (names, _) in enumerate(self.counted(rows, labels))
            for name in names
        }


@dataclass(frozen=True)
class LevelSketch(_AboutLevels):
    sends = "Counts of people by a hash of their category, without its name"

    def measure(self, rows: Rows, labels: Sequence[str]) -> dict[str, np.ndarray]:
        check_size(len(labels), _HASHES, _CELLS, 2)
        people = np.zeros((len(labels), _HASHES, _CELLS), np.int64)
        widths = np.zeros(len(_WIDTHS) + 1, np.int64)
        for position, (names, count) in enumerate(self.counted(rows, labels)):
            np.add.at(people[position], (np.arange(_HASHES), _cells(names)), count.people[:, None])
            sizes = [len(_entry(position, name)) for name in names]
            widths += np.bincount(np.searchsorted(_WIDTHS, sizes), minlength=len(widths))
        return {"people": people, "sites": people > 0, "widths": widths[:-1]}


@dataclass(frozen=True)
class LevelTable(_AboutLevels):
    sends = "The names of the categories that enough people at enough sites have, in one sum"

    def measure(
        self, rows: Rows, labels: Sequence[str], passing: np.ndarray, capacity: int, width: int
    ) -> np.ndarray:
        check_size(capacity, width)
        entries = []
        for position, (names, count) in enumerate(self.counted(rows, labels)):
            passes = passing[position][np.arange(_HASHES), _cells(names)].all(axis=1)
            if passing[position].mean(axis=1).max() > _FULLEST:
                passes &= ~rows.policy.few_people(count.people)
            entries += [
                _entry(position, name) for name, ok in zip(names, passes, strict=True) if ok
            ]
        entries = [entry for entry in entries if len(entry) <= width]
        return BloomTable(int(capacity), int(width)).encode(
            entries, np.ones(len(entries), np.int64)
        )

    def readable(self, result: np.ndarray, /, **broadcast: Any) -> Any:
        entries = BloomTable(int(broadcast["capacity"]), int(broadcast["width"])).decode(result)[0]
        names: dict[str, list[str]] = {}
        for position, name in map(json.loads, entries):
            names.setdefault(f"names in {broadcast['labels'][position]}", []).append(name)
        return {label: np.array(each, object) for label, each in names.items()}


def requests(frame: Frame) -> list[Request]:
    return [LevelSketch(frame), LevelTable(frame)]


async def find(clients: ClientData, frame: Frame, labels: Sequence[str]) -> dict[str, list[str]]:
    """The levels of each of these variables of the frame that the policy lets be named, in
    order."""
    if not labels:
        return {}
    if policy_of(clients).is_open:
        keys = await LevelNames(frame).ask(clients, labels=list(labels))
        entries = [(int(key.partition(" ")[0]), key.partition(" ")[2]) for key in keys]
    else:
        entries = await _common(clients, frame, list(labels))
    return {
        label: cells.in_order(name for of, name in entries if of == position)
        for position, label in enumerate(labels)
    }


async def _common(clients: ClientData, frame: Frame, labels: list[str]) -> list[tuple[int, str]]:
    sketch = await LevelSketch(frame).ask(clients, labels=labels)
    count = Count(sketch["people"], sketch["people"], sketch["sites"])
    passing = (count.people > 0) & ~policy_of(clients).withholds(count)
    if not passing.any() or not sketch["widths"].any():
        return []
    width = _WIDTHS[np.flatnonzero(sketch["widths"])[-1]]
    names = int(passing[:, 0].sum())
    if passing.mean(axis=2).max() > _FULLEST:  # many names then share a cell
        names = min(int(sketch["widths"].sum()), 8 * names)

    def ask(capacity: int) -> Awaitable[np.ndarray]:
        asked = {"labels": labels, "passing": passing, "capacity": capacity, "width": width}
        return LevelTable(frame).ask(clients, **asked)

    return [tuple(json.loads(entry)) for entry in await BloomTable.gather(ask, names, width)]


def _entry(position: int, name: str) -> bytes:
    return json.dumps([position, name], ensure_ascii=False).encode()


def _cells(names: Sequence[str]) -> np.ndarray:
    """Each name's cell for each hash."""
    hashes = np.array(list(map(cells.hashed, names)), np.int64)
    return hashes[:, None] // _CELLS ** np.arange(_HASHES) % _CELLS
