"""A PyTorch module's loss and metrics on one batch, for losses as PyTorch's users write them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn import functional

from covey.core.errors import FederatedTypeError, InputError, InputTypeError
from covey.core.freezing import Holder
from covey.core.types import StructType
from covey.learning.metrics.conventions import Order, parameters, takes_probabilities
from covey.learning.metrics.sums import MATCH_SHAPES, BuiltinMetric, Metric, MetricSet
from covey.learning.models.batches import call_with, label_name, roles, row_losses
from covey.learning.models.pytorch.replicas import to_numpy
from covey.learning.trees import Batch, Tree


class Scored(NamedTuple):
    """`loss` is the batch's, to differentiate. `share` is what it counts for among batches: the
    number of rows, or what PyTorch divided by."""

    loss: torch.Tensor
    share: float
    statistics: dict[str, Any]


class Objective(Holder):
    def __init__(
        self,
        module: torch.nn.Module,
        loss: Callable[..., torch.Tensor] | None,
        input_spec: StructType,
        metrics: Mapping[str, Any] | None,
        order: Order,
    ) -> None:
        self.loss = None if loss is None else order.of_loss(loss)
        self._own_loss = getattr(loss, "__module__", "").startswith("torch.")
        self._wants_module = "module" in parameters(loss)
        self._signature = inspect.signature(module.forward)
        self._label = None if "x" in input_spec.names else label_name(input_spec.names)
        self._named = all(input_spec.names) and not {"x", "y"} <= set(input_spec.names)
        checked = MetricSet(metrics, takes_probabilities(loss) or _squashes(module), order)
        shifts = any(word in type(module).__name__ for word in ("CausalLM", "LMHead"))
        for name, metric in checked.metrics.items():
            if shifts and isinstance(metric, BuiltinMetric):
                raise InputTypeError(
                    f"A language model predicts the next token, but the metric {name!r} compares "
                    "each position with its own label. Pass a function that shifts them."
                )
            checked.metrics[name] = _on_tensors(metric)
        self.metric_set = checked

    def __call__(self, module: torch.nn.Module, fields: Batch) -> Scored:
        batch, mean = roles(fields), _WeightedMean()
        if self.loss is None:
            with mean:
                output = self._output(module, batch.x, batch.y)
            value = _loss_in(output)
        else:
            output = self._output(module, batch.x, None)
            more = {"module": module} if self._wants_module else {}
            with mean:
                value = self.loss(_logits(output) if self._own_loss else output, batch.y, **more)
        losses = row_losses(value, batch)
        with torch.no_grad():
            statistics = self.metric_set.statistics(to_numpy(losses), output, batch.y)
        if value.ndim:
            return Scored(losses.mean(), len(losses), statistics)
        # PyTorch divides by the labels' total weight, so that is what batches are pooled by.
        share = mean.divisor if mean.result is value else len(losses)
        each = np.full(
            len(losses), share / len(losses), np.promote_types(statistics["loss"].dtype, "f")
        )
        statistics |= {"loss": np.where(share, statistics["loss"] * each, 0), "loss_weight": each}
        return Scored(value, share, statistics)

    def _output(self, module: torch.nn.Module, x: Tree, label: Tree) -> Tree:
        if self._named:
            return module(**x, **({} if label is None else {str(self._label): label}))
        if label is None:
            return call_with(module, self._signature, x)
        if (name := label_name(self._signature.parameters)) is None:
            raise InputTypeError("The module takes no labels, so it has no loss. Pass `loss`.")
        return call_with(module, self._signature, x, **{name: label})


class _WeightedMean(torch.overrides.TorchFunctionMode):
    """Notes the last mean cross-entropy that is computed, and what PyTorch divided it by. Refuses
    a loss whose output and label broadcast, of which PyTorch only warns."""

    result, divisor = None, 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func in _ELEMENTWISE
            and torch.broadcast_shapes(args[0].shape, args[1].shape) != args[0].shape
        ):
            shapes = f"{list(args[0].shape)} and labels of shape {list(args[1].shape)}"
            raise FederatedTypeError(f"The loss got an output of shape {shapes}. {MATCH_SHAPES}")
        result = func(*args, **kwargs)
        if func in _BY_CLASS and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            labels = args[1][args[1] != kwargs["ignore_index"]]
            weight = kwargs["weight"]
            self.result = result
            self.divisor = len(labels) if weight is None else float(weight[labels].sum())
        return result


_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_ELEMENTWISE = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)


def require_own_weights(loss: torch.Tensor, outside: list[torch.nn.Parameter]) -> None:
    """Refuses a loss that depends on parameters which no client's copy of the module holds."""
    others, seen, pending = set(map(id, outside)), set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if id(getattr(node, "variable", None)) in others:
            raise InputError(
                "The loss uses parameters of its own, or of the original module, but each client "
                "trains a copy, so they would not be trained. Move them into the module, and give "
                "the loss a parameter named `module` to reach the client's copy."
            )
        seen.add(node)
        pending += [following for following, _ in node.next_functions]


def _loss_in(output: Tree) -> torch.Tensor:
    found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    found = found[0] if isinstance(found, tuple) else found
    if not isinstance(found, torch.Tensor) or (found.ndim and found is output):
        raise InputTypeError(
            "The module's output holds no loss. Pass `loss`, or give the batch a field `labels`."
        )
    return found


def _logits(output: Tree) -> Tree:
    """Hugging Face's models give a record with the scores in it."""
    is_record = isinstance(output, Mapping) and "logits" in output
    return output["logits"] if is_record else output


def _squashes(module: torch.nn.Module) -> bool:
    """Whether the last layer plainly gives probabilities."""
    if isinstance(module, torch.nn.Sequential) and len(module):
        return _squashes(module[-1])
    return isinstance(module, torch.nn.Sigmoid | torch.nn.Softmax)


def _on_tensors(metric: Any) -> Any:
    """A function gets tensors, and a `Metric`, which is written for any framework, gets NumPy."""
    if not isinstance(metric, Metric):
        return lambda output, label: to_numpy(torch.as_tensor(metric(output, label)))

    def statistics(output: Tree, label: Tree) -> Tree:
        scores = _logits(output) if isinstance(metric, BuiltinMetric) else output
        return metric.statistics(*jax.tree.map(to_numpy, (scores, label)))

    return Metric(statistics, metric.finalize)
