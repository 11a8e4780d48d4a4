"""Calls a computation that takes or returns functions, so that runtimes see only data."""

from collections.abc import Callable
from typing import Any

from covey.core import ir, structs
from covey.core.computation import Computation
from covey.core.errors import FederatedTypeError
from covey.core.tracing import Value, current_trace, to_node, traced
from covey.core.types import FederatedType, FunctionType, StructType, Type, varies_by_client


def call(computation: Computation, argument: Any, run: Callable[[Computation, Any], Any]) -> Any:
    """Builds the functions given into the program, and the data given into those returned."""
    parameter, result = computation.type_signature.parameter, computation.type_signature.result
    given = []
    if parameter and parameter.leaves:
        given = list(zip(structs.leaves_of(argument, parameter), parameter.leaves, strict=True))
    data = [(leaf, type_) for leaf, type_ in given if not isinstance(type_, FunctionType)]

    def apply(values: Any) -> list[Value]:
        rest = iter(values)
        leaves = [leaf if isinstance(t, FunctionType) else next(rest) for leaf, t in given]
        output = computation(structs.build(leaves, parameter)) if parameter else computation()
        return _leaves(output)

    def only_data(values: Value) -> list[Value]:
        return [v for v in apply(values) if not isinstance(v.type_signature, FunctionType)]

    def closure(index: int) -> Computation:
        maker = traced(lambda: apply([_constant(*pair) for pair in data])[index], None)
        return Computation(ir.Call(maker.node), computation.__name__)

    program = traced(only_data, StructType([type_ for _, type_ in data]))
    results = iter(run(program, tuple(leaf for leaf, _ in data)))
    leaves = (
        closure(index) if isinstance(type_, FunctionType) else next(results)
        for index, type_ in enumerate(result.leaves)
    )
    return structs.build(leaves, result)


def _leaves(value: Value) -> list[Value]:
    if isinstance(value.type_signature, StructType):
        return [leaf for child in value for leaf in _leaves(child)]
    return [value]


def _constant(value: Any, type_: Type) -> Any:
    if varies_by_client(type_):
        raise FederatedTypeError(
            f"A function cannot carry the clients' values ({type_}) out of a computation. "
            "Call the returned function inside a federated computation."
        )
    if not isinstance(type_, FederatedType):
        return value
    name = f"federated_value_at_{type_.placement.name.lower()}"
    return current_trace(name).bind(ir.Operation(name, [to_node(value, type_.member)]))
