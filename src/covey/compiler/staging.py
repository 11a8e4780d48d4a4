"""Cuts a program into stages.

A value's level is the number of aggregations in a row that it waits for. The server's work and
the aggregations run as early as their level allows, which gives the fewest stages. A client's
work runs as late as possible, so that it keeps little from one stage to the next.
"""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable

from covey.compiler.lowering import lower, unresolved
from covey.compiler.placement import erase, strip_placement
from covey.compiler.simplify import simplify
from covey.compiler.stages import INDEX, Aggregation, Stage, StagedProgram
from covey.core import folds, ir
from covey.core.computation import Computation
from covey.core.errors import InputTypeError
from covey.core.traversal import free_variables, rebuild
from covey.core.types import FunctionType, StructType, Type, unplaced, varies_by_client

_staged: weakref.WeakKeyDictionary[Computation, StagedProgram] = weakref.WeakKeyDictionary()


def to_stages(computation: Computation) -> StagedProgram:
    """A computation as stages, which are made once."""
    if computation not in _staged:
        _staged[computation] = _compile(computation)
    return _staged[computation]


def _compile(computation: Computation) -> StagedProgram:
    node, type_ = computation.node, computation.type_signature
    if type_.is_higher_order:
        raise InputTypeError(
            f"A computation of type {type_} takes or returns functions, so it has no stages of its "
            "own. Call it in a computation that supplies them."
        )
    for reference in free_variables(node).values():
        raise unresolved(reference)
    leaves = type_.parameter.leaves if type_.parameter else ()
    inputs = [ir.Reference(f"input{index}", leaf) for index, leaf in enumerate(leaves)]
    call = ir.Call(lower(node), assemble(inputs, type_.parameter) if type_.parameter else None)
    result = ir.Reference("result", type_.result)
    flat = simplify(ir.Block([(result.name, call)], ir.Struct(leaves_of(result))))
    bindings, outputs = (flat.bindings, flat.result) if isinstance(flat, ir.Block) else ((), flat)
    keeps = computation._client_state is not None and computation._client_state.advances
    staged = _Cutter(inputs, dict(bindings)).cut(outputs.children, type_.result.leaves, keeps)
    if computation._resident:
        _mark_resident(staged, computation._resident)
    return staged


def _mark_resident(staged: StagedProgram, positions: Collection[int]) -> None:
    """Follows those tensors of the first input through the server's groupings and selections."""
    count = len(staged.inputs[0].type_signature.tensors)
    known = {staged.inputs[0].name: [position in positions for position in range(count)]}

    def marks(node: ir.Node) -> list[bool]:
        match node:
            case ir.Reference(name) if name in known:
                return known[name]
            case ir.Struct(items):
                return [mark for item in items for mark in marks(item)]
            case ir.Selection(source, index):
                start = sum(len(t.tensors) for t in unplaced(source.type_signature).parts[:index])
                return marks(source)[start : start + len(node.type_signature.tensors)]
        return [False] * len(node.type_signature.tensors)

    for stage in staged.stages:
        for name, node in stage.server:
            known[name] = marks(node)
        stage.resident.update(known)


def assemble(leaves: Iterable[ir.Node], type_: Type) -> ir.Node:
    """Groups leaves into the structs of `type_`."""
    rest = iter(leaves)
    if isinstance(type_, StructType):
        return ir.Struct.like(type_, [assemble(rest, member) for member in type_])
    return next(rest)


def leaves_of(node: ir.Node, type_: Type | None = None) -> list[ir.Node]:
    """The inverse of `assemble`."""
    type_ = type_ or node.type_signature
    if not isinstance(type_, StructType):
        return [node]
    return [leaf for i, part in enumerate(type_) for leaf in leaves_of(ir.select(node, i), part)]


def _is(node: ir.Node, operator: str) -> bool:
    return isinstance(node, ir.Operation) and node.name == operator


class _Cutter:
    """Assigns each binding of a flat program to the server or the clients, and to a stage."""

    def __init__(self, inputs: list[ir.Reference], bindings: dict[str, ir.Node]) -> None:
        self.inputs = inputs
        self.bindings = bindings
        self.levels: dict[str, int] = defaultdict(int)
        for name, node in bindings.items():
            self.levels[name] = self.level(node) + _is(node, "federated_aggregate")
        self.stage_of: dict[str, int] = {}  # for the clients' work
        self.reads: dict[str, ir.Node] = {}
        # By stage:
        self.server: dict[int, list[tuple[str, ir.Node]]] = defaultdict(list)
        self.work: dict[int, list[tuple[str, ir.Node]]] = defaultdict(list)
        self.data: dict[int, dict[str, ir.Reference]] = defaultdict(dict)
        self.kept: dict[int, dict[str, ir.Node]] = defaultdict(dict)
        self.uploads: dict[int, list[tuple[ir.Node, Aggregation]]] = defaultdict(list)
        self.released: set[str] = set()

    def level(self, node: ir.Node) -> int:
        return max((self.levels[name] for name in free_variables(node)), default=0)

    def cut(
        self, outputs: Iterable[ir.Node], types: Iterable[Type], keeps_state: bool
    ) -> StagedProgram:
        typed = list(zip(outputs, types, strict=True))
        self.schedule([node for node, type_ in typed if varies_by_client(type_)])
        for name, node in self.bindings.items():
            self.place(name, node)
        results = []
        for index, (node, type_) in enumerate(typed):
            if varies_by_client(type_):
                stage = self.level(node)
                self.kept[stage][f"output{index}"] = self.localise(node, stage)
                node = ir.Reference(f"output{index}", type_)
                if not (keeps_state and index == len(typed) - 1):
                    self.released.add(node.name)
            results.append(erase(node))
        count = max([*self.kept, *self.uploads], default=-1) + 1
        stages = tuple(self.stage(index, count) for index in range(count))
        reads, final = tuple(self.reads.items()), tuple(self.server[count])
        return StagedProgram(tuple(self.inputs), reads, stages, final, tuple(results))

    def schedule(self, outputs: list[ir.Node]) -> None:
        """Gives the clients' work the stage of its first use."""

        def need(node: ir.Node, stage: int) -> None:
            for name in free_variables(node).keys() & self.bindings.keys():
                if varies_by_client(self.bindings[name].type_signature):
                    self.stage_of[name] = min(stage, self.stage_of.get(name, stage))

        for node in outputs:
            need(node, self.level(node))
        for name, node in reversed(self.bindings.items()):
            if _is(node, "federated_aggregate"):
                need(node, self.levels[name] - 1)
            elif name in self.stage_of:
                need(node, self.stage_of[name])

    def place(self, name: str, node: ir.Node) -> None:
        if name in self.stage_of:
            stage = self.stage_of[name]
            if _is(node, "federated_index"):
                node = self.data[stage][INDEX] = ir.Reference(INDEX, node.type_signature)
            else:
                node = self.localise(node, stage)
            self.work[stage].append((name, node))
            return
        level = self.levels[name]
        if _is(node, "federated_aggregate"):
            value, zero, accumulate, merge, report = node.children
            assert isinstance(report.type_signature, FunctionType)
            state = ir.Reference(f"{name}.state", report.type_signature.parts[0])
            made = self.bindings.get(zero.name) if isinstance(zero, ir.Reference) else None
            if isinstance(made, ir.Call) and _operator(made.function) != "federated_aggregate":
                zero = made if made.argument is None else zero  # each worker can make its own
            aggregation = Aggregation(_operator(accumulate), state, zero, accumulate, merge, report)
            self.uploads[level - 1].append((self.localise(value, level - 1), aggregation))
            node = ir.Call(report, state)
        self.server[level].append((name, erase(node)))

    def localise(self, node: ir.Node, stage: int) -> ir.Node:
        """Makes each client value that `node` reads from outside `stage` an input of that stage."""
        root = node
        while isinstance(root, ir.Selection):
            root = root.source
        if not isinstance(root, ir.Reference):
            if isinstance(node, ir.Lambda):  # local functions cannot depend on placed values
                return node
            return rebuild(node, [self.localise(child, stage) for child in node.children])
        if not varies_by_client(root.type_signature) or self.stage_of.get(root.name) == stage:
            return node
        name = str(node)
        if root.name in self.stage_of:
            self.kept[self.stage_of[root.name]][name] = node
        elif node is not root:
            self.reads[name] = erase(node)
        return self.data[stage].setdefault(name, ir.Reference(name, node.type_signature))

    def stage(self, index: int, count: int) -> Stage:
        data, kept = self.data[index], self.kept[index]
        parameter = ir.Reference("data", StructType(r.type_signature for r in data.values()))
        unpacked = [(name, ir.select(parameter, i)) for i, name in enumerate(data)]
        uploads = ir.Struct(upload for upload, _ in self.uploads[index])
        body = ir.let(unpacked + self.work[index], ir.Struct([uploads, ir.Struct(kept.values())]))
        work = strip_placement(ir.Lambda(parameter, body))
        assert isinstance(work, ir.Lambda)
        aggregations = tuple(aggregation for _, aggregation in self.uploads[index])
        functions = [work, *(f for each in aggregations for f in (each.accumulate, each.merge))]
        return Stage(
            server=tuple(self.server[index]),
            broadcast=tuple(free_variables(ir.Struct(functions)).values()),
            data=_references(data),
            work=work,
            aggregations=aggregations,
            kept=_references(kept),
            released=tuple(each for each in _references(kept) if each.name in self.released),
            among=count,
        )


def _references(nodes: dict[str, ir.Node] | dict[str, ir.Reference]) -> tuple[ir.Reference, ...]:
    return tuple(ir.Reference(name, unplaced(nodes[name].type_signature)) for name in nodes)


def _operator(part: ir.Node) -> str:
    if isinstance(part, ir.Local) and isinstance(part.kernel, folds.Builtin):
        return part.kernel.operator
    return "federated_aggregate"
