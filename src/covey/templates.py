"""The shapes of processes that keep state from round to round."""

from typing import Any, NamedTuple

from covey.core import ir
from covey.core.checks import check_instance
from covey.core.computation import TYPED, Computation
from covey.core.errors import FederatedTypeError, PlacementError
from covey.core.tracing import conform
from covey.core.types import StructType, Type, unplaced

__all__ = ["IterativeProcess", "MeasuredProcess", "MeasuredProcessOutput", "is_stateful"]


class MeasuredProcessOutput(NamedTuple):
    """What a round of a `MeasuredProcess` returns."""

    state: Any
    result: Any
    measurements: Any


class IterativeProcess:
    """`initialize()` makes a state. `next` takes it, alone or as its first argument, and returns
    the next one, alone or as its first result."""

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        check_instance("initialize_fn", initialize_fn, Computation, TYPED)
        check_instance("next_fn", next_fn, Computation, TYPED)
        if initialize_fn.type_signature.parameter is not None:
            raise FederatedTypeError(
                f"initialize_fn must have no parameter, but is {initialize_fn.type_signature}."
            )
        made, round_ = initialize_fn.type_signature.result, next_fn.type_signature
        state = next((t for t in _state_candidates(round_.parameter) if _fits(t, made)), None)
        if state is None:
            raise FederatedTypeError(
                f"next_fn must take the state that initialize_fn makes, {made}, as its first "
                f"argument, but it takes {round_.parameter or 'nothing'}."
            )
        if not any(_fits(state, returned) for returned in _state_candidates(round_.result)):
            raise FederatedTypeError(
                f"next_fn must return the state that it takes, {state}, as its first result, "
                f"but it returns {round_.result}."
            )
        self.initialize = initialize_fn
        self.next = next_fn
        self.state_type = state


class MeasuredProcess(IterativeProcess):
    """A process whose `next` returns a `MeasuredProcessOutput`."""

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        super().__init__(initialize_fn, next_fn)
        result = next_fn.type_signature.result
        if not isinstance(result, StructType) or result.container.kind is not MeasuredProcessOutput:
            raise FederatedTypeError(
                "next_fn must return a MeasuredProcessOutput(state, result, measurements), "
                f"but it returns {result}."
            )


def is_stateful(process: IterativeProcess) -> bool:
    """Whether a process's state holds anything."""
    return bool(unplaced(process.state_type).leaves)


def _state_candidates(type_: Type | None) -> list[Type]:
    if type_ is None:
        return []
    return [type_, *type_.parts[:1]] if isinstance(type_, StructType) else [type_]


def _fits(want: Type, got: Type) -> bool:
    """Dicts are matched by key, and a placed struct by a struct of values in that place."""
    try:
        return want.is_assignable_from(conform(ir.Reference("state", got), want).type_signature)
    except PlacementError:  # a struct of values in several places
        return False
