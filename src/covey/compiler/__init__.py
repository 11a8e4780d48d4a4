"""The IR, the passes over it, and the forms that a program can be compiled to."""

from covey.compiler.map_reduce import MapReduceForm, to_map_reduce_form
from covey.compiler.placement import strip_placement
from covey.core.ir import (
    Block,
    Call,
    Data,
    Lambda,
    Literal,
    Local,
    Node,
    Operation,
    Reference,
    Selection,
    Struct,
)
from covey.core.traversal import transform

__all__ = [
    "Block",
    "Call",
    "Data",
    "Lambda",
    "Literal",
    "Local",
    "MapReduceForm",
    "Node",
    "Operation",
    "Reference",
    "Selection",
    "Struct",
    "strip_placement",
    "to_map_reduce_form",
    "transform",
]
