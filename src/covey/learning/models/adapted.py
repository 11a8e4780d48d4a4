"""What the models from other frameworks have in common: weights by name, of three kinds."""

import abc
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from covey.core.errors import InputError
from covey.learning.metrics.conventions import output_first, takes_probabilities
from covey.learning.metrics.sums import MetricSet, one_per_example
from covey.learning.models.base import Model, ModelWeights, Parts, batch_spec, checked_copy
from covey.learning.models.jax_model import Forward, JaxModel
from covey.learning.trees import Tree, Weights, leaves


class AdaptedModel(Model):
    """Its weights are a `ModelWeights` of two dicts by name. Of the `non_trainable` ones, those
    that a training step changes are buffers, and the rest are frozen."""

    buffer_names: Collection[str] = ()

    def split(self, weights: Weights) -> Parts:
        rest = weights.non_trainable
        buffers = {name: value for name, value in rest.items() if name in self.buffer_names}
        frozen = {name: value for name, value in rest.items() if name not in buffers}
        return Parts(weights.trainable, buffers, frozen)

    def join(self, parts: Parts) -> ModelWeights:
        found = by_name(parts)
        return ModelWeights(*({n: found[n] for n in names} for names in self.initial_weights))

    def assign_weights(self, target: Any, weights: ModelWeights) -> None:
        """Writes `weights` into `target`: the model that was adapted, or one built like it."""
        own = by_name(self.split(self.initial_weights))
        shapes = {name: np.shape(value) for name, value in own.items()}
        found = self._shapes_in(target)
        if wrong := sorted(n for n in shapes | found if shapes.get(n) != found.get(n)):
            raise InputError(
                f"The target is not built like the model that was adapted: they differ in {wrong}."
            )
        self._assign(target, by_name(self.split(checked_copy(weights, self.initial_weights))))

    @abc.abstractmethod
    def _shapes_in(self, target: Any) -> dict[str, tuple[int, ...]]: ...

    @abc.abstractmethod
    def _assign(self, target: Any, values: Mapping[str, Any]) -> None: ...


class AdaptedJaxModel(AdaptedModel, JaxModel):
    def __init__(
        self, weights: ModelWeights, loss: Callable[[Any, Any], Any], input_spec: Any, metrics: Any
    ) -> None:
        self.initial_weights = checked_copy(weights, weights)
        self.input_spec = batch_spec(input_spec)
        self.loss = output_first(loss)
        self.metric_set = MetricSet(metrics, takes_probabilities(loss))
        with jax.enable_x64(self.x64):
            jax.eval_shape(self._find_buffers, self.initial_weights)

    @abc.abstractmethod
    def call(
        self, values: dict[str, Any], x: Tree, key: jax.Array, training: bool
    ) -> tuple[Any, Any, Any]:
        """Gives the output, the non-trainable weights afterwards, and the regularisation loss."""

    def forward(self, parts: Parts, x: Tree, y: Tree, key: jax.Array, training: bool) -> Forward:
        output, after, penalty = self.call(by_name(parts), x, key, training)
        losses = one_per_example("The loss", self.loss(output, y), leaves(x)[0].shape[0])
        buffers = {name: after[name].astype(old.dtype) for name, old in parts.buffers.items()}
        return Forward(losses, output, buffers, penalty)

    def _find_buffers(self, weights: ModelWeights) -> None:
        before = weights.non_trainable
        _, after, _ = self.call(
            weights.trainable | before, self._example()[0], jax.random.key(0), training=True
        )
        self.buffer_names = {name for name in after if after[name] is not before[name]}


def by_name(parts: Parts) -> dict[str, Any]:
    return {**parts.trainable, **dict(parts.buffers), **dict(parts.frozen)}
