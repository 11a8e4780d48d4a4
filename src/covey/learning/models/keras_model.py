"""Keras 3 models, on Keras's JAX backend."""

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.checks import require
from covey.core.errors import InputError, InputTypeError
from covey.learning.metrics.conventions import output_first, takes_probabilities
from covey.learning.metrics.sums import MetricSet
from covey.learning.models.adapted import AdaptedJaxModel
from covey.learning.models.base import ModelWeights
from covey.learning.trees import Tree

_TRACING = threading.RLock()  # a Keras layer notes its losses on itself during a call


def from_keras(
    model: Any, *, loss: Any, input_spec: Any, metrics: Mapping[str, Any] | None = None
) -> "KerasModel":
    """Adapts a built Keras model. Keras must have been imported with `KERAS_BACKEND=jax`.

    `loss` is a `keras.losses.Loss`, or a function as for `FunctionalModel`. A function must name
    its parameters to show their order: `(y_true, y_pred)` or `(output, label)`. Regularisation
    losses are added. Training leaves the Keras model as it is: to put trained weights back, call
    `assign_weights(model, weights)` on the result.
    """
    keras = require("keras", extra="keras")
    if keras.backend.backend() != "jax":
        raise InputError(
            f"Keras runs on {keras.backend.backend()}, and covey needs it on JAX. Set the "
            "environment variable KERAS_BACKEND=jax before keras is imported."
        )
    if not isinstance(model, keras.Layer):
        raise InputTypeError(f"from_keras takes a keras.Model, not {model!r}.")
    if not model.built:
        raise InputError("The Keras model has no weights yet. Begin it with keras.Input(shape).")
    if bound := [variable.path for variable in model.trainable_weights if variable.constraint]:
        raise InputError(
            f"Only Keras's optimisers apply the constraints on {bound}. Remove them, and chain a "
            "projection to the Optax optimiser instead."
        )
    for name, metric in (metrics or {}).items():
        if isinstance(metric, keras.Metric):
            raise InputTypeError(
                f"The metric {name!r} keeps its state in Keras. Use one of covey.learning.metrics, "
                "or a function such as keras.metrics.sparse_categorical_accuracy."
            )
    ordered = {
        name: output_first(metric, must_say=f"The metric {name!r}")
        for name, metric in (metrics or {}).items()
    }
    checked = MetricSet(ordered, takes_probabilities(loss) or _squashes(keras, model)).metrics
    if isinstance(loss, keras.Loss):
        loss = _per_example(loss)
    return KerasModel(model, output_first(loss, must_say="The loss"), input_spec, checked)


class KerasModel(AdaptedJaxModel):
    def __init__(self, model: Any, loss: Any, input_spec: Any, metrics: Any) -> None:
        self._model = model
        self._names: list[str] = []
        for number, variable in enumerate(model.weights):
            taken = variable.path in self._names
            self._names.append(f"{variable.path}#{number}" if taken else variable.path)
        trainable = set(map(id, model.trainable_weights))
        weights = ModelWeights({}, {})
        for name, variable in zip(self._names, model.weights, strict=True):
            weights[id(variable) not in trainable][name] = np.asarray(variable.value)
        super().__init__(weights, loss, input_spec, metrics)

    def call(
        self, values: dict[str, Any], x: Tree, key: jax.Array, training: bool
    ) -> tuple[Any, Any, Any]:
        model = self._model
        names = dict(zip(map(id, model.weights), self._names, strict=True))
        trainable = [names[id(variable)] for variable in model.trainable_variables]
        if set(trainable) != set(self.initial_weights.trainable):
            raise InputError("Layers were frozen or thawed after from_keras. Call it again.")
        rest = [names.get(id(variable)) for variable in model.non_trainable_variables]
        # What is no weight is the seed of a random layer.
        state = [
            values[name] if name else jax.random.bits(jax.random.fold_in(key, i), (2,), jnp.uint32)
            for i, name in enumerate(rest)
        ]
        with _TRACING:
            output, after, penalties = model.stateless_call(
                [values[name] for name in trainable],
                state,
                x,
                training=training,
                return_losses=True,
            )
        changed = {name: value for name, value in zip(rest, after, strict=True) if name}
        return output, changed, sum(map(jnp.sum, penalties))

    def _shapes_in(self, target: Any) -> dict[str, tuple[int, ...]]:
        """By position, because Keras numbers the layers of each new model anew."""
        names = self._names + [variable.path for variable in target.weights[len(self._names) :]]
        return {
            n: tuple(variable.shape) for n, variable in zip(names, target.weights, strict=False)
        }

    def _assign(self, target: Any, values: Mapping[str, Any]) -> None:
        target.set_weights([values[name] for name in self._names])


def _squashes(keras: Any, layer: Any) -> bool:
    """Whether the last layer plainly gives probabilities."""
    if isinstance(layer, keras.Sequential):
        return _squashes(keras, layer.layers[-1])
    if isinstance(layer, keras.Function):
        return _squashes(keras, layer.operations[-1])
    last = getattr(layer, "activation", type(layer))
    return getattr(last, "__name__", "").lower() in ("sigmoid", "softmax")


def _per_example(loss: Any) -> Callable[[Any, Any], Any]:
    if loss.reduction == "sum":
        raise InputError('covey takes the mean loss of a batch. Leave out reduction="sum".')
    unreduced = copy.copy(loss)
    unreduced.reduction = None

    def losses(output: Tree, label: Tree) -> Any:
        if getattr(output, "_keras_mask", None) is not None:
            raise InputTypeError(
                "Keras would average this loss over the unmasked steps of a whole batch. Pass a "
                "function of (output, label) that gives one value for each example."
            )
        values = unreduced(label, output)
        return values.mean(tuple(range(1, values.ndim)))

    return losses
