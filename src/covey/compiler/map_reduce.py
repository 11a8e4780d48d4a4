"""Splits one round into the placement-free parts that a MapReduce system can run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from covey.compiler.simplify import simplify
from covey.compiler.stages import INDEX, Bindings, Stage
from covey.compiler.staging import assemble, leaves_of, to_stages
from covey.core import ir
from covey.core.checks import check_instance
from covey.core.computation import TYPED, Computation
from covey.core.errors import InputError, InputTypeError
from covey.core.traversal import kernels
from covey.core.types import CLIENTS, SERVER, StructType, Type, is_at, unplaced, varies_by_client


@dataclass(frozen=True)
class MapReduceForm:
    """A round as seven computations without placements. It is driven like this:

    sent = form.prepare(state)
    total = form.zero()
    for data in clients:  # or in groups, whose totals are joined in order by form.merge
        total = form.accumulate(total, form.work(data, sent))
    state, output = form.update(state, form.report(total))
    """

    prepare: Computation
    work: Computation
    zero: Computation
    accumulate: Computation
    merge: Computation
    report: Computation
    update: Computation


def to_map_reduce_form(computation: Computation) -> MapReduceForm:
    """Splits a round of type `(<S@SERVER,{D}@CLIENTS> -> <S@SERVER,X@SERVER>)`.

    All its aggregations become one. Raises TypeError for another type, and ValueError for a
    round that needs more than one stage.
    """
    check_instance("A round", computation, Computation, TYPED)
    state_type, data_type, result_type = _round_types(computation)
    staged = to_stages(computation)
    if len(staged.stages) > 1:
        first = ", ".join(sorted({each.operator for each in staged.stages[0].aggregations}))
        raise InputError(
            f"{computation.__name__} needs {len(staged.stages)} stages, and a MapReduce round has "
            f"one: the clients use the result of {first} within the round. Keep that result in "
            "the server's state, and broadcast it in the next round."
        )
    nothing = ir.Lambda(ir.Reference("data", StructType([])), ir.Struct([ir.Struct([])] * 2))
    stage = staged.stages[0] if staged.stages else Stage((), (), (), nothing, (), ())
    if any(reference.name == INDEX for reference in stage.data):
        raise InputError("A MapReduce round cannot use federated_index: its clients have no order.")
    names = [reference.name for reference in staged.inputs]
    state_names, data_names = names[: len(state_type.leaves)], names[len(state_type.leaves) :]
    each = stage.aggregations

    def with_state(state: ir.Node) -> Bindings:
        return (*zip(state_names, leaves_of(state, state_type), strict=True), *stage.server)

    def prepare(state: ir.Node) -> ir.Node:
        return ir.Block(with_state(state), ir.Struct(stage.broadcast))

    def work(data: ir.Node, sent: ir.Node) -> ir.Node:
        own = zip(data_names, leaves_of(data, data_type), strict=True)
        received = zip((r.name for r in stage.broadcast), _items(sent), strict=True)
        uploads = ir.select(ir.Call(stage.work, ir.Struct(stage.data)), 0)
        return ir.Block((*own, *staged.reads, *received), uploads)

    def constant(nodes: Iterable[ir.Node]) -> ir.Node:
        """Folds can refer only to values that have no placement, and so need no state."""
        return ir.Block(stage.server, ir.Struct(nodes))

    def pairwise(functions: list[ir.Node], a: ir.Node, b: ir.Node) -> ir.Node:
        return constant(map(ir.Call, functions, map(ir.Struct, zip(_items(a), _items(b)))))  # noqa: B905

    reports = [(n, v) for n, v in staged.server if v.children[-1:] in [(a.state,) for a in each]]

    def report(total: ir.Node) -> ir.Node:
        states = zip((a.state.name for a in each), _items(total), strict=True)
        return ir.Block(states, constant(value for _, value in reports))

    def update(state: ir.Node, reported: ir.Node) -> ir.Node:
        given = dict(zip((name for name, _ in reports), _items(reported), strict=True))
        rest = [(name, given.get(name, value)) for name, value in staged.server]
        return ir.Block((*with_state(state), *rest), assemble(staged.outputs, result_type))

    total = StructType(a.state.type_signature for a in each)
    sent = StructType(reference.type_signature for reference in stage.broadcast)
    uploads = stage.work.body.type_signature.parts[0]
    reported = StructType(value.type_signature for _, value in reports)
    accumulates, merges = [a.accumulate for a in each], [a.merge for a in each]
    form = MapReduceForm(
        _part("prepare", prepare, [state_type]),
        _part("work", work, [data_type, sent]),
        _part("zero", lambda: constant(a.zero for a in each), []),
        _part("accumulate", lambda a, b: pairwise(accumulates, a, b), [total, uploads]),
        _part("merge", lambda a, b: pairwise(merges, a, b), [total, total]),
        _part("report", report, [total]),
        _part("update", update, [state_type, reported], unplaced(result_type)),
    )
    _require_no_repeats(form, stage)
    return form


def _round_types(computation: Computation) -> tuple[Type, Type, Type]:
    takes, gives = computation.type_signature.parameter, computation.type_signature.result
    if isinstance(takes, StructType) and isinstance(gives, StructType):
        paired = len(takes) == len(gives) == 2
        if paired and all(is_at(leaf, SERVER) for leaf in (*takes[0].leaves, *gives.leaves)):
            same_state = unplaced(takes[0]).is_assignable_from(unplaced(gives[0]))
            if same_state and all(map(varies_by_client, takes[1].leaves)):
                return takes[0], takes[1], gives
    raise InputTypeError(
        f"A round has the type (<S@{SERVER},{{D}}@{CLIENTS}> -> <S@{SERVER},X@{SERVER}>), but "
        f"{computation.__name__} has {computation.type_signature}. Wrap it in a computation that "
        "also takes and returns a state; '<>@SERVER' will do."
    )


def _items(struct: ir.Node) -> list[ir.Node]:
    return [ir.select(struct, index) for index in range(len(struct.type_signature.parts))]


def _part(
    name: str, body: Callable[..., ir.Node], types: list[Type], result: Type | None = None
) -> Computation:
    if not types:
        return Computation(simplify(ir.Lambda(None, body())), name)
    given = ir.Reference("given", unplaced(types[0] if len(types) == 1 else StructType(types)))
    arguments = [given] if len(types) == 1 else _items(given)
    return Computation(simplify(ir.Lambda(given, body(*arguments), result)), name)


def _require_no_repeats(form: MapReduceForm, stage: Stage) -> None:
    """The parts share nothing, so each recomputes what it needs of the server's early work."""
    parts = [kernels(part.node) for name, part in vars(form).items() if name != "work"]
    for kernel in kernels(ir.Struct(node for _, node in stage.server)):
        if not kernel.pure and sum(kernel in used for used in parts) > 1:
            raise InputError(
                f"{kernel.name} may answer differently each time, but two parts of the round "
                "need its result. Compute it in the round before, and keep it in the state."
            )
