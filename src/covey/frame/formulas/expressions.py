"""What an expression stands for, and its values in one client's rows.

A missing value is NaN, and stays so through arithmetic and comparisons. `and`, `or` and `not`
follow SQL: false and missing is false.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from covey.core.errors import InputError, option
from covey.data import Variable, as_days
from covey.data.readers.tables.names import is_record_number, may_be_record_number, may_number_rows
from covey.frame import cells
from covey.frame.formulas.syntax import COMPARISONS, CONDITIONS, Node, parse

Kind = Literal["number", "boolean", "text", "date"]
Columns = Mapping[str, Any]

BOOLEAN_LEVELS = ["false", "true"]
_FUNCTIONS = {
    name: getattr(np, name)
    for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "floor", "ceil")
}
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


@dataclass(frozen=True)
class Expression:
    """A column, or something computed from columns.

    >>> Expression.of("age > 65 or sex == 'f'").numbers(
    ...     {"age": np.array([70, 50, np.nan]), "sex": cells.as_text(["m", "m", "f"])}
    ... )
    array([1., 0., 1.])
    """

    node: Node

    @classmethod
    def of(cls, text: str, columns: Collection[str] = ()) -> "Expression":
        """The name of one of these `columns`, however odd, or else an expression."""
        if isinstance(text, str) and cells.find_column(columns, text) is not None:
            return cls(Node("name", text, text))
        return cls(parse(text).bare)

    @property
    def label(self) -> str:
        return self.node.label

    @property
    def name(self) -> str | None:
        """The name, if it is one and no more."""
        return self.node.value if self.node.kind == "name" else None

    @property
    def is_condition(self) -> bool:
        return self.node.kind in CONDITIONS

    @property
    def equality(self) -> tuple[str, str] | None:
        """The column and the value, if this is like `status == 'dead'` or `status != 0`."""
        if self.node.kind not in ("==", "!="):
            return None
        name, value = sorted(
            (part.bare for part in self.node.parts), key=lambda p: p.kind != "name"
        )
        if name.kind == "name" and value.kind in ("text", "number"):
            return name.value, cells.level_name(value.value)
        return None

    @property
    def tests_one_code(self) -> bool:
        """Whether it only tests a column for some codes, as `status in [1, 2]` does."""
        node = self.node.parts[0].bare if self.node.kind == "not" else self.node
        if node.kind == "in":
            return node.parts[0].bare.kind == "name" and len(list(node.columns())) == 1
        return self.equality is not None

    @property
    def can_be_undefined(self) -> bool:
        """Whether it has a function, a power, or a division by anything but a number."""
        for node in self.node.walk():
            if node.kind in ("call", "**"):
                return True
            if node.kind == "/" and any(node.parts[1].columns()):
                return True
        return False

    def reads(self, columns: Collection[str]) -> list[str]:
        """The columns that it reads, as the table spells them."""
        return list(dict.fromkeys(cells.spelled(columns, name) for name in self.node.columns()))

    def steps(self) -> Iterator["Expression"]:
        """Itself and each part of it that is computed from columns. `abs` takes a step that is not
        written, the test of the sign. What a logarithm is taken of may be as skewed as it likes."""
        node = self.node
        if not node.parts or node.kind in ("list", "missing") or not any(node.columns()):
            return
        if not (node.kind == "not" and node.parts[0].bare.kind == "missing"):
            yield self
        for part in (Expression(part.bare) for part in node.parts):
            if node.calls("abs", "np.abs"):
                zero = Node("number", "0", 0.0)
                yield Expression(Node("<", f"{part.label} < 0", "<", (part.node, zero)))
            for step in part.steps():
                if not (step == part and _function(node).startswith("log")):
                    yield step

    def kind(self, variables: Mapping[str, Variable]) -> Kind:
        """What its values are. It refuses what makes no sense, such as the logarithm of text."""
        if not any(self.node.columns()):
            raise InputError(f"{self.label!r} names no column.")
        return _Checker(self.label, variables).kind(self.node)

    def numbers(self, columns: Columns) -> np.ndarray:
        """Its values as float64. A date is in days."""
        with np.errstate(all="ignore"):
            return np.asarray(_evaluated(self.node, columns), np.float64)

    def undefined(self, columns: Columns) -> np.ndarray:
        """The rows where some part of it has no finite value although its columns have, as the
        logarithm of a negative number."""
        undefined = np.zeros(len(columns[self.reads(columns)[0]]), bool)
        for node in self.node.walk():
            if node.kind in ("call", "sum", "*", "/", "**") and any(node.columns()):
                part = Expression(node)
                known = [cells.is_known(columns[name]) for name in part.reads(columns)]
                undefined |= ~np.isfinite(part.numbers(columns)) & np.all(known, axis=0)
        return undefined

    def near_misses(self, columns: Columns) -> np.ndarray:
        """The rows that have a text which it compares with, but in other letter case."""
        misses = np.zeros(len(columns[self.reads(columns)[0]]), bool)
        for name, texts in _compared_texts(self.node).items():
            column = columns[cells.spelled(columns, name)]
            if cells.is_text(column):
                names, codes = cells.categories(column)
                folded = {text.casefold() for text in texts}
                is_near = [each not in texts and each.casefold() in folded for each in names]
                misses |= np.array(is_near, bool)[codes]
        return misses

    def categories(self, columns: Columns) -> tuple[list[str], np.ndarray]:
        """The names of its values, and for each row the position of its name. "" is missing."""
        if self.name is not None:
            return cells.categories(columns[cells.spelled(columns, self.name)])
        values = self.numbers(columns)
        if self.is_condition:
            return [*BOOLEAN_LEVELS, ""], np.nan_to_num(values, nan=2).astype(np.intp)
        return cells.categories(cells.without_rounding_errors(values))


def _compared_texts(node: Node) -> dict[str, set[str]]:
    """By column, the texts that it is compared with."""
    texts: dict[str, set[str]] = {}
    for each in node.walk():
        if each.kind in ("==", "!=", "in"):
            sides = [each.parts[0], *_choices(each)]
            written = {cells.level_name(s.bare.value) for s in sides if s.bare.kind == "text"}
            for side in sides:
                if side.bare.kind == "name":
                    texts.setdefault(side.bare.value, set()).update(written)
    return texts


def _function(node: Node) -> str:
    return node.value.removeprefix("np.") if node.kind == "call" else ""


def _evaluated(node: Node, columns: Columns) -> Any:
    node = node.bare
    if node.kind == "name":
        column = columns[cells.spelled(columns, node.value)]
        return cells.numbers(column) if isinstance(column, np.ndarray) else _days(column)
    if node.kind == "number":
        return node.value
    if node.kind == "text":
        name = cells.level_name(node.value)
        return BOOLEAN_LEVELS.index(name) if name in BOOLEAN_LEVELS else _days([node.value])[0]
    if node.kind == "missing":
        return _is_missing(node.parts[0].bare, columns)
    if node.kind == "in":
        equal = (Node("==", "", "==", (node.parts[0], choice)) for choice in _choices(node))
        return functools.reduce(np.maximum, (_evaluated(each, columns) for each in equal))
    if (matched := _matched_as_text(node, columns)) is not None:
        return matched
    return _computed(node, [_evaluated(part, columns) for part in node.parts])


def _computed(node: Node, parts: list[Any]) -> Any:
    if node.kind == "sum":
        signed = (x if sign == "+" else -x for sign, x in zip(node.value, parts, strict=True))
        return functools.reduce(np.add, signed)
    if node.kind == "not":
        return 1 - np.abs(np.sign(parts[0]))
    if node.kind in ("and", "or"):
        first, second = (np.abs(np.sign(part)) for part in parts)
        decisive = float(node.kind == "or")
        return np.where((first == decisive) | (second == decisive), decisive, first * second)
    if node.kind in COMPARISONS:
        first, second = map(cells.without_rounding_errors, parts)
        unknown = np.isnan(first) | np.isnan(second)
        return np.where(unknown, np.nan, _OPERATORS[node.kind](first, second))
    if node.kind in _OPERATORS:
        return _OPERATORS[node.kind](*parts)
    if _function(node) in _FUNCTIONS and len(parts) == 1:
        return _FUNCTIONS[_function(node)](*parts)
    raise _unknown(node)


def _matched_as_text(node: Node, columns: Columns) -> np.ndarray | None:
    """`==` or `!=`, where a side is a column of text and the other is one too, or is written
    out."""
    if node.kind not in ("==", "!="):
        return None
    sides = [Expression(part.bare) for part in node.parts]
    if not any(side.name and cells.is_text(columns[side.reads(columns)[0]]) for side in sides):
        return None
    names = []
    for side in sides:
        if any(side.node.columns()):
            levels, codes = side.categories(columns)
            names.append(np.array(levels, object)[codes])
        else:
            written = side.node.value if side.node.kind == "text" else float(side.numbers(columns))
            names.append(np.array(cells.level_name(written), object))
    unknown = (names[0] == "") | (names[1] == "")
    return np.where(unknown, np.nan, _OPERATORS[node.kind](*names).astype(bool))


def _is_missing(node: Node, columns: Columns) -> np.ndarray:
    if node.kind == "name":
        return 1.0 - cells.is_known(columns[cells.spelled(columns, node.value)])
    return np.isnan(_evaluated(node, columns)).astype(np.float64)


def _choices(test: Node) -> tuple[Node, ...]:
    listed = test.parts[1].bare
    return listed.parts if listed.kind == "list" else (listed,)


def _days(text: Any) -> np.ndarray:
    """Whether a site fails must not depend on its rows, so text that is no date is missing."""
    try:
        return as_days(text)
    except InputError:
        return np.full(len(text), np.nan)


def _unknown(node: Node) -> InputError:
    return InputError(
        f"covey cannot compute {node.label!r}. It knows + - * / **, comparisons, and, or, not, in, "
        f"is missing, {', '.join(_FUNCTIONS)}, I(), Q(), C() and ns(). Offsets and strata are "
        "options."
    )


class _Checker:
    """Works out the kind of each part of the expression with this `label`."""

    def __init__(self, label: str, variables: Mapping[str, Variable]) -> None:
        self._label, self._variables = label, variables

    def kind(self, node: Node) -> Kind:
        node = node.bare
        if node.kind == "name":
            return self._of_column(node.value)
        if node.kind == "number":
            return "number"
        if node.kind == "text":
            return "boolean" if cells.level_name(node.value) in BOOLEAN_LEVELS else "text"
        if node.kind == "sum":
            return self._of_sum(node)
        if node.kind == "missing":
            self.kind(node.parts[0])
        elif node.kind == "in":
            for choice in _choices(node):
                self._compare("==", node.parts[0], choice)
        elif node.kind in COMPARISONS:
            if any(part.kind in COMPARISONS for part in node.parts):
                raise InputError(f"In {node.label!r}, write two comparisons as a < x and x < b.")
            self._compare(node.kind, *node.parts)
        elif node.kind in (*CONDITIONS, *_OPERATORS) or (
            _function(node) in _FUNCTIONS and len(node.parts) == 1
        ):
            for part in node.parts:
                self._require_number(part)
        else:
            raise _unknown(node)
        return "boolean" if node.kind in CONDITIONS else "number"

    def _of_column(self, name: str) -> Kind:
        variable = self._variables[cells.spelled(self._variables, name)]
        if variable.type == "id":
            cure = "Leave it out"
            is_by_values = may_be_record_number(name) or may_number_rows(name)
            if is_by_values and not (variable.from_schema or is_record_number(name)):
                cure += (
                    f", or if it holds no ids, name it in {option('categorical')} or "
                    f"{option('numeric')}"
                )
            raise InputError(f"{name!r} is a record number, which is no variable. {cure}.")
        if variable.type == "list":
            raise InputError(f"The column {name!r} holds lists, which make no variable.")
        return variable.type if variable.type in ("number", "boolean", "date") else "text"

    def _of_sum(self, node: Node) -> Kind:
        """A date less a date is a number of days, and a date plus a number is a date."""
        dates = 0
        for sign, part in zip(node.value, node.parts, strict=True):
            if self._is_date(part):
                dates += 1 if sign == "+" else -1
            else:
                self._require_number(part)
        if dates not in (0, 1):
            raise InputError(f"{node.label!r} adds dates up. Subtract one from another.")
        return "date" if dates else "number"

    def _compare(self, operator: str, left: Node, right: Node) -> None:
        if self._is_date(left) and self._is_date(right):
            return
        kinds = self.kind(left), self.kind(right)
        if operator not in ("==", "!=") or "text" not in kinds or "date" in kinds:
            self._require_number(left)
            self._require_number(right)
            return
        for column, value in ((left.bare, right.bare), (right.bare, left.bare)):
            if column.kind == "name" and value.kind in ("text", "number"):
                self._require_level(column.value, value)

    def _require_level(self, name: str, value: Node) -> None:
        variable = self._variables[cells.spelled(self._variables, name)]
        if variable.type in ("number", "boolean"):
            raise InputError(
                f"In {self._label!r}, {name!r} holds numbers, and never {value.label}."
            )
        levels = list(map(cells.level_name, variable.levels))
        if variable.from_schema and levels and cells.level_name(value.value) not in levels:
            raise InputError(
                f"In {self._label!r}, {name!r} has no level {value.label}. Its levels are "
                f"{cells.listed(levels)}."
            )

    def _is_date(self, node: Node) -> bool:
        if node.bare.kind == "text":
            return not np.isnan(_days([node.bare.value])[0])
        return self.kind(node) == "date"

    def _require_number(self, node: Node) -> None:
        kind = self.kind(node)
        if kind == "date":
            raise InputError(
                f"In {self._label!r}, {node.label!r} is a date. Subtract another date from it to "
                "get days, or compare it with one, such as '2020-01-31'."
            )
        if kind == "text":
            raise InputError(
                f"In {self._label!r}, {node.label!r} holds text. Compare it with == or !=. If it "
                f"should hold numbers, name it in {option('numeric')}; if dates, say so in a "
                "schema, which can also give the time `between` two."
            )
