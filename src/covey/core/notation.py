"""Parses the notation that `str(type)` prints."""

import json
import re
from typing import NoReturn

from covey.core import types
from covey.core.errors import InputError
from covey.core.types import Type

MAX_DEPTH = 100
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\w+|->|\S')


def parse(text: str) -> Type:
    parser = _Parser(text)
    result = parser.type(0)
    parser.expect("")
    return result


class _Parser:
    """Recursive descent. The empty token marks the end."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [(match.group(), match.start()) for match in _TOKEN.finditer(text)]
        self.tokens += [("", len(text))] * 2
        self.at = 0

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead][0]

    def take(self) -> str:
        self.at += 1
        return self.peek(-1)

    def skip(self, token: str) -> bool:
        found = self.peek() == token
        self.at += found
        return found

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.skip(token):
                self.fail(repr(token) if token else "the end")

    def fail(self, wanted: str) -> NoReturn:
        token, column = self.tokens[self.at]
        raise InputError(
            f"Cannot read the type {self.text[:200]!r}: expected {wanted} at column {column + 1}, "
            f"found {repr(token) if token else 'the end'}. "
            "Types look like '{<x=float32[?,2],y=int32[?]>*}@CLIENTS'."
        )

    def type(self, depth: int) -> Type:
        if depth > MAX_DEPTH:
            self.fail(f"at most {MAX_DEPTH} levels of nesting")
        result = self.atom(depth + 1)
        while self.peek() in ("*", "@"):
            if self.take() == "*":
                result = types.SequenceType(result)
            else:
                result = types.FederatedType(result, self.placement(), all_equal=True)
        return result

    def atom(self, depth: int) -> Type:
        if self.skip("{"):
            member = self.type(depth)
            self.expect("}", "@")
            return types.FederatedType(member, self.placement(), all_equal=False)
        if self.skip("("):
            parameter = None if self.peek() == "->" else self.type(depth)
            self.expect("->")
            result = self.type(depth)
            self.expect(")")
            return types.FunctionType(parameter, result)
        if self.skip("<"):
            elements: list[tuple[str | None, Type]] = []
            while not self.skip(">"):
                if elements and not self.skip(","):
                    self.fail("',' or '>'")
                elements.append((self.name(), self.type(depth)))
            return types.StructType(elements)
        if self.skip("'"):
            dtype = self.dtype()
            self.expect("'", "(", "shape", "=", "None", ")")
            return types.TensorType(dtype, None)
        return types.TensorType(self.dtype(), self.shape())

    def name(self) -> str | None:
        if self.peek(1) != "=":
            return None
        if not re.fullmatch(r'\w+|".*"', self.peek()):
            self.fail("a name")
        try:
            name = json.loads(self.peek()) if self.peek().startswith('"') else self.peek()
        except json.JSONDecodeError:
            self.fail("a name in JSON's quotes")
        self.at += 2
        return name

    def dtype(self) -> str:
        if self.peek() not in types.DTYPES:
            self.fail(f"one of {', '.join(types.DTYPES)}")
        return self.take()

    def shape(self) -> list[int | None]:
        sizes: list[int | None] = []
        if self.skip("["):
            while not self.skip("]"):
                if sizes and not self.skip(","):
                    self.fail("',' or ']'")
                if self.peek() != "?" and not self.peek().isdecimal():
                    self.fail("a size or '?'")
                sizes.append(None if self.skip("?") else int(self.take()))
        return sizes

    def placement(self) -> types.Placement:
        if self.peek() not in types.Placement.__members__:
            self.fail("SERVER or CLIENTS")
        return types.Placement[self.take()]
