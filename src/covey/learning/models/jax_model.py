"""Training and evaluation for any model whose forward pass is JAX code."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from covey.backends import jax_computation, python_computation
from covey.core.computation import Computation
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import row_type_of
from covey.learning.metrics.sums import summed
from covey.learning.models.base import (
    Model,
    Outcome,
    Parts,
    counted,
)
from covey.learning.models.batches import Examples, count_rows, example_batch, roles
from covey.learning.models.local_work import Correction, Session, optax_start, optax_step
from covey.learning.models.padding import treats_rows_alone
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Batch, Tree, Weights, zeros

Mask = jax.Array | None  # true for the real rows of a padded batch


class Forward(NamedTuple):
    """One pass over a batch. `penalty` is added to each example's loss, as regularisation is."""

    losses: jax.Array
    predictions: Tree
    buffers: Tree
    penalty: jax.Array | float = 0.0


class JaxModel(Model):
    @abc.abstractmethod
    def forward(self, parts: Parts, batch: Examples, key: jax.Array, training: bool) -> Forward:
        """`losses` has one value for each row. `key` is new for each client, round and step."""

    def measure(self, result: Forward, y: Tree, mask: Mask) -> Tree:
        """What a batch adds to the unfinalised metrics."""
        return summed(self._statistics(result, y), mask)

    def _statistics(self, result: Forward, y: Tree) -> Tree:
        return self.metric_set.statistics(result.losses + result.penalty, result.predictions, y)

    def initialize_metrics_state(self) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._metric_shapes)

    def add_metrics(self, state: Tree, result: Forward, y: Tree, mask: Mask) -> Tree:
        return jax.tree.map(jnp.add, state, self.measure(result, y, mask))

    def require_own_step(self, training: bool) -> None:
        """Refuses a model that brings a step of its own, in place of `forward`."""

    def can_pad(self, training: bool) -> bool:
        """Whether rows leave each other alone, so that a short batch may be padded."""
        proved = vars(self).setdefault("_proved", {})
        if training not in proved:
            proved[training] = self._rows_alone(training)
        return proved[training]

    def fold(self, data: Dataset, state: Tree, step: Callable[..., Tree], training: bool) -> Tree:
        """Folds `step(state, examples, mask)` over the batches. Unpadded ones have no mask."""
        self.require_own_step(training)
        if row_type_of(self.input_spec) and self.can_pad(training):
            return data.reduce_padded(state, lambda s, b, mask: step(s, roles(b), mask), trim=True)
        return data.reduce(state, lambda s, batch: step(s, roles(batch), None))

    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        def step(gradient: Weights, _: jax.Array | int, state: Tree, weights: Weights) -> Tree:
            return optax_step(optimizer, session.round, correction, gradient, state, weights)

        state = optax_start(optimizer, session.round, session.seeds(), start.trainable)
        return self._descend(start, session.key(), *session.batches(), state, step)[1]

    def gradient(self, parts: Parts, session: Session) -> tuple[Weights, Outcome]:
        def add(gradient: Weights, rows: jax.Array | int, total: Weights, weights: Weights) -> Tree:
            return weights, jax.tree.map(lambda t, g: t + g.astype(t.dtype) * rows, total, gradient)

        data, rows = session.data, count_rows(session.data)
        total, outcome = self._descend(
            parts, session.key(), data, rows, zeros(parts.trainable), add
        )
        return jax.tree.map(lambda t: t / jnp.maximum(rows, 1), total), outcome

    def _descend(
        self,
        start: Parts,
        key: jax.Array,
        batches: Dataset,
        examples: int,
        state: Tree,
        use: Callable[[Weights, jax.Array | int, Tree, Weights], tuple[Weights, Tree]],
    ) -> tuple[Tree, Outcome]:
        """Hands each batch's gradient to `use(gradient, rows, state, weights)`, which gives the
        next weights and state."""

        def step(carry: Tree, batch: Examples, mask: Mask) -> Tree:
            weights, buffers, state, metrics, number = carry

            def objective(trainable: Weights) -> tuple[jax.Array, Forward]:
                parts = Parts(trainable, buffers, start.frozen)
                result = self.forward(parts, batch, jax.random.fold_in(key, number), training=True)
                return jnp.mean(result.losses, where=mask) + result.penalty, result

            gradient, result = jax.grad(objective, has_aux=True)(weights)
            rows = len(result.losses) if mask is None else mask.sum()
            weights, state = use(gradient, rows, state, weights)
            metrics = self.add_metrics(metrics, result, batch.y, mask)
            return weights, result.buffers, state, metrics, number + 1

        carry = *start[:2], state, self.initialize_metrics_state(), jnp.int32(0)
        trained, buffers, state, metrics, steps = self.fold(batches, carry, step, training=True)
        change = jax.tree.map(jnp.subtract, trained, start.trainable)
        return state, Outcome(change, buffers, metrics, examples, steps)

    def evaluate(self, parts: Parts, data: Dataset, metrics: Tree = None) -> Tree:
        """Adds a dataset to the unfinalised metrics."""

        def step(state: Tree, batch: Examples, mask: Mask) -> Tree:
            result = self.forward(parts, batch, jax.random.key(0), training=False)
            return self.add_metrics(state, result, batch.y, mask)

        start = self.initialize_metrics_state() if metrics is None else metrics
        return self.fold(data, start, step, training=False)

    def counted_evaluation(self, stepwise: bool) -> Computation:
        types = self.evaluation_types

        @jax_computation(*types)
        def evaluate_locally(weights: Weights, data: Dataset) -> Tree:
            return counted(self.evaluate(self.split(weights), data), count_rows(data))

        if not stepwise:
            return evaluate_locally
        result_type = evaluate_locally.type_signature.result

        @jax_computation(*types, result_type.parts[0])
        def step(weights: Weights, data: Dataset, state: Tree) -> Tree:
            return self.evaluate(self.split(weights), data, state)

        @python_computation(*types, returns=result_type)
        def evaluate_stepwise(weights: Weights, data: Dataset) -> Tree:
            state = evaluate_locally(weights, data.take(0))["local_outputs"]
            for index in range(len(data)):
                state = step(weights, data.skip(index).take(1), state)
            return counted(state, count_rows(data))

        return evaluate_stepwise

    def probe_loss(self) -> float:
        with jax.enable_x64(self.x64):
            return jax.jit(lambda p: self._probe(p).losses.sum())(self.split(self.initial_weights))

    def _example(self) -> Examples:
        return jax.tree.map(jnp.asarray, roles(example_batch(self.input_spec)))

    def _probe(self, parts: Parts) -> Forward:
        return self.forward(parts, self._example(), jax.random.key(0), training=False)

    @property
    def _metric_shapes(self) -> Tree:
        cache = vars(self).setdefault("_shapes", {})
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        if x64 not in cache:
            cache[x64] = jax.eval_shape(
                lambda parts: self.measure(self._probe(parts), self._example().y, None),
                self.split(self.initial_weights),
            )
        return cache[x64]

    def _rows_alone(self, training: bool) -> bool:
        def per_row(parts: Parts, fields: Batch) -> Tree:
            batch = roles(fields)
            result = self.forward(parts, batch, jax.random.key(0), training)
            return self._statistics(result, batch.y), result.buffers

        return treats_rows_alone(per_row, self.split(self.initial_weights), self.input_spec)
