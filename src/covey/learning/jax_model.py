"""Training and evaluation for any model whose forward pass is JAX code."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey.backends import jax_computation, python_computation
from covey.compiler.fusion import has_64_bits
from covey.core.computation import Computation
from covey.core.types import StructType, Type
from covey.core.values import type_of
from covey.learning.local_work import LocalWork
from covey.learning.metric_state import MetricSet, summed
from covey.learning.model import (
    ClientResult,
    Model,
    Parts,
    Received,
    checksum,
    counted,
    example_batch,
    inputs_and_labels,
)
from covey.learning.optimizers import describe_optimizer, for_round
from covey.learning.rows import treats_rows_alone


class Forward(NamedTuple):
    """One pass over a batch. `penalty` is added to each example's loss, as regularisation is."""

    losses: Any
    predictions: Any
    buffers: Any
    penalty: Any = 0.0


class JaxModel(Model):
    metric_set: MetricSet

    @abc.abstractmethod
    def forward(self, parts: Parts, x: Any, y: Any, key: Any, training: bool) -> Forward:
        """`losses` has one value for each row. `key` is new for each client, round and step."""

    def measure(self, result: Forward, y: Any, mask: Any) -> Any:
        """What a batch adds to the unfinalised metrics."""
        return summed(self._statistics(result, y), mask)

    def _statistics(self, result: Forward, y: Any) -> Any:
        return self.metric_set.statistics(result.losses + result.penalty, result.predictions, y)

    def initialize_metrics_state(self) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._metric_shapes)

    def add_metrics(self, state: Any, result: Forward, y: Any, mask: Any) -> Any:
        return jax.tree.map(jnp.add, state, self.measure(result, y, mask))

    def finalize_metrics(self, state: Any) -> Any:
        return self.metric_set.finalize(state)

    def can_pad(self, training: bool) -> bool:
        """Whether rows leave each other alone, so that a short batch may be padded."""
        proved = vars(self).setdefault("_proved", {})
        if training not in proved:
            proved[training] = self._rows_alone(training)
        return proved[training]

    def fold(self, data: Any, state: Any, step: Callable[..., Any], training: bool) -> Any:
        """Folds `step(state, x, y, mask)` over the batches. The mask is None if none is padded."""
        if self.can_pad(training):
            return data.reduce_padded(
                state, lambda s, b, mask: step(s, *inputs_and_labels(b), mask), trim=True
            )
        return data.reduce(state, lambda s, batch: step(s, *inputs_and_labels(batch), None))

    def gradient(self, parts: Parts, x: Any, y: Any, mask: Any, key: Any) -> tuple[Any, Forward]:
        """The gradient of the batch's mean loss in the trainable weights."""

        def objective(trainable: Any) -> tuple[Any, Forward]:
            result = self.forward(parts._replace(trainable=trainable), x, y, key, training=True)
            return jnp.mean(result.losses, where=mask) + result.penalty, result

        return jax.grad(objective, has_aux=True)(parts.trainable)

    def train(self, received: Received, data: Any, optimizer: Any, work: LocalWork) -> ClientResult:
        """Local training with an Optax optimiser, whose state starts anew."""
        start, key = received.weights, work.key(received.round, data)

        def step(state: Any, x: Any, y: Any, mask: Any) -> Any:
            trainable, buffers, optimizer_state, metrics, number = state
            parts = Parts(trainable, buffers, start.frozen)
            gradient, result = self.gradient(parts, x, y, mask, jax.random.fold_in(key, number))
            change, optimizer_state = optimizer.update(gradient, optimizer_state, trainable)
            metrics = self.add_metrics(metrics, result, y, mask)
            trainable = optax.apply_updates(trainable, change)
            return trainable, result.buffers, optimizer_state, metrics, number + 1

        batches, examples = work.batches(received.round, data)
        state = optimizer.init(start.trainable), self.initialize_metrics_state(), jnp.int32(0)
        trained, buffers, _, metrics, _ = self.fold(batches, (*start[:2], *state), step, True)
        update = jax.tree.map(jnp.subtract, trained, start.trainable)
        return ClientResult(update, buffers, metrics, examples)

    def evaluate(self, parts: Parts, data: Any, metrics: Any = None) -> Any:
        """Adds a dataset to the unfinalised metrics."""

        def step(state: Any, x: Any, y: Any, mask: Any) -> Any:
            result = self.forward(parts, x, y, jax.random.key(0), training=False)
            return self.add_metrics(state, result, y, mask)

        start = self.initialize_metrics_state() if metrics is None else metrics
        return self.fold(data, start, step, training=False)

    def training(self, optimizer: Any, work: LocalWork) -> Any:
        def train_locally(received: Received, data: Any) -> ClientResult:
            return self.train(received, data, for_round(optimizer, received.round), work)

        return train_locally

    def counted_evaluation(self, stepwise: bool) -> Computation:
        types = self.evaluation_types

        @jax_computation(*types)
        def evaluate_locally(weights: Any, data: Any) -> Any:
            return counted(self.evaluate(self.split(weights), data), data.num_examples)

        if not stepwise:
            return evaluate_locally
        result_type = evaluate_locally.type_signature.result

        @jax_computation(*types, result_type.parts[0])
        def step(weights: Any, data: Any, state: Any) -> Any:
            return self.evaluate(self.split(weights), data, state)

        @python_computation(*types, returns=result_type)
        def evaluate_stepwise(weights: Any, data: Any) -> Any:
            state = evaluate_locally(weights, data.take(0))["local_outputs"]
            for index in range(len(data)):
                state = step(weights, data.skip(index).take(1), state)
            return counted(state, data.num_examples)

        return evaluate_stepwise

    def describe(self, optimizer: Any) -> dict[str, Any]:
        parts = self.split(self.initial_weights)
        with jax.enable_x64(self._x64):
            probe = jax.jit(lambda p: self._probe(p).losses.sum())(parts)
        return {
            "batch": str(self.input_spec),
            "initial weights": checksum(self.initial_weights),
            "loss on a fixed batch": float(np.nan_to_num(probe)),
            "metrics": list(self.metric_set.metrics),
            "client optimizer": optimizer and describe_optimizer(optimizer, parts.trainable),
        }

    def _example(self) -> tuple[Any, Any]:
        return jax.tree.map(jnp.asarray, inputs_and_labels(example_batch(self.input_spec)))

    def _probe(self, parts: Parts) -> Forward:
        return self.forward(parts, *self._example(), jax.random.key(0), training=False)

    @property
    def _x64(self) -> bool:
        types: list[Type] = [type_of(self.initial_weights), self.input_spec]
        return has_64_bits(StructType(types))

    @property
    def _metric_shapes(self) -> Any:
        cache = vars(self).setdefault("_shapes", {})
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        if x64 not in cache:
            cache[x64] = jax.eval_shape(
                lambda parts: self.measure(self._probe(parts), self._example()[1], None),
                self.split(self.initial_weights),
            )
        return cache[x64]

    def _rows_alone(self, training: bool) -> bool:
        def per_row(parts: Parts, batch: Any) -> Any:
            x, y = inputs_and_labels(batch)
            result = self.forward(parts, x, y, jax.random.key(0), training)
            return self._statistics(result, y), result.buffers

        return treats_rows_alone(per_row, self.split(self.initial_weights), self.input_spec)
