"""Shared by the catalogues: a few steps on one client, to compare with a framework's own."""

import jax
import numpy as np

import covey
from covey import learning

ROWS, SIZE = 10, 4  # the last batch is short
rng = np.random.default_rng(0)
TABLE = rng.normal(size=(ROWS, 5)).astype(np.float32)
SERIES = rng.normal(size=(ROWS, 6, 4)).astype(np.float32)
IMAGES = rng.normal(size=(ROWS, 6, 6, 2)).astype(np.float32)
TOKENS = np.int32(rng.integers(1, 9, (ROWS, 6)) * (np.arange(6) < rng.integers(2, 7, (ROWS, 1))))
CLASSES = np.int32(rng.integers(0, 3, ROWS))
NUMBERS = rng.normal(size=(ROWS, 1)).astype(np.float32)
WEIGHTS = rng.uniform(0, 2, ROWS).astype(np.float32)


def client(columns):
    return covey.Dataset.from_tensor_slices(columns).batch(SIZE)


def batches(columns):
    return [jax.tree.map(lambda c, i=i: c[i : i + SIZE], columns) for i in range(0, ROWS, SIZE)]


def mean_over_rows(losses):
    return np.average(losses, weights=[4, 4, 2] * (len(losses) // 3))


def one_round(model, optimizer, columns, **options):
    """The weights after a round of FedAvg on one client, and the training loss."""
    process = learning.build_fed_avg(model, optimizer, **options)
    state, metrics = process.next(process.initialize(), [client(columns)])
    return process.get_model_weights(state), metrics["train"]["loss"]


def evaluated(model, *cohort):
    return learning.build_federated_evaluation(model)(model.initial_weights, cohort)["eval"]


def same(got, want):
    np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-5)
