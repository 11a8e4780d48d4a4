"""What a model predicts: one of some classes, or a number."""

import re
import shlex
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.cli.options import Target, Task
from covey.cli.tabular import values
from covey.cli.tabular.profile import MOST_CLASSES, Profile
from covey.core.errors import InputError
from covey.data.readers.tables.names import listed

FEW = 20  # so many different whole numbers are taken for classes
UNKNOWN = -1
# Dashes, dots, and a spreadsheet's errors such as #DIV/0!
_PLACEHOLDER = re.compile(r"[-._?\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}]+|#[A-Z/0]+[!?]")


@dataclass(frozen=True)
class Classes:
    """`numeric` says that the column is read as numbers. With `rest`, the second of two classes
    stands for all values but the first."""

    name: str
    classes: list[str]
    commonest: int
    numeric: bool
    rest: bool

    @property
    def width(self) -> int:
        return len(self.classes)

    def encode(self, column: Any) -> np.ndarray:
        names, codes = values.categories(column)
        positions = {name: position for position, name in enumerate(self.classes)}
        other = 1 if self.rest else UNKNOWN
        return np.array([positions.get(name, other) for name in names], np.int32)[codes]

    def count(self, encoded: np.ndarray) -> dict[str, int]:
        counts = np.bincount(encoded[encoded != UNKNOWN])
        return {self.classes[at]: int(counts[at]) for at in np.flatnonzero(counts)}


@dataclass(frozen=True)
class Amount:
    """The model predicts the standardised value."""

    name: str
    mean: float
    deviation: float

    width = 1
    numeric = True

    def encode(self, column: Any) -> np.ndarray:
        return ((column - np.float64(self.mean)) / self.deviation).astype(np.float32)


Label = Classes | Amount


def choose(column: Profile, target: Target) -> Label:
    """It warns if the label's values could have been meant otherwise."""
    name = f"The label {column.name!r}"
    if column.kind == "other":
        raise InputError(f"{name} holds lists or bytes. Choose a column of classes or numbers.")
    if not column.count:
        raise InputError(f"{name} is missing in every training row.")
    if column.distinct == 1:
        raise InputError(
            f"{name} is {listed(column.categories)} in every training row: nothing to learn."
        )
    column.warn_of_lookalikes()
    if blanks := list(filter(_PLACEHOLDER.fullmatch, column.categories)):
        warnings.warn(
            f"{name} has {listed(blanks)}, which counts as a value like any other. If it stands "
            f"for a missing one, pass --missing {shlex.quote(','.join(blanks))}",
            stacklevel=1,
        )
    if target.one_vs_rest is not None:
        return _against_rest(column, values.category(target.one_vs_rest))
    if (target.task or _guess_task(column)) is Task.NUMBERS:
        if column.kind == "text":
            raise InputError(
                f"{name} holds text, such as {listed(column.categories, 3)}, not numbers."
            )
        if column.scale is None:
            raise InputError(f"{name} has numbers too large or small to square. Rescale them.")
        return Amount(column.name, *column.scale)
    if column.distinct > min(MOST_CLASSES, max(FEW, column.count // 2)):
        cure = "Pass --task numbers" if column.kind == "numbers" else "Choose another"
        raise InputError(
            f"{name} has {_how_many(column)} different values in {column.count:,} training rows, "
            f"too many for classes. {cure}, or make two classes with --one-vs-rest VALUE."
        )
    classes = _in_order(column)
    commonest = classes.index(next(iter(column.categories)))
    return Classes(column.name, classes, commonest, _is_numeric(column), rest=False)


def _guess_task(column: Profile) -> Task:
    if column.kind == "text" or column.distinct <= 2:
        return Task.CLASSES
    if not all(float(value).is_integer() for value in column.categories):
        return Task.NUMBERS
    few = column.distinct <= FEW
    taken, other = (Task.CLASSES, Task.NUMBERS) if few else (Task.NUMBERS, Task.CLASSES)
    warnings.warn(
        f"The label {column.name!r} has {_how_many(column)} different whole numbers, and is taken "
        f"as {taken}. If that is wrong, pass --task {other}.",
        stacklevel=1,
    )
    return taken


def _in_order(column: Profile) -> list[str]:
    return sorted(column.categories, key=float if _is_numeric(column) else str)


def _against_rest(column: Profile, value: str) -> Classes:
    if value not in column.categories:
        raise InputError(
            f"--one-vs-rest names {value!r}, which the label {column.name!r} never is in the "
            f"training rows. It is {listed(_in_order(column), 10)}."
        )
    commonest = int(2 * column.categories[value] < column.count)
    return Classes(column.name, [value, f"not {value}"], commonest, _is_numeric(column), rest=True)


def _is_numeric(column: Profile) -> bool:
    return column.kind == "numbers" and not {"true", "false"} & column.categories.keys()


def _how_many(column: Profile) -> str:
    return f"more than {MOST_CLASSES:,}" if column.distinct > MOST_CLASSES else str(column.distinct)
