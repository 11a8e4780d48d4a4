"""The linear model and the MLP: a list of layers, each with a matrix `w` and a bias `b`."""

import functools
import itertools
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import Computation, Value, federated_map, learning, python_computation
from covey.core.checks import check_integer
from covey.data import ClientData, records
from covey.data.built_ins import question, view
from covey.data.remote import MIN_ROWS
from covey.tabular import reading
from covey.tabular.features import MOST_INPUTS
from covey.tabular.label import UNKNOWN, Amount, Classes
from covey.tabular.options import Network
from covey.tabular.preprocessing import Json, Preprocessing, tagged, untagged
from covey.tabular.profile import MOST_CLASSES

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


def described(steps: Preprocessing) -> Json:
    """The keywords from which `model` builds the network of these steps."""
    return {
        "kind": steps.flags["model"],
        "inputs": sum(feature.width for feature in steps.features),
        "label": tagged(steps.label),
        "seed": steps.flags["seed"],
    }


def model(network: Json, *, for_test: bool) -> learning.FunctionalModel:
    """The model to train or to score. With `for_test` it also measures the baseline."""
    return _model(json.dumps(network), for_test)


@functools.lru_cache(maxsize=1)  # training and its evaluation share what is traced
def _model(described: str, for_test: bool) -> learning.FunctionalModel:
    network = json.loads(described)
    label = untagged(network["label"])
    inputs = check_integer("The number of inputs", network["inputs"], 1, MOST_INPUTS)
    outputs = check_integer("The number of classes", label.width, 1, MOST_CLASSES)
    layers = initial_layers(network["kind"], inputs, outputs, network["seed"])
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


@view("tabular.batched")
def batched(examples: ClientData, *, size: int = 64) -> ClientData:
    size = check_integer("The batch size", size, least=1)
    return examples.preprocess(lambda rows: rows.batch(size))


@question("tabular.evaluation")
def evaluation(*, network: Json, for_test: bool = False, by_client: bool = False) -> Computation:
    return learning.build_federated_evaluation(
        model(network, for_test=bool(for_test)),
        metrics_aggregator=_with_each_client if by_client else None,
    )


def score(layers: Layers, steps: Preprocessing, test: ClientData) -> dict[str, Any]:
    """The metrics on these examples: `overall`, and for each of the `clients` that may tell."""
    by_client = reading.by_client_allowed(test)
    measure = evaluation(network=described(steps), for_test=True, by_client=by_client)
    found = records.plain(measure(layers, batched(test).datasets())["eval"])
    if not by_client:
        return {"overall": found, "clients": {}}
    each = zip(test.client_ids, map(json.loads, found["clients"]), strict=True)
    return {**found, "clients": {name: own for name, own in each if own}}


def _with_each_client(finalize: Any, metrics: Value) -> dict[str, Value]:
    """A client's own scores go as JSON, which can hold NaN, and can be empty."""

    @python_computation(returns="str")
    def unless_few(scores: Any) -> str:
        enough = scores["num_examples"] >= max(MIN_ROWS.get(), 1)
        return json.dumps(records.plain(scores) if enough else {})

    found = learning.finalize_per_client(finalize, metrics)
    return found | {"clients": federated_map(unless_few, found["clients"])}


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
