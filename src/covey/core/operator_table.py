"""The table of operators, at the end of this file, and their type rules.

A type rule takes the operator's name and its operands' types. It returns the type of the result,
or raises the reason why there is none. The compiler knows operators only by their rows, apart from
the few that remain in stages.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from covey.core import folds
from covey.core.errors import FederatedTypeError, PlacementError
from covey.core.representation.tensors import kind_of
from covey.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    is_at,
    map_leaves,
    unplaced,
)

INT32 = TensorType("int32")
_NUMBERS = "Turn it into numbers first, or write the fold yourself."
_INTEGERS = "Use integers."


def require(who: str, want: Type, got: Type) -> None:
    """Raises unless `want` accepts `got`."""
    if want.is_assignable_from(got):
        return
    message = f"{who} expects {want} but got {got}."
    for a, b in zip(want.leaves, got.leaves, strict=False):
        if _place(a) != _place(b):
            raise PlacementError(f"{message} {_how_to_move(b, _place(a))}")
    if unplaced(want).is_assignable_from(unplaced(got)):
        raise PlacementError(f"{message} It needs a value that is the same at every client.")
    raise FederatedTypeError(f"{message} Convert the value, or change the declared type.")


def _place(type_: Type) -> Placement | None:
    return type_.placement if isinstance(type_, FederatedType) else None


def _how_to_move(got: Type, to: Placement | None) -> str:
    if to is None:
        return "Apply a local function to a placed value with federated_map(function, value)."
    if _place(got) is None:
        return f"Place it first: federated_value(value, {to})."
    if to is CLIENTS:
        return "Send it to the clients first: federated_broadcast(value)."
    return "Aggregate it first, for example with federated_sum(value) or federated_mean(value)."


def member_at(who: str, placement: Placement, got: Type) -> Type:
    if is_at(got, placement):
        return got.member
    want = "a value" if got.contains(FunctionType) else FederatedType(unplaced(got), placement)
    cure = _how_to_move(got, placement)
    if isinstance(got, StructType) and got.contains(FederatedType):
        cure = "Bring its parts to that place, and join them with federated_zip."
    raise PlacementError(f"{who} expects {want} but got {got}. {cure}")


def _local(who: str, type_: Type) -> Type:
    if type_.contains((FederatedType, FunctionType)):
        raise PlacementError(
            f"{who} must be data without a placement, but is {type_}. Move placed values with "
            "federated_broadcast or an aggregation, and change them with federated_map."
        )
    return type_


def _applied(who: str, function: Type, argument: Type | None) -> Type:
    """The result of a local function on `argument`."""
    if not isinstance(function, FunctionType):
        raise FederatedTypeError(f"{who} must be a function, but is {function}.")
    if function.contains(FederatedType):
        raise PlacementError(
            f"{who} runs in one place, so its type cannot have placements, but is {function}. "
            "Call a federated computation directly instead."
        )
    if (function.parameter is None) != (argument is None):
        takes = f"take {argument}" if argument else "have no parameter"
        raise FederatedTypeError(f"{who} must {takes}, but is {function}.")
    if function.parameter and argument:
        require(who, function.parameter, argument)
    return _local(f"The result of {who[0].lower()}{who[1:]}", function.result)


def _numbers(who: str, member: Type, kinds: str, cure: str) -> Type:
    for leaf in member.leaves:
        if not isinstance(leaf, TensorType) or kind_of(leaf.dtype) not in kinds:
            raise FederatedTypeError(f"{who} cannot combine {leaf} (in {member}). {cure}")
        if not leaf.has_known_shape:
            raise FederatedTypeError(
                f"{who} needs known shapes, but got {leaf} (in {member}). "
                "Pad it to one size, or use federated_aggregate."
            )
    return member


def element_of(who: str, sequence: Type) -> Type:
    if not isinstance(sequence, SequenceType):
        raise FederatedTypeError(f"{who} expects a sequence such as int32* but got {sequence}.")
    return sequence.element


def _broadcast(who: str, value: Type) -> Type:
    return FederatedType(member_at(who, SERVER, value), CLIENTS, all_equal=True)


def _map(who: str, function: Type, value: Type) -> Type:
    if not isinstance(value, FederatedType):
        raise PlacementError(
            f"{who} expects a value at SERVER or CLIENTS but got {value}. "
            "Call the function directly, or place the value with federated_value."
        )
    result = _applied(f"The function of {who}", function, value.member)
    return FederatedType(result, value.placement)


def _zip(who: str, values: Type) -> Type:
    places = {_place(leaf) for leaf in values.leaves}
    placement = CLIENTS if CLIENTS in places else SERVER
    if places == {placement}:
        return FederatedType(unplaced(values), placement)
    if not places:
        raise PlacementError(f"Zipping needs at least one placed value, but got {values}.")
    stray = next(leaf for leaf in values.leaves if _place(leaf) is not placement)
    others = next((leaf for leaf in values.leaves if _place(leaf) is placement), f"at {placement}")
    raise PlacementError(
        f"Values used together must be in one place, but in {values} one is {stray} where "
        f"another is {others}. {_how_to_move(stray, placement)}"
    )


def _value(placement: Placement, who: str, value: Type) -> Type:
    return FederatedType(_local("The value of federated_value", value), placement, all_equal=True)


def _eval(placement: Placement, who: str, function: Type) -> Type:
    return FederatedType(_applied("The function of federated_eval", function, None), placement)


def _reduction(who: str, value: Type, kinds: str = "iuf", cure: str = _NUMBERS) -> Type:
    return FederatedType(_numbers(who, member_at(who, CLIENTS, value), kinds, cure), SERVER)


def _mean(who: str, value: Type, weight: Type | None = None) -> Type:
    if weight is not None:
        scale = member_at(f"The weight of {who}", CLIENTS, weight)
        if not isinstance(scale, TensorType) or scale.shape != () or kind_of(scale.dtype) in "bcU":
            raise FederatedTypeError(
                f"The weight of {who} must be one number per client, such as "
                f"{{float32}}@CLIENTS, but is {weight}."
            )
    return _reduction(who, value, "fc", "Cast it to a float with federated_map.")


def _secure_sum(who: str, value: Type, bound: Type) -> Type:
    result = _reduction(who, value, "iu", "Quantise it to integers with federated_map.")
    member = unplaced(result)
    limits = _numbers(f"The bound of {who}", _local(f"The bound of {who}", bound), "iu", _INTEGERS)
    outline = partial(map_leaves, lambda _: INT32)
    matched = isinstance(limits, TensorType) or outline(member).is_assignable_from(outline(limits))
    if not matched or any(leaf.shape for leaf in limits.tensors):
        raise FederatedTypeError(
            f"{who} takes one integer bound, or one for each tensor of {member}, but got {bound}."
        )
    return result


def _fold(who: str, zero: Type, step: Type, element: Type) -> Type:
    """The type of a state that can start at `zero` and pass through `step` again and again."""
    state = _applied(who, step, StructType([_local("The zero", zero), element]))
    _applied(f"{who}, given its own result,", step, StructType([state, element]))
    assert isinstance(step, FunctionType) and isinstance(step.parameter, StructType)
    return state if state.is_assignable_from(zero) else step.parameter[0]


def _aggregate(who: str, value: Type, zero: Type, add: Type, merge: Type, report: Type) -> Type:
    member = member_at(who, CLIENTS, value)
    state = _fold(f"The accumulate of {who}", zero, add, member)
    merged = _fold(f"The merge of {who}", state, merge, state)
    _applied(f"The merge of {who}", merge, StructType([merged, merged]))
    _applied(f"The report of {who}", report, merged)
    return FederatedType(_applied(f"The report of {who}", report, state), SERVER)


def _select(who: str, keys: Type, max_key: Type, table: Type, function: Type) -> Type:
    member = member_at(f"The keys of {who}", CLIENTS, keys)
    if not (TensorType("int32", [None]).is_assignable_from(member) and member.is_static):
        raise FederatedTypeError(
            f"{who} expects a fixed number of int32 keys, such as {{int32[2]}}@CLIENTS, "
            f"but got {keys}."
        )
    require(f"The max_key of {who}", FederatedType(INT32, SERVER), max_key)
    argument = StructType([member_at(who, SERVER, table), INT32])
    return FederatedType(_sequence_of(who, _applied(who, function, argument)), CLIENTS)


def _sequence_of(who: str, element: Type) -> Type:
    if element.contains(SequenceType):
        raise FederatedTypeError(f"{who} would make a sequence of {element}. Return tensors.")
    return SequenceType(element)


def _sequence_map(who: str, function: Type, value: Type) -> Type:
    return _sequence_of(who, _applied(f"The function of {who}", function, element_of(who, value)))


def _sequence_reduce(who: str, sequence: Type, zero: Type, step: Type) -> Type:
    return _fold(f"The op of {who}", zero, step, element_of(who, sequence))


def _sequence_sum(who: str, sequence: Type) -> Type:
    return _numbers(who, element_of(who, sequence), "iufc", _NUMBERS)


class Kind(enum.Enum):
    """What the compiler makes of an operator."""

    PLACE = "its operand, once placements are erased"
    APPLY = "a call of its function, once placements are erased"
    SEQUENCE = "a loop over one sequence"
    BROADCAST = "a server's value that a stage sends to its clients"
    AGGREGATE = "an aggregation, which ends a stage"
    SELECT = "a broadcast of the table, and a look-up at each client"
    INDEX = "an input of the clients, which the runtime supplies"


@dataclass(frozen=True)
class Operator:
    """A row of the table. `fold` aggregates one tensor, and `parts` makes kernels of it.

    The kernels fold the placed operands, zipped. Those without a placement go to its report.
    """

    kind: Kind
    rule: Callable[..., Type]
    fold: folds.FoldFor | None = None
    parts: type[folds.Parts] = folds.Parts

    @property
    def communicates(self) -> bool:
        """Whether it moves values between the server and the clients, or depends on the cohort."""
        return self.kind not in (Kind.PLACE, Kind.APPLY, Kind.SEQUENCE)


OPERATORS = {
    "federated_aggregate": Operator(Kind.AGGREGATE, _aggregate),
    "federated_broadcast": Operator(Kind.BROADCAST, _broadcast),
    "federated_eval_at_clients": Operator(Kind.APPLY, partial(_eval, CLIENTS)),
    "federated_eval_at_server": Operator(Kind.APPLY, partial(_eval, SERVER)),
    "federated_index": Operator(Kind.INDEX, lambda _: FederatedType(INT32, CLIENTS)),
    "federated_map": Operator(Kind.APPLY, _map),
    "federated_max": Operator(Kind.AGGREGATE, _reduction, folds.Maximum),
    "federated_mean": Operator(Kind.AGGREGATE, _mean, folds.FloatSum, folds.MeanParts),
    "federated_min": Operator(Kind.AGGREGATE, _reduction, folds.Minimum),
    "federated_secure_select": Operator(Kind.SELECT, _select),
    "federated_secure_sum": Operator(
        Kind.AGGREGATE, _secure_sum, folds.SecureSum, folds.SecureParts
    ),
    "federated_secure_sum_bitwidth": Operator(
        Kind.AGGREGATE, _secure_sum, folds.SecureSum, folds.BitwidthParts
    ),
    "federated_select": Operator(Kind.SELECT, _select),
    "federated_sum": Operator(Kind.AGGREGATE, partial(_reduction, kinds="iufc"), folds.plain_sum),
    "federated_value_at_clients": Operator(Kind.PLACE, partial(_value, CLIENTS)),
    "federated_value_at_server": Operator(Kind.PLACE, partial(_value, SERVER)),
    "federated_zip": Operator(Kind.PLACE, _zip),
    "sequence_map": Operator(Kind.SEQUENCE, _sequence_map),
    "sequence_reduce": Operator(Kind.SEQUENCE, _sequence_reduce),
    "sequence_sum": Operator(Kind.SEQUENCE, _sequence_sum, folds.long_sum),
}
