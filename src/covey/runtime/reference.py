"""The reference runtime: the meaning of the IR, written as plainly as possible.

It compiles nothing and holds every client's value at once. The tests compare the other runtimes
with it, so it does its own arithmetic, and does not read the table of operators.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from covey.backends.evaluate import map_sequence, reduce_sequence
from covey.compiler.lowering import checked_keys, unresolved
from covey.core import folds, ir
from covey.core.computation import Computation
from covey.core.representation import structs
from covey.core.representation.values import require_clients
from covey.core.traversal import Recursion, free_variables, gather, recurse
from covey.core.types import CLIENTS, TensorType, Type, is_at, varies_by_client
from covey.runtime.base import Runtime


class Same:
    """A value that is the same at all clients, however many there are."""

    def __init__(self, member: Any) -> None:
        self.member = member


class Closure:
    """A lambda. `enter` evaluates its body without Python's stack, so calls nest to any depth."""

    def __init__(self, enter: Callable[[Any], Recursion[Any]]) -> None:
        self.enter = enter

    def __call__(self, argument: Any) -> Any:
        return recurse(self.enter(argument))


class ReferenceRuntime(Runtime):
    def _execute(self, computation: Computation, argument: Any, count: int | None) -> Any:
        takes, gives = computation.type_signature.parameter, computation.type_signature.result
        interpreter = Interpreter(count)

        def given(leaf: Any, type_: Type) -> Any:
            if varies_by_client(type_):
                return list(leaf)
            return Same(leaf) if is_at(type_, CLIENTS) else leaf

        def returned(leaf: Any, type_: Type) -> Any:
            if varies_by_client(type_):
                return interpreter.each(leaf)
            return leaf.member if isinstance(leaf, Same) else leaf

        function = recurse(interpreter.run(computation.node, {}))
        return _map(returned, function(takes and _map(given, argument, takes)), gives)


class Interpreter:
    """A value at the clients is a list or a `Same`; one at the server is just the value."""

    def __init__(self, count: int | None) -> None:
        self.count = count

    def run(self, node: ir.Node, names: Mapping[str, Any]) -> Recursion[Any]:
        match node:
            case ir.Reference(name) if name in names:
                return names[name]
            case ir.Literal(value):
                return value
            case ir.Local(kernel):
                return kernel.interpret
            case ir.Struct(items):
                return tuple((yield gather(self.run(item, names) for item in items)))
            case ir.Selection(source, index):
                value = yield self.run(source, names)
                if isinstance(value, Same):
                    return Same(value.member[index])
                return [own[index] for own in value] if isinstance(value, list) else value[index]
            case ir.Lambda(parameter, body):
                key = parameter.name if parameter else ""
                visible = {name: names[name] for name in free_variables(node) if name in names}
                return Closure(lambda argument: self.run(body, {**visible, key: argument}))
            case ir.Call(function, argument):
                callee = yield self.run(function, names)
                value = argument and (yield self.run(argument, names))
                return (yield callee.enter(value)) if isinstance(callee, Closure) else callee(value)
            case ir.Block(bindings, result):
                inner = dict(names)
                for name, value in bindings:
                    inner[name] = yield self.run(value, inner)
                return (yield self.run(result, inner))
            case ir.Operation(_, operands):
                return self.operate(node, *(yield gather(self.run(x, names) for x in operands)))
        raise unresolved(node)

    def each(self, value: Any) -> list[Any]:
        return [value.member] * require_clients(self.count) if isinstance(value, Same) else value

    def operate(self, node: ir.Operation, *args: Any) -> Any:
        type_ = node.type_signature
        member = type_.parts[0] if type_.parts else type_
        match node.name.removeprefix("federated_"), args:
            case "broadcast" | "value_at_clients", [value]:
                return Same(value)
            case "value_at_server", [value]:
                return value
            case "eval_at_server", [function]:
                return function(None)
            case "eval_at_clients", [function]:
                return [function(None) for _ in range(require_clients(self.count))]
            case "index", []:
                return list(np.arange(require_clients(self.count), dtype=np.int32))
            case "map", [function, value]:
                at_clients = is_at(type_, CLIENTS)
                return [function(x) for x in self.each(value)] if at_clients else function(value)
            case "zip", [values] if is_at(type_, CLIENTS):
                operand = node.operands[0].type_signature
                clients = zip(*map(self.each, structs.flatten(values)), strict=True)
                return [structs.unflatten(leaves, operand) for leaves in clients]
            case "zip", [values]:
                return values
            case "aggregate", [value, zero, accumulate, _, report]:
                return report(functools.reduce(lambda *p: accumulate(p), self.each(value), zero))
            case "sum", [value]:
                return _combine(_sum, self.each(value), member)
            case "min" | "max" as name, [value]:
                return _combine(functools.partial(_extreme, name), self.each(value), member)
            case "mean", [value, *weights]:
                weights = self.each(weights[0] if weights else Same(1))
                return _combine(functools.partial(_mean, weights), self.each(value), member)
            case "secure_sum" | "secure_sum_bitwidth" as name, [value, bound]:
                bounds = bound if type(bound) is tuple else (bound,) * len(member.leaves)
                limits = list(map(int, structs.flatten(bounds)))
                if name == "secure_sum_bitwidth":
                    limits = [2 ** min(bits, 64) - 1 if bits >= 0 else bits for bits in limits]
                for own in self.each(value):
                    for x, limit in zip(map(np.asarray, structs.flatten(own)), limits, strict=True):
                        least, most = np.min(x, initial=0), np.max(x, initial=0)
                        folds.check_secure_range(node.name, int(least), int(most), limit)
                return _combine(_sum, self.each(value), member)
            case "select" | "secure_select", [keys, max_key, table, get]:
                own = (checked_keys(np.asarray(x), max_key) for x in self.each(keys))
                return [map_sequence(lambda k: get((table, k)), x, member.parts[0]) for x in own]
            case "sequence_map", [function, sequence]:
                return map_sequence(function, sequence, member)
            case "sequence_reduce", [sequence, zero, step]:
                return reduce_sequence(sequence, zero, step)
            case "sequence_sum", [sequence]:
                return _combine(_sum, reduce_sequence(sequence, [], lambda p: [*p[0], p[1]]), type_)
        raise AssertionError(f"There is no operator {node.name}.")


def _map(function: Callable[[Any, Type], Any], value: Any, type_: Type) -> Any:
    return structs.unflatten(map(function, structs.flatten(value, type_), type_.leaves), type_)


def _combine(function: Callable[[Any, TensorType], Any], values: list[Any], type_: Type) -> Any:
    """Applies `function` to each tensor's values, stacked along a new first axis."""
    rows = [list(map(np.asarray, structs.flatten(value))) for value in values]
    results = (
        function(np.array([r[i] for r in rows], leaf.dtype).reshape(len(rows), *leaf.dims), leaf)
        for i, leaf in enumerate(type_.tensors)
    )
    with np.errstate(all="ignore"):
        return structs.unflatten(results, type_)


def _sum(stacked: np.ndarray, leaf: TensorType) -> Any:
    if leaf.dtype.kind not in "iu":
        return _precise(stacked).sum(axis=0).astype(leaf.dtype)
    try:  # Python's integers never wrap
        return np.array(np.asarray(stacked.astype(object).sum(axis=0)).tolist(), leaf.dtype)
    except OverflowError:
        raise folds.overflow(leaf.dtype) from None


def _mean(weights: list[Any], stacked: np.ndarray, leaf: TensorType) -> Any:
    scale = np.array(weights, np.float64)
    if scale.sum() == 0:
        raise folds.no_weight()
    return ((_precise(stacked).T * scale).T.sum(axis=0) / scale.sum()).astype(leaf.dtype)


def _extreme(name: str, stacked: np.ndarray, leaf: TensorType) -> Any:
    if not len(stacked):
        return np.full(leaf.dims, folds.extreme(leaf.dtype, least=name == "min"), leaf.dtype)
    return functools.reduce(np.minimum if name == "min" else np.maximum, stacked)


def _precise(stacked: np.ndarray) -> np.ndarray:
    return stacked.astype(np.complex128 if stacked.dtype.kind == "c" else np.float64)
