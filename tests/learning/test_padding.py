"""Padding is an optimisation that never shows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import covey
from covey import learning
from covey.learning.models.padding import masked

W = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
BATCH = covey.to_type("<float32[?,4]>")


def attention(x):
    steps = x.reshape(-1, 2, 2)
    scores = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", steps, steps))
    return (scores @ steps).reshape(-1, 4)


def convolution(x):
    layout = ("NHWC", "HWIO", "NHWC")
    image, kernel = x.reshape(-1, 2, 2, 1), W.reshape(2, 2, 1, 4)
    image = lax.conv_general_dilated(image, kernel, (1, 1), "SAME", dimension_numbers=layout)
    return lax.reduce_window(image, -jnp.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "VALID")[:, 0, 0]


def recurrent(x):
    return lax.scan(lambda h, t: (jnp.tanh(h @ W + t[:, None]), None), jnp.zeros_like(x), x.T)[0]


ALONE = {
    "mlp": lambda x: jax.nn.gelu(jax.nn.relu(x @ W + 1) @ W),
    "cnn": convolution,
    "rnn": recurrent,
    "attention": attention,
    "embedding": lambda x: jnp.asarray(W)[x.argmax(1)],
    "layer norm": lambda x: (x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, keepdims=True) + 1),
    "dropout": lambda x: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0),
    "picked": lambda x: x + jnp.take_along_axis(x, x.argmin(1)[:, None], 1),
    "along a row": lambda x: jnp.roll(jnp.sort(x, 1), 1, 1).cumsum(1)[:, ::-1],
    "stacked": lambda x: jnp.stack([x, x * x]).sum(0),
    "checkpoint": jax.checkpoint(jnp.sin),
}


def batch_norm(x):
    return (x - x.mean(0)) * lax.rsqrt(x.var(0, ddof=0) + 1) + x.max(0) - x.min()


def steps_first(x):
    merged = jnp.tanh(x.T.reshape(-1, 1) * jnp.arange(x.size)[:, None])
    return (merged - merged.mean()).reshape(4, -1).T


centred_backwards = jax.custom_vjp(lambda x: x)
centred_backwards.defvjp(lambda x: (x, None), lambda _, slope: (slope - slope.mean(0),))

MASKED = {
    "batch norm": batch_norm,
    "by shape": lambda x: x / x.shape[0],
    "contrastive": lambda x: jax.nn.softmax(x @ x.T) @ x + (x @ x.T).mean(),
    "reshaped": lambda x: x.T.reshape(-1, 4),
    "steps first": steps_first,
    "by position": lambda x: x + x[jnp.arange(x.shape[0]), x.argmax(1)][:, None],
    "gathered": lambda x: x[x.argmax(1) % x.shape[0]],
    "branch": lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "loop": lambda x: lax.fori_loop(0, 2, lambda _, x: x - x.mean(0) / 2, x),
    "in a call": jax.jit(lambda x: x * x.size),
    "own gradient": centred_backwards,
}
EXACT = {
    "by len": lambda x: x / len(x),
    "one row apart": lambda x: x if x.shape[0] == 1 else x - x.mean(0),
    "one row apart, later": lambda x: 2 * x if x.reshape(-1, 2, 2).shape[0] != 1 else x,
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "reversed": lambda x: x[::-1],
    "sorted": lambda x: jnp.sort(x, 0),
    "summed from the end": lambda x: lax.cumsum(x, 0, reverse=True),
    "last": lambda x: x + x[-1],
    "scanned": lambda x: lax.scan(lambda c, r: (c + r, c), x[0] * 0, x, reverse=True)[1],
    "pooled": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
    "shifted": lambda x: lax.pad(x, 0.0, [(-1, 1, 0), (0, 0, 0)]),
    "written": lambda x: lax.dynamic_update_slice(x, jnp.ones((1, 4)), (4, 0)),
    "tiled": lambda x: jnp.tile(x, (2, 1)).reshape(-1, 2, 4).sum(1),
    "spectrum": lambda x: jnp.fft.fft(x, axis=0).real,
}
X = np.random.default_rng(1).normal(size=(5, 4)).astype(np.float32)


def with_gradient(layer):
    return jax.value_and_grad(lambda w, batch: jnp.sin(layer(batch[0] @ w) + batch[0]).mean())


def check(layer, rows):
    step = with_gradient(layer)
    found = masked(step, W, BATCH)(rows, W, (X[np.minimum(np.arange(5), rows - 1)],))
    for got, want in zip(found, jax.jit(step)(W, (X[:rows],)), strict=True):
        np.testing.assert_allclose(got, want, 1e-3, 1e-4)


@pytest.mark.parametrize("name", ALONE | MASKED)
def test_a_padded_batch_gives_the_loss_and_gradient_of_its_real_rows(name):
    check((ALONE | MASKED)[name], rows=3)


@pytest.mark.parametrize("name", EXACT)
def test_what_padding_would_change_is_not_padded(name):
    assert masked(with_gradient(EXACT[name]), W, BATCH) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_layers_can_be_combined(seed):
    rng = np.random.default_rng(seed)
    a, b, c = rng.choice([*(ALONE | MASKED).values()], 3)
    check(lambda x: a(b(x)) + c(x), rows=int(rng.integers(1, 6)))


FEATURES = {
    "batch statistics": lambda xp, x: x - x.mean(),
    "contrastive": lambda xp, x: xp.log(xp.exp(x[:, None] * x).sum(1)),
    "by len": lambda xp, x: x / len(x),
    "rolled": lambda xp, x: xp.roll(x, 1),
    "NaN on a row of zeros": lambda xp, x: xp.log(x) / x,
}


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.slow
def test_results_are_those_of_exact_batches(name):
    feature, rng = FEATURES[name], np.random.default_rng(1)
    columns = [tuple(rng.uniform(0.5, 2, (2, n)).astype(np.float32)) for n in (1, 5, 6)]
    cohort = [covey.Dataset.from_tensor_slices(each).batch(3) for each in columns]
    model = learning.FunctionalModel(
        initial_weights=np.float32(1),
        predict_on_batch=lambda w, x, training: w * feature(jnp, x),
        loss=lambda output, label: (output - label) ** 2,
        input_spec=("float32[?]", "float32[?]"),
    )
    loss = weight = 0
    for data in cohort:
        own = 1.0
        for x, y in data:
            loss += ((feature(np, x) - y) ** 2).sum() / 12
            own -= 0.02 * np.mean(2 * (own * feature(np, x) - y) * feature(np, x))
        weight += own * data.num_examples / 12
    found = learning.build_federated_evaluation(model)(1.0, cohort)["eval"]
    assert found["loss"] == pytest.approx(loss, 1e-5)
    process = learning.build_fed_avg(model, optax.sgd(0.02))
    state, _ = process.next(process.initialize(), cohort)
    assert process.get_model_weights(state) == pytest.approx(weight, 1e-5)
