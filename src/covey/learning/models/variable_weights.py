"""Reads the weights of a `VariableModel`, and sets them where its code will see them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from covey.core.errors import InputTypeError
from covey.core.representation import structs
from covey.learning.models.base import ModelWeights, checked_copy
from covey.learning.trees import leaves

_CURE = (
    "Keep each weight in a NumPy array made in __init__, such as `self.b = np.zeros(())`, and put "
    "those same arrays in `weights`. Or have forward_pass read it from a plain `self.weights`."
)


def read_weights(model: Any) -> Any:
    held = _held(model)
    values = structs.build(map(_value, leaves(held)), structs.outline(held))
    return checked_copy(values, values)


def replaced_weights(first: Any, second: Any) -> set[int]:
    """The positions of the weights that cannot be written in place, going by two fresh models."""

    def writable(own: Any, other: Any) -> bool:
        if isinstance(own, np.ndarray):
            return own.flags.writeable and not np.may_share_memory(own, other)
        return hasattr(own, "assign") and own is not other

    pairs = zip(leaves(_held(first)), leaves(_held(second)), strict=True)
    return {position for position, pair in enumerate(pairs) if not writable(*pair)}


def write_weights(model: Any, weights: Any, replaced: set[int]) -> None:
    values = leaves(checked_copy(weights, weights))
    for position, (own, value) in enumerate(zip(leaves(_held(model)), values, strict=True)):
        if position in replaced:
            continue
        if isinstance(own, np.ndarray):
            own[...] = value
        else:
            own.assign(value)
    if replaced:
        _replace(model, {position: values[position] for position in replaced})
    for position, own in enumerate(leaves(_held(model))):
        if np.asarray(_value(own)).tobytes() != np.asarray(values[position], _dtype(own)).tobytes():
            raise _refusal(model, position, "does not keep the value that it is given")


def require_use(model: Any, position: int, run: Callable[[Any], Any]) -> None:
    """Proves that `run` reads a replaced weight from `weights`: it must fail without it."""
    old = leaves(_held(model))[position]
    others = (value for name, value in vars(model).items() if name.lstrip("_") != "weights")
    # Python shares equal numbers, so only another object that is held twice is a second name.
    aliased = type(old) not in (int, float) and any(value is old for value in others)
    refusal = _refusal(
        model, position, "cannot be set in place, and forward_pass may not see a new one"
    )
    if aliased:
        raise refusal
    try:
        _replace(model, {position: object()})
        run(model)
    except Exception:
        return
    raise refusal


def _replace(model: Any, values: dict[int, Any]) -> None:
    held = _held(model)
    mixed = (values.get(position, own) for position, own in enumerate(leaves(held)))
    try:
        model.weights = structs.build(mixed, structs.outline(held))
    except AttributeError as error:
        raise _refusal(model, min(values), "can be neither set in place nor replaced") from error


def _held(model: Any) -> Any:
    if hasattr(model, "weights"):
        return model.weights
    if hasattr(model, "trainable_variables"):
        rest = getattr(model, "non_trainable_variables", [])
        return ModelWeights(model.trainable_variables, rest)
    raise InputTypeError(
        f"{type(model).__name__} needs `weights`, or `trainable_variables`. {_CURE}"
    )


def _value(weight: Any) -> Any:
    return np.asarray(weight) if hasattr(weight, "assign") else weight


def _dtype(weight: Any) -> Any:
    return np.asarray(_value(weight)).dtype


def _refusal(model: Any, position: int, fault: str) -> InputTypeError:
    path = structs.paths(structs.outline(_held(model)), "weights")[position]
    return InputTypeError(f"{type(model).__name__}.{path} {fault}. {_CURE}")
