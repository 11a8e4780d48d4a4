"""Removes the placements from a program that runs in one place."""

from typing import TypeVar

from covey.compiler.simplify import simplify
from covey.core import ir
from covey.core.checks import check_instance
from covey.core.computation import TYPED, Computation
from covey.core.errors import InputError
from covey.core.operator_table import OPERATORS, Kind
from covey.core.traversal import fold, postorder, rebuild
from covey.core.types import FederatedType, Placement, unplaced

Program = TypeVar("Program", Computation, ir.Node)


def strip_placement(computation: Program) -> Program:
    """Returns the same program, as a computation or an IR node, with no placement in any type.

    Zips and `federated_value` vanish, maps and evals become calls, and the calls are inlined.
    Raises ValueError for a program that uses both placements, communicates, or reads external
    data that has a placement.
    """
    if isinstance(computation, Computation):
        return Computation(strip_placement(computation.node), computation.__name__)
    check_instance("The program", computation, ir.Node, f"{TYPED}, or an IR node")
    _require_one_place(computation)
    return simplify(erase(computation))


def erase(root: ir.Node) -> ir.Node:
    """Drops placements without asking whether that is right. A broadcast becomes its operand."""
    return fold(root, _erase)


def _erase(node: ir.Node, children: list[ir.Node]) -> ir.Node:
    match node:
        case ir.Reference(name, type_):
            return ir.Reference(name, unplaced(type_))
        case ir.Lambda(parameter, body, result_type):
            given = parameter and ir.Reference(parameter.name, unplaced(parameter.type_signature))
            return ir.Lambda(given, children[0], unplaced(result_type or body.type_signature))
        case ir.Operation(name) if OPERATORS[name].kind is Kind.APPLY:
            return ir.Call(*children)
        case ir.Operation(name) if OPERATORS[name].kind in (Kind.PLACE, Kind.BROADCAST):
            return children[0]
    return rebuild(node, children)


def _require_one_place(root: ir.Node) -> None:
    nodes = list(postorder(root))
    for node in nodes:
        if isinstance(node, ir.Operation) and OPERATORS[node.name].communicates:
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
