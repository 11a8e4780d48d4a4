"""The intermediate representation (IR): the nodes of a program's tree, and their printed form.

A node works out its type when it is built, and refuses children that do not fit, so an ill-typed
tree cannot exist.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.core.checks import check_choice
from covey.core.datasets.table import read_only
from covey.core.errors import FederatedTypeError, InputTypeError
from covey.core.kernel import Kernel
from covey.core.operator_table import OPERATORS, require
from covey.core.representation import resident
from covey.core.representation.containers import Container
from covey.core.representation.values import RuntimeValue, from_python, type_of
from covey.core.types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    TypeSpec,
    label,
    to_type,
)


class Node:
    """The base of all nodes. They are immutable."""

    type_signature: Type
    children: tuple[Node, ...] = ()

    def with_children(self, children: Sequence[Node]) -> Node:
        """A node like this one around other children, whose types are checked."""
        return self

    def __str__(self) -> str:
        return "".join(_texts(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)


@dataclass(frozen=True, repr=False)
class _Named(Node):
    name: str
    type_signature: Type

    def __post_init__(self) -> None:
        self._set(type_signature=to_type(self.type_signature))


class Reference(_Named):
    """A lambda's parameter, or a name bound in a block."""


class Data(_Named):
    """A value from outside the program. A pass must replace it before the program can run."""


@dataclass(frozen=True, repr=False, eq=False, init=False)
class Literal(Node):
    """A constant tensor or dataset."""

    value: RuntimeValue

    def __init__(self, value: object, type_signature: TypeSpec | None = None) -> None:
        type_ = type_of(value) if type_signature is None else to_type(type_signature)
        if not isinstance(type_, TensorType | SequenceType):
            raise FederatedTypeError(f"A literal is a tensor or a sequence, not {type_}.")
        value = from_python(value, type_)
        if isinstance(type_, TensorType) and not isinstance(value, str | bytes):
            if resident.held(value) is None:
                value = read_only(np.array(value))  # a copy: the program must not change later
            type_ = TensorType(type_.dtype, value.shape)
        self._set(value=value, type_signature=type_)


@dataclass(frozen=True, repr=False)
class Local(Node):
    """A local computation, opaque to the compiler."""

    kernel: Kernel

    def __post_init__(self) -> None:
        self._set(type_signature=self.kernel.type)


@dataclass(frozen=True, repr=False, init=False)
class Struct(Node):
    """A group of values, each optionally named."""

    items: tuple[Node, ...]
    names: tuple[str | None, ...]
    type_signature: StructType = field(compare=False)

    def __init__(
        self,
        items: Iterable[Node],
        names: Iterable[str | None] | None = None,
        container: Container | None = None,
    ) -> None:
        items = tuple(items)
        names = (None,) * len(items) if names is None else tuple(names)
        members = (item.type_signature for item in items)
        type_ = StructType(zip(names, members, strict=True), container)
        self._set(items=items, names=names, children=items, type_signature=type_)

    @staticmethod
    def like(type_: StructType, items: Iterable[Node]) -> Struct:
        """A struct with the names and the Python container of `type_`."""
        return Struct(items, type_.names, type_.container)

    def with_children(self, children: Sequence[Node]) -> Node:
        return Struct.like(self.type_signature, children)


@dataclass(frozen=True, repr=False)
class Selection(Node):
    """One element of a struct. An element of a placed struct has the same placement."""

    source: Node
    index: int

    def __post_init__(self) -> None:
        type_ = self.source.type_signature
        struct = struct_of(type_)
        index = struct.index(self.index)
        result = struct[index]
        if isinstance(type_, FederatedType):
            result = FederatedType(result, type_.placement, type_.all_equal)
        self._set(index=index, children=(self.source,), type_signature=result)

    def with_children(self, children: Sequence[Node]) -> Node:
        return Selection(children[0], self.index)


@dataclass(frozen=True, repr=False)
class Lambda(Node):
    """A function. `result_type` may state a type more general than the body's."""

    parameter: Reference | None
    body: Node
    result_type: Type | None = None

    def __post_init__(self) -> None:
        if self.result_type is not None:
            require("The result", self.result_type, self.body.type_signature)
        parameter = self.parameter.type_signature if self.parameter else None
        result = self.result_type or self.body.type_signature
        self._set(children=(self.body,), type_signature=FunctionType(parameter, result))

    def with_children(self, children: Sequence[Node]) -> Node:
        kept = self.result_type and self.result_type.is_assignable_from(children[0].type_signature)
        return Lambda(self.parameter, children[0], self.result_type if kept else None)


@dataclass(frozen=True, repr=False)
class Call(Node):
    """A function applied to its argument, or to none."""

    function: Node
    argument: Node | None = None

    def __post_init__(self) -> None:
        type_ = self.function.type_signature
        if not isinstance(type_, FunctionType):
            raise FederatedTypeError(f"Only a function can be called, not a value of type {type_}.")
        if (type_.parameter is None) != (self.argument is None):
            takes = "no argument" if type_.parameter is None else "an argument"
            raise FederatedTypeError(f"A function of type {type_} takes {takes}.")
        if type_.parameter and self.argument:
            who = self.function.kernel.name if isinstance(self.function, Local) else "The function"
            require(who, type_.parameter, self.argument.type_signature)
        children = (self.function, self.argument) if self.argument else (self.function,)
        self._set(children=children, type_signature=type_.result)

    def with_children(self, children: Sequence[Node]) -> Node:
        return Call(*children)


@dataclass(frozen=True, repr=False, init=False)
class Operation(Node):
    """An operator, such as `federated_sum`, applied to its operands."""

    name: str
    operands: tuple[Node, ...]

    def __init__(self, name: str, operands: Iterable[Node]) -> None:
        rule = OPERATORS[check_choice("The operator", name, OPERATORS)].rule
        operands = tuple(operands)
        type_ = rule(name, *(operand.type_signature for operand in operands))
        self._set(name=name, operands=operands, children=operands, type_signature=type_)

    def with_children(self, children: Sequence[Node]) -> Node:
        return Operation(self.name, children)


@dataclass(frozen=True, repr=False, init=False)
class Block(Node):
    """Names bound one after another, and a result. A long program is wide, not deep."""

    bindings: tuple[tuple[str, Node], ...]
    result: Node

    def __init__(self, bindings: Iterable[tuple[str, Node]], result: Node) -> None:
        self._set(bindings=tuple(bindings), result=result, type_signature=result.type_signature)
        self._set(children=(*(node for _, node in self.bindings), result))

    def with_children(self, children: Sequence[Node]) -> Node:
        names = (name for name, _ in self.bindings)
        return Block(zip(names, children[:-1], strict=True), children[-1])


def let(bindings: Sequence[tuple[str, Node]], result: Node) -> Node:
    """A block, unless there is nothing to bind."""
    return Block(bindings, result) if bindings else result


def struct_of(type_: Type) -> StructType:
    """The struct in a type that is one, placed or not."""
    struct = type_.member if isinstance(type_, FederatedType) else type_
    if not isinstance(struct, StructType):
        raise FederatedTypeError(
            f"Only a struct has elements to select, but this is {type_}. "
            "Index a tensor inside a local computation."
        )
    return struct


def select(source: Node, index: int) -> Node:
    """`Selection(source, index)`, or the element itself where `source` lists it."""
    match source:
        case Struct(items):
            return items[index]
        case Operation("federated_zip", (values,)):
            picked = select(values, index)
            if isinstance(picked.type_signature, FederatedType):
                return picked
            if picked.type_signature.leaves:
                return Operation("federated_zip", [picked])
    return Selection(source, index)


def brief(node: Node, limit: int = 300) -> str:
    """The compact form, cut to a length that suits an error message."""
    text = "".join(itertools.islice(itertools.chain.from_iterable(_texts(node)), limit + 1))
    return text if len(text) <= limit else f"{text[:limit]}..."


def _texts(root: Node) -> Iterator[str]:
    stack: list[str | Node] = [root]
    while stack:
        if isinstance(piece := stack.pop(), str):
            yield piece
        else:
            stack += reversed(_pieces(piece))


def _pieces(node: Node) -> list[str | Node]:
    match node:
        case Reference(name) | Data(name):
            return [name]
        case Literal(value):
            if isinstance(node.type_signature, SequenceType) or np.size(value) > 8:
                return [f"constant({node.type_signature})"]
            return [_constant(np.asarray(value, object).tolist())]
        case Local(kernel):
            return [kernel.name]
        case Struct(items, names):
            return ["<", *_listed(items, map(label, names)), ">"]
        case Selection(source, index):
            return [source, f"[{index}]"]
        case Lambda(parameter, body):
            return [f"({parameter.name if parameter else ''} -> ", body, ")"]
        case Call(function):
            return [function, "(", *node.children[1:], ")"]
        case Operation(name, operands):
            return [f"{name}(", *_listed(operands, itertools.repeat("")), ")"]
        case Block(bindings, result):
            labels = (f"{name}=" for name, _ in bindings)
            return ["(let ", *_listed(node.children[:-1], labels), " in ", result, ")"]
    raise InputTypeError(f"{type(node).__name__} is not a node of the IR.")


def _listed(nodes: Sequence[Node], labels: Iterable[str]) -> list[str | Node]:
    pieces: list[str | Node] = []
    for node, text in zip(nodes, labels, strict=False):
        pieces += [f",{text}" if pieces else text, node]
    return pieces


def _constant(value: object) -> str:
    return f"[{','.join(map(_constant, value))}]" if isinstance(value, list) else repr(value)
