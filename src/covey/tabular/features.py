"""How columns become a model's inputs. Every input has the mean 0 over the training rows, so 0
fills in for what is missing or was never seen."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from covey.core.datasets.table import Column
from covey.core.errors import InputError, option, warn
from covey.data import ClientData
from covey.data.readers.tables.names import listed
from covey.tabular import values
from covey.tabular.profile import Profile, of_columns

MOST_CATEGORIES, MOST_INPUTS = 100, 20_000
_FARTHEST = 1e6  # deviations from the mean; it keeps float32 finite
_ID = re.compile(r"(?i:(^|[\W_])id|^index)$|[a-z]I[Dd]$")
# What pandas and the readers call a table's index, once it has been saved as a column.
_INDEX = re.compile(r"(?i:unnamed: [\d.]+|level_0|__index_level_\d+__)")
_RARE = "values too rare to leave the sites"
_SHOWN = 5  # values in a warning


@dataclass
class Gaps:
    """Counts of cells by column: missing, of a known category, of an unseen one."""

    missing: Counter[str] = field(default_factory=Counter)
    known: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)

    def add(self, features: Sequence["Feature"], tallies: np.ndarray) -> None:
        for feature, (missing, known, unseen) in zip(features, tallies.tolist(), strict=True):
            self.missing[feature.name] += missing
            self.known[feature.name] += known
            self.unseen[feature.name] += unseen


@dataclass(frozen=True)
class Number:
    """The standardised value and, if training rows lacked some, whether it is missing. Trees get
    its bin: 0 if it is missing, and else 1 more than the number of `edges` that it reaches."""

    name: str
    mean: float
    deviation: float
    missing_share: float
    edges: list[float] | None = None

    @property
    def bins(self) -> int:
        return len(self.edges or ()) + 2

    def binned(self, column: Column) -> np.ndarray:
        return (np.searchsorted(self.edges or (), column, "right") + 1) * np.isfinite(column)

    @property
    def width(self) -> int:
        return 1 + (self.missing_share > 0)

    def encode(self, column: Column, out: np.ndarray) -> None:
        known = np.isfinite(column)
        standard = (column - np.float64(self.mean)) / self.deviation
        out[:, 0] = np.where(known, standard.clip(-_FARTHEST, _FARTHEST), 0)
        out[:, 1:] = ~known[:, None] - np.float32(self.missing_share)

    def tally(self, column: Column) -> list[int]:
        return [int(np.count_nonzero(~np.isfinite(column))), 0, 0]


@dataclass(frozen=True)
class Category:
    """One-hot, less each category's share. Where training rows lacked some, "" is a category.
    Trees get its position from 1, and 0 for what is missing or unseen."""

    name: str
    categories: list[str]
    shares: list[float]

    @property
    def width(self) -> int:
        return len(self.categories)

    @property
    def bins(self) -> int:
        return len(self.categories) + 1

    def binned(self, column: Column) -> np.ndarray:
        names, codes = values.categories(column)
        found = [self._positions.get(name, -1) + 1 if name else 0 for name in names]
        return np.array(found, np.uint8)[codes]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.categories)}

    def encode(self, column: Column, out: np.ndarray) -> None:
        names, codes = values.categories(column)
        positions = np.array([self._positions.get(name, -1) for name in names], int)[codes]
        known = np.flatnonzero(positions >= 0)
        out[known] = np.negative(self.shares)
        out[known, positions[known]] += 1

    def tally(self, column: Column) -> list[int]:
        names, codes = values.categories(column)
        kinds = np.array([bool(name) * (2 - (name in self._positions)) for name in names], np.intp)
        return np.bincount(kinds[codes], minlength=3).tolist()


Feature = Number | Category


def encode(features: Sequence[Feature], columns: Mapping[str, Column], binned: bool) -> np.ndarray:
    """The inputs of some rows."""
    if binned:
        return np.array([f.binned(columns[f.name]).astype(np.uint8) for f in features]).T
    rows = len(columns[features[0].name])
    inputs, start = np.zeros((rows, sum(f.width for f in features)), np.float32), 0
    for feature in features:
        feature.encode(columns[feature.name], inputs[:, start : start + feature.width])
        start += feature.width
    return inputs


def tally(features: Sequence[Feature], columns: Mapping[str, Column]) -> np.ndarray:
    """For each feature, the three counts of `Gaps`."""
    return np.array([f.tally(columns[f.name]) for f in features], np.int64).reshape(-1, 3)


def filled_in(*gaps: Gaps) -> dict[str, dict[str, int]]:
    return {
        "missing_cells": dict(sum((each.missing for each in gaps), Counter[str]())),
        "unseen_cells": dict(sum((each.unseen for each in gaps), Counter[str]())),
    }


def warn_of_unseen(features: Sequence[Feature], gaps: Gaps, clients: ClientData) -> None:
    """Warns where half a column's values are new: it is probably written another way."""
    for feature in features:
        unseen, known = gaps.unseen[feature.name], gaps.known[feature.name]
        if isinstance(feature, Category) and unseen >= max(known, 1):
            found = of_columns(clients, [feature.name])[0].categories
            samples = sorted(found.keys() - set(feature.categories))[:_SHOWN]
            such_as = f", such as {listed(samples)}" if samples else ""
            warn(
                f"In the column {feature.name!r}, the model does not know {unseen:,} of "
                f"{unseen + known:,} values{such_as}, and "
                f"can make no use of them. It expects "
                f"{listed(filter(None, feature.categories), _SHOWN)}. Write them as in training."
            )


def choose(profiles: Sequence[Profile], wanted: set[str]) -> tuple[list[Feature], dict[str, str]]:
    """The features, and why each other column is none. `wanted` were asked for by name."""
    found = {p.name: feature_for(p, p.name in wanted) for p in profiles}
    features = [feature for feature in found.values() if not isinstance(feature, str)]
    left_out = {name: why for name, why in found.items() if isinstance(why, str)}
    if not features:
        reasons = "".join(f"\n  {name!r}: {why}" for name, why in left_out.items())
        raise InputError(f"Besides the label, there is no column to learn from.{reasons}")
    used = {feature.name for feature in features}
    if rare := [f"{p.name!r} ({p.withheld:,})" for p in profiles if p.withheld and p.name in used]:
        warn(
            "Cells of categories that are too rare to leave the sites, and so count as unseen: "
            f"{', '.join(rare[:10])}{' and more' * (len(rare) > 10)}."
        )
    if (width := sum(feature.width for feature in features)) > MOST_INPUTS:
        raise InputError(
            f"The columns make {width:,} inputs, and the limit is {MOST_INPUTS:,}. Choose fewer "
            f"with {option('select')} or {option('ignore')}."
        )
    return features, left_out


def feature_for(column: Profile, wanted: bool) -> Feature | str:
    """The feature, or why the column makes none."""
    rows = column.count + column.missing
    if column.kind == "other":
        return "lists or bytes"
    if not column.count:
        return "empty"
    if column.numbers is not None:
        if _ID.search(column.name) and not wanted:
            return f"ids, by the name; {option('numeric')} overrules that"
        if _INDEX.fullmatch(column.name) and not wanted:
            why = "no name, like the row numbers that pandas saves"
            return f"{why}; {option('numeric')} overrules that"
        if column.constant and not column.missing:
            return "only one value"
        if column.withheld:
            return _RARE
        if column.scale is None:
            return f"numbers too large or small to square; rescale them, or see {option('missing')}"
        return Number(column.name, *column.scale, column.missing / rows)
    if column.constant and not column.missing:
        return "only one value"
    commonest = dict(itertools.islice(column.categories.items(), MOST_CATEGORIES))
    repeated = {name: count for name, count in commonest.items() if count > 1}
    if 2 * sum(repeated.values()) < column.count and not wanted:
        why = "values that rarely repeat, like ids or free text"
        return f"{why}; {option('categorical')} overrules that"
    if column.withheld and column.distinct + bool(column.missing) < 2:
        return _RARE
    column.warn_of_lookalikes()
    counts = commonest | ({"": column.missing} if column.missing else {})
    names, total = sorted(counts), sum(counts.values())
    return Category(column.name, names, [counts[name] / total for name in names])
