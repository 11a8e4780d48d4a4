"""What a loss or a metric expects: the order of its arguments, and logits or probabilities."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from covey.core.errors import InputTypeError, warn

_LABEL = {"true", "truth", "label", "labels", "target", "targets"}
_OUTPUT = {"out", "output", "outputs", "logit", "logits", "pred", "preds", "predicted", "hat"}
_OUTPUT |= {"prediction", "predictions", "probs", "probabilities", "scores"}


@dataclass(frozen=True)
class Order:
    """Whether a model's loss and metrics take the label first.

    `label_first` is what the user stated. Without that, the names of a function's first two
    parameters decide. Names that say nothing mean `(output, label)`, except under `keras`, whose
    habit is the reverse, where they are refused.
    """

    label_first: bool | None = None
    keras: bool = False

    def of_loss(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """`loss` as a function of `(output, label)`."""
        swap = self._guess("The loss", loss) if self.label_first is None else self.label_first
        return _swapped(loss) if swap else loss

    def of_metric(self, name: str, metric: Callable[..., Any]) -> Callable[..., Any]:
        """Metrics come from many places, so their own names go before what was stated."""
        return _swapped(metric) if self._guess(f"The metric {name!r}", metric) else metric

    def _guess(self, what: str, function: Callable[..., Any]) -> bool:
        names = [p.name for p in parameters(function).values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        first, second = map(_role, [*names, "", ""][:2])
        if self.label_first is not None:
            return self.label_first if first == second else first < second
        found = f"{what} has the parameters ({', '.join(names[:2])})"
        if first == second and self.keras:
            raise InputTypeError(
                f"{found}, which do not say whether the label comes first, as in Keras, or second. "
                "Pass label_first=True or False, or name them (y_true, y_pred) or (output, label)."
            )
        if not self.keras and (first < second or (first == second and names[:1] == ["y"])):
            order = "(label, output), swapped" if first < second else "(output, label)"
            warn(f"{found}, and is called as {order}. State the order with label_first=.")
        return first < second


def _swapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_label_first, function)


def _label_first(function: Callable[..., Any], output: Any, label: Any, **more: Any) -> Any:
    return function(label, output, **more)


def takes_probabilities(loss: Any) -> bool:
    """Whether `loss` says so itself, as Keras's cross-entropies and PyTorch's BCELoss do."""
    if hasattr(loss, "get_config"):
        return loss.get_config().get("from_logits") is False
    if option := parameters(loss).get("from_logits"):
        return option.default is False
    return getattr(loss, "__name__", type(loss).__name__) in ("BCELoss", "binary_cross_entropy")


def _role(name: str) -> int:
    """1 for an output, -1 for a label, and 0 for a name that says neither, or both."""
    words = set(name.lower().split("_"))
    return bool(words & _OUTPUT) - bool(words & _LABEL)


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:  # a PyTorch module has its names on `forward`
        return inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return {}
