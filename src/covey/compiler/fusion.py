"""Fusion: decides which of a stage's work joins one compiled loop over its clients.

An obstacle is the reason, in words for `explain`, why something cannot.
"""

import dataclasses

from covey.compiler.stages import Aggregation, Stage
from covey.core import ir
from covey.core.datasets.table import row_type_of
from covey.core.folds import Builtin
from covey.core.traversal import free_variables, kernels, postorder, transform
from covey.core.types import STRING, SequenceType, StructType, Type

# XLA copies a chain of steps into each result that needs it, and its time grows faster still.
MAX_STEPS_TIMES_RESULTS = 20_000
MAX_STAGES = 100  # each is compiled on its own, where local computations are compiled once for all


def work_obstacle(stage: Stage) -> str | None:
    """Why the clients' work must be called from Python, client by client, or None."""
    if found := _code_obstacle(stage.work):
        return found
    for reference in stage.data:
        for leaf in reference.type_signature.leaves:
            if isinstance(leaf, SequenceType):
                leaf = row_type_of(leaf.element) or leaf.element
            if not leaf.is_static:
                return f"the clients' {reference.type_signature} holds text or unknown sizes"
    for sent in (reference.type_signature for reference in stage.broadcast):
        if sent.contains(SequenceType) or any(leaf.dtype == STRING for leaf in sent.tensors):
            return f"the broadcast {sent} holds text or a sequence"
    result = stage.work.body.type_signature
    if loose := [leaf for leaf in result.leaves if not leaf.is_static]:
        return f"the clients' result holds {loose[0]}, which has no fixed size"
    calls = sum(isinstance(node, ir.Call) for node in postorder(stage.work))
    steps, results = calls + len(stage.aggregations), len(stage.aggregations) + len(stage.kept)
    if steps * max(results, 10) > MAX_STEPS_TIMES_RESULTS:
        return f"its {steps:,} steps would take too long to compile as one"
    if stage.among > MAX_STAGES:
        return f"the program's {stage.among:,} stages would take too long to compile"
    return None


def fold_obstacle(aggregation: Aggregation) -> str | None:
    """Why an aggregation must be called from Python, client by client, or None."""
    if found := _code_obstacle(aggregation.accumulate):
        return found
    zero, state = aggregation.zero.type_signature, aggregation.accumulate.type_signature.parts[-1]
    if not state.is_static or state.tensors != zero.tensors:
        return f"its state, {state}, has no fixed size"
    return None


def for_gpu(stage: Stage) -> Stage:
    """The stage with its kernels' twins for a GPU, if with those it can be compiled."""

    def twin(node: ir.Node) -> ir.Node | None:
        found = isinstance(node, ir.Local) and node.kernel.for_gpu and node.kernel.for_gpu()
        return ir.Local(found) if found else None

    work = transform(stage.work, twin)
    assert isinstance(work, ir.Lambda)
    after = dataclasses.replace(stage, work=work, cache={})
    return stage if work_obstacle(after) else after


def split_tail(stage: Stage) -> tuple[ir.Lambda, Stage] | None:
    """Splits off the end of a stage, where that can be compiled although the start cannot.

    After PyTorch has trained a client, say, the clipping, the weighting and the fold are one call.
    Returns the start, as a function from a client's data to the end's data, and the end as a stage.
    """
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
    if work_obstacle(after):
        return None
    return ir.Lambda(given, ir.let(head[::-1], ir.Struct(passed.values()))), after


def selections(stage: Stage, name: str) -> set[tuple[int, ...]]:
    """The paths to those parts of a broadcast value that the stage reads."""
    code = [stage.work, *(f for each in stage.aggregations for f in (each.accumulate, each.merge))]
    users = (node for node in postorder(ir.Struct(code)) if not isinstance(node, ir.Selection))
    paths = set()
    for node in (child for user in users for child in user.children):
        path: tuple[int, ...] = ()
        while isinstance(node, ir.Selection):
            path = node.index, *path
            node = node.source
        if isinstance(node, ir.Reference) and node.name == name:
            paths.add(path)
    return paths


def is_additive(stage: Stage) -> bool:
    """Whether several clients add to each aggregation what one client with all their rows would."""
    given, body = stage.work.parameter, stage.work.body
    types = [type(reference.type_signature) for reference in stage.data]
    if given is None or stage.kept or types != [SequenceType] or not isinstance(body, ir.Block):
        return False
    counts: set[str] = set()  # the names of what additive kernels make of the dataset itself

    def adds(function: ir.Node) -> bool:
        return isinstance(function, ir.Local) and function.kernel.additive

    for name, node in body.bindings:
        if not isinstance(node, ir.Call) or not adds(node.function) or kernels(node)[1:]:
            return False
        if given.name not in free_variables(node) or counts & free_variables(node).keys():
            return False
        counts.add(name)
    plain = all(
        isinstance(n, ir.Struct | ir.Selection | ir.Reference) for n in postorder(body.result)
    )
    summed = all(a.operator == "federated_sum" or adds(a.accumulate) for a in stage.aggregations)
    return plain and summed and free_variables(body.result).keys() <= counts


def needs_x64(*roots: ir.Node) -> bool:
    """Whether JAX must be in 64-bit mode to run these nodes."""
    root = ir.Struct(roots)
    if any(kernel.needs_x64 for kernel in kernels(root)):
        return True
    return any(has_64_bits(node.type_signature) for node in postorder(root))


def has_64_bits(type_: Type) -> bool:
    return any(leaf.dtype.name.endswith(("t64", "128")) for leaf in type_.tensors)


def _code_obstacle(root: ir.Node) -> str | None:
    for kernel in kernels(root):
        if kernel.obstacle:
            return f"{kernel.name} cannot be compiled: {kernel.obstacle}"
    constants = (node.type_signature for node in postorder(root) if isinstance(node, ir.Literal))
    return None if all(c.is_static for c in constants) else "it uses constant text or a dataset"
