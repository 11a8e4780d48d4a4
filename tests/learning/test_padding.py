"""Padding is an optimisation that never shows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import covey
from covey import learning
from covey.learning.models.padding import treats_rows_alone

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
MIXING = {
    "centred": lambda x: x - x.mean(0),
    "by len": lambda x: x / len(x),
    "by shape": lambda x: x / x.shape[0],
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "reversed": lambda x: x[::-1],
    "sorted": lambda x: jnp.sort(x, 0),
    "summed from the end": lambda x: lax.cumsum(x, 0, reverse=True),
    "contrastive": lambda x: jax.nn.softmax(x @ x.T) @ x,
    "last": lambda x: x + x[-1],
    "reshaped": lambda x: x.T.reshape(-1, 4),
    "gathered": lambda x: x[x.argmax(1)],
    "scanned": lambda x: lax.scan(lambda c, r: (c + r, c), x[0] * 0, x, reverse=True)[1],
    "pooled": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
    "shifted": lambda x: lax.pad(x, 0.0, [(-1, 1, 0), (0, 0, 0)]),
    "written": lambda x: lax.dynamic_update_slice(x, jnp.ones((1, 4)), (4, 0)),
    "tiled": lambda x: jnp.tile(x, (2, 1)).reshape(-1, 2, 4).sum(1),
    "branch": lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "in a call": jax.jit(lambda x: x * x.size),
    "spectrum": lambda x: jnp.fft.fft(x, axis=0).real,
}


def proved(function):
    return treats_rows_alone(lambda _, batch: function(batch[0]), (), BATCH)


@pytest.mark.parametrize("name", ALONE | MIXING)
def test_ordinary_layers_are_proved_and_others_are_not(name):
    assert proved((ALONE | MIXING)[name]) == (name in ALONE)


def test_a_hidden_backward_pass_is_not_trusted():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, gradient: (gradient - gradient.mean(0),))
    assert not proved(identity)


@pytest.mark.slow
def test_whatever_is_proved_ignores_further_rows():
    rng, layers = np.random.default_rng(0), [*ALONE.values()] * 5 + [*MIXING.values()]
    x, count = rng.normal(size=(7, 4)).astype(np.float32), 0
    for _ in range(50):
        a, b, c = rng.choice(layers, 3)

        def network(x, a=a, b=b, c=c):
            return a(b(x)) + c(x)

        if proved(network):
            count += 1
            compiled = jax.jit(network)
            np.testing.assert_allclose(compiled(x)[:3], compiled(x[:3]), 1e-3, 1e-4)
    assert count >= 10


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
