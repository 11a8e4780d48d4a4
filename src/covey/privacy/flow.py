"""Follows the clients' data through a round, to see whether noise stands between it and the state.

A private aggregator marks its place in the IR with a `Release`. The round is then evaluated on
sets of origins instead of values. Inside JAX code each result is followed on its own; any other
local computation is taken to mix all that it is given.

Privacy for each row is checked on the stages: only a kernel with `row_noise` may read a dataset.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from covey.compiler.stages import StagedProgram
from covey.core import ir
from covey.core.computation import Computation
from covey.core.kernel import Kernel
from covey.core.operator_table import OPERATORS, Kind
from covey.core.representation import structs
from covey.core.representation.containers import split
from covey.core.tracing import Value, current_trace, to_node
from covey.core.traversal import Recursion, free_variables, gather, kernels, recurse
from covey.core.types import SequenceType, StructType, Type, unplaced, varies_by_client
from covey.privacy.mechanisms import Gaussian, Mechanism, RowNoise
from covey.templates import MeasuredProcessOutput

_Update = Callable[[Value, Value, Value], MeasuredProcessOutput]


@dataclass(frozen=True, repr=False)
class Release(ir.Lambda):
    """Takes an aggregator's `<<state, value, weight>, <new state, result>>`, and gives the latter.
    The compiler inlines it like any function, so it costs nothing."""

    mechanism: Mechanism | None = None


def marked(update: _Update, mechanism: Mechanism) -> _Update:
    """An aggregator's `update`, whose new state and result the accountant takes for the output of
    `mechanism`. `Aggregator` applies this itself."""

    def run(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        after, result, measurements = update(state, value, weight)
        pair = to_node(((state, value, weight), (after, result)))
        parameter = ir.Reference("release", pair.type_signature)
        mark = Release(parameter, ir.Selection(parameter, 1), None, mechanism)
        made = current_trace("An aggregator").bind(ir.Call(mark, pair))
        after, result = _like((after, result), made)
        return MeasuredProcessOutput(after, result, measurements)

    return run


def _like(example: Any, value: Value) -> Any:
    """`value`, in Python's containers wherever `example` has them."""
    if isinstance(example, Value) or (parts := split(example)) is None:
        return value
    return parts[0].build(map(_like, parts[1], value))


class Audit(NamedTuple):
    """`flaw` says why a round has no guarantee. If it has one, `unprotected` names what the round
    gives out beside it."""

    flaw: str | None
    unprotected: tuple[str, ...] = ()


def audit(round_: Computation, mechanism: Mechanism) -> Audit:
    """Checks that in `(state, data, ...) -> (state, metrics, ...)` the new state learns of the
    clients by one use of `mechanism`, and in no other way."""
    takes, gives = round_.type_signature.parameter, round_.type_signature.result
    if not all(isinstance(side, StructType) and len(side) >= 2 for side in (takes, gives)):
        return Audit("it is not of the form (state, data) -> (state, metrics)")
    assert takes is not None
    if any(map(varies_by_client, takes.parts[0].leaves)):
        return Audit("its state holds values at the clients")
    given = frozenset({_Origin.STATE}), *[frozenset({_Origin.CLIENT})] * (len(takes.parts) - 1)
    output = recurse(_call(recurse(_evaluate(round_.node, {})), given))
    state, metrics, *kept = (_part(output, index) for index in range(len(gives.parts)))
    uses = [origin for origin in _all(output) if isinstance(origin, _Use)]
    if not uses:
        return Audit("its round never uses that aggregator")
    if len(uses) > 1:
        return Audit(f"its round uses private aggregators {len(uses)} times, and not once")
    use, used = uses[0], uses[0].mechanism
    if (
        replace(
            used, clients_per_round=mechanism.clients_per_round, unprotected=mechanism.unprotected
        )
        != mechanism
    ):
        return Audit(
            f"its round uses another, with {type(used).__name__} noise of the multiplier "
            f"{used.noise_multiplier:g}"
        )
    if _Origin.COHORT in use.given | _all(tuple(kept)):
        return Audit(
            "what a client sends to it or keeps depends on the other clients, by an aggregate "
            "without noise or by federated_index"
        )
    if _all(state) & _EXACT:
        return Audit("the clients' data also reaches the state around it, without noise")
    carried = _Origin.STATE in use.state and use.after in _all(state)
    if not carried and (not isinstance(used, Gaussian) or used.SEED in used.unprotected):
        return Audit("its round does not hand the aggregator's state on, so the noise repeats")
    exact = ", ".join(_exact_parts(metrics, unplaced(gives.parts[1])))
    return Audit(
        None, (*used.unprotected, *[f"the round's metrics without noise: {exact}"] * bool(exact))
    )


def row_costs(staged: StagedProgram) -> list[list[RowNoise]] | None:
    """For each stage, the private steps that a client takes in it. None if the rows also reach
    something else that it sends or keeps, or if they are changed before those steps."""

    def given(type_: Type) -> _Flow:
        if isinstance(type_, StructType):
            return tuple(map(given, type_))
        return _Origin.ROWS if isinstance(type_, SequenceType) else frozenset()

    own = (each for each in staged.inputs if varies_by_client(each.type_signature))
    names = {each.name: given(unplaced(each.type_signature)) for each in own}
    names |= {name: recurse(_evaluate(path, names)) for name, path in staged.reads}
    costs = []
    for stage in staged.stages:  # all that comes from an earlier one has passed this test
        work = _Closure(stage.work, dict.fromkeys(free_variables(stage.work), frozenset()))
        data = tuple(names.get(each.name, frozenset()) for each in stage.data)
        if (origins := _all(recurse(_call(work, data)))) & _EXACT:
            return None
        costs.append(sorted((each.noise for each in origins if isinstance(each, _Steps)), key=str))
    return costs


@dataclass(frozen=True, eq=False)
class _Steps:
    """The origin of what one call of a kernel with `row_noise` gives."""

    noise: RowNoise


class _Origin(enum.Enum):
    STATE = "the state before the round"
    ROWS = "a client's dataset itself; whatever is made of it has the next origin"
    CLIENT = "one client's own data"
    COHORT = "several clients, without noise"


_EXACT = {_Origin.CLIENT, _Origin.COHORT}


def row_noises(staged: StagedProgram) -> list[RowNoise]:
    """Those of a program's kernels, whatever else it does with the rows."""
    found = (kernel for stage in staged.stages for kernel in kernels(stage.work))
    return [noise for kernel in found if (noise := getattr(kernel, "row_noise", None))]


class _Use:
    """The origin of a private aggregator's outputs. Its new state also has the origin `after`."""

    def __init__(self, mechanism: Mechanism, given: _Flow) -> None:
        self.mechanism, self.after = mechanism, object()
        self.given, self.state = _all(given), _all(_part(given, 0))


@dataclass(frozen=True)
class _Closure:
    function: ir.Lambda
    names: dict[str, _Flow]


# The origins of all of a value, or those of each of its parts, or a function.
_Flow = frozenset[Any] | tuple[Any, ...] | _Closure | Kernel | _Origin


def _all(flow: _Flow) -> frozenset[Any]:
    if flow is _Origin.ROWS:
        return frozenset({_Origin.CLIENT})
    if isinstance(flow, _Closure):
        flow = tuple(flow.names.values())
    if isinstance(flow, tuple):
        return frozenset().union(*map(_all, flow))
    return flow if isinstance(flow, frozenset) else frozenset()


def _part(flow: _Flow, index: int) -> _Flow:
    return flow[index] if isinstance(flow, tuple) else flow


def _evaluate(node: ir.Node, names: dict[str, _Flow]) -> Recursion[_Flow]:
    match node:
        case ir.Reference(name):
            return names[name]
        case ir.Lambda():
            return _Closure(node, {name: names[name] for name in free_variables(node)})
        case ir.Local(kernel):
            return kernel
        case ir.Block(bindings, result):
            names = dict(names)
            for name, value in bindings:
                names[name] = yield _evaluate(value, names)
            return (yield _evaluate(result, names))
    parts = tuple((yield gather(_evaluate(child, names) for child in node.children)))
    kind = OPERATORS[node.name].kind if isinstance(node, ir.Operation) else None
    if isinstance(node, ir.Struct):
        return parts
    if isinstance(node, ir.Selection):
        return _part(parts[0], node.index)
    if isinstance(node, ir.Call) or kind is Kind.APPLY:
        return (yield _call(*parts))
    if kind in (Kind.PLACE, Kind.BROADCAST):
        return parts[0]
    return _all(parts) | ({_Origin.COHORT} if kind in (Kind.AGGREGATE, Kind.INDEX) else set())


def _call(callee: _Flow, argument: _Flow = ()) -> Recursion[_Flow]:
    if isinstance(callee, Kernel):
        return _through(callee, argument)
    if not isinstance(callee, _Closure):
        return _all((callee, argument))
    function = callee.function
    if isinstance(function, Release) and function.mechanism:
        given, made = _part(argument, 0), _part(argument, 1)
        if any(isinstance(origin, _Use) for origin in _all(made) - _all(given)):
            return made  # a wrapper is as private as what it does with the aggregator inside
        use = _Use(function.mechanism, given)
        earlier = {origin for origin in use.given if isinstance(origin, _Use)}
        return frozenset({use, use.after, *earlier}), frozenset({use, *earlier})
    bound = {function.parameter.name: argument} if function.parameter else {}
    return (yield _evaluate(function.body, callee.names | bound))


def _through(kernel: Kernel, argument: _Flow) -> _Flow:
    if (noise := getattr(kernel, "row_noise", None)) is not None:
        rest = tuple(each for each in structs.flatten(argument) if each is not _Origin.ROWS)
        return _all(rest) | {_Steps(noise)}
    closed = getattr(kernel, "jaxpr", None)
    if closed is None or closed.effects or kernel.type.parameter is None:
        return _all(argument)
    jaxpr = closed.jaxpr
    known = dict(zip(map(id, jaxpr.invars), _leaves(argument, kernel.type.parameter), strict=True))
    origins: Callable[[Any], _Flow] = lambda variable: known.get(id(variable), frozenset())  # noqa: E731
    for step in jaxpr.eqns:
        known |= dict.fromkeys(map(id, step.outvars), _all(tuple(map(origins, step.invars))))
    return structs.unflatten(map(origins, jaxpr.outvars), kernel.type.result)


def _leaves(flow: _Flow, type_: Type) -> list[_Flow]:
    if not isinstance(type_, StructType):
        return [_all(flow)]
    return [leaf for at, part in enumerate(type_) for leaf in _leaves(_part(flow, at), part)]


def _exact_parts(flow: _Flow, type_: Type) -> list[str]:
    if not isinstance(type_, StructType):
        return ["value"] if _all(flow) & _EXACT else []
    names = enumerate(type_.names)
    return [name or str(at) for at, name in names if _all(_part(flow, at)) & _EXACT]
