"""Inlines calls, shares repeated work and drops dead code, in one symbolic evaluation.

It needs a well-typed tree, and preserves its results. What it returns is flat: every block binds
only operations and calls of opaque functions, to names used nowhere else, and their operands are
names, constants, and structs, selections and zips of those, or functions that are flat in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.core import ir
from covey.core.traversal import Recursion, free_variables, gather, recurse
from covey.core.types import StructType


def simplify(node: ir.Node) -> ir.Node:
    simplifier = _Simplifier(set(free_variables(node)))
    return recurse(simplifier.body(node, {}))


@dataclass(frozen=True)
class _Closure:
    """A lambda that has not been called yet, and what its free variables stand for."""

    function: ir.Lambda
    names: _Names


@dataclass(frozen=True)
class _Bundle:
    """A struct with closures in it."""

    like: StructType
    items: list[_Symbol]


_Symbol = ir.Node | _Closure | _Bundle
_Names = dict[str, _Symbol]


@dataclass
class _Scope:
    """The block being emitted. `known` caches its nodes, so that equal work is done once."""

    bindings: list[tuple[str, ir.Node]] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)


class _Simplifier:
    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.counter = itertools.count()
        self.scopes: list[_Scope] = []
        self.impure: dict[int, ir.Node] = {}

    def body(self, node: ir.Node, names: _Names) -> Recursion[ir.Node]:
        """The flat form of `node`, with the bindings that it needs and no others."""
        self.scopes.append(_Scope())
        result = yield self.operand(node, names)
        live, kept = set(free_variables(result)), []
        for name, value in reversed(self.scopes.pop().bindings):
            if name in live:
                live.update(free_variables(value))
                kept.append((name, value))
        return self.note(ir.let(kept[::-1], result))

    def operand(self, node: ir.Node, names: _Names) -> Recursion[ir.Node]:
        return (yield self.write((yield self.evaluate(node, names))))

    def evaluate(self, node: ir.Node, names: _Names) -> Recursion[_Symbol]:
        match node:
            case ir.Reference(name):
                return names.get(name) or self.share(("free", name), lambda: node)
            case ir.Lambda():
                return _Closure(node, {n: names[n] for n in free_variables(node) if n in names})
            case ir.Block(bindings, result):
                names = dict(names)
                for name, value in bindings:
                    names[name] = yield self.evaluate(value, names)
                return (yield self.evaluate(result, names))
            case ir.Struct(items):
                symbols = yield gather(self.evaluate(item, names) for item in items)
                if all(isinstance(symbol, ir.Node) for symbol in symbols):
                    return self.struct(node.type_signature, symbols)
                return _Bundle(node.type_signature, symbols)
            case ir.Selection(source, index):
                whole = yield self.evaluate(source, names)
                if isinstance(whole, _Bundle):
                    return whole.items[index]
                return self.share(("select", id(whole), index), lambda: ir.select(whole, index))
            case ir.Call(function, argument):
                callee = yield self.evaluate(function, names)
                given = argument and (yield self.evaluate(argument, names))
                if isinstance(callee, _Closure):
                    parameter = callee.function.parameter
                    inner = callee.names | ({parameter.name: given} if parameter and given else {})
                    return (yield self.evaluate(callee.function.body, inner))
                children = [callee, (yield self.write(given))] if given else [callee]
                return self.bind("call", node, children)
            case ir.Operation(name, operands):
                written = yield gather(self.operand(operand, names) for operand in operands)
                if name == "federated_zip":  # it moves nothing, so it needs no name of its own
                    return self.share((name, id(written[0])), lambda: node.with_children(written))
                return self.bind(name, node, written)
        return self.share(_identity(node), lambda: node)

    def write(self, symbol: _Symbol) -> Recursion[ir.Node]:
        """Turns a symbol back into IR."""
        if isinstance(symbol, _Bundle):
            return self.struct(symbol.like, (yield gather(map(self.write, symbol.items))))
        if not isinstance(symbol, _Closure):
            return symbol
        key = ("lambda", id(symbol.function), *map(id, symbol.names.values()))
        if known := self.find(key):
            return known[0]
        old = symbol.function.parameter
        new = old and ir.Reference(self.fresh("x"), old.type_signature)
        inner = symbol.names | ({old.name: new} if old and new else {})
        body = yield self.body(symbol.function.body, inner)
        result_type = symbol.function.result_type or symbol.function.body.type_signature
        function = self.note(ir.Lambda(new, body, result_type))
        self.scopes[-1].known[key] = function, symbol  # holds the objects whose ids are its key
        return function

    def struct(self, like: StructType, items: list[ir.Node]) -> ir.Node:
        key = ("struct", like.names, like.container, *map(id, items))
        return self.share(key, lambda: ir.Struct.like(like, items))

    def bind(self, kind: str, node: ir.Node, children: list[ir.Node]) -> ir.Node:
        """Binds a call or an operation to a new name, or reuses the name of an equal one."""

        def name() -> ir.Node:
            work = self.note(node.with_children(children))
            reference = ir.Reference(self.fresh("v"), work.type_signature)
            self.scopes[-1].bindings.append((reference.name, work))
            return reference

        repeatable = not any(id(child) in self.impure for child in children)
        return self.share((kind, *map(id, children)) if repeatable else object(), name)

    def share(self, key: Hashable, make: Callable[[], ir.Node]) -> ir.Node:
        if (node := self.find(key)) is None:
            node = self.scopes[-1].known[key] = self.note(make())
        return node

    def find(self, key: Hashable) -> Any:
        return next((scope.known[key] for scope in self.scopes if key in scope.known), None)

    def note(self, node: ir.Node) -> ir.Node:
        """Remembers whether `node` holds a kernel whose calls must stay apart."""
        tainted = any(id(child) in self.impure for child in node.children)
        if tainted or (isinstance(node, ir.Local) and not node.kernel.pure):
            self.impure[id(node)] = node
        return node

    def fresh(self, prefix: str) -> str:
        names = (f"{prefix}{number}" for number in self.counter)
        return next(name for name in names if name not in self.taken)


def _identity(leaf: ir.Node) -> Hashable:
    match leaf:
        case ir.Local(kernel):
            return kernel
        case ir.Literal(np.ndarray() as array) if array.dtype != object and array.size <= 64:
            return array.dtype, array.shape, array.tobytes()
    return id(leaf)
