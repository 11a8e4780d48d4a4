"""What a model predicts: one of some classes, or a number."""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import InputError, option, warn
from covey.frame import cells
from covey.frame.cells import Column, listed
from covey.tabular.inputs.profile import MOST_CLASSES, Profile
from covey.tabular.options import Target, Task

FEW = 20  # so many different whole numbers are taken for classes
UNKNOWN = -1
# Dashes, dots, and a spreadsheet's errors such as #DIV/0!
_PLACEHOLDER = re.compile(r"[-._?\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}]+|#[A-Z/0]+[!?]")


@dataclass(frozen=True)
class Classes:
    """A label of classes. `numeric` says that the column is read as numbers. With `rest`, the
    second of two classes stands for all values but the first."""

    name: str
    classes: list[str]
    numeric: bool
    rest: bool
    commonest: int | None = None  # a private model does not know it

    @property
    def width(self) -> int:
        return len(self.classes)

    def encode(self, column: Column) -> np.ndarray:
        names, codes = cells.categories(column)
        positions = {name: position for position, name in enumerate(self.classes)}
        other = 1 if self.rest else UNKNOWN
        return np.array([positions.get(name, other) for name in names], np.int32)[codes]

    def count(self, encoded: np.ndarray) -> dict[str, int]:
        counts = np.bincount(encoded[encoded != UNKNOWN])
        return {self.classes[at]: int(counts[at]) for at in np.flatnonzero(counts)}

    def about(self) -> dict[str, Any]:
        baseline = self.classes[self.commonest or 0]
        return {
            "label": self.name,
            "task": "classes",
            "classes": self.classes,
            "baseline": baseline,
        }

    def spelling(self, written: Mapping[str, str], dtype: np.dtype) -> dict[str, Any]:
        """How the table writes the classes, as JSON for `own_values`."""
        spelling = {"dtype": dtype.name}
        with contextlib.suppress(ValueError):  # a schema may have turned numbers into words
            if dtype.kind != "U" and len(self.own_values(spelling)):
                return spelling
        return {"dtype": "str", "text": [written.get(name, name) for name in self.classes]}

    def own_values(self, spelling: Mapping[str, Any]) -> np.ndarray:
        """The classes as the table has them. Without a `spelling`, their names decide the type."""
        names = self.classes[:1] if self.rest else self.classes
        dtype, truths = spelling.get("dtype"), {"false", "true"}.issuperset(names)
        if dtype == "str" or not (dtype or truths or self.numeric):
            return np.array(spelling.get("text", self.classes), object)
        own = np.array([json.loads(name.replace("inf", "Infinity")) for name in names], dtype)
        return np.array([own.item(), self.classes[1]], object) if self.rest else own

    def warn_if_all_are_the_rest(self, counts: Mapping[str, int]) -> None:
        """With `rest` no class is unknown, so this is the only sign of another spelling."""
        if self.rest and not counts[self.classes[0]]:
            warn(
                f"The label {self.name!r} is never {self.classes[0]!r} in these rows, so all "
                f"count as {self.classes[1]!r}. Check that it is written as in training."
            )


@dataclass(frozen=True)
class Amount:
    """A label of numbers. The model predicts the standardised value. A private model's `mean` is
    only a centre, so its baseline is an `offset` from that, in deviations."""

    name: str
    mean: float
    deviation: float
    offset: float | None = None

    width = 1
    numeric = True
    classes = ()

    def encode(self, column: Column) -> np.ndarray:
        return ((column - np.float64(self.mean)) / self.deviation).astype(np.float32)

    @property
    def baseline(self) -> float:
        return self.mean + (self.offset or 0) * self.deviation

    def about(self) -> dict[str, Any]:
        return {"label": self.name, "task": "numbers", "baseline": self.baseline}


Label = Classes | Amount


def choose(column: Profile, target: Target, levels: Sequence[str], is_open: bool) -> Label:
    """The label as classes or as a number, with a warning where it could be meant otherwise."""
    name = f"The label {column.name!r}"
    if column.kind == "other":
        raise InputError(f"{name} holds lists or bytes. Choose a column of classes or numbers.")
    if column.is_hidden:
        raise InputError(f"{name} has values at too few sites, or of too few people.")
    if not column.count:
        raise InputError(f"{name} is missing in every training row.")
    if column.distinct == 1 and not column.withheld:
        raise InputError(
            f"{name} is {listed(column.categories)} in every training row: nothing to learn."
        )
    column.warn_of_lookalikes()
    blanks = list(filter(_PLACEHOLDER.fullmatch, column.categories))
    if blanks:
        warn(
            f"{name} has {listed(blanks)}, which counts as a value like any other. If it stands "
            f"for a missing one, pass {option('missing', blanks)}"
        )
    if target.one_vs_rest is not None:
        return _against_rest(column, cells.level_name(target.one_vs_rest))
    if (target.task or _guess_task(column)) == "numbers":
        if column.kind == "text":
            raise InputError(
                f"{name} holds text, such as {listed(column.categories, 3)}, not numbers."
            )
        if column.scale is None:
            if math.isnan(column.numbers.mean) and not is_open:  # type: ignore[union-attr]
                raise InputError(
                    f"{name} has a mean that rests on too few people to leave the sites."
                )
            raise InputError(f"{name} has numbers too large or small to square. Rescale them.")
        return Amount(column.name, *column.scale)
    if column.distinct > min(MOST_CLASSES, max(FEW, column.count // 2)):
        cure = f"Pass {option('task', 'numbers')}" if column.kind == "numbers" else "Choose another"
        raise InputError(
            f"{name} has {_how_many(column)} different values in {column.count:,} training rows, "
            f"too many for classes. {cure}, or make two classes with {option('one_vs_rest')}."
        )
    if column.withheld:
        rare = (
            f"{name} has classes that are too rare to leave the sites, or that too few sites have"
        )
        if column.distinct < 2 or 2 * column.unnamed > column.count:
            raise InputError(f"{rare}. If sites write it differently, give a {option('schema')}.")
        warn(f"{rare}. The model learns nothing from those rows, and never predicts them.")
    agreed = [name for name in map(cells.level_name, levels) if name in column.categories]
    classes = agreed or in_order(column)
    commonest = classes.index(next(iter(column.categories)))
    return Classes(column.name, classes, _is_numeric(column), False, commonest)


def _guess_task(column: Profile) -> Task:
    if column.kind == "text" or column.distinct + column.unnamed <= 2:
        return "classes"
    if column.has_fractions:
        return "numbers"
    few = column.distinct + column.unnamed <= FEW
    taken: Task = "classes" if few else "numbers"
    other = "numbers" if few else "classes"
    warn(
        f"The label {column.name!r} has {_how_many(column)} different whole numbers, and is taken "
        f"as {taken}. If that is wrong, pass {option('task', other)}."
    )
    return taken


def in_order(column: Profile) -> list[str]:
    return sorted(column.categories, key=float if _is_numeric(column) else str)


def _against_rest(column: Profile, value: str) -> Classes:
    if value not in column.categories and column.withheld:
        raise InputError(
            f"{option('one_vs_rest')} names {value!r}, which too few people or sites have as the "
            f"label {column.name!r}. If sites write it differently, give a {option('schema')}."
        )
    if value not in column.categories:
        raise InputError(
            f"{option('one_vs_rest')} names {value!r}, which the label {column.name!r} never is in "
            f"the training rows. It is {listed(in_order(column), 10)}."
        )
    commonest = int(2 * column.categories[value] < column.count)
    return Classes(column.name, [value, f"not {value}"], _is_numeric(column), True, commonest)


def _is_numeric(column: Profile) -> bool:
    return column.kind == "numbers" and not {"true", "false"} & column.categories.keys()


def _how_many(column: Profile) -> str:
    if column.unnamed:
        return f"up to {column.distinct + column.unnamed:,}"
    return f"more than {MOST_CLASSES:,}" if column.distinct > MOST_CLASSES else str(column.distinct)
