"""What the models from other frameworks have in common: weights by name, of three kinds."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.backends.jax.values import on_cpu
from covey.core.errors import InputError
from covey.learning.metrics.sums import MetricSet
from covey.learning.models.base import Model, ModelWeights, Parts, checked_copy
from covey.learning.models.batches import Examples, batch_spec
from covey.learning.models.jax_model import Forward, JaxModel
from covey.learning.trees import Array, Tree, Weights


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


class Called(NamedTuple):
    """One call of a module: each example's loss, the output, the non-trainable weights afterwards,
    and the regularisation loss."""

    losses: jax.Array
    output: Tree
    after: dict[str, Any]
    penalty: jax.Array | float = 0.0


class AdaptedJaxModel(AdaptedModel, JaxModel):
    def __init__(self, weights: ModelWeights, input_spec: object, metrics: MetricSet) -> None:
        self.initial_weights = checked_copy(weights, weights)
        self.input_spec, self.metric_set = batch_spec(input_spec), metrics
        with on_cpu(self.x64):
            jax.eval_shape(self._find_buffers, self.initial_weights)

    @abc.abstractmethod
    def call(
        self, values: dict[str, Array], batch: Examples, key: jax.Array, training: bool | None
    ) -> Called:
        """Runs the module. With `training=None` every layer trains, whatever its user set. The
        buffers are found that way, so that a layer's mode does not change the form of a state."""

    def forward(self, parts: Parts, batch: Examples, key: jax.Array, training: bool) -> Forward:
        losses, output, after, penalty = self.call(by_name(parts), batch, key, training)
        buffers = {name: after[name].astype(old.dtype) for name, old in parts.buffers.items()}
        return Forward(losses, output, buffers, penalty)

    def _find_buffers(self, weights: ModelWeights) -> None:
        before = weights.non_trainable
        called = self.call(weights.trainable | before, self._example(), jax.random.key(0), None)
        self.buffer_names = {n for n, value in called.after.items() if value is not before[n]}


def by_name(parts: Parts) -> dict[str, Any]:
    return {**parts.trainable, **dict(parts.buffers), **dict(parts.frozen)}
