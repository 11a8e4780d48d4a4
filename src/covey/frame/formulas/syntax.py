"""Parses formulas and expressions into trees. Sites receive them, so none is run as Python."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import regex

from covey.core.checks import check_instance
from covey.core.errors import Refusal

COMPARISONS = ("==", "!=", "<=", ">=", "<", ">")
CONDITIONS = (*COMPARISONS, "and", "or", "not", "in", "missing")

_LONGEST, _DEEPEST = 20_000, 40
_NOT, _COMPARISON, _SUM, _SIGN, _POWER = 5, 6, 7, 10, 11
_BINDING = {
    "~": 1,
    "=": 2,
    **dict.fromkeys(["or", "|"], 3),
    **dict.fromkeys(["and", "&"], 4),
    **dict.fromkeys([*COMPARISONS, "in", "not", "is"], _COMPARISON),
    **dict.fromkeys(["+", "-"], _SUM),
    **dict.fromkeys(["*", "/"], 8),
    ":": 9,
    **dict.fromkeys(["**", "^"], _POWER),
}
_SYNONYMS = {"^": "**", "&": "and", "|": "or"}
_TOKEN = regex.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.]))
    |(?P<name>[\p{XID_Start}_][\p{XID_Continue}.]*|`[^`]+`)
    |(?P<text>"[^"]*"|'[^']*')
    |(?P<mark>[=!<>]=|\*\*|\S)""",
    regex.VERBOSE,
)


class Node(NamedTuple):
    """A part of an expression. `label` is how statsmodels writes it.

    `kind` is "number", "name" or "text", with a `value`; "call", whose value is the function's
    name; "sum", whose value has its parts' signs; "()" or "list"; "missing", which tests its one
    part; or an operator, whose value is its sign as it was written.
    """

    kind: str
    label: str
    value: Any = None
    parts: tuple["Node", ...] = ()
    depth: int = 0

    @property
    def bare(self) -> "Node":
        """Without the brackets or the `I()` around it."""
        wraps = self.kind == "()" or (self.calls("I") and len(self.parts) == 1)
        return self.parts[0].bare if wraps else self

    def calls(self, *names: str) -> bool:
        return self.kind == "call" and self.value in names

    def walk(self) -> Iterator["Node"]:
        """Itself, and all its parts and theirs."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def columns(self) -> Iterator[str]:
        """The names of the columns that it reads."""
        if self.kind == "name":
            yield self.value
        for part in self.parts[:1] if self.calls("C", "ns") else self.parts:
            yield from part.columns()


def parse(text: str) -> Node:
    """
    >>> parse('y~log(`a b`)+I(x**2)').label
    'y ~ log(a b) + I(x ** 2)'
    """
    if len(check_instance("A formula", text, str, "text")) > _LONGEST:
        raise Refusal(f"A formula has at most {_LONGEST:,} characters.")
    return _parsed(text)


def sides(formula: str) -> tuple[str | None, str]:
    """The text before the `~`, if there is one, and the text after it. Neither is parsed, so the
    latter may have random terms."""
    for token in _TOKEN.finditer(check_instance("A formula", formula, str, "text")):
        if token[0] == "~":
            return formula[: token.start()].strip(), formula[token.end() :].strip()
    return None, formula


def quoted(column: str) -> str:
    """A column's name as a formula must write it."""
    token = _TOKEN.fullmatch(column)
    if token and token.lastgroup == "name" and column[0] != "`":
        return column
    return f"Q({column!r})" if "`" in column else f"`{column}`"


@functools.lru_cache(1024)
def _parsed(text: str) -> Node:
    parser = _Parser(text)
    tree = parser.expression(0, 0)
    parser.expect("")
    return tree


class _Parser:
    def __init__(self, text: str) -> None:
        tokens = [(str(token.lastgroup), token[0]) for token in _TOKEN.finditer(text)]
        self._text, self._rest = text, [("end", ""), *reversed(tokens)]

    def expression(self, above: int, depth: int) -> Node:
        """Reads operators that bind more tightly than `above`."""
        left = self._operand(depth + 1)
        while _BINDING.get(self._next, 0) > above:
            if self._next in ("+", "-"):
                left = self._sum(left, depth + 1)
            elif self._next in ("in", "not", "is"):
                left = self._test(left, depth + 1)
            else:
                left = self._operation(left, depth + 1)
        return left

    def expect(self, *marks: str) -> None:
        if self._next not in marks:
            self._fail(repr(marks[0]) if marks[0] else "an operator")
        self._rest.pop()

    def _sum(self, first: Node, depth: int) -> Node:
        """One node for all its parts, so that a long sum makes no deep tree."""
        parts, signs, label = [first], ["+"], first.label
        while self._next in ("+", "-"):
            signs.append(self._rest.pop()[1])
            parts.append(self.expression(_SUM, depth))
            label += f" {signs[-1]} {parts[-1].label}"
        return _node("sum", label, tuple(signs), *parts)

    def _operation(self, left: Node, depth: int) -> Node:
        mark = self._rest.pop()[1]
        binding = _BINDING[mark]
        right = self.expression(binding - 1 if binding == _POWER else binding, depth)
        between = mark if mark in ("=", ":") else f" {mark} "
        return _node(
            _SYNONYMS.get(mark, mark), left.label + between + right.label, mark, left, right
        )

    def _test(self, left: Node, depth: int) -> Node:
        """`x in [1, 2]`, `x not in [1, 2]`, `x is missing` or `x is not missing`."""
        if self._take("is"):
            negated = self._take("not")
            self.expect("missing", "null")
            test = _node("missing", f"{left.label} is missing", None, left)
            label = f"{left.label} is not missing"
        else:
            negated = self._take("not")
            self.expect("in")
            choices = self.expression(_COMPARISON, depth)
            test = _node("in", f"{left.label} in {choices.label}", None, left, choices)
            label = f"{left.label} not in {choices.label}"
        return _node("not", label, None, test) if negated else test

    def _operand(self, depth: int) -> Node:
        _check_depth(depth)
        if self._next in ("+", "-"):
            sign = self._rest.pop()[1]
            inner = self.expression(_SIGN, depth)
            return _node("sum", sign + inner.label, (sign,), inner)
        if self._next in ("not", "!") and self._starts_operand(self._rest[-2]):
            self._rest.pop()
            inner = self.expression(_NOT, depth)
            return _node("not", f"not {inner.label}", None, inner)
        if self._take("("):
            parts, label = self._items(")", depth)
            return _node("list" if parts[1:] else "()", f"({label})", None, *parts)
        if self._take("["):
            parts, label = self._items("]", depth)
            return _node("list", f"[{label}]", None, *parts)
        if self._rest[-1][0] in ("mark", "end"):
            self._fail("a name")
        kind, token = self._rest.pop()
        if kind != "name":
            return Node(kind, token, float(token) if kind == "number" else token[1:-1])
        if token in ("True", "False"):
            return Node("text", token, token)
        if self._take("("):
            return self._call(token, depth)
        return Node(kind, token.strip("`"), token.strip("`"))

    def _call(self, function: str, depth: int) -> Node:
        parts, arguments = self._items(")", depth)
        label = f"{function}({arguments})"
        if function == "Q" and [part.kind for part in parts] == ["text"]:
            return Node("name", label, parts[0].value)
        if function == "c":
            return _node("list", label, None, *parts)
        if function in ("is_missing", "missing", "is.na") and len(parts) == 1:
            return _node("missing", label, None, *parts)
        return _node("call", label, function, *parts)

    def _items(self, closing: str, depth: int) -> tuple[list[Node], str]:
        parts = [self.expression(0, depth)]
        while self._take(","):
            parts.append(self.expression(0, depth))
        self.expect(closing)
        return parts, ", ".join(part.label for part in parts)

    @staticmethod
    def _starts_operand(token: tuple[str, str]) -> bool:
        """A column may be named `not`, too."""
        kind, text = token
        return text == "(" or (
            kind not in ("mark", "end") and text not in ("and", "or", "in", "is")
        )

    @property
    def _next(self) -> str:
        return self._rest[-1][1]

    def _take(self, mark: str) -> bool:
        if self._next != mark:
            return False
        self._rest.pop()
        return True

    def _fail(self, wanted: str) -> NoReturn:
        got = repr(self._next[:50]) if self._next else "the end"
        raise Refusal(
            f"In {self._text[:200]!r}, expected {wanted} but found {got}. Quote an odd column "
            "name as `dose (mg)` or Q('dose (mg)')."
        )


def _node(kind: str, label: str, value: Any, *parts: Node) -> Node:
    depth = 1 + max(part.depth for part in parts)
    _check_depth(depth)
    return Node(kind, label, value, parts, depth)


def _check_depth(depth: int) -> None:
    if depth > _DEEPEST:
        raise Refusal(f"A formula is nested at most {_DEEPEST} deep.")
