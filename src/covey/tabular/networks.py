"""The linear model and the MLP: a list of layers, each with a matrix `w` and a bias `b`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import learning
from covey.data import ClientData, records
from covey.tabular.label import UNKNOWN, Amount, Classes, Label
from covey.tabular.options import Network

Array = jax.Array | np.ndarray
Layers = list[dict[str, Array]]

_HIDDEN = {"linear": (), "mlp": (128, 64)}
_LOSS_OF_UNKNOWN = -math.log(1e-7)  # the model gives a class that it never saw no chance at all


def initial_layers(kind: Network, inputs: int, outputs: int, seed: int) -> Layers:
    """The last layer starts at zero, so that training starts from an even guess."""
    rng = np.random.default_rng(seed)
    shapes = list(itertools.pairwise((inputs, *_HIDDEN[kind], outputs)))
    matrices = [rng.normal(0, math.sqrt(2 / shape[0]), shape) for shape in shapes[:-1]]
    return [
        {"w": w.astype(np.float32), "b": np.zeros(w.shape[1], np.float32)}
        for w in (*matrices, np.zeros(shapes[-1]))
    ]


def forward(layers: Layers, x: Array) -> Array:
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def model(layers: Layers, label: Label, *, for_test: bool) -> learning.FunctionalModel:
    """The model to train or to score. With `for_test` it also measures the baseline."""
    if isinstance(label, Classes):
        loss, metrics, y = _cross_entropy, _of_classes(label), "int32"
    else:
        loss, metrics, y = _half_square, _of_amounts(label), "float32"
    return learning.FunctionalModel(
        initial_weights=layers,
        predict_on_batch=lambda weights, x, training: forward(weights, x),
        loss=loss,
        metrics=metrics if for_test else dict([next(iter(metrics.items()))]),
        input_spec=f"<x=float32[?,{len(layers[0]['w'])}],y={y}[?]>",
    )


def batched(test: ClientData) -> ClientData:
    return test.preprocess(lambda rows: rows.batch(64))


def score(layers: Layers, label: Label, test: ClientData) -> dict[str, Any]:
    """The metrics on these examples, `overall` and for each of the `clients`."""
    evaluation = learning.build_federated_evaluation(
        model(layers, label, for_test=True), metrics_aggregator=learning.finalize_per_client
    )
    found = records.plain(evaluation(layers, batched(test).datasets())["eval"])
    return {**found, "clients": dict(zip(test.client_ids, found["clients"], strict=True))}


def _cross_entropy(output: Array, y: Array) -> Array:
    known = optax.softmax_cross_entropy_with_integer_labels(output, jnp.maximum(y, 0))
    return jnp.where(y == UNKNOWN, _LOSS_OF_UNKNOWN, known)


def _half_square(output: Array, y: Array) -> Array:
    return optax.l2_loss(output[:, 0], y)


def _of_classes(label: Classes) -> dict[str, Any]:
    return {
        "accuracy": lambda logits, y: logits.argmax(-1) == y,
        "baseline_accuracy": lambda logits, y: y == label.commonest,
        **({"auc": learning.metrics.auc()} if label.width == 2 else {}),
    }


def _of_amounts(label: Amount) -> dict[str, Any]:
    """Errors in the label's own unit."""

    def mean_error(power: int, guess: Callable[[Array], Array | int]) -> learning.Metric:
        return learning.Metric(
            lambda output, y: (jnp.abs(guess(output) - y) ** power, jnp.ones(y.shape, jnp.int32)),
            lambda sums: label.deviation * (sums[0] / sums[1]) ** (1 / power),
        )

    return {
        "rmse": mean_error(2, lambda output: output[:, 0]),
        "baseline_rmse": mean_error(2, lambda output: 0),
        "mae": mean_error(1, lambda output: output[:, 0]),
    }
