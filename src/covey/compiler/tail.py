"""Finds the end of a stage that can be compiled although its beginning cannot.

After PyTorch has trained a client, say, the clipping, the weighting and the fold are one call.
"""

import dataclasses

from covey.compiler import fusion
from covey.compiler.folds import Builtin
from covey.compiler.plan import Stage
from covey.core import ir
from covey.core.traversal import free_variables, kernels, transform
from covey.core.types import StructType


def split_tail(stage: Stage) -> tuple[ir.Lambda, Stage] | None:
    """A function from a client's data to the data of the stage that does the rest, if that stage
    can be compiled and has work of its own."""
    given, body = stage.work.parameter, stage.work.body
    if given is None or not isinstance(body, ir.Block):
        return None
    head: list[tuple[str, ir.Node]] = []
    tail: list[tuple[str, ir.Node]] = []
    needed: set[str] = set()
    for name, node in reversed(body.bindings):
        opaque = any(kernel.obstacle for kernel in kernels(node))
        if opaque or name in needed:
            needed.update(free_variables(node))
        (head if opaque or name in needed else tail).append((name, node))
    if all(isinstance(k, Builtin) for k in kernels(ir.Struct(node for _, node in tail))):
        return None
    passed: dict[str, ir.Node] = {}

    def name_input(node: ir.Node) -> ir.Node | None:
        """Only those parts of the data that the tail reads are passed to it."""
        if isinstance(node, ir.Selection) and node.source == given:
            passed[str(node)] = node
            return ir.Reference(str(node), node.type_signature)
        return None

    rest = transform(ir.Block(reversed(tail), body.result), name_input)
    own = {given.name, *(name for name, _ in head)}
    passed |= {name: node for name, node in free_variables(rest).items() if name in own}
    data = tuple(ir.Reference(name, node.type_signature) for name, node in passed.items())
    parameter = ir.Reference("<passed>", StructType(each.type_signature for each in data))
    unpacked = [(name, ir.select(parameter, index)) for index, name in enumerate(passed)]
    work = ir.Lambda(parameter, ir.Block(unpacked, rest))
    used = free_variables(ir.Struct([work, *(a.accumulate for a in stage.aggregations)]))
    after = dataclasses.replace(
        stage, broadcast=tuple(used.values()), data=data, work=work, cache={}
    )
    if fusion.work_obstacle(after):
        return None
    return ir.Lambda(given, ir.let(head[::-1], ir.Struct(passed.values()))), after
