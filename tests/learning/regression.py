"""A small regression over unlike clients: as a model, and in NumPy for the papers' formulas.

In NumPy the weights are one vector: three coefficients, then the bias.
"""

import numpy as np
import pytest

import covey

SPEC = "<x=float32[?,3],y=float32[?]>"
BATCH = 4
START = np.array([0.5, -0.25, 0.125, 1.0])
COHORTS = [["a", "b", "c"], ["b", "d"], ["d", "a", "b"], ["c", "a"]]


def _client(seed, size):
    rng = np.random.default_rng(seed)
    x = rng.normal(rng.normal(0, 0.5, 3), 1, (size, 3))
    return {"x": x.astype(np.float32), "y": (x @ rng.normal(size=3) + seed).astype(np.float32)}


ROWS = {"a": _client(0, 9), "b": _client(1, 3), "c": _client(2, 8), "d": _client(3, 14)}
CLIENTS = covey.data.FromTensorSlicesClientData(ROWS).preprocess(lambda ds: ds.batch(BATCH))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-6)


def linear(dtype=np.float32):
    return covey.learning.FunctionalModel(
        initial_weights={"w": START[:3].astype(dtype), "b": START.astype(dtype)[3]},
        predict_on_batch=lambda weights, x, training: x @ weights["w"] + weights["b"],
        loss=lambda output, y: (output - y) ** 2 / 2,
        input_spec=SPEC,
    )


def vector(weights):
    return np.append(weights["w"], weights["b"]).astype(np.float64)


def run(process, cohorts=COHORTS):
    """The last state, and each round's metrics."""
    state, history = process.initialize(), []
    for ids in cohorts:
        state, metrics = process.next(state, CLIENTS.datasets(ids))
        history.append(metrics)
    return state, history


def trained(process, cohorts=COHORTS):
    """The last weights, from a process that must run on the fast path."""
    assert_fast(process.round)
    return vector(process.get_model_weights(run(process, cohorts)[0]))


def assert_fast(computation):
    plan = covey.explain(computation)
    assert plan.count("fast path") == 1, plan
    assert "slow" not in plan, plan


def size(name):
    return len(ROWS[name]["y"])


def whole(name):
    return np.c_[ROWS[name]["x"], np.ones(size(name))], ROWS[name]["y"].astype(np.float64)


def batches(name, epochs=1, steps=None):
    x, y = whole(name)
    one_pass = [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(y), BATCH)]
    return one_pass * epochs if steps is None else (one_pass * steps)[:steps]


def loss(w, batch):
    return np.mean((batch[0] @ w - batch[1]) ** 2) / 2


def gradient(w, batch):
    x, y = batch
    return x.T @ (x @ w - y) / len(y)


def sgd(w, batches, rate):
    for batch in batches:
        w = w - rate * gradient(w, batch)
    return w


def by_size(values, ids):
    return np.average(values, axis=0, weights=list(map(size, ids)))


def shifting(start=0.0):
    """One weight, whose gradient is minus the batch's mean label: a step of SGD(1) adds that."""
    return covey.learning.FunctionalModel(
        initial_weights=np.float32(start),
        predict_on_batch=lambda weight, x, training: weight + 0 * x,
        loss=lambda output, y: -output * y,
        input_spec="<x=float32[?],y=float32[?]>",
    )


def labelled(*clients):
    """A cohort for `shifting`, in which each client has one batch of these labels, or none."""
    arrays = (np.array(labels, np.float32) for labels in clients)
    columns = ({"x": np.zeros_like(y), "y": y} for y in arrays)
    return [covey.Dataset.from_tensor_slices(each).batch(8) for each in columns]
