"""The compact notation of the IR, such as `(x -> (let v0=federated_sum(x) in v0))`."""

import numpy as np

from covey.core import ir
from covey.core.traversal import fold
from covey.core.types import SequenceType, label


def compact(node: ir.Node) -> str:
    return fold(node, _format)


def brief(node: ir.Node, limit: int = 300) -> str:
    """The compact form, cut to a length that suits an error message."""
    text = compact(node)
    return text if len(text) <= limit else f"{text[:limit]}..."


def _format(node: ir.Node, parts: list[str]) -> str:
    match node:
        case ir.Reference(name) | ir.Data(name):
            return name
        case ir.Literal(value):
            if isinstance(node.type_signature, SequenceType) or np.size(value) > 8:
                return f"constant({node.type_signature})"
            return repr(np.asarray(value).tolist()).replace(", ", ",")
        case ir.Local(kernel):
            return kernel.name
        case ir.Struct(_, names):
            return "<" + ",".join(map(str.__add__, map(label, names), parts)) + ">"
        case ir.Selection(_, index):
            return f"{parts[0]}[{index}]"
        case ir.Lambda(parameter):
            return f"({parameter.name if parameter else ''} -> {parts[0]})"
        case ir.Call():
            return f"{parts[0]}({''.join(parts[1:])})"
        case ir.Operation(name):
            return f"{name}({','.join(parts)})"
        case ir.Block(bindings):
            bound = (f"{name}={part}" for (name, _), part in zip(bindings, parts, strict=False))
            return f"(let {','.join(bound)} in {parts[-1]})"
    raise TypeError(f"{type(node).__name__} is not a node of the IR.")
