"""Tracing: calls a Python function on placeholder `Value`s, and records what it does as IR."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from covey.core import ir, operator_table
from covey.core.computation import (
    Computation,
    Context,
    Defaults,
    Function,
    Polymorphic,
    active_context,
    decorator,
    pack,
    typed_decorator,
    use_context,
)
from covey.core.errors import FederatedTypeError, add_context
from covey.core.representation import structs
from covey.core.representation.containers import holds, split
from covey.core.types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    reordered,
    varies_by_client,
)


class Trace(Context):
    """The body of one federated computation, while it is being recorded."""

    def __init__(self) -> None:
        outer = active_context()
        self.stack: list[Trace] = [*outer.stack, self] if isinstance(outer, Trace) else [self]
        self.suffix = "'" * (len(self.stack) - 1)  # keeps inner names apart from outer ones
        self.bindings: list[tuple[str, ir.Node]] = []
        self.captured: set[Trace] = set()

    def bind(self, node: ir.Node) -> Value:
        name = f"v{len(self.bindings)}{self.suffix}"
        self.bindings.append((name, node))
        return Value(ir.Reference(name, node.type_signature), self)

    def use(self, owner: Trace) -> None:
        """Records that this trace captures a value of `owner`, which must enclose it."""
        if owner not in self.stack:
            raise FederatedTypeError(
                "This value belongs to another federated computation. Pass it as an argument."
            )
        for inner in self.stack[len(owner.stack) :]:
            inner.captured.add(owner)

    def call(self, computation: Computation, argument: object) -> Value:
        return self.apply(computation.__name__, to_node(computation), argument)

    def apply(self, name: str, function: ir.Node, argument: object) -> Value:
        assert isinstance(function.type_signature, FunctionType)
        parameter = function.type_signature.parameter
        if parameter is None:
            return self.bind(ir.Call(function))
        node = to_node(argument, parameter)
        operator_table.require(name, parameter, node.type_signature)
        return self.bind(ir.Call(function, node))


def current_trace(who: str) -> Trace:
    trace = active_context()
    if not isinstance(trace, Trace):
        raise FederatedTypeError(
            f"{who} can only be used in the body of a function decorated with "
            "@covey.federated_computation, and not inside a local computation."
        )
    return trace


class Value:
    """Stands for a value while a federated computation is traced. It has a type but no content.

    The elements of a struct, placed or not, can be read by name, index, slice or unpacking.
    """

    def __init__(self, node: ir.Node, trace: Trace) -> None:
        self._node = node
        self._trace = trace

    @property
    def type_signature(self) -> Type:
        return self._node.type_signature

    def __getitem__(self, key: int | str | slice) -> Value:
        struct = ir.struct_of(self.type_signature)
        if not isinstance(key, slice):
            return Value(ir.select(self._node, struct.index(key)), self._trace)
        items = [ir.select(self._node, index) for index in range(len(struct))[key]]
        node: ir.Node = ir.Struct(items, struct.names[key])
        if isinstance(self.type_signature, FederatedType):
            node = ir.Operation("federated_zip", [node])
        return Value(node, self._trace)

    def __getattr__(self, name: str) -> Value:
        if name.startswith("__") or name in ("_node", "_trace"):
            raise AttributeError(name)
        type_ = self.type_signature
        member = type_.member if isinstance(type_, FederatedType) else type_
        if not isinstance(member, StructType) or name not in member.names:
            raise AttributeError(f"A value of type {type_} has no field {name!r}. {_NO_CONTENT}")
        return self[name]

    def __len__(self) -> int:
        type_ = self.type_signature
        if varies_by_client(type_) and not isinstance(type_.parts[0], StructType):
            raise FederatedTypeError(
                f"Python cannot count or loop over a value of type {type_}. {_ACROSS_CLIENTS}"
            )
        return len(ir.struct_of(type_))

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __call__(self, *args: object, **kwargs: object) -> Value:
        if not isinstance(self.type_signature, FunctionType):
            raise FederatedTypeError(f"A value of type {self.type_signature} cannot be called.")
        argument = pack("The function", self.type_signature.parameter, args, kwargs)
        return current_trace("A traced function").apply("The function", to_node(self), argument)

    def __repr__(self) -> str:
        return f"<traced value of type {self.type_signature}>"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise FederatedTypeError(
            f"Python cannot compute with, or branch on, a value of type {self.type_signature}. "
            + _NO_CONTENT
            + (f" {_ACROSS_CLIENTS}" if varies_by_client(self.type_signature) else "")
        )


_ACROSS_CLIENTS = (
    "Combine the clients' values with federated_mean or federated_sum. To count the clients, use "
    "federated_sum(federated_value(1, CLIENTS))."
)
_NO_CONTENT = (
    "It has no content while the program is traced. Do this in a local computation, pass the "
    "value as its argument, and apply it to placed values with federated_map."
)
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul"
_OTHERS = "bool int float index array neg abs invert eq ne lt le gt ge and or xor"
for _method in _OTHERS.split() + _ARITHMETIC.split() + [f"r{name}" for name in _ARITHMETIC.split()]:
    setattr(Value, f"__{_method}__", Value._refuse)


def to_node(value: object, want: Type | None = None) -> ir.Node:
    """The IR of a traced value, a computation, a constant, or containers of those.

    `want` types the constants and the functions, and orders what has keys. It is not enforced.
    """
    if isinstance(value, Value):
        current_trace("A traced value").use(value._trace)
        return conform(value._node, want)
    if callable(value) and not split(value):
        if not isinstance(value, Computation) and not isinstance(want, FunctionType):
            raise FederatedTypeError(
                f"{value!r} has no type yet. Decorate it and declare its parameters' types."
            )
        return to_function(value, getattr(want, "parameter", None), spread=False)
    if isinstance(want, TensorType | SequenceType) and not holds(value, (Value,)):
        return ir.Literal(value, want)
    if not (parts := split(value)):
        return ir.Literal(value)
    container, children = parts
    if isinstance(want, StructType) and len(want) == len(children):
        return ir.Struct.like(want, map(to_node, structs.children(value, want), want))
    node = ir.Struct(map(to_node, children), container.names(len(children)), container)
    return conform(node, want)


def conform(node: ir.Node, want: Type | None) -> ir.Node:
    """Zips and reorders `node` where that makes it a `want`. What cannot fit is left as it is."""
    got = node.type_signature
    if want is None or want.is_assignable_from(got):
        return node
    match want, got:
        case FederatedType(), StructType() if got.contains(FederatedType):
            return conform(ir.Operation("federated_zip", [node]), want)
        case StructType(), StructType() if len(want) == len(got):
            order = [got.index(n) for n in want.names if n] if reordered(want, got) else None
            items = (ir.select(node, index) for index in order or range(len(got)))
            return ir.Struct.like(want if order else got, map(conform, items, want))
        case (FederatedType(), FederatedType()) | (SequenceType(), SequenceType()):
            inner = ir.Reference("item", got.parts[0])
            changed = conform(inner, want.parts[0])
            if want.parts[0].is_assignable_from(changed.type_signature) and changed is not inner:
                name = "federated_map" if isinstance(got, FederatedType) else "sequence_map"
                return ir.Operation(name, [ir.Lambda(inner, changed), node])
    return node


def to_function(function: object, argument: Type | None, spread: bool) -> ir.Node:
    """The IR of something that will be called with `argument`. A plain function is JAX code."""
    if isinstance(function, Value):
        return to_node(function)
    if not callable(function):
        raise FederatedTypeError(f"Expected a function but got {function!r}.")
    if not isinstance(function, Computation | Polymorphic):
        function = Polymorphic(function, Defaults.backend)
    if isinstance(function, Polymorphic):
        function = function.instance(argument, spread)
    for owner in function._captured:
        current_trace(function.__name__).use(owner)
    return function.node


def trace(function: Function) -> Computation:
    recording = Trace()
    type_ = function.parameter
    parameter = ir.Reference(f"arg{recording.suffix}", type_) if type_ else None
    try:
        with use_context(recording):
            result = function(parameter and Value(parameter, recording), lambda value, _: value)
            body = to_node(function.returned(result))
    except TypeError as error:
        if repr(Value) in str(error):  # a library, such as JAX, was handed a stand-in
            add_context(error, f"That is a traced value. {_NO_CONTENT} {_ACROSS_CLIENTS}")
        raise
    computation = Computation(ir.Lambda(parameter, ir.let(recording.bindings, body)))
    computation._captured = frozenset(recording.captured)
    return computation


def traced(python: Callable[..., Any], parameter: Type | None) -> Computation:
    """Traces a function of one argument, or of none."""
    return trace(Function(python, parameter))


@typed_decorator
def federated_computation(*args: Any) -> Any:
    """Decorates a function that moves values between the server and the clients.

    Give one type for each parameter, or none to have it traced for each type of argument. The
    body runs once, on stand-ins, and a misplaced or mistyped value is refused there and then.

    >>> import covey
    >>> @covey.federated_computation("{int32}@CLIENTS")
    ... def total(x):
    ...     return covey.federated_sum(x)
    >>> int(total([1, 2, 3]))
    6
    """
    return decorator(trace, args)
