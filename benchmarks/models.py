"""The workloads' models, in ordinary JAX."""

import jax
import jax.numpy as jnp
import optax

import covey


def predict(weights, x, training):
    layers = list(zip(weights[::2], weights[1::2], strict=True))
    if weights[0].ndim == 4:
        x = x.reshape(-1, 28, 28, 1)
        for kernel, bias in layers[:2]:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout)
            x = jax.nn.relu(x + bias)
        window = (1, 2, 2, 1)
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
        x, layers = x.reshape(x.shape[0], -1), layers[2:]
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def image_model(weights):
    return covey.learning.FunctionalModel(
        initial_weights=weights,
        predict_on_batch=predict,
        loss=optax.softmax_cross_entropy_with_integer_labels,
        metrics={"accuracy": lambda logits, label: logits.argmax(-1) == label},
        input_spec="<x=float32[?,784],y=int32[?]>",
    )


def predict_characters(weights, x, training):
    def step(state, given):
        hidden, cell = state
        i, f, g, o = jnp.split(given + hidden @ weights["recurrent"], 4, axis=-1)
        cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    inputs = weights["embedding"][x.T] @ weights["input"] + weights["bias"]
    zeros = jnp.zeros((x.shape[0], weights["recurrent"].shape[0]))
    _, outputs = jax.lax.scan(step, (zeros, zeros), inputs)
    return outputs.swapaxes(0, 1) @ weights["output"] + weights["output_bias"]


def character_model(weights, length):
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    return covey.learning.FunctionalModel(
        initial_weights=weights,
        predict_on_batch=predict_characters,
        loss=lambda logits, label: cross_entropy(logits, label).mean(-1),
        metrics={"accuracy": lambda logits, label: (logits.argmax(-1) == label).mean(-1)},
        input_spec=f"<x=int32[?,{length}],y=int32[?,{length}]>",
    )
