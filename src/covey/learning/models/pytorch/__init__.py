"""The way in for PyTorch modules. It imports PyTorch only when it is called."""

from collections.abc import Callable, Mapping
from typing import Any

from covey.core.checks import require
from covey.learning.models.adapted import AdaptedModel


def from_torch(
    module: Any,
    *,
    loss: Callable[[Any, Any], Any],
    input_spec: Any,
    metrics: Mapping[str, Any] | None = None,
) -> AdaptedModel:
    """Adapts a `torch.nn.Module` that is called as `module(x)`. The module is left as it is.

    `loss(output, label)` and each of `metrics` take tensors and give one value for each example;
    int32 columns arrive as int64. Parameters without `requires_grad` are frozen. The client
    optimiser is a function such as `lambda parameters: torch.optim.SGD(parameters, lr=0.1)`. To
    put trained weights back, call `model.assign_weights(module, weights)`.
    """
    require("torch", extra="torch")
    from covey.learning.models.pytorch.model import TorchModel

    return TorchModel(module, loss, input_spec, metrics)
