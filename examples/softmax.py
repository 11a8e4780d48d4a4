"""A linear classifier of Fashion-MNIST, for the examples that compare ways to aggregate."""

import numpy as np
import optax

import covey

MODEL = covey.learning.FunctionalModel(
    initial_weights={"w": np.zeros((784, 10), np.float32), "b": np.zeros(10, np.float32)},
    predict_on_batch=lambda weights, x, training: x @ weights["w"] + weights["b"],
    loss=optax.softmax_cross_entropy_with_integer_labels,
    input_spec="<x=float32[?,784],y=int32[?]>",
)


def accuracy(weights, rows):
    return float(np.mean((rows["x"] @ weights["w"] + weights["b"]).argmax(axis=1) == rows["y"]))
