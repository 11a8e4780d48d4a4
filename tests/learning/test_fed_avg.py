"""FedAvg on the benchmark's workload, against TensorFlow Federated's results."""

import json

import jax
import numpy as np
import optax
import pytest
from compiling import compilations
from learning.regression import assert_fast, slow
from numpy.testing import assert_allclose

import covey
from covey import learning


def predict(weights, x, training):
    layers = list(zip(weights[::2], weights[1::2], strict=True))
    if weights[0].ndim == 4:
        x = x.reshape(-1, 28, 28, 1)
        for w, b in layers[:2]:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=layout)
            x = jax.nn.relu(x + b)
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x, layers = x.reshape(-1, 9216), layers[2:]
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def fed_avg(workload, name):
    model = learning.FunctionalModel(
        initial_weights=workload.initial_weights(name),
        predict_on_batch=predict,
        loss=optax.softmax_cross_entropy_with_integer_labels,
        metrics={"accuracy": lambda logits, y: logits.argmax(-1) == y},
        input_spec="<x=float32[?,784],y=int32[?]>",
    )
    return learning.build_fed_avg(model, optax.sgd(workload.CLIENT_LEARNING_RATE))


@pytest.fixture(scope="module")
def clients(workload):
    rows = covey.data.FromTensorSlicesClientData(workload.clients())
    return rows.preprocess(lambda ds: ds.batch(workload.BATCH_SIZE))


@pytest.fixture(scope="module")
def reference(shared):
    return json.loads((shared / "reference/tff_training.json").read_text())


def six_rounds(workload, clients, name):
    """The training metrics, the last weights, and their test loss."""
    process = fed_avg(workload, name)
    assert_fast(process.round)
    state, history = process.initialize(), []
    for number in range(6):
        state, metrics = process.next(state, clients.datasets(workload.cohort(name, number)))
        history.append(metrics["train"])
    weights, (x, y) = process.get_model_weights(state), workload.examples("t10k")
    forward = jax.jit(predict)
    logits = np.concatenate([forward(weights, part, False) for part in np.split(x, 20)])
    logits = logits.astype(np.float64)
    return history, weights, np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y])


@pytest.mark.parametrize("name", ["softmax", slow("mlp")])
def test_six_rounds_match_tff(workload, clients, reference, name):
    history, weights, test_loss = six_rounds(workload, clients, name)
    expected = reference[name]
    assert history == [pytest.approx(train, abs=1e-3) for train in expected["train"]]
    pairs = zip(weights, workload.initial_weights(name), strict=True)
    norms = [np.linalg.norm(last - first) for last, first in pairs]
    assert_allclose(norms, expected["update_l2_norms"], atol=1e-3, rtol=0)
    assert test_loss == pytest.approx(expected["test_loss"], abs=1e-3)


@pytest.mark.slow
def test_cnn_follows_tff(workload, clients, reference):
    history, _, test_loss = six_rounds(workload, clients, "cnn")
    assert history[0] == pytest.approx(reference["cnn"]["train"][0], abs=1e-2)
    assert 1.45 <= test_loss <= 1.56


@pytest.mark.slow
def test_changing_cohorts_compile_nothing(workload, clients):
    process, rng = fed_avg(workload, "softmax"), np.random.default_rng(0)
    state, counts = process.initialize(), []
    with compilations() as compiled:
        for _ in range(200):
            ids = rng.choice(clients.client_ids, rng.integers(80, 121), replace=False).tolist()
            state, _ = process.next(state, clients.datasets(ids))
            counts.append(len(compiled))
    assert 0 < counts[2] == counts[-1]
