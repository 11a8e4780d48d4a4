"""Training and evaluation for any model whose forward pass is JAX code."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from covey.backends import jax_computation, python_computation
from covey.backends.jax.values import on_cpu, traced_once
from covey.backends.jax.xla import trial_jit
from covey.core.computation import Computation
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import row_type_of
from covey.core.representation.values import type_of
from covey.learning.metrics.sums import summed
from covey.learning.models.base import (
    Clipper,
    Model,
    Outcome,
    Parts,
    counted,
)
from covey.learning.models.batches import Examples, count_rows, example_batch, roles
from covey.learning.models.local_work import Correction, Session, optax_start, optax_step
from covey.learning.models.padding import masked
from covey.learning.models.row_gradients import JaxClipper
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Array, Batch, Tree, Weights, zeros

# Measures a batch: given some arrays and the examples, it gives arrays without an axis of rows.
Measure = Callable[[Tree, Examples], Tree]


class Forward(NamedTuple):
    """One pass over a batch. `penalty` is added to each example's loss, as regularisation is.
    `share` is what the batch counts for among others, if not its number of rows."""

    losses: jax.Array
    predictions: Tree
    buffers: Tree
    penalty: jax.Array | float = 0.0
    share: jax.Array | None = None


class JaxModel(Model):
    @abc.abstractmethod
    def forward(self, parts: Parts, batch: Examples, key: jax.Array, training: bool) -> Forward:
        """`losses` has one value for each row. `key` is new for each client, round and step."""

    def measure(self, result: Forward, y: Tree) -> Tree:
        """What a batch adds to the unfinalised metrics."""
        losses = result.losses + result.penalty
        return summed(self.metric_set.statistics(losses, result.predictions, y))

    def initialize_metrics_state(self) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._metric_shapes)

    def add_metrics(self, state: Tree, result: Forward, y: Tree) -> Tree:
        return jax.tree.map(jnp.add, state, self.measure(result, y))

    def require_own_step(self, training: bool) -> None:
        """Refuses a model that brings a step of its own, in place of `forward`."""

    def fold(
        self,
        data: Dataset,
        state: Tree,
        measure: Measure,
        given: Callable[[Tree], Tree],
        update: Callable[[Tree, Tree], Tree],
    ) -> Tree:
        """Folds `update(state, measure(given(state), examples))` over the batches, with
        short ones padded where that cannot show."""

        def measured(arrays: Tree, batch: Batch) -> Tree:
            return measure(arrays, roles(batch))

        def exact_step(state: Tree, batch: Batch) -> Tree:
            return update(state, measured(given(state), batch))

        def padded_step(state: Tree, batch: Batch, mask: jax.Array) -> Tree:
            assert padded
            return update(state, padded(mask.sum(dtype=jnp.int32), given(state), batch))

        if not self.paddable:
            return data.reduce(state, exact_step)
        first = given(state)
        key = id(self), measure.__name__, type_of(first).key
        padded = traced_once(key, lambda: masked(measured, first, self.input_spec))
        if padded is None:
            return data.reduce(state, exact_step)
        return data.reduce_padded(state, padded_step, trim=True)

    @property
    def paddable(self) -> bool:
        return row_type_of(self.input_spec) is not None

    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        def step(gradient: Weights, _: Array, state: Tree, weights: Weights) -> Tree:
            return optax_step(optimizer, session.round, correction, gradient, state, weights)

        state = optax_start(optimizer, session.round, session.seeds(), start.trainable)
        return self._descend(start, session.key(), *session.batches(), state, step)[1]

    def gradient(self, parts: Parts, session: Session) -> tuple[Weights, Outcome]:
        def add(gradient: Weights, share: Array, sums: Tree, weights: Weights) -> Tree:
            total = jax.tree.map(lambda t, g: t + g.astype(t.dtype) * share, sums[0], gradient)
            return weights, (total, sums[1] + share)

        data, nothing = session.data, (zeros(parts.trainable), jnp.float32(0))
        (total, share), outcome = self._descend(
            parts, session.key(), data, count_rows(data), nothing, add
        )
        return jax.tree.map(lambda t: t / jnp.where(share > 0, share, 1), total), outcome

    def _descend(
        self,
        start: Parts,
        key: jax.Array,
        batches: Dataset,
        examples: int,
        state: Tree,
        use: Callable[[Weights, Array, Tree, Weights], tuple[Weights, Tree]],
    ) -> tuple[Tree, Outcome]:
        """Hands each batch's gradient to `use(gradient, share, state, weights)`, which gives the
        next weights and state."""

        def given(carry: Tree) -> Tree:
            weights, buffers, _, metrics, number = carry
            key_data = jax.random.key_data(jax.random.fold_in(key, number))
            return Parts(weights, buffers, start.frozen), metrics, key_data

        def update(carry: Tree, found: Tree) -> Tree:
            (weights, _, state, _, number), (gradient, share, buffers, metrics) = carry, found
            weights, state = use(gradient, share, state, weights)
            return weights, buffers, state, metrics, number + 1

        self.require_own_step(training=True)
        carry = *start[:2], state, self.initialize_metrics_state(), jnp.int32(0)
        trained, buffers, state, metrics, steps = self.fold(
            batches, carry, self.differentiate, given, update
        )
        change = jax.tree.map(jnp.subtract, trained, start.trainable)
        return state, Outcome(change, buffers, metrics, examples, steps)

    def differentiate(self, given: Tree, batch: Examples) -> tuple[Weights, Array, Tree, Tree]:
        """A batch's gradient and its share, with the buffers and the metrics after it."""
        parts, metrics, key_data = given
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")

        def objective(trainable: Weights) -> tuple[jax.Array, Forward]:
            result = self.forward(parts._replace(trainable=trainable), batch, key, training=True)
            return result.losses.mean() + result.penalty, result

        gradient, result = jax.grad(objective, has_aux=True)(parts.trainable)
        share = result.losses.shape[0] if result.share is None else result.share
        share = jnp.asarray(share).astype(jnp.float32)
        return gradient, share, result.buffers, self.add_metrics(metrics, result, batch.y)

    def clipper(self, clip_norm: float) -> Clipper:
        def loss(parts: Parts, batch: Batch, key: jax.Array) -> jax.Array:
            result = self.forward(parts, roles(batch), key, training=True)
            return result.losses.mean() + result.penalty

        self.require_own_step(training=True)
        return JaxClipper(loss, self.split(self.initial_weights), self.input_spec, clip_norm)

    def batch_losses(self, parts: Parts, batches: Sequence[Batch]) -> tuple[list[Array], Tree]:
        @trial_jit
        def run(parts: Parts, batch: Batch) -> Tree:
            result = self.forward(parts, roles(batch), jax.random.key(0), training=True)
            return result.losses + result.penalty, result.buffers

        found = [run(parts, batch) for batch in batches]
        return [losses for losses, _ in found], found[0][1]

    def evaluate(self, parts: Parts, data: Dataset, metrics: Tree = None) -> Tree:
        """Adds a dataset to the unfinalised metrics."""

        def evaluated(given: Tree, batch: Examples) -> Tree:
            result = self.forward(given[0], batch, jax.random.key(0), training=False)
            return self.add_metrics(given[1], result, batch.y)

        self.require_own_step(training=False)
        start = self.initialize_metrics_state() if metrics is None else metrics
        return self.fold(data, start, evaluated, lambda s: (parts, s), lambda _, new: new)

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
        with on_cpu(self.x64):
            return trial_jit(lambda p: self._probe(p).losses.sum())(
                self.split(self.initial_weights)
            )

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
                lambda parts: self.measure(self._probe(parts), self._example().y),
                self.split(self.initial_weights),
            )
        return cache[x64]
