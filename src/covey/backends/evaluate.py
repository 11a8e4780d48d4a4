"""Evaluates the placement-free nodes of a plan: on values, or on JAX tracers to compile them."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

from covey.compiler.plan import Bindings
from covey.core import ir, structs
from covey.core.dataset import Dataset
from covey.core.kernel import Kernel
from covey.core.types import Type

Names = MutableMapping[str, Any]
Caller = Callable[[Kernel, Any], Any]


def run_kernel(kernel: Kernel, argument: Any) -> Any:
    return kernel.run(argument)


def trace_kernel(kernel: Kernel, argument: Any) -> Any:
    return kernel.trace(argument)


def evaluate(node: ir.Node, names: Names, call: Caller = run_kernel) -> Any:
    """The value of `node`. A function's value is a Python function of one argument."""
    match node:
        case ir.Reference(name):
            return names[name]
        case ir.Selection(source, index):
            return evaluate(source, names, call)[index]
        case ir.Struct(items):
            return tuple([evaluate(item, names, call) for item in items])
        case ir.Call(function, argument):
            return evaluate(function, names, call)(argument and evaluate(argument, names, call))
        case ir.Local(kernel):
            return partial(call, kernel)
        case ir.Literal(value):
            return value
        case ir.Lambda(parameter, body):
            key = parameter.name if parameter else ""
            return lambda argument: evaluate(body, ChainMap({key: argument}, names), call)
        case ir.Block(bindings, result):
            return evaluate(result, bind(bindings, ChainMap({}, names), call), call)
        case ir.Operation("sequence_map", operands):
            mapped, sequence = (evaluate(operand, names, call) for operand in operands)
            return map_sequence(mapped, sequence, node.type_signature.parts[0])
        case ir.Operation("sequence_reduce", operands):
            return reduce_sequence(*(evaluate(operand, names, call) for operand in operands))
    raise AssertionError(f"A plan has no node such as {node}.")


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
