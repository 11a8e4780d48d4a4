"""Writes the many operators with the few that a plan has.

Every aggregation becomes a `federated_aggregate`, a sequence's sum a `sequence_reduce`, and a
selection a broadcast and a map. Results are preserved.
"""

from typing import Any

from covey.core import folds, ir
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError
from covey.core.operator_table import INT32, element_of
from covey.core.traversal import transform
from covey.core.types import FunctionType, SequenceType, StructType, unplaced


def lower(root: ir.Node) -> ir.Node:
    return transform(root, _lower)


def _lower(node: ir.Node) -> ir.Node | None:
    if isinstance(node, ir.Data):
        raise unresolved(node)
    if not isinstance(node, ir.Operation):
        return None
    name, operands = node.name, node.operands
    if name.endswith("select"):
        return _select(name, *operands)
    if not name.endswith(("sum", "mean", "min", "max", "bitwidth")):
        return None
    if name == "sequence_sum":
        parts = folds.parts(name, element_of(name, operands[0].type_signature))
        steps = [operands[0], ir.Call(ir.Local(parts.zero)), ir.Local(parts.accumulate)]
        return ir.Call(ir.Local(parts.report), ir.Operation("sequence_reduce", steps))
    parts = folds.parts(name, *(unplaced(operand.type_signature) for operand in operands))
    value = operands[0]
    report: ir.Node = ir.Local(parts.report)
    if "secure" in name:
        state = ir.Reference("<state>", parts.state)
        report = ir.Lambda(state, ir.Call(report, ir.Struct([state, operands[1]])))
    elif len(operands) > 1:
        value = ir.Operation("federated_zip", [ir.Struct(operands)])
    steps = [ir.Call(ir.Local(parts.zero)), ir.Local(parts.accumulate), ir.Local(parts.merge)]
    return ir.Operation("federated_aggregate", [value, *steps, report])


def unresolved(node: ir.Node) -> InputError:
    return InputError(
        f"Nothing gives {ir.brief(node)} a value. Replace it, or make it a parameter."
    )


def checked_keys(keys: Any, max_key: Any) -> Dataset:
    if stray := [int(key) for key in keys if not 0 <= key <= max_key]:
        raise InputError(
            f"The key {stray[0]} is outside [0, {max_key}]. Correct the key, or raise max_key."
        )
    return Dataset.from_elements(keys, INT32)


def _select(name: str, keys: ir.Node, max_key: ir.Node, table: ir.Node, get: ir.Node) -> ir.Node:
    """Clients share the server's memory in a simulation, so each looks up its own keys."""
    sent = [ir.Operation("federated_broadcast", [value]) for value in (max_key, table)]
    inputs = ir.Operation("federated_zip", [ir.Struct([keys, *sent])])
    given = ir.Reference("<given>", unplaced(inputs.type_signature))
    key = ir.Reference("<key>", INT32)
    check = folds.Builtin(
        f"{name}.keys",
        FunctionType(StructType([unplaced(keys.type_signature), INT32]), SequenceType(INT32)),
        lambda _, pair: checked_keys(*pair),
        obstacle="it checks every key against max_key",
    )
    listed = ir.Call(ir.Local(check), ir.Struct([ir.select(given, 0), ir.select(given, 1)]))
    look_up = ir.Lambda(key, ir.Call(get, ir.Struct([ir.select(given, 2), key])))
    body = ir.Operation("sequence_map", [look_up, listed])
    return ir.Operation("federated_map", [ir.Lambda(given, body), inputs])
