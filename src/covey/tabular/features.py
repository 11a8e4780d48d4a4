"""How columns become a model's inputs. Every input has the mean 0 over the training rows, so 0
fills in for what is missing or was never seen."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Column
from covey.core.errors import InputError, option, warn
from covey.core.types import STRING, TensorType, Type
from covey.data import ClientData
from covey.data.built_ins import Measure, summed
from covey.data.readers.tables.codebook import Definition
from covey.data.readers.tables.names import listed
from covey.data.variables import holds_codes
from covey.tabular import reading, values
from covey.tabular.profile import Profile, of_columns

MOST_CATEGORIES, MOST_INPUTS = 100, 20_000
_FARTHEST = 1e6  # deviations from the mean; it keeps float32 finite
_ID = re.compile(
    r"(?i:(^|[\W_])(id|mrn|ssn|uid|uuid|upn|urn)|^(index|patid|pid|ptid|rid|u?subjid|accession)"
    r"|^(patient|subject|record|case|chart|study|participant|admission|encounter|account|hospital"
    r"|nhs|accession|medical[\W_]?record)[\W_]?(id|no\.?|nr|nbr|num|number|#))$|[a-z](I[Dd]|MRN)$"
)
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Za-z]{3})\3\d{4}|\d\d?/\d\d?/\d\d)([T ].*)?"
)
IDS, FREE_TEXT = "ids", "values that rarely repeat, like ids or free text"
_DATES = "dates; a schema can make the time between two of them a variable"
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


def choose(
    clients: ClientData,
    profiles: Sequence[Profile],
    agreed: Mapping[str, Definition],
    wanted: set[str],
) -> tuple[list[Feature], dict[str, str]]:
    """The features, and why each other column is none. `wanted` were asked for by name."""
    found = uses(clients, profiles, agreed, wanted)
    left_out = {name: why for name, why in found.items() if isinstance(why, str)}
    features = checked([use for use in found.values() if not isinstance(use, str)], left_out)
    used = {feature.name for feature in features}
    if rare := [f"{p.name!r} ({p.withheld:,})" for p in profiles if p.withheld and p.name in used]:
        warn(
            "Cells of categories that are too rare to leave the sites, and so count as unseen: "
            f"{', '.join(rare[:10])}{' and more' * (len(rare) > 10)}."
        )
    return features, left_out


def checked(features: list[Feature], left_out: Mapping[str, str]) -> list[Feature]:
    if not features:
        reasons = "".join(f"\n  {name!r}: {why}" for name, why in left_out.items())
        raise InputError(f"Besides the label, there is no column to learn from.{reasons}")
    if (width := sum(feature.width for feature in features)) > MOST_INPUTS:
        raise InputError(
            f"The columns make {width:,} inputs, and the limit is {MOST_INPUTS:,}. Choose fewer "
            f"with {option('select')} or {option('ignore')}."
        )
    for why in dict.fromkeys(left_out.values()):
        warn(f"Left out: {listed((c for c in left_out if left_out[c] == why), 10)} ({why}).")
    return features


def uses(
    clients: ClientData,
    profiles: Sequence[Profile],
    agreed: Mapping[str, Definition],
    wanted: set[str],
) -> dict[str, Feature | str]:
    """For each column, its feature, or why it makes none."""
    types, found = reading.column_types(clients), dict[str, Feature | str]()
    for p in profiles:
        own, named = agreed.get(p.name), p.name in wanted
        why = ruled_out(p.name, types[p.name], own, named)
        found[p.name] = why or _feature_for(p, named or bool(own), own.levels if own else ())
    large = [
        p.name
        for p in profiles
        if isinstance(own_use := found[p.name], Number) and own_use.mean >= 1e5 and p.count >= 50
        if p.name not in wanted and p.name not in agreed
    ]
    for name, unlike in zip(large, _unlike_ids(clients, names=large) if large else (), strict=True):
        if not unlike:
            found[name] = f"{IDS}, by the look of the numbers; {option('numeric')} overrules that"
    return found


@summed("tabular.unlike_ids")
def _unlike_ids(element: Type, *, names: list[str]) -> Measure:
    """For each column, how many clients have anything but different whole numbers of one length."""

    def unlike(column: np.ndarray) -> bool:
        own = np.sort(column[np.isfinite(column)].astype(np.float64))
        if not len(own):
            return False
        return (
            (own % 1).any()
            or not np.diff(own).all()
            or len({len(f"{x:.0f}") for x in own[[0, -1]]}) > 1
        )

    def measure(rows: Dataset) -> np.ndarray:
        columns = rows.columns()
        return np.array([unlike(columns[name]) for name in names], np.int64)

    return measure


def ruled_out(name: str, leaf: TensorType, agreed: Definition | None, wanted: bool) -> str:
    """Why a column makes no feature, whatever its values."""
    if leaf.shape != ():
        return "lists or bytes"
    if agreed is not None:
        kinds = {"id": f"{IDS}, by the schema", "text": "text, by the schema", "date": _DATES}
        return kinds.get(agreed.type, "")
    if wanted or not (_ID.search(name) or _INDEX.fullmatch(name)):
        return ""
    if leaf.dtype == STRING or holds_codes(name):
        return f"{IDS}, by the name; {option('categorical')} overrules that"
    why = (
        "by the name"
        if _ID.search(name)
        else "or with no name, like the row numbers that pandas saves"
    )
    return f"{IDS}, {why}; {option('numeric')} overrules that"


def holds_dates(column: Profile) -> bool:
    first = list(itertools.islice(column.categories, MOST_CATEGORIES))
    return 2 * sum(bool(_DATE.fullmatch(text)) for text in first) > len(first)


def warn_of_far(
    far: Mapping[str, tuple[int, float]], ranges: Mapping[str, Sequence[float]]
) -> None:
    """`far` has, by column, the number of such values and one of them."""
    for name, (count, value) in itertools.islice(far.items(), 10):
        warn(
            f"In the column {name!r}, values such as {value:g} lie far outside the range of "
            f"training, about {ranges[name][0]:.4g} to {ranges[name][1]:.4g}: {count:,} of them. "
            "Their predictions are guesses. Check the unit, and any code for a missing value."
        )


def _feature_for(column: Profile, wanted: bool, levels: Sequence[str]) -> Feature | str:
    rows = column.count + column.missing
    if column.kind == "other":
        return "lists or bytes"
    if not column.count:
        return "empty"
    if column.numbers is not None:
        if column.constant and not column.missing:
            return "only one value"
        if column.withheld:
            return _RARE
        if column.scale is None:
            return f"numbers too large or small to square; rescale them, or see {option('missing')}"
        return Number(column.name, *column.scale, column.missing / rows)
    if column.constant and not column.missing:
        return "only one value"
    if holds_dates(column) and not wanted:
        return _DATES
    commonest = dict(itertools.islice(column.categories.items(), MOST_CATEGORIES))
    repeated = {name: count for name, count in commonest.items() if count > 1}
    if 2 * sum(repeated.values()) < column.count and not wanted:
        return f"{FREE_TEXT}; {option('categorical')} overrules that"
    if column.withheld and column.distinct + bool(column.missing) < 2:
        return _RARE
    column.warn_of_lookalikes()
    counts = commonest | ({"": column.missing} if column.missing else {})
    order = {values.category(level): at for at, level in enumerate(levels)}
    names, total = sorted(counts, key=lambda n: (order.get(n, -1), n)), sum(counts.values())
    return Category(column.name, names, [counts[name] / total for name in names])
