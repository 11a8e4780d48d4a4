"""PyTorch modules as models. They run natively, with PyTorch's own optimisers."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import torch

from covey.backends import python_computation
from covey.core.computation import Computation
from covey.core.errors import InputError, InputTypeError
from covey.core.types import Type
from covey.core.values import type_of
from covey.learning.adapted import AdaptedModel
from covey.learning.conventions import output_first, takes_probabilities
from covey.learning.local_work import LocalWork
from covey.learning.metric_state import Metric, MetricSet, one_per_example, summed
from covey.learning.model import (
    ClientResult,
    ModelWeights,
    Parts,
    Received,
    batch_spec,
    checksum,
    counted,
    example_batch,
    inputs_and_labels,
)
from covey.learning.torch_replicas import Replica, Replicas, tensors_of, to_numpy, to_torch
from covey.learning.torch_threads import Draws, Stream, use_one_thread


class TorchModel(AdaptedModel):
    def __init__(self, module: Any, loss: Any, input_spec: Any, metrics: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputTypeError(
                f"from_torch takes an instance of torch.nn.Module, not {module!r}."
            )
        self.input_spec = batch_spec(input_spec)
        self.loss = output_first(loss)
        checked = MetricSet(metrics, takes_probabilities(loss) or _squashes(module)).metrics
        self.metric_set = MetricSet({name: _on_tensors(m) for name, m in checked.items()})
        self.initial_weights = ModelWeights({}, {})
        for name, tensor in tensors_of(module).items():
            if tensor.device.type != "cpu":
                raise InputError(f"{name} is on {tensor.device}. Pass module.cpu().")
            self.initial_weights[not tensor.requires_grad][name] = to_numpy(tensor).copy()
        self._try_out(Replicas(module, shared=()).new())
        self._replicas = Replicas(module, shared=self.split(self.initial_weights).frozen)

    def counted_evaluation(self, stepwise: bool) -> Computation:
        @python_computation(*self.evaluation_types, returns=type_of(counted(self._zero, 0)))
        def evaluate_locally(weights: Any, data: Any) -> Any:
            return counted(self._evaluate(self.split(weights), data), data.num_examples)

        return evaluate_locally

    def finalize_metrics(self, state: Any) -> Any:
        return self.metric_set.finalize(state)

    def training(self, optimizer: Any, work: LocalWork) -> Any:
        make_optimizer = _by_round(optimizer)

        def result_type(received: Type, data: Type) -> Type:
            parts = self.split(self.initial_weights)
            return type_of(ClientResult(parts.trainable, parts.buffers, self._zero, 0))

        @python_computation(returns=result_type)
        def train_locally(received: Received, data: Any) -> ClientResult:
            use_one_thread()
            start, found = received.weights, []
            batches, examples = work.batches(received.round, data, np)
            stream = Stream(self._draws[True], work.seeds(received.round, data, np))
            with self._replicas.loaded(start, training=True) as replica, torch.enable_grad():
                optimizer = make_optimizer(replica.parameters, int(received.round))
                for batch in batches:
                    with stream.step():
                        with stream.forward():
                            losses, statistics = self._forward(replica, batch)
                        losses.mean().backward()
                        optimizer.step()
                    replica.forget_gradients()
                    found.append(statistics)
                update, buffers = replica.changes(start.trainable), replica.read(start.buffers)
            return ClientResult(update, buffers, self._total(found), examples)

        return train_locally

    def describe(self, optimizer: Any) -> dict[str, Any]:
        probe = self._evaluate(self.split(self.initial_weights), [example_batch(self.input_spec)])
        return {
            "batch": str(self.input_spec),
            "initial weights": checksum(self.initial_weights),
            "loss on a fixed batch": float(np.nan_to_num(probe["loss"])),
            "metrics": list(self.metric_set.metrics),
            "client optimizer": optimizer and self._describe_optimizer(_by_round(optimizer)),
        }

    def _describe_optimizer(self, make_optimizer: Callable[[Any, int], Any]) -> list[str]:
        parameters = self._replicas.new().parameters
        made = [make_optimizer(parameters, number) for number in (0, 1, 10, 100, 1000)]
        # Only the settings that are in use, since PyTorch adds new ones that are off.
        return [
            f"{type(each).__name__}{sorted((k, v) for k, v in g.items() if k != 'params' and v)}"
            for each in made
            for g in each.param_groups
        ]

    def _forward(self, replica: Replica, batch: Any) -> tuple[Any, Any]:
        """Each example's loss, and what each adds to the metrics."""
        arrays, tree = jax.tree_util.tree_flatten(inputs_and_labels(batch))
        x, y = jax.tree_util.tree_unflatten(tree, map(_input, arrays))
        output = replica.module(x)
        losses = one_per_example("The loss", self.loss(output, y), len(arrays[0]))
        with torch.no_grad():
            return losses, self.metric_set.statistics(to_numpy(losses), output, y)

    def _evaluate(self, parts: Parts, batches: Iterable[Any]) -> Any:
        use_one_thread()
        stream = Stream(self._draws[False], [0])
        with self._replicas.loaded(parts, False) as replica, torch.no_grad(), stream.forward():
            return self._total([self._forward(replica, batch)[1] for batch in batches])

    def _total(self, statistics: list[Any]) -> Any:
        if not statistics:
            return self._zero
        return summed(jax.tree.map(lambda *batches: np.concatenate(batches), *statistics))

    def _try_out(self, replica: Replica) -> None:
        """Finds the metrics' types, the buffers and the random draws, by running one batch."""
        batch, self._draws = example_batch(self.input_spec), {}
        for training in (False, True):
            replica.set_mode(training)
            versions = replica.versions()
            stream = Stream(Draws.FORWARD, [0])
            with torch.set_grad_enabled(training), stream.forward():
                losses, statistics = self._forward(replica, batch)
                draws = Draws.FORWARD if stream.advanced() else Draws.NEVER
                if losses.requires_grad:
                    losses.sum().backward()
            self._draws[training] = Draws.ANYWHERE if stream.advanced() else draws
        self._zero = jax.tree.map(np.zeros_like, summed(statistics))
        self.buffer_names = replica.changed(self.initial_weights.non_trainable, versions)

    def _shapes_in(self, target: Any) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in tensors_of(target).items()}

    def _assign(self, target: Any, values: Mapping[str, Any]) -> None:
        for name, tensor in tensors_of(target).items():
            tensor.detach().copy_(to_torch(values[name]))


def _input(array: np.ndarray) -> Any:
    """A copy that the module may write to. PyTorch wants its labels and indices in 64 bits."""
    return to_torch(array.astype(np.int64 if array.dtype == np.int32 else array.dtype))


def _squashes(module: Any) -> bool:
    """Whether the last layer plainly gives probabilities."""
    if isinstance(module, torch.nn.Sequential) and len(module):
        return _squashes(module[-1])
    return isinstance(module, torch.nn.Sigmoid | torch.nn.Softmax)


def _on_tensors(metric: Any) -> Any:
    """A function gets tensors, and a `Metric`, which is written for any framework, gets NumPy."""
    if not isinstance(metric, Metric):
        return lambda output, label: to_numpy(torch.as_tensor(metric(output, label)))

    def statistics(output: Any, label: Any) -> Any:
        return metric.statistics(*jax.tree.map(to_numpy, (output, label)))

    return Metric(statistics, metric.finalize)


def _by_round(optimizer: Any) -> Callable[[Any, int], Any]:
    """`optimizer` as a function of the parameters and the round."""
    refusal = InputTypeError(
        "A PyTorch model trains with a PyTorch optimiser at the clients. Pass a function that "
        "builds one, such as `lambda parameters: torch.optim.SGD(parameters, lr=0.1)`. With a "
        "second parameter it also gets the round number."
    )
    if not callable(optimizer):
        raise refusal
    parameters = inspect.signature(optimizer).parameters.values()
    wanted = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)

    def make(parameters: Any, round_number: int) -> Any:
        return optimizer(list(parameters), *[round_number][: wanted - 1])

    try:
        made = make([torch.nn.Parameter(torch.zeros(1, 1))], 0)
    except TypeError as error:
        raise refusal from error
    if not isinstance(made, torch.optim.Optimizer):
        raise refusal
    return make
