"""The operators, as they are called in the body of a federated computation.

Wherever one takes a placed value it also takes a tuple or dict of values in one place, and zips
them. Wherever one takes a function it takes a computation, or plain JAX code.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.core import ir
from covey.core.computation import Computation, Python
from covey.core.errors import FederatedTypeError
from covey.core.operator_table import INT32, element_of, member_at
from covey.core.representation.containers import holds
from covey.core.tracing import Value, conform, current_trace, to_function, to_node, traced
from covey.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    Type,
    join,
    map_leaves,
    unplaced,
)

Operand = Value | Sequence[Any] | Mapping[Any, Any]  # a traced value, or containers of them


def federated_broadcast(value: Operand) -> Value:
    """Sends a value from the server to every client: `T@SERVER -> T@CLIENTS`."""
    return _emit("federated_broadcast", _placed(value))


def federated_map(fn: Python, arg: Operand) -> Value:
    """Applies a local function where its argument is: `{T}@CLIENTS -> {U}@CLIENTS`, or at SERVER.

    Several arguments are given as a tuple, or as a dict by name.
    """
    _require_function_first("federated_map", fn, arg)
    node = _placed(arg)
    if not isinstance(node.type_signature, FederatedType):
        ir.Operation("federated_map", [node, node])  # its type rule says what is wrong
    spread = isinstance(arg, tuple | dict)
    return _emit("federated_map", _function(fn, unplaced(node.type_signature), spread), node)


def federated_zip(value: Operand) -> Value:
    """Turns a struct of values in one place into a placed struct."""
    node = to_node(value)
    return value if isinstance(value, Value) and _is_placed(node) else _emit("federated_zip", node)


def federated_value(value: object, placement: Placement) -> Value:
    """Places a constant, or another value without a placement, at SERVER or at all CLIENTS."""
    return _emit(f"federated_value_at_{_where(placement)}", to_node(value))


def federated_eval(fn: Python, placement: Placement) -> Value:
    """Calls a function without parameters at the server, or once at each client."""
    return _emit(f"federated_eval_at_{_where(placement)}", to_function(fn, None, spread=False))


def federated_index() -> Value:
    """Each client's position in the cohort, as `{int32}@CLIENTS`. It makes seeds differ."""
    return _emit("federated_index")


def federated_sum(value: Operand) -> Value:
    """Adds up the clients' values. An integer sum is exact, or raises OverflowError."""
    return _emit("federated_sum", _placed(value))


def federated_mean(value: Operand, weight: Operand | None = None) -> Value:
    """Averages the clients' floats. No clients, or a total weight of zero, is an error."""
    weights = [] if weight is None else [_placed(weight)]
    return _emit("federated_mean", _placed(value), *weights)


def federated_min(value: Operand) -> Value:
    """The least of the clients' values, element by element."""
    return _emit("federated_min", _placed(value))


def federated_max(value: Operand) -> Value:
    """The greatest of the clients' values, element by element."""
    return _emit("federated_max", _placed(value))


def federated_secure_sum(value: Operand, max_input: object) -> Value:
    """Adds up integers that must lie in `[0, max_input]`. The simulation uses no cryptography."""
    return _secure_sum("federated_secure_sum", value, max_input)


def federated_secure_sum_bitwidth(value: Operand, bitwidth: object) -> Value:
    """Like `federated_secure_sum`, for integers in `[0, 2**bitwidth)`."""
    return _secure_sum("federated_secure_sum_bitwidth", value, bitwidth)


def federated_aggregate(
    value: Operand, zero: object, accumulate: Python, merge: Python, report: Python
) -> Value:
    """Folds the clients' values into one at the server.

    Groups of clients are folded from `zero` with `accumulate(state, value)`, the groups' states
    are combined in order with `merge(state, state)`, and the result is `report(state)`. So `zero`
    must be neutral, and `merge` must agree with `accumulate`.
    """
    node = _placed(value)
    member = member_at("federated_aggregate", CLIENTS, node.type_signature)
    start, step, state = _fold(zero, accumulate, member)
    combine = _returning(_function(merge, StructType([state, state]), spread=True), state)
    state = join(state, _signature(combine).result)
    finish = _function(report, state, spread=False)
    return _emit("federated_aggregate", node, start, step, combine, finish)


def federated_select(
    client_keys: Operand, max_key: Value | int, server_val: Operand, select_fn: Python
) -> Value:
    """Gives each client the sequence of `select_fn(server_val, key)` for its keys, which must lie
    in `[0, max_key]`."""
    return _select("federated_select", client_keys, max_key, server_val, select_fn)


def federated_secure_select(
    client_keys: Operand, max_key: Value | int, server_val: Operand, select_fn: Python
) -> Value:
    """`federated_select`, for keys that the server must not learn. No cryptography hides them:
    each client is sent the whole table, and looks its keys up itself."""
    return _select("federated_secure_select", client_keys, max_key, server_val, select_fn)


def sequence_map(fn: Python, arg: Operand) -> Value:
    """Applies a function to each element of a sequence, placed or not."""
    _require_function_first("sequence_map", fn, arg)
    node = to_node(arg)
    if _is_placed(node):
        return federated_map(_inside(lambda items: sequence_map(fn, items), node), arg)
    element = element_of("sequence_map", node.type_signature)
    return _emit("sequence_map", _function(fn, element, spread=False), node)


def sequence_reduce(value: Operand, zero: object, op: Python) -> Value:
    """Folds a sequence, placed or not, from `zero` with `op(state, element)`."""
    node = to_node(value)
    if not _is_placed(node):
        start, step, _ = _fold(zero, op, element_of("sequence_reduce", node.type_signature))
        return _emit("sequence_reduce", node, start, step)
    if callable(zero) and not isinstance(zero, Value):
        zero = Value(_zero(zero, None), current_trace("sequence_reduce"))
    if not to_node(zero).type_signature.contains(FederatedType):
        return federated_map(_inside(lambda items: sequence_reduce(items, zero, op), node), value)
    pair = federated_zip((value, zero))
    return federated_map(_inside(lambda p: sequence_reduce(p[0], p[1], op), to_node(pair)), pair)


def sequence_sum(value: Operand) -> Value:
    """Adds up the elements of a sequence, placed or not."""
    node = to_node(value)
    if _is_placed(node):
        return federated_map(_inside(sequence_sum, node), value)
    return _emit("sequence_sum", node)


def _emit(name: str, *operands: ir.Node) -> Value:
    return current_trace(name).bind(ir.Operation(name, operands))


def _require_function_first(name: str, fn: Python, arg: Operand) -> None:
    def is_function(x: object) -> bool:
        return isinstance(x.type_signature, FunctionType) if isinstance(x, Value) else callable(x)

    if is_function(arg) and not is_function(fn):
        raise FederatedTypeError(f"The function comes first: write {name}(function, value).")


def _is_placed(node: ir.Node) -> bool:
    return isinstance(node.type_signature, FederatedType)


def _placed(value: Operand) -> ir.Node:
    current_trace("An operator")
    node = to_node(value)
    zippable = isinstance(node.type_signature, StructType)
    if zippable and node.type_signature.contains(FederatedType):
        return ir.Operation("federated_zip", [node])
    return node


def _where(placement: Placement) -> str:
    if placement not in (SERVER, CLIENTS):
        raise FederatedTypeError(f"A placement is covey.SERVER or CLIENTS, not {placement!r}.")
    return placement.name.lower()


def _inside(body: Python, placed: ir.Node) -> Computation:
    return traced(body, unplaced(placed.type_signature))


def _signature(function: ir.Node) -> FunctionType:
    if not isinstance(function.type_signature, FunctionType):
        raise FederatedTypeError(f"Expected a function but got {function.type_signature}.")
    return function.type_signature


def _function(function: Python, argument: Type, spread: bool) -> ir.Node:
    """The IR of `function`, taking `argument` even if that has its keys in another order."""
    node = to_function(function, argument, spread)
    given, want = ir.Reference("given", argument), _signature(node).parameter
    adapted = conform(given, want)
    if want is None or adapted is given or not want.is_assignable_from(adapted.type_signature):
        return node
    return ir.Lambda(given, ir.Call(node, adapted))


def _returning(function: ir.Node, want: Type) -> ir.Node:
    """`function`, with its result's keys in the order of `want`."""
    signature = _signature(function)
    result = ir.Reference("result", signature.result)
    adapted = conform(result, want)
    if signature.parameter is None or adapted.type_signature == signature.result:
        return function
    given = ir.Reference("given", signature.parameter)
    return ir.Lambda(given, ir.Block([("result", ir.Call(function, given))], adapted))


def _zero(zero: object, want: Type | None) -> ir.Node:
    if callable(zero) and not isinstance(zero, Value):
        return conform(ir.Call(to_function(zero, None, spread=False)), want)
    return to_node(zero, want)


def _fold(zero: object, step: Python, element: Type) -> tuple[ir.Node, ir.Node, Type]:
    """The IR of a fold's zero and step, and the type of its state."""
    declared = getattr(getattr(step, "type_signature", None), "parameter", None)
    if isinstance(declared, StructType) and len(declared) == 2:
        function = _function(step, StructType([declared[0], element]), spread=True)
        start = _zero(zero, declared[0])
        return start, _returning(function, declared[0]), declared[0]
    start = _zero(zero, None)
    state = start.type_signature
    for _ in range(8):  # each pass frees a size or promotes a constant, so a few are enough
        function = _returning(_function(step, StructType([state, element]), spread=True), state)
        result = _signature(function).result
        pairs = zip(state.tensors, result.tensors, strict=False)
        if any(before.shape == () and after.shape for before, after in pairs):
            raise FederatedTypeError(
                f"The zero is {state}, but one step turns it into {result}. "
                "Give the zero that shape, for example with np.zeros."
            )
        # Python's numbers take the dtype that they need.
        if _dtypes(result) != _dtypes(state) and holds(zero, (int, float)):
            start = _zero(zero, result)
            state = start.type_signature
        elif (grown := join(state, result)) != state:
            state = grown
        else:
            break
    return start, function, state


def _dtypes(type_: Type) -> list[np.dtype]:
    return [leaf.dtype for leaf in type_.tensors]


def _secure_sum(name: str, value: Operand, bound: object) -> Value:
    node = _placed(value)
    outline = map_leaves(lambda _: INT32, unplaced(node.type_signature))
    return _emit(name, node, conform(to_node(bound), outline))


def _select(
    name: str, keys: Operand, max_key: Value | int, table: Operand, function: Python
) -> Value:
    if not isinstance(max_key, Value):
        max_key = federated_value(max_key, SERVER)
    node = _placed(table)
    argument = StructType([member_at(name, SERVER, node.type_signature), INT32])
    return _emit(name, _placed(keys), to_node(max_key), node, _function(function, argument, True))
