"""Removes the placements from a program that runs in one place."""

from typing import Any, TypeVar

from covey.compiler.simplify import simplify
from covey.core import ir, operator_table
from covey.core.computation import Computation
from covey.core.errors import InputError, InputTypeError
from covey.core.traversal import fold, postorder, rebuild
from covey.core.types import FederatedType, Placement, unplaced

Program = TypeVar("Program", Computation, ir.Node)


def strip_placement(computation: Program) -> Program:
    """Returns the same program, as a computation or an IR node, with no placement in any type.

    Zips and `federated_value` vanish, maps and evals become calls, and the calls are inlined.
    Raises ValueError for a program that uses both placements, communicates, or reads external
    data that has a placement.
    """
    node = node_of(computation)
    _require_one_place(node)
    stripped = simplify(erase(node))
    if isinstance(computation, Computation):
        return Computation(stripped, computation.__name__)
    return stripped


def node_of(computation: Any) -> ir.Node:
    node = computation.node if isinstance(computation, Computation) else computation
    if not isinstance(node, ir.Node):
        raise InputTypeError(
            f"Expected a computation with declared types, or an IR node, but got {computation!r}."
        )
    return node


def erase(root: ir.Node) -> ir.Node:
    """Drops placements without asking whether that is right. A broadcast becomes its operand."""
    return fold(root, _erase)


def _erase(node: ir.Node, children: list[ir.Node]) -> ir.Node:
    match node:
        case ir.Reference(name, type_):
            return ir.Reference(name, unplaced(type_))
        case ir.Lambda(parameter, body, result_type):
            parameter = parameter and ir.Reference(
                parameter.name, unplaced(parameter.type_signature)
            )
            return ir.Lambda(parameter, children[0], unplaced(result_type or body.type_signature))
        case ir.Operation(name) if name.startswith(("federated_map", "federated_eval")):
            return ir.Call(*children)
        case ir.Operation(name) if name.startswith("federated"):
            return children[0]
    return rebuild(node, children)


def _require_one_place(root: ir.Node) -> None:
    nodes = list(postorder(root))
    for node in nodes:
        if isinstance(node, ir.Operation) and node.name in operator_table.COMMUNICATING:
            raise InputError(
                f"Cannot strip placements: {ir.brief(node)} involves both the server and the "
                "clients. Strip only the part that runs in one place."
            )
        if isinstance(node, ir.Data) and node.type_signature.contains(FederatedType):
            raise InputError(
                f"Cannot strip placements: the external data {ir.brief(node)} has the type "
                f"{node.type_signature}. Make it a parameter instead."
            )
    seen: dict[Placement, ir.Node] = {}
    for node in nodes:
        if node.type_signature.contains(FederatedType):
            for part in node.type_signature.walk():
                if isinstance(part, FederatedType):
                    seen.setdefault(part.placement, node)
        if len(seen) > 1:
            found = "; ".join(
                f"{place} in {ir.brief(at)} of type {at.type_signature}"
                for place, at in seen.items()
            )
            raise InputError(
                f"Cannot strip two different placements ({found}). Strip each side on its own."
            )
