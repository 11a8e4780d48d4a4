"""A model given as weights and pure JAX functions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputTypeError
from covey.learning.metrics.conventions import Order, takes_probabilities
from covey.learning.metrics.sums import MetricSet, one_per_example, summed
from covey.learning.models.base import BatchOutput, Parts, checked_copy
from covey.learning.models.batches import Examples, batch_spec, count_rows, rows_in, weighted
from covey.learning.models.jax_model import Forward, JaxModel
from covey.learning.trees import Array, Tree, leaves


class FunctionalModel(JaxModel):
    """`initial_weights` is any pytree; of a `ModelWeights`, only `trainable` is trained.

    `predict_on_batch(weights, x, training)` gives the output. If it also has a parameter named
    `key`, that is a JAX key, new for each client, round and step. `loss(output, label)` and each
    of `metrics` give one value for each example. `input_spec` is the type of a batch.
    `label_first` states the order of their parameters; without it, their names decide.

    In place of `metrics`, the last three arguments keep a state of your own. It starts anew at
    each client, sees batches of their exact sizes, and is summed over the clients.
    """

    def __init__(
        self,
        *,
        initial_weights: Any,
        predict_on_batch: Callable[..., Tree],
        loss: Callable[[Any, Any], Any],
        input_spec: Any,
        metrics: Mapping[str, Any] | None = None,
        initialize_metrics_state: Callable[[], Any] | None = None,
        update_metrics_state: Callable[[Any, Any, BatchOutput], Any] | None = None,
        finalize_metrics: Callable[[Any], Any] | None = None,
        label_first: bool | None = None,
    ) -> None:
        self.initial_weights = checked_copy(initial_weights, initial_weights)
        self.input_spec = batch_spec(input_spec)
        self.predict_on_batch = predict_on_batch
        self.loss = Order(label_first).of_loss(loss)
        self.metric_set = MetricSet(metrics, takes_probabilities(loss), Order(label_first))
        self._takes_key = "key" in inspect.signature(predict_on_batch).parameters
        own = {
            "initialize_metrics_state": initialize_metrics_state,
            "update_metrics_state": update_metrics_state,
            "finalize_metrics": finalize_metrics,
        }
        self._own_state = any(function is not None for function in own.values())
        if self._own_state:
            if metrics or not all(map(callable, own.values())):
                raise InputTypeError(
                    f"A metric state of your own takes three functions, {', '.join(own)}, "
                    "and no `metrics`."
                )
            vars(self).update(own)
        self._keep("predict_on_batch", *(own if self._own_state else ()))

    def forward(self, parts: Parts, batch: Examples, key: jax.Array, training: bool) -> Forward:
        extra = {"key": key} if self._takes_key else {}
        output = self.predict_on_batch(self.join(parts), batch.x, training, **extra)
        losses = one_per_example("The loss", self.loss(output, batch.y), rows_in(batch.x))
        return Forward(weighted(losses, batch.weight), output, ())

    def update_metrics_state(self, state: Tree, labels: Tree, batch_output: BatchOutput) -> Tree:
        """Adds a batch to the unfinalised metrics."""
        losses = jnp.broadcast_to(batch_output.loss, len(leaves(labels)[0]))
        result = Forward(losses, batch_output.predictions, ())
        return jax.tree.map(jnp.add, state, self.measure(result, labels))

    def add_metrics(self, state: Tree, result: Forward, y: Tree) -> Tree:
        if not self._own_state:
            return super().add_metrics(state, result, y)
        output = BatchOutput(result.losses.mean(), result.predictions, len(result.losses))
        return self.update_metrics_state(state, y, output)

    def mean_loss(self, parts: Parts, data: Dataset) -> Array:
        """A metric state of the user's own need not hold the loss."""

        def losses(parts: Parts, batch: Examples) -> jax.Array:
            return summed(self.forward(parts, batch, jax.random.key(0), training=False).losses)

        total = self.fold(data, 0.0, losses, lambda _: parts, jnp.add)
        return total / count_rows(data)

    @property
    def paddable(self) -> bool:
        return not self._own_state and super().paddable
