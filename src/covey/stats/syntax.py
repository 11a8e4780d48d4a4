"""Parses formulas and expressions into trees. Sites receive them, so none is run as Python."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from covey.core.checks import check_instance
from covey.core.errors import Refusal

COMPARISONS = ("==", "!=", "<=", ">=", "<", ">")
_LONGEST, _DEEPEST = 20_000, 40
_BINDING = {"~": 1, "=": 2, **dict.fromkeys(COMPARISONS, 3), "+": 4, "-": 4, "*": 5, "/": 5}
_BINDING |= {":": 6, "**": 8, "^": 8}
_SIGN = 7
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.]))
    |(?P<name>[^\W\d][\w.]*|`[^`]+`)|(?P<text>"[^"]*"|'[^']*')|(?P<mark>[=!<>]=|\*\*|\S)""",
    re.VERBOSE,
)


class Node(NamedTuple):
    """`kind` is "number", "name" or "text", with a `value`; "call", whose value is the function's
    name; "sum", whose value has its parts' signs; "()"; or another operator. `label` is how
    statsmodels writes it."""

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

    def columns(self) -> Iterator[str]:
        """The names of the columns that it reads."""
        if self.kind == "name":
            yield self.value
        for part in self.parts[:1] if self.calls("C") else self.parts:
            yield from part.columns()


def parse(text: str) -> Node:
    """
    >>> parse('y~log(`a b`)+I(x**2)').label
    'y ~ log(a b) + I(x ** 2)'
    """
    if len(check_instance("A formula", text, str, "text")) > _LONGEST:
        raise Refusal(f"A formula has at most {_LONGEST:,} characters.")
    parser = _Parser(text)
    tree = parser.expression(0, 0)
    parser.expect("")
    return tree


def sides(formula: str) -> tuple[str | None, str]:
    """The text before the `~`, if there is one, and the text after it."""
    parse(formula)
    for found in _TOKEN.finditer(formula):
        if found[0] == "~":
            return formula[: found.start()].strip(), formula[found.end() :].strip()
    return None, formula


class _Parser:
    def __init__(self, text: str) -> None:
        tokens = [(str(found.lastgroup), found[0]) for found in _TOKEN.finditer(text)]
        self._text, self._rest = text, [("end", ""), *reversed(tokens)]

    def expression(self, above: int, depth: int) -> Node:
        """Reads operators that bind more tightly than `above`."""
        left = self._operand(depth + 1)
        while (binding := _BINDING.get(mark := self._next, 0)) > above:
            if mark in ("+", "-"):  # one node, so that a long sum makes no deep tree
                parts, signs = [left], ["+"]
                while sign := self._take("+", "-"):
                    signs.append(sign)
                    parts.append(self.expression(binding, depth + 1))
                label = " ".join(f"{s} {p.label}" for s, p in zip(signs, parts, strict=True))
                left = _node("sum", label[2:], tuple(signs), *parts)
                continue
            self._take(mark)
            right = self.expression(binding - (binding > _SIGN), depth + 1)
            label = (mark if mark in ("=", ":") else f" {mark} ").join([left.label, right.label])
            left = _node("**" if mark == "^" else mark, label, None, left, right)
        return left

    def expect(self, mark: str) -> None:
        if self._next != mark:
            self._fail(repr(mark) if mark else "an operator")
        self._rest.pop()

    def _operand(self, depth: int) -> Node:
        _check_depth(depth)
        if sign := self._take("+", "-"):
            inner = self.expression(_SIGN, depth)
            return _node("sum", sign + inner.label, (sign,), inner)
        if self._take("("):
            inner = self.expression(0, depth)
            self.expect(")")
            return _node("()", f"({inner.label})", None, inner)
        if self._rest[-1][0] in ("mark", "end"):
            self._fail("a name")
        kind, token = self._rest.pop()
        if kind != "name":
            return Node(kind, token, float(token) if kind == "number" else token[1:-1])
        if token in ("True", "False"):
            return Node("text", token, token)
        if not self._take("("):
            return Node(kind, token.strip("`"), token.strip("`"))
        parts = [self.expression(0, depth)]
        while self._take(","):
            parts.append(self.expression(0, depth))
        self.expect(")")
        label = f"{token}({', '.join(part.label for part in parts)})"
        if token == "Q" and [part.kind for part in parts] == ["text"]:
            return Node(kind, label, parts[0].value)
        return _node("call", label, token, *parts)

    @property
    def _next(self) -> str:
        return self._rest[-1][1]

    def _take(self, *marks: str) -> str | None:
        return self._rest.pop()[1] if self._next in marks else None

    def _fail(self, wanted: str) -> NoReturn:
        found = repr(self._next[:50]) if self._next else "the end"
        raise Refusal(
            f"In {self._text[:200]!r}, expected {wanted} but found {found}. Quote an odd column "
            "name as `dose (mg)` or Q('dose (mg)')."
        )


def _node(kind: str, label: str, value: Any, *parts: Node) -> Node:
    _check_depth(depth := 1 + max(part.depth for part in parts))
    return Node(kind, label, value, parts, depth)


def _check_depth(depth: int) -> None:
    if depth > _DEEPEST:
        raise Refusal(f"A formula is nested at most {_DEEPEST} deep.")
