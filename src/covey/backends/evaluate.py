"""Evaluates the placement-free nodes of stages: on values, or on JAX tracers to compile them."""

import operator
import weakref
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

from covey.compiler.stages import Bindings
from covey.core import ir
from covey.core.datasets.dataset import Dataset
from covey.core.kernel import Kernel
from covey.core.representation import structs
from covey.core.representation.values import RuntimeValue
from covey.core.traversal import free_variables
from covey.core.types import Type

Names = MutableMapping[str, RuntimeValue]
Caller = Callable[[Kernel, RuntimeValue], RuntimeValue]

_prepared: weakref.WeakKeyDictionary[object, dict[int, Any]] = weakref.WeakKeyDictionary()


def run_kernel(kernel: Kernel, argument: RuntimeValue) -> RuntimeValue:
    return kernel.run(argument)


def trace_kernel(kernel: Kernel, argument: RuntimeValue) -> RuntimeValue:
    return kernel.trace(argument)


def evaluate(node: ir.Node, names: Names, call: Caller = run_kernel) -> RuntimeValue:
    """The value of `node`. A function's value is a Python function of one argument."""
    return _code(node, call)(names)


def prepared(owner: object, *nodes: ir.Node) -> list[Callable[[Names], RuntimeValue]]:
    """`evaluate` for each node, as a function of the names. They last as long as `owner`."""
    known = _prepared.setdefault(owner, {})
    for node in nodes:
        if id(node) not in known:
            known[id(node)] = node, _code(node, run_kernel)
    return [known[id(node)][1] for node in nodes]


def _code(node: ir.Node, call: Caller) -> Callable[[Names], Any]:
    """Walks the tree once, so that a function called for every client does not walk it again."""
    parts = [_code(child, call) for child in node.children]
    match node:
        case ir.Reference(name):
            return operator.itemgetter(name)
        case ir.Selection(_, index):
            return lambda names: parts[0](names)[index]
        case ir.Struct():
            return lambda names: tuple([part(names) for part in parts])
        case ir.Call(_, None):
            return lambda names: parts[0](names)(None)
        case ir.Call():
            return lambda names: parts[0](names)(parts[1](names))
        case ir.Local(kernel):
            return lambda _: partial(call, kernel)
        case ir.Literal(value):
            return lambda _: value
        case ir.Lambda(parameter):
            return partial(_close, parameter.name if parameter else "", parts[0], node)
        case ir.Block(bindings):
            return partial(_block, [name for name, _ in bindings], parts)
        case ir.Operation("sequence_map"):
            element = node.type_signature.parts[0]
            return lambda names: map_sequence(parts[0](names), parts[1](names), element)
        case ir.Operation("sequence_reduce"):
            return lambda names: reduce_sequence(*(part(names) for part in parts))
    raise AssertionError(f"A stage has no node such as {node}.")


def _close(parameter: str, body: Callable[[Names], Any], node: ir.Node, names: Names) -> Any:
    # Each call copies the names, so of a long program's it takes only those that it uses.
    used = names if len(names) < 100 else {name: names[name] for name in free_variables(node)}
    return lambda argument: body({**used, parameter: argument})


def _block(bound: list[str], parts: list[Callable[[Names], Any]], names: Names) -> Any:
    names = dict(names)
    for name, part in zip(bound, parts, strict=False):
        names[name] = part(names)
    return parts[-1](names)


def bind(bindings: Bindings, names: Names, call: Caller = run_kernel) -> Names:
    for name, node in bindings:
        names[name] = evaluate(node, names, call)
    return names


def map_sequence(function: Callable[[Any], Any], sequence: Any, element_type: Type) -> Any:
    def apply(element: Any) -> Any:
        result = function(_as_tuples(element, sequence.element_type))
        return structs.build(structs.flatten(result), element_type)

    if isinstance(sequence, Dataset):
        return sequence._like(list(map(apply, sequence)), element_type)._as(element_type)
    return sequence.map(apply)


def reduce_sequence(sequence: Any, zero: Any, step: Callable[[Any], Any]) -> Any:
    element_type = sequence.element_type
    return sequence.reduce(zero, lambda state, item: step((state, _as_tuples(item, element_type))))


def _as_tuples(element: Any, type_: Type) -> Any:
    return structs.unflatten(structs.leaves_of(element, type_), type_)
