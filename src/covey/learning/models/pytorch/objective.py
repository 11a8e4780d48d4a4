"""A PyTorch module's loss and metrics on one batch, for losses as PyTorch's users write them."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

from covey.core.errors import FederatedTypeError, InputError, InputTypeError
from covey.core.types import StructType
from covey.core.user_code.draws import is_generator
from covey.core.user_code.freezing import Holder, can_copy
from covey.core.user_code.reach import Reach
from covey.learning.metrics.conventions import Order, parameters, takes_probabilities
from covey.learning.metrics.sums import MATCH_SHAPES, BuiltinMetric, Metric, MetricSet, namespace
from covey.learning.models.batches import Examples, call_with, label_name, roles, row_losses
from covey.learning.models.pytorch.replicas import to_numpy
from covey.learning.trees import Array, Batch, Tree


class Scored(NamedTuple):
    """`loss` is the batch's, to differentiate. `share` is what it counts for among batches: the
    number of rows, or what PyTorch divided by."""

    loss: torch.Tensor
    share: float
    statistics: dict[str, Any]


class Results(NamedTuple):
    """What PyTorch computes for a batch. `divisor` is what a mean cross-entropy divided by, and
    `metrics` has the values of those metrics that are functions."""

    loss: Any
    divisor: Any
    output: Tree
    metrics: dict[str, Any]


class Objective(Holder):
    def __init__(
        self,
        module: torch.nn.Module,
        loss: Callable[..., torch.Tensor] | None,
        input_spec: StructType,
        metrics: Mapping[str, Any] | None,
        order: Order,
    ) -> None:
        if isinstance(loss, type):
            raise InputTypeError(f"The loss is a class. Make one of it: loss={loss.__name__}().")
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
            if isinstance(metric, BuiltinMetric):
                on_scores = functools.partial(_on_scores, metric.statistics)
                checked.metrics[name] = Metric(on_scores, metric.finalize)
        self.metric_set = checked

    def for_one_worker(self) -> Self:
        """With its own copy of a loss that is an object, and so may have a state."""
        twin, reached = copy.copy(self), Reach(self.loss, can_copy).objects.values()
        # A teacher's weights, and what belongs to libraries, such as locks and files, are shared.
        shared = {id(each): each for each in reached if not _is_state(each)}
        twin.loss = copy.deepcopy(self.loss, shared)
        return twin

    def __call__(self, module: torch.nn.Module, fields: Batch) -> Scored:
        batch = roles(fields)
        found = self.results(module, batch)
        losses = row_losses(found.loss, batch)
        arrays = jax.tree.map(to_numpy, (losses, self.needed(found), batch.y))
        share = len(losses) if found.divisor is None else float(found.divisor)
        return Scored(
            losses.mean() if found.loss.ndim else found.loss, share, self.statistics(*arrays)
        )

    def results(self, module: torch.nn.Module, batch: Examples) -> Results:
        """This part can be exported."""
        mean = _WeightedMean()
        if self.loss is None:
            with mean:
                output = self._output(module, batch.x, batch.y)
            value = _loss_in(output)
        else:
            output = self._output(module, batch.x, None)
            more = {"module": module} if self._wants_module else {}
            with mean:
                value = self.loss(_logits(output) if self._own_loss else output, batch.y, **more)
        metrics = self.metric_set.metrics.items()
        with torch.no_grad():
            values = {n: torch.as_tensor(f(output, batch.y)) for n, f in metrics if callable(f)}
        return Results(value, mean.divisor if mean.result is value else None, output, values)

    def needed(self, results: Results) -> Results:
        """With only as much of the output as a `Metric` reads, in plain containers."""
        kinds = [m for m in self.metric_set.metrics.values() if isinstance(m, Metric)]
        output = results.output if kinds else None
        if isinstance(output, Mapping):
            output = {k: v for k, v in output.items() if k != "past_key_values"}
        return results._replace(output=output)

    def statistics(self, losses: Array, results: Results, label: Tree) -> dict[str, Any]:
        """What each example adds to the sums. It takes NumPy's arrays or JAX's."""
        found = self.metric_set.statistics(losses, results.output, label, results.metrics)
        if results.loss.ndim:
            return found
        # PyTorch divides by the labels' total weight, so that is what batches are pooled by.
        xp, dtype = namespace(losses), jnp.promote_types(losses.dtype, np.float32)
        each = xp.ones_like(losses, dtype)
        each = (
            each if results.divisor is None else each * results.divisor.astype(dtype) / each.sum()
        )
        return found | {"loss": xp.where(each > 0, losses * each, 0), "loss_weight": each}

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

    result = divisor = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _on_one_device(args, kwargs or {})
        if func in _ELEMENTWISE and (args[0] + args[1]).numel() != args[0].numel():
            shapes = f"{list(args[0].shape)} and labels of shape {list(args[1].shape)}"
            raise FederatedTypeError(f"The loss got an output of shape {shapes}. {MATCH_SHAPES}")
        result = func(*args, **kwargs)
        if func in _BY_CLASS and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            counts, weight = args[1] != kwargs["ignore_index"], kwargs["weight"]
            shares = counts if weight is None else weight[torch.where(counts, args[1], 0)] * counts
            self.result, self.divisor = result, shares.sum()
        return result


def _is_state(value: Any) -> bool:
    is_array = type(value) in (torch.Tensor, np.ndarray) and getattr(value, "is_leaf", True)
    return is_array or is_generator(value) or can_copy(value) or isinstance(value, dict | list)


def _on_one_device(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A loss's own tensors, such as class weights, follow the module's output to a GPU."""
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
    if len({each.is_cuda for each in given}) < 2:
        return args, kwargs
    return jax.tree.map(lambda x: x.cuda() if torch.is_tensor(x) else x, (args, kwargs))


_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_ELEMENTWISE = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)


def require_own_weights(loss: torch.Tensor, outside: list[torch.nn.Parameter]) -> None:
    """Refuses a loss that depends on parameters which no client's copy of the module holds."""
    others = set(map(id, outside))
    if any(id(getattr(node, "variable", None)) in others for node in backward_nodes(loss)):
        raise InputError(
            "The loss uses parameters of its own, or of the original module, but each client "
            "trains a copy, so they would not be trained. Move them into the module, and give "
            "the loss a parameter named `module` to reach the client's copy."
        )


def backward_nodes(loss: torch.Tensor) -> set[Any]:
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen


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


def _on_scores(statistics: Callable[[Tree, Tree], Tree], output: Tree, label: Tree) -> Tree:
    return statistics(_logits(output), label)


def _squashes(module: torch.nn.Module) -> bool:
    """Whether the last layer plainly gives probabilities."""
    if isinstance(module, torch.nn.Sequential) and len(module):
        return _squashes(module[-1])
    return isinstance(module, torch.nn.Sigmoid | torch.nn.Softmax)
