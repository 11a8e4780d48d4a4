"""Terms: what makes a model's columns from one variable, with a state that it learns from
totals."""

import abc
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import InputError
from covey.frame import cells
from covey.frame.formulas.syntax import Node

_MOST_DF = 50


class Term(abc.ABC):
    """Its `choices` stand for its columns."""

    @abc.abstractmethod
    def choices(self, full: bool) -> list[int]:
        """If it is to be `full`, a category has a column for its reference level too."""

    def prepared(self, values: np.ndarray) -> np.ndarray:
        """What `column` takes, made once for all choices."""
        return values

    @abc.abstractmethod
    def column(self, prepared: np.ndarray, choice: int) -> np.ndarray: ...


@dataclass(frozen=True)
class Number(Term):
    """The values as they are."""

    def choices(self, full: bool) -> list[int]:
        return [0]

    def column(self, prepared: np.ndarray, choice: int) -> np.ndarray:
        return prepared


@dataclass(frozen=True)
class Category(Term):
    """An indicator for each of its `levels` but the reference. Its values are their positions."""

    levels: tuple[str, ...]
    wanted_reference: str | None = None

    @property
    def reference(self) -> int:
        return (
            self.levels.index(self.wanted_reference) if self.wanted_reference in self.levels else 0
        )

    def choices(self, full: bool) -> list[int]:
        return [level for level in range(len(self.levels)) if full or level != self.reference]

    def column(self, prepared: np.ndarray, choice: int) -> np.ndarray:
        return prepared == choice


@dataclass(frozen=True)
class NaturalSpline(Term):
    """The basis of R's `splines::ns`. The first and last of its `knots` are the boundary, beyond
    which it is a straight line."""

    knots: tuple[float, ...]

    def choices(self, full: bool) -> list[int]:
        return list(range(len(self.knots) - 1))

    def prepared(self, values: np.ndarray) -> np.ndarray:
        inside = np.clip(values, self.knots[0], self.knots[-1])
        basis = self._spline(inside)
        beyond = np.flatnonzero(values != inside)
        basis[beyond] += (values - inside)[beyond, None] * self._spline(inside[beyond], 1)
        return basis.T

    def column(self, prepared: np.ndarray, choice: int) -> np.ndarray:
        return prepared[choice]

    @functools.cached_property
    def _spline(self) -> Any:
        """The cubic B-splines but the first, combined so that none bends at the boundary."""
        from scipy.interpolate import BSpline

        ends = [self.knots[0], self.knots[-1]]
        knots = np.sort([*self.knots, *ends * 3])
        without_first = np.eye(len(knots) - 4)[:, 1:]
        bends = BSpline(knots, without_first, 3)(ends, 2)
        straight = np.linalg.qr(bends.T, mode="complete").Q[:, 2:]
        return BSpline(knots, without_first @ straight, 3)


@dataclass(frozen=True)
class SplineSettings:
    """The arguments of `ns(x, df=3)` or `ns(x, knots=[50, 60], boundary=[20, 90])`."""

    df: int
    knots: tuple[float, ...] | None
    boundary: tuple[float, ...] | None

    @classmethod
    def of(cls, call: Node) -> "SplineSettings":
        given: dict[str, tuple[float, ...]] = {}
        for argument in call.parts[1:]:
            name, value = ("df", argument)
            if argument.kind == "=":
                name, value = argument.parts[0].label, argument.parts[1]
            given[name.replace("Boundary.knots", "boundary")] = _written_numbers(value, call)
        df, knots, boundary = (given.pop(name, None) for name in ("df", "knots", "boundary"))
        if given or (df is None) == (knots is None) or len(boundary or (0, 1)) != 2:
            raise _no_spline(call)
        count = len(knots) + 1 if knots else (df or ())[0]
        if count not in range(1, _MOST_DF + 1):
            raise InputError(f"In {call.label!r}, df is a whole number from 1 to {_MOST_DF}.")
        return cls(int(count), knots and tuple(sorted(knots)), boundary and tuple(sorted(boundary)))


def reference_of(call: Node) -> str | None:
    """Takes `C(x, Treatment(reference='a'))`, `C(x, Treatment('a'))` and `C(x, reference='a')`."""
    given = call.parts[1:]
    if len(given) == 1 and given[0].calls("Treatment"):
        given = given[0].parts
    if len(given) == 1 and given[0].kind == "=" and given[0].parts[0].label == "reference":
        given = given[0].parts[1:]
    if not given:
        return None
    if len(given) > 1 or given[0].kind not in ("text", "number"):
        raise InputError(f"{call.label!r} is not like C(x) or C(x, Treatment('reference level')).")
    return cells.level_name(given[0].value)


def _written_numbers(node: Node, call: Node) -> tuple[float, ...]:
    try:
        items = node.bare.parts if node.bare.kind == "list" else [node.bare]
        return tuple(float(item.label) for item in items)
    except ValueError:
        raise _no_spline(call) from None


def _no_spline(call: Node) -> InputError:
    return InputError(
        f"{call.label!r} is not like ns(age, df=3) or ns(age, knots=[50, 60], boundary=[20, 90])."
    )
