"""Lowering: rewrites a program with the few operators that stages have, and the same results.

Every aggregation becomes a `federated_aggregate`, a sequence's sum a `sequence_reduce`, and a
selection a broadcast and a map. The table of operators says which is which.
"""

import functools

from covey.core import folds, ir
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError
from covey.core.operator_table import INT32, OPERATORS, Kind, element_of
from covey.core.representation.tensors import Tensor
from covey.core.traversal import transform
from covey.core.types import CLIENTS, FunctionType, SequenceType, StructType, Type, is_at, unplaced


def lower(root: ir.Node) -> ir.Node:
    return transform(root, _lower)


def _lower(node: ir.Node) -> ir.Node | None:
    if isinstance(node, ir.Data):
        raise unresolved(node)
    if not isinstance(node, ir.Operation):
        return None
    name, operands, operator = node.name, node.operands, OPERATORS[node.name]
    if operator.kind is Kind.SELECT:
        return _select(name, *operands)
    if operator.fold is None:
        return None
    types = [unplaced(operand.type_signature) for operand in operands]
    if operator.kind is Kind.SEQUENCE:
        types[0] = element_of(name, types[0])
    parts = _parts(name, tuple(type_.key for type_ in types), *types)
    start = [ir.Call(ir.Local(parts.zero)), ir.Local(parts.accumulate)]
    report: ir.Node = ir.Local(parts.report)
    if operator.kind is Kind.SEQUENCE:
        return ir.Call(report, ir.Operation("sequence_reduce", [operands[0], *start]))
    placed = [operand for operand in operands if is_at(operand.type_signature, CLIENTS)]
    if settings := operands[len(placed) :]:
        state = ir.Reference("<state>", parts.state)
        report = ir.Lambda(state, ir.Call(report, ir.Struct([state, *settings])))
    value = ir.Operation("federated_zip", [ir.Struct(placed)]) if placed[1:] else placed[0]
    return ir.Operation("federated_aggregate", [value, *start, ir.Local(parts.merge), report])


@functools.lru_cache(maxsize=512)
def _parts(name: str, keys: tuple[str, ...], *types: Type) -> folds.Parts:
    """Equal requests get the very same kernels, which lets the compiler share equal aggregations.
    `keys` tell apart types that differ only in their Python containers."""
    operator = OPERATORS[name]
    assert operator.fold
    return operator.parts(name, operator.fold, *types)


def unresolved(node: ir.Node) -> InputError:
    return InputError(
        f"Nothing gives {ir.brief(node)} a value. Replace it, or make it a parameter."
    )


def checked_keys(keys: Tensor, max_key: Tensor) -> Dataset:
    if stray := [int(key) for key in keys if not 0 <= key <= max_key]:
        raise InputError(
            f"The key {stray[0]} is outside [0, {max_key}]. Correct the key, or raise max_key."
        )
    return Dataset.from_elements(keys, INT32)


def _select(name: str, keys: ir.Node, max_key: ir.Node, table: ir.Node, get: ir.Node) -> ir.Node:
    """Each client gets the whole table, which is free in a simulation, and looks up its keys."""
    sent = [ir.Operation("federated_broadcast", [value]) for value in (max_key, table)]
    inputs = ir.Operation("federated_zip", [ir.Struct([keys, *sent])])
    given = ir.Reference("<given>", unplaced(inputs.type_signature))
    key = ir.Reference("<key>", INT32)
    type_ = FunctionType(StructType([unplaced(keys.type_signature), INT32]), SequenceType(INT32))
    why = "it checks every key against max_key"
    check = folds.Builtin(name, "keys", type_, lambda _, pair: checked_keys(*pair), why)
    listed = ir.Call(ir.Local(check), ir.Struct([ir.select(given, 0), ir.select(given, 1)]))
    look_up = ir.Lambda(key, ir.Call(get, ir.Struct([ir.select(given, 2), key])))
    body = ir.Operation("sequence_map", [look_up, listed])
    return ir.Operation("federated_map", [ir.Lambda(given, body), inputs])
