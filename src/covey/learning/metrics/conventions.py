"""What a loss or a metric expects: the order of its arguments, and logits or probabilities."""

import inspect
from collections.abc import Mapping
from typing import Any

from covey.core.errors import InputTypeError

_LABEL = {"true", "truth", "label", "labels", "target", "targets"}
_OUTPUT = {"out", "output", "outputs", "logit", "logits", "pred", "preds", "predicted", "hat"}
_OUTPUT |= {"prediction", "predictions", "probs", "probabilities", "scores"}


def output_first(function: Any, *, must_say: str | None = None) -> Any:
    """`function` as one of `(output, label)`, going by the names of its first two parameters.

    Names that say nothing mean that order, unless `must_say` names the function for a refusal.
    """
    names = [p.name for p in _parameters(function).values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    first, second = map(_role, [*names, "", ""][:2])
    if first < second:
        return lambda output, label: function(label, output)
    if first == second and must_say and callable(function):
        raise InputTypeError(
            f"{must_say} has the parameters {names}, which do not say whether the label comes "
            "first, as in Keras, or second. Name them (y_true, y_pred) or (output, label)."
        )
    return function


def takes_probabilities(loss: Any) -> bool:
    """Whether `loss` says so itself, as Keras's cross-entropies and PyTorch's BCELoss do."""
    if hasattr(loss, "get_config"):
        return loss.get_config().get("from_logits") is False
    if option := _parameters(loss).get("from_logits"):
        return option.default is False
    return getattr(loss, "__name__", type(loss).__name__) in ("BCELoss", "binary_cross_entropy")


def _role(name: str) -> int:
    """1 for an output, -1 for a label, and 0 for a name that says neither, or both."""
    words = set(name.lower().split("_"))
    return bool(words & _OUTPUT) - bool(words & _LABEL)


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:  # a PyTorch module has its names on `forward`
        return inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return {}
