"""Keras 3 models, on Keras's JAX backend."""

import inspect
import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.checks import require
from covey.core.errors import InputError, InputTypeError
from covey.learning.metrics.conventions import Order, takes_probabilities
from covey.learning.metrics.sums import BuiltinMetric, MetricSet
from covey.learning.models.adapted import AdaptedJaxModel, Called
from covey.learning.models.base import ModelWeights
from covey.learning.models.batches import Examples
from covey.learning.models.keras.loss import KerasLoss, has_mask, overrides
from covey.learning.trees import Array

_TRACING = threading.RLock()  # a Keras layer notes its losses on itself during a call


def from_keras(
    model: Any,
    *,
    loss: Any = None,
    input_spec: Any,
    metrics: Mapping[str, Any] | None = None,
    label_first: bool | None = None,
) -> "KerasModel":
    """Adapts a built Keras model. Keras must have been imported with `KERAS_BACKEND=jax`.

    `loss` is whatever `model.compile` takes, and by default what it took. A function must show the
    order of its parameters, by `label_first` or by names such as `(y_true, y_pred)`. Masks, loss
    weights, regularisers and the model's own `compute_loss` count as in Keras. Training leaves the
    Keras model as it is: to put trained weights back, call `assign_weights(model, weights)` on the
    result.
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
    order = Order(label_first, keras=True)
    own = KerasLoss(model, loss, order)
    probabilities = takes_probabilities(own.single) or _squashes(keras, model)
    return KerasModel(model, own, input_spec, MetricSet(metrics, probabilities, order))


class KerasModel(AdaptedJaxModel):
    def __init__(self, model: Any, loss: KerasLoss, input_spec: Any, metrics: MetricSet) -> None:
        self._model, self._loss, self.loss = model, loss, loss.per_example
        self._names: list[str] = []
        for number, variable in enumerate(model.weights):
            taken = variable.path in self._names
            self._names.append(f"{variable.path}#{number}" if taken else variable.path)
        trainable = set(map(id, model.trainable_weights))
        weights = ModelWeights({}, {})
        for name, variable in zip(self._names, model.weights, strict=True):
            weights[id(variable) not in trainable][name] = np.asarray(variable.value)
        super().__init__(weights, input_spec, metrics)
        self._keep("_loss")

    def require_own_step(self, training: bool) -> None:
        step = "train_step" if training else "test_step"
        for method in (step, "compute_loss_and_updates", "stateless_compute_loss"):
            if overrides(self._model, method):
                raise InputTypeError(
                    f"The model overrides {method}, which covey does not run. Put the loss in "
                    "compute_loss, and changes to the gradient in the Optax optimiser."
                )

    def call(
        self, values: dict[str, Array], batch: Examples, key: jax.Array, training: bool | None
    ) -> Called:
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
        # Keras's own step tells a model that it trains only if its `call` asks.
        asks = "training" in inspect.signature(model.call).parameters
        mode = {"training": True} if training is None else {"training": training} if asks else {}
        weights = [values[name] for name in trainable]
        with _TRACING:
            output, state, penalties = model.stateless_call(
                weights, state, batch.x, return_losses=True, **mode
            )
            masked = has_mask(output)
            losses, penalty, state = self._loss(
                batch, output, masked, (weights, state), penalties, bool(training)
            )
        for name, metric in self.metric_set.metrics.items():
            if masked and isinstance(metric, BuiltinMetric):
                raise InputTypeError(
                    f"The model's output has a mask, and the metric {name!r} would count the "
                    "masked steps. Pass a function that leaves them out by their label."
                )
        after = {name: value for name, value in zip(rest, state, strict=True) if name}
        return Called(losses, output, after, penalty)

    def _shapes_in(self, target: Any) -> dict[str, tuple[int, ...]]:
        """By position, because Keras numbers the layers of each new model anew."""
        names = self._names + [variable.path for variable in target.weights[len(self._names) :]]
        return {
            n: tuple(variable.shape) for n, variable in zip(names, target.weights, strict=False)
        }

    def _assign(self, target: Any, values: Mapping[str, Array]) -> None:
        target.set_weights([values[name] for name in self._names])


def _squashes(keras: Any, layer: Any) -> bool:
    """Whether the last layer plainly gives probabilities."""
    if isinstance(layer, keras.Sequential):
        return _squashes(keras, layer.layers[-1])
    if isinstance(layer, keras.Function):
        return _squashes(keras, layer.operations[-1])
    last = getattr(layer, "activation", type(layer))
    return getattr(last, "__name__", "").lower() in ("sigmoid", "softmax")
