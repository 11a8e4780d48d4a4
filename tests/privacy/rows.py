"""What the tests of privacy for each row share."""

import numpy as np
import optax

import covey
from covey import learning

SPEC = "<x=float32[?,4],y=int32[?]>"


def linear(size):
    """The gradient of a row is that row."""
    return learning.FunctionalModel(
        initial_weights=np.zeros(size, np.float32),
        predict_on_batch=lambda weights, x, training: x @ weights,
        loss=lambda output, label: output,
        input_spec=f"<x=float32[?,{size}],y=int32[?]>",
    )


def dataset(x, y=None):
    y = np.zeros(len(x), np.int32) if y is None else y
    return covey.Dataset.from_tensor_slices({"x": x, "y": y}).batch(5)


def clients(count, rows=6, size=2):
    columns = {"x": np.ones((rows, size), np.float32), "y": np.zeros(rows, np.int32)}
    data = covey.data.FromTensorSlicesClientData({f"c{i}": columns for i in range(count)})
    return data.preprocess(lambda rows: rows.batch(5))


def dp_sgd(model, optimizer=None, **changes):
    settings = {"noise_multiplier": 0, "clip_norm": 1, "sampling_rate": 1, "steps": 1} | changes
    return learning.build_dp_sgd(model, optimizer or optax.sgd(1.0), **settings)


def updates(process, datasets):
    _, metrics = process.next(process.initialize(), datasets)
    return np.array([client["update"] for client in metrics["clients"]])


def clipped_mean(gradients, clip_norm):
    """Of a list with each row's list of arrays."""
    norms = [np.sqrt(sum(np.sum(np.float64(x) ** 2) for x in row)) for row in gradients]
    assert min(norms) < clip_norm < max(norms)
    scales = np.minimum(1, clip_norm / np.array(norms)) / len(norms)
    return [np.tensordot(scales, np.array(leaf), 1) for leaf in zip(*gradients, strict=True)]


def median_norm(gradients):
    return np.median([np.sqrt(sum(np.sum(np.square(x)) for x in row)) for row in gradients])
