"""The compact notation of the IR, such as `(x -> (let v0=federated_sum(x) in v0))`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from covey.core import ir
from covey.core.errors import InputTypeError
from covey.core.types import SequenceType, label

Pieces = list[str | ir.Node]


def compact(node: ir.Node) -> str:
    return "".join(_texts(node))


def brief(node: ir.Node, limit: int = 300) -> str:
    """The compact form, cut to a length that suits an error message."""
    text = "".join(itertools.islice(itertools.chain.from_iterable(_texts(node)), limit + 1))
    return text if len(text) <= limit else f"{text[:limit]}..."


def _texts(root: ir.Node) -> Iterator[str]:
    stack: Pieces = [root]
    while stack:
        if isinstance(piece := stack.pop(), str):
            yield piece
        else:
            stack += reversed(_pieces(piece))


def _pieces(node: ir.Node) -> Pieces:
    match node:
        case ir.Reference(name) | ir.Data(name):
            return [name]
        case ir.Literal(value):
            if isinstance(node.type_signature, SequenceType) or np.size(value) > 8:
                return [f"constant({node.type_signature})"]
            return [_constant(np.asarray(value, object).tolist())]
        case ir.Local(kernel):
            return [kernel.name]
        case ir.Struct(items, names):
            return ["<", *_listed(items, map(label, names)), ">"]
        case ir.Selection(source, index):
            return [source, f"[{index}]"]
        case ir.Lambda(parameter, body):
            return [f"({parameter.name if parameter else ''} -> ", body, ")"]
        case ir.Call(function):
            return [function, "(", *node.children[1:], ")"]
        case ir.Operation(name, operands):
            return [f"{name}(", *_listed(operands, itertools.repeat("")), ")"]
        case ir.Block(bindings, result):
            labels = (f"{name}=" for name, _ in bindings)
            return ["(let ", *_listed(node.children[:-1], labels), " in ", result, ")"]
    raise InputTypeError(f"{type(node).__name__} is not a node of the IR.")


def _listed(nodes: Sequence[ir.Node], labels: Iterable[str]) -> Pieces:
    pieces: Pieces = []
    for node, text in zip(nodes, labels, strict=False):
        pieces += [f",{text}" if pieces else text, node]
    return pieces


def _constant(value: object) -> str:
    return f"[{','.join(map(_constant, value))}]" if isinstance(value, list) else repr(value)
