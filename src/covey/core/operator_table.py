"""Each operator's type rule: the type of its result, or the reason why there is none."""

from collections.abc import Callable
from functools import partial

from covey.core.errors import FederatedTypeError, PlacementError
from covey.core.tensors import kind_of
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


def _broadcast(value: Type) -> Type:
    return FederatedType(member_at("federated_broadcast", SERVER, value), CLIENTS, all_equal=True)


def _map(function: Type, value: Type) -> Type:
    if not isinstance(value, FederatedType):
        raise PlacementError(
            f"federated_map expects a value at SERVER or CLIENTS but got {value}. "
            "Call the function directly, or place the value with federated_value."
        )
    result = _applied("The function of federated_map", function, value.member)
    return FederatedType(result, value.placement)


def _zip(values: Type) -> Type:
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


def _value(placement: Placement, value: Type) -> Type:
    return FederatedType(_local("The value of federated_value", value), placement, all_equal=True)


def _eval(placement: Placement, function: Type) -> Type:
    return FederatedType(_applied("The function of federated_eval", function, None), placement)


def _reduction(who: str, kinds: str, cure: str, value: Type) -> Type:
    return FederatedType(_numbers(who, member_at(who, CLIENTS, value), kinds, cure), SERVER)


def _mean(value: Type, weight: Type | None = None) -> Type:
    if weight is not None:
        scale = member_at("The weight of federated_mean", CLIENTS, weight)
        if not isinstance(scale, TensorType) or scale.shape != () or kind_of(scale.dtype) in "bcU":
            raise FederatedTypeError(
                f"The weight of federated_mean must be one number per client, such as "
                f"{{float32}}@CLIENTS, but is {weight}."
            )
    return _reduction("federated_mean", "fc", "Cast it to a float with federated_map.", value)


def _secure_sum(who: str, value: Type, bound: Type) -> Type:
    result = _reduction(who, "iu", "Quantise it to integers with federated_map.", value)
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
    """Checks that the state can start at `zero` and pass through `step` again and again."""
    state = _applied(who, step, StructType([_local("The zero", zero), element]))
    _applied(f"{who}, given its own result,", step, StructType([state, element]))
    assert isinstance(step, FunctionType) and isinstance(step.parameter, StructType)
    return state if state.is_assignable_from(zero) else step.parameter[0]


def _aggregate(value: Type, zero: Type, accumulate: Type, merge: Type, report: Type) -> Type:
    member = member_at("federated_aggregate", CLIENTS, value)
    state = _fold("The accumulate of federated_aggregate", zero, accumulate, member)
    merged = _fold("The merge of federated_aggregate", state, merge, state)
    _applied("The merge of federated_aggregate", merge, StructType([merged, merged]))
    _applied("The report of federated_aggregate", report, merged)
    return FederatedType(_applied("The report of federated_aggregate", report, state), SERVER)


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


def _sequence_map(function: Type, sequence: Type) -> Type:
    result = _applied(
        "The function of sequence_map", function, element_of("sequence_map", sequence)
    )
    return _sequence_of("sequence_map", result)


def _sequence_reduce(sequence: Type, zero: Type, step: Type) -> Type:
    return _fold("The op of sequence_reduce", zero, step, element_of("sequence_reduce", sequence))


def _sequence_sum(sequence: Type) -> Type:
    return _numbers("sequence_sum", element_of("sequence_sum", sequence), "iufc", _NUMBERS)


_NUMBERS = "Turn it into numbers first, or write the fold yourself."
_INTEGERS = "Use integers."

# Operators that move values between the server and the clients, or depend on the whole cohort.
COMMUNICATING: dict[str, Callable[..., Type]] = {
    "federated_aggregate": _aggregate,
    "federated_broadcast": _broadcast,
    "federated_index": lambda: FederatedType(INT32, CLIENTS),
    "federated_max": partial(_reduction, "federated_max", "iuf", _NUMBERS),
    "federated_mean": _mean,
    "federated_min": partial(_reduction, "federated_min", "iuf", _NUMBERS),
    "federated_secure_select": partial(_select, "federated_secure_select"),
    "federated_secure_sum": partial(_secure_sum, "federated_secure_sum"),
    "federated_secure_sum_bitwidth": partial(_secure_sum, "federated_secure_sum_bitwidth"),
    "federated_select": partial(_select, "federated_select"),
    "federated_sum": partial(_reduction, "federated_sum", "iufc", _NUMBERS),
}

RULES: dict[str, Callable[..., Type]] = COMMUNICATING | {
    "federated_eval_at_clients": partial(_eval, CLIENTS),
    "federated_eval_at_server": partial(_eval, SERVER),
    "federated_map": _map,
    "federated_value_at_clients": partial(_value, CLIENTS),
    "federated_value_at_server": partial(_value, SERVER),
    "federated_zip": _zip,
    "sequence_map": _sequence_map,
    "sequence_reduce": _sequence_reduce,
    "sequence_sum": _sequence_sum,
}
