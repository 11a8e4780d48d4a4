"""How columns become a model's inputs. Every input has the mean 0 over the training rows, so 0
fills in for what is missing or was never seen."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from covey import frame
from covey.core.errors import InputError, option, warn
from covey.frame import Cohort, cells, roles, summaries
from covey.frame.cells import Column, listed
from covey.tabular.inputs import profile
from covey.tabular.inputs.profile import Profile

MOST_CATEGORIES, MOST_INPUTS = 100, 20_000
_FARTHEST = 1e6  # deviations from the mean; it keeps float32 finite
_RARE = "values too rare to leave the sites, or that too few sites have"
_SHOWN = 5  # values in a warning


class LeftOut(NamedTuple):
    """Why a column makes no feature, in words, and what it `holds`."""

    reason: str
    holds: Literal["ids", "free text", "other"] = "other"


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
        names, codes = cells.categories(column)
        bins = [self._positions.get(name, -1) + 1 if name else 0 for name in names]
        return np.array(bins, np.uint8)[codes]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.categories)}

    def encode(self, column: Column, out: np.ndarray) -> None:
        names, codes = cells.categories(column)
        positions = np.array([self._positions.get(name, -1) for name in names], int)[codes]
        known = np.flatnonzero(positions >= 0)
        out[known] = np.negative(self.shares)
        out[known, positions[known]] += 1

    def tally(self, column: Column) -> list[int]:
        names, codes = cells.categories(column)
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


async def warn_of_unseen(features: Sequence[Feature], gaps: Gaps, cohort: Cohort) -> None:
    """Warns where half a column's values are new: it is probably written another way."""
    for feature in features:
        unseen, known = gaps.unseen[feature.name], gaps.known[feature.name]
        if isinstance(feature, Category) and unseen >= max(known, cohort.policy.least):
            (column,) = await profile.of_columns(cohort, [feature.name])
            samples = sorted(column.categories.keys() - set(feature.categories))[:_SHOWN]
            such_as = f", such as {listed(samples)}" if samples else ""
            how_many = f"{unseen:,} of {unseen + known:,}" if cohort.policy.is_open else "most"
            warn(
                f"In the column {feature.name!r}, the model does not know {how_many} "
                f"values{such_as}, and can make no use of them. It expects "
                f"{listed(filter(None, feature.categories), _SHOWN)}. Write them as in training."
            )


async def choose(
    cohort: Cohort, profiles: Sequence[Profile]
) -> tuple[list[Feature], dict[str, str]]:
    """The features, and why each other column is none."""
    by_name = await uses(cohort, profiles)
    left_out = {name: use.reason for name, use in by_name.items() if isinstance(use, LeftOut)}
    features = checked([use for use in by_name.values() if not isinstance(use, LeftOut)], left_out)
    rare = [p.name for p in profiles if p.withheld and p.name not in left_out]
    if rare:
        warn(
            "Some categories are too rare to leave the sites, or too few sites have them, and so "
            f"count as unseen, in {listed(rare, 10)}."
        )
    return features, left_out


def checked(features: list[Feature], left_out: Mapping[str, str]) -> list[Feature]:
    if not features:
        reasons = "".join(f"\n  {name!r}: {why}" for name, why in left_out.items())
        raise InputError(f"Besides the label, there is no column to learn from.{reasons}")
    width = sum(feature.width for feature in features)
    if width > MOST_INPUTS:
        raise InputError(
            f"The columns make {width:,} inputs, and the limit is {MOST_INPUTS:,}. Choose fewer "
            f"with {option('select')} or {option('ignore')}."
        )
    for why in dict.fromkeys(left_out.values()):
        warn(f"Left out: {listed((c for c in left_out if left_out[c] == why), 10)} ({why}).")
    return features


async def uses(cohort: Cohort, profiles: Sequence[Profile]) -> dict[str, Feature | LeftOut]:
    """For each column, its feature, or why it makes none."""
    reasons, variables = ruled_out(cohort, [p.name for p in profiles]), cohort.variables
    declared = {name for name in variables if profile.is_declared(cohort, name)}
    by_name: dict[str, Feature | LeftOut] = {}
    for column in profiles:
        variable = variables[column.name]
        levels = variable.levels if variable.from_schema else ()
        by_name[column.name] = reasons.get(column.name) or _feature_for(
            column, column.name in declared, levels, cohort.policy.is_open
        )
    if cohort.policy.is_open:  # else no such column has been described
        numbers = (use for use in by_name.values() if isinstance(use, Number))
        large = [use.name for use in numbers if use.mean >= 1e5 and use.name not in declared]
        ids = await summaries.look_like_ids(cohort.clients, summaries.frame_of(large), large)
        by_name |= dict.fromkeys(ids, _by_their_look())
    return by_name


def ruled_out(cohort: Cohort, names: Collection[str]) -> dict[str, LeftOut]:
    """Those of these columns that make no feature, whatever their values."""
    types, reasons = frame.column_types(cohort.clients), {}
    for name in names:
        reason = roles.ruled_out(cohort, name)
        is_number = name in types and types[name].dtype.kind != "U"
        is_bare_number = is_number and not profile.is_declared(cohort, name)
        if reason:
            holds_ids = roles.holds_ids(cohort, name)
            reasons[name] = LeftOut(reason, "ids" if holds_ids else "other")
        elif roles.is_code(name) and is_bare_number:
            cure = f"{option('categorical')} overrules that"
            reasons[name] = LeftOut(f"{roles.IDS}, by the name; {cure}", "ids")
    return reasons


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


def _by_their_look() -> LeftOut:
    cure = f"{option('numeric')} overrules that"
    return LeftOut(f"{roles.IDS}, by the look of the numbers; {cure}", "ids")


def _feature_for(
    column: Profile, wanted: bool, levels: Sequence[str], is_open: bool
) -> Feature | LeftOut:
    if column.kind in ("other", "id"):
        return _by_their_look() if column.kind == "id" else LeftOut("lists or bytes")
    if not column.count:
        return LeftOut(_RARE if column.is_hidden else "empty")
    if column.constant and not column.missing and not column.withheld:
        return LeftOut("only one value")
    if column.numbers is None:
        return _category_for(column, wanted, levels)
    if column.scale is not None:
        return Number(column.name, *column.scale, column.missing / (column.count + column.missing))
    if not is_open and np.isnan(column.numbers.mean):
        return LeftOut("a mean that would rest on too few people or sites")
    return LeftOut(
        f"numbers too large or small to square; rescale them, or see {option('missing')}"
    )


def _category_for(column: Profile, wanted: bool, levels: Sequence[str]) -> Category | LeftOut:
    if roles.are_dates(column.categories) and not wanted:
        return LeftOut(roles.DATES)
    commonest = dict(itertools.islice(column.categories.items(), MOST_CATEGORIES))
    repeated = sum(count for count in commonest.values() if count > 1)
    if 2 * repeated < column.count and not wanted:
        return LeftOut(f"{roles.FREE_TEXT}; {option('categorical')} overrules that", "free text")
    if column.withheld and column.distinct + bool(column.missing) < 2:
        return LeftOut(_RARE)
    column.warn_of_lookalikes()
    counts = commonest | ({"": column.missing} if column.missing else {})
    order = {cells.level_name(level): position for position, level in enumerate(levels)}
    names, total = sorted(counts, key=lambda n: (order.get(n, -1), n)), sum(counts.values())
    return Category(column.name, names, [counts[name] / total for name in names])
