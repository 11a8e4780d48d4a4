"""The way in for PyTorch modules. It imports PyTorch only when it is called."""

from collections.abc import Callable, Mapping
from typing import Any

from covey.core.checks import check_choice, require
from covey.learning.metrics.conventions import Order
from covey.learning.models.adapted import AdaptedModel


def from_torch(
    module: Any,
    *,
    loss: Callable[..., Any] | None = None,
    input_spec: Any,
    metrics: Mapping[str, Any] | None = None,
    label_first: bool | None = None,
    engine: str = "auto",
) -> AdaptedModel:
    """Adapts a `torch.nn.Module`, which is left as it is.

    The module is called with `x`, or with the batch's fields as keywords if it has no `x` and `y`.
    `loss(output, label)` gives the batch's loss, or one for each example; without it, the module's
    output holds the loss. Each of `metrics` gives one value for each example. int32 columns arrive
    as int64. Parameters without `requires_grad` are frozen.

    The `"native"` engine runs any module in PyTorch. `"compiled"` runs its exported graph as JAX,
    which is faster where a step is many small operators. `"auto"` chooses; see `covey.explain`.

    The client optimiser is Optax's, or a function such as
    `lambda parameters: torch.optim.SGD(parameters, lr=0.1)`. To put trained weights back, call
    `model.assign_weights(module, weights)`.
    """
    check_choice("The engine", engine, ("auto", "compiled", "native"))
    require("torch", extra="torch")
    from covey.learning.models.pytorch.model import TorchModel

    return TorchModel(engine, module, loss, input_spec, metrics, Order(label_first))
