"""A model given as weights and pure JAX functions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from covey.core.values import from_python, owned, to_python, type_of
from covey.learning.jax_model import Forward, JaxModel
from covey.learning.metric_state import MetricSet, one_per_example
from covey.learning.model import Parts, batch_spec


class FunctionalModel(JaxModel):
    """`initial_weights` is any pytree; of a `ModelWeights`, only `trainable` is trained.

    `predict_on_batch(weights, x, training)` gives the output. If it also has a parameter named
    `key`, that is a JAX key, new for each client, round and step. `loss(output, label)` and each
    of `metrics` give one value for each example. `input_spec` is the type of a batch.
    """

    def __init__(
        self,
        *,
        initial_weights: Any,
        predict_on_batch: Callable[..., Any],
        loss: Callable[[Any, Any], Any],
        input_spec: Any,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        type_ = type_of(initial_weights)
        copies = to_python(from_python(initial_weights, type_), type_, lambda x: owned(x).copy())
        self.initial_weights = copies
        self.input_spec = batch_spec(input_spec)
        self.predict_on_batch = predict_on_batch
        self.loss = loss
        self.metric_set = MetricSet(metrics)
        self._takes_key = "key" in inspect.signature(predict_on_batch).parameters

    def forward(self, parts: Parts, x: Any, y: Any, key: Any, training: bool) -> Forward:
        extra = {"key": key} if self._takes_key else {}
        output = self.predict_on_batch(self.join(parts), x, training, **extra)
        rows = jax.tree.leaves(x)[0].shape[0]
        return Forward(one_per_example("The loss", self.loss(output, y), rows), output, ())
