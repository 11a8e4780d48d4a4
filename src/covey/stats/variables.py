"""What a name or an expression stands for, and its values in one client's rows."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.core.errors import InputError, option
from covey.core.types import STRING, TensorType
from covey.data.readers.tables.names import key
from covey.stats.syntax import COMPARISONS, Node, parse
from covey.tabular import values
from covey.tabular.reading import spelled

_FUNCTIONS = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")
_OPERATORS: dict[str, Any] = {
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_TRUTHS = ["false", "true"]

Categories = tuple[list[str], np.ndarray]  # names, and for each row the position of its name


class Variable:
    """A factor of a formula, or what an option such as `time=` names.

    It is a `column` as it stands, the `site`, or else computed. It is a `category` if it is text,
    true or false, or wrapped in `C()`, which may name its `reference` level.
    """

    def __init__(self, node: Node, types: Mapping[str, TensorType], sites: list[str]) -> None:
        self.label, self.reference, self._types = node.label, None, types
        if wrapped := node.calls("C"):
            self.reference, node = _reference(node), node.parts[0]
        self.node = node = node.bare
        named = node.kind == "name"
        self.site = named and key(node.value) in set(map(key, sites)) - set(map(key, types))
        self.reads = [] if self.site else [self._checked(name) for name in node.columns()]
        self.column = self.reads[0] if named and not self.site else None
        self.dtype = types[self.column].dtype if self.column else None
        self.text = self.site or (self.column is not None and self.dtype == STRING)
        self.truth = node.kind in COMPARISONS or self.dtype == np.dtype(bool)
        self.category = wrapped or self.text or self.truth
        self.title = self.column or node.label
        if not self.site and not self.reads:
            raise InputError(f"{self.label!r} names no column.")
        if not named:
            self._check(node)

    @classmethod
    def of(cls, text: str, types: Mapping[str, TensorType], sites: list[str]) -> "Variable":
        """An option's value: a column's name, however odd, or else an expression."""
        odd = isinstance(text, str) and key(text) in map(key, types)
        return cls(Node("name", text, text) if odd else parse(text), types, sites)

    def numbers(self, columns: Mapping[str, Any]) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self._computed(self.node, columns), np.float64)

    def categories(self, columns: Mapping[str, Any]) -> Categories:
        if self.truth:
            return _TRUTHS, (self.numbers(columns) > 0).astype(np.intp)
        return values.categories(columns[self.column] if self.column else self.numbers(columns))

    def written(self, level: str) -> str:
        """A level as statsmodels writes it."""
        if self.truth:
            return level.title()
        return level if self.text or (self.dtype and self.dtype.kind in "iu") else str(float(level))

    def _computed(self, node: Node, columns: Mapping[str, Any]) -> Any:
        node = node.bare
        if node.kind == "name":
            return np.asarray(columns[spelled(self._types, node.value)], np.float64)
        if node.kind == "number":
            return node.value
        if match := self._match(node):
            names, codes = values.categories(columns[match[0]])
            return np.array([(n == match[1]) == (node.kind == "==") for n in names], float)[codes]
        parts = [self._computed(part, columns) for part in node.parts]
        if node.kind == "sum":
            signed = (x if sign == "+" else -x for sign, x in zip(node.value, parts, strict=True))
            return functools.reduce(np.add, signed)
        if node.kind == "call":
            return getattr(np, _function(node))(*parts)
        found = _OPERATORS[node.kind](*parts)
        if node.kind in COMPARISONS:  # or `log(-1) > 0` would pass for false
            return np.where(np.isnan(parts[0]) | np.isnan(parts[1]), np.nan, found)
        return found

    @property
    def match(self) -> tuple[str, str] | None:
        """The column and the value, if this is like `status == 'dead'`."""
        return self._match(self.node)

    def _match(self, node: Node) -> tuple[str, str] | None:
        if node.kind not in ("==", "!="):
            return None
        name, value = sorted((part.bare for part in node.parts), key=lambda p: p.kind != "name")
        if name.kind != "name" or value.kind not in ("text", "number"):
            return None
        column = spelled(self._types, name.value)
        if value.kind == "number" and self._types[column].dtype == np.dtype(bool):
            return None
        return column, values.category(str(value.value))

    def _checked(self, name: str) -> str:
        if self._types[column := spelled(self._types, name)].shape != ():
            raise InputError(f"The column {column!r} holds lists, which make no variable.")
        return column

    def _check(self, node: Node) -> None:
        node = node.bare
        if node.kind == "name" and self._types[spelled(self._types, node.value)].dtype == STRING:
            raise InputError(
                f"In {self.label!r}, the column {node.value!r} holds text. Compare it with == or "
                f"!=, or if it should hold numbers, name it in {option('numeric')}."
            )
        known = node.kind in ("name", "number", "sum", *_OPERATORS) or (
            node.kind == "call" and _function(node) in _FUNCTIONS and len(node.parts) == 1
        )
        if not known:
            raise InputError(
                f"covey cannot compute {node.label!r}. It knows + - * / **, comparisons, "
                f"{', '.join(_FUNCTIONS)}, I(), Q() and C(). Offsets and strata are options."
            )
        if node.kind in COMPARISONS and any(part.kind in COMPARISONS for part in node.parts):
            raise InputError(f"In {node.label!r}, write two comparisons as (a < x) * (x < b).")
        for part in () if self._match(node) else node.parts:
            self._check(part)


def _function(call: Node) -> str:
    return call.value.removeprefix("np.")


def _reference(call: Node) -> str | None:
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
    return values.category(str(given[0].value))
