"""The base class of runtimes: the `with` block, and the conversion of arguments and results."""

import abc
import threading
from typing import Any, Self

from covey.compiler.staging import leaves_of
from covey.core import ir
from covey.core.checks import check_integer
from covey.core.computation import Computation, Context, use_context
from covey.core.datasets.cohort import Cohort
from covey.core.errors import FederatedTypeError
from covey.core.operators import federated_value
from covey.core.representation import structs, values
from covey.core.representation.containers import split
from covey.core.representation.tensors import Tensor
from covey.core.tracing import Value, current_trace, to_node, traced
from covey.core.types import (
    CLIENTS,
    FederatedType,
    FunctionType,
    StructType,
    Type,
    is_at,
    varies_by_client,
)


class Runtime(Context):
    """Runs the computations that are called inside its `with` block, on that thread."""

    runs = True

    def __init__(self, num_clients: int | None) -> None:
        if num_clients is not None:
            num_clients = check_integer("num_clients", num_clients)
        self.num_clients = num_clients
        self._thread = threading.local()

    def __enter__(self) -> Self:
        scope = use_context(self)
        scope.__enter__()
        vars(self._thread).setdefault("scopes", []).append(scope)
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.scopes.pop().__exit__(None, None, None)

    def call(self, computation: Computation, argument: object) -> Any:
        type_ = computation.type_signature
        if type_.is_higher_order:
            return _call_higher_order(self, computation, argument)
        if sites := _sites_in(argument, type_.parameter):
            return sites.call(computation, argument)
        value = values.from_python(argument, type_.parameter) if type_.parameter else None
        count = values.count_clients(value, type_.parameter, self.num_clients)
        if any(is_at(leaf, CLIENTS) for leaf in type_.result.leaves):
            values.require_clients(count)
        result = self._execute(computation, value, count)
        return values.to_python(result, type_.result, self._released)

    def _released(self, tensor: Tensor) -> Tensor:
        """A tensor of `_execute`'s result, as one that the caller may change."""
        return values.owned(tensor)

    @abc.abstractmethod
    def _execute(self, computation: Computation, argument: Any, count: int | None) -> Any:
        """Takes and returns values as `core.representation` holds them."""


def _sites_in(argument: object, parameter: Type | None) -> Context | None:
    """A computation goes to its data, if that cannot come here."""
    if parameter is None or not parameter.contains(FederatedType):
        return None
    if isinstance(argument, Cohort):
        return argument.runtime
    parts = split(argument) if isinstance(parameter, StructType) else None
    if parts is None or len(parts[1]) != len(parameter.parts):
        return None
    assert isinstance(parameter, StructType)
    found = map(_sites_in, structs.children(argument, parameter), parameter.parts)
    return next(filter(None, found), None)


def _call_higher_order(runtime: Runtime, computation: Computation, argument: object) -> Any:
    """Calls a computation that takes or returns functions, so that the runtime sees only data.

    Functions in the argument become part of the program. Each function in the result becomes a
    computation that holds the argument's data as constants.
    """
    parameter, result = computation.type_signature.parameter, computation.type_signature.result
    given = []
    if parameter and parameter.leaves:
        given = list(zip(structs.leaves_of(argument, parameter), parameter.leaves, strict=True))
    data = [(leaf, type_) for leaf, type_ in given if not isinstance(type_, FunctionType)]

    def apply(values: Any) -> list[Value]:
        rest = iter(values)
        leaves = [leaf if isinstance(t, FunctionType) else next(rest) for leaf, t in given]
        output = computation(structs.build(leaves, parameter)) if parameter else computation()
        return [Value(leaf, output._trace) for leaf in leaves_of(to_node(output))]

    def only_data(values: Value) -> list[Value]:
        return [v for v in apply(values) if not isinstance(v.type_signature, FunctionType)]

    def closure(index: int) -> Computation:
        maker = traced(lambda: apply([_constant(*pair) for pair in data])[index], None)
        return Computation(ir.Call(maker.node), computation.__name__)

    program = traced(only_data, StructType([type_ for _, type_ in data]))
    results = iter(runtime.call(program, tuple(leaf for leaf, _ in data)))
    leaves = (
        closure(index) if isinstance(type_, FunctionType) else next(results)
        for index, type_ in enumerate(result.leaves)
    )
    return structs.build(leaves, result)


def _constant(value: Any, type_: Type) -> Any:
    if varies_by_client(type_):
        raise FederatedTypeError(
            f"A function cannot carry the clients' values ({type_}) out of a computation. "
            "Call the returned function inside a federated computation."
        )
    if not isinstance(type_, FederatedType):
        return value
    member = Value(to_node(value, type_.member), current_trace("A constant"))
    return federated_value(member, type_.placement)
