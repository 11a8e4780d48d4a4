"""The linear model and the MLP: a list of layers, each with a matrix `w` and a bias `b`."""

import functools
import itertools
import json
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import Computation, learning
from covey.core.checks import check_integer
from covey.data import ClientData
from covey.queries import Routine, View, ViewSpec
from covey.tabular.inputs.features import MOST_INPUTS
from covey.tabular.inputs.label import UNKNOWN, Amount, Classes, Label
from covey.tabular.inputs.preprocessing import OfLabel, untagged
from covey.tabular.inputs.profile import MOST_CLASSES
from covey.tabular.training import trees

Array = jax.Array | np.ndarray
Layers = list[dict[str, Array]]

_HIDDEN = {"linear": (), "mlp": (128, 64)}
LOSS_OF_UNKNOWN = -math.log(1e-7)  # the model gives a class that it never saw no chance at all


def initial_layers(kind: str, inputs: int, outputs: int, seed: int) -> Layers:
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


def output(weights: Any, x: np.ndarray, label: Label) -> np.ndarray:
    """Of a model of any kind, a logit for each class, or the standardised number."""
    if isinstance(weights, dict):
        return trees.output(weights, x, bool(label.classes))
    return _activations(weights, x)[-1]


def reliance(layers: Layers, x: np.ndarray) -> np.ndarray:
    """For each input, the sum over rows of how far it moves the answer: itself times its slope."""
    *hidden, last = _activations(layers, x)
    w = np.asarray(layers[-1]["w"])
    slope = (w - w.mean(1, keepdims=True) * (w.shape[1] > 1)).T[last.argmax(1)]
    for layer, active in zip(layers[-2::-1], hidden[::-1], strict=True):
        slope = (slope * (active > 0)) @ np.asarray(layer["w"]).T
    return abs(slope * x).sum(0, np.float64)


def _activations(layers: Layers, x: np.ndarray) -> list[np.ndarray]:
    outputs: list[np.ndarray] = []
    for layer in layers:
        x = (outputs[-1].clip(0) if outputs else x) @ np.asarray(layer["w"]) + np.asarray(
            layer["b"]
        )
        outputs.append(x)
    return outputs


@dataclass(frozen=True, kw_only=True)
class OfNetwork(OfLabel):
    """The fields of routines about a network, which a plan lets run so many `times`. Under a policy
    its metrics are not `with_accuracy`, which would show counts of a few rows."""

    kind: str
    seed: int
    times: int
    with_accuracy: bool
    inputs: int = 0

    @property
    def most_asks(self) -> int:
        return self.times

    def model(self) -> learning.FunctionalModel:
        names = ("kind", "inputs", "label", "seed", "with_accuracy")
        return _model(json.dumps({name: getattr(self, name) for name in names}))


@functools.lru_cache(maxsize=1)  # training and its evaluation share what is traced
def _model(described: str) -> learning.FunctionalModel:
    network = json.loads(described)
    label = untagged(network["label"])
    inputs = check_integer("The number of inputs", network["inputs"], 1, MOST_INPUTS)
    outputs = check_integer("The number of classes", label.width, 1, MOST_CLASSES)
    layers = initial_layers(network["kind"], inputs, outputs, network["seed"])
    metrics: dict[str, Any]
    if isinstance(label, Classes):
        loss = _cross_entropy
        metrics = {"accuracy": _is_right} if network["with_accuracy"] else {}
        y = "int32"
    else:
        loss, metrics, y = _half_square, {"rmse": _rmse(label)}, "float32"
    return learning.FunctionalModel(
        initial_weights=layers,
        predict_on_batch=lambda weights, x, training: forward(weights, x),
        loss=loss,
        metrics=metrics,
        input_spec=f"<x=float32[?,{len(layers[0]['w'])}],y={y}[?]>",
    )


@dataclass(frozen=True)
class Batched(View):
    """In batches of this `size`, or of 64 where it does not matter."""

    name, learned = "tabular.batched", ("size",)
    size: int | None = None

    def recipe(self, earlier: list[ViewSpec]) -> list[ViewSpec]:
        return [*earlier, (self.name, {} if self.size is None else {"size": self.size})]

    def derive(self, clients: ClientData) -> ClientData:
        size = 64 if self.size is None else check_integer("The batch size", self.size, least=1)
        return clients.preprocess(lambda rows: rows.batch(size))


@dataclass(frozen=True, kw_only=True)
class LearningCurve(OfNetwork, Routine):
    sends = "The loss of the model on the held-out rows, and their number"
    learned = ("label", "inputs")

    def define(self) -> Computation:
        return learning.build_federated_evaluation(self.model())


def _cross_entropy(output: Array, y: Array) -> Array:
    known = optax.softmax_cross_entropy_with_integer_labels(output, jnp.maximum(y, 0))
    return jnp.where(y == UNKNOWN, LOSS_OF_UNKNOWN, known)


def _half_square(output: Array, y: Array) -> Array:
    return optax.l2_loss(output[:, 0], y)


def _is_right(logits: Array, y: Array) -> Array:
    return logits.argmax(-1) == y


def _rmse(label: Amount) -> learning.Metric:
    """In the label's own unit."""
    return learning.Metric(
        lambda output, y: (jnp.abs(output[:, 0] - y) ** 2, jnp.ones(y.shape, jnp.int32)),
        lambda sums: label.deviation * (sums[0] / sums[1]) ** 0.5,
    )
