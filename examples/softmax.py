"""A linear classifier of Fashion-MNIST, for the examples that compare methods."""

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


def scores(weights, rows):
    logits = rows["x"] @ weights["w"] + weights["b"]
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), rows["y"]]
    return {"accuracy": accuracy(weights, rows), "loss": losses.mean()}


def plot(runs, title, limits, path):
    """Draws the mean accuracy of each group in a sweep."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 4.5), layout="constrained").subplots()
    for label, (rounds, values) in runs.curves().items():
        axes.plot(rounds[0], values.mean(axis=0), label=label)
    axes.set(title=title, xlabel="round", ylabel="test accuracy, mean over seeds", ylim=limits)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", ncols=2)
    axes.figure.savefig(path, dpi=110)
