"""The program of `covey demo --sites`, which each site approves and runs."""

import numpy as np
import optax

import covey


def load(path: str) -> dict[str, covey.Dataset]:
    rows = np.loadtxt(path, np.int32, delimiter=",")
    parts = {"train": np.delete(rows, np.s_[::5], axis=0), "test": rows[::5]}
    examples = {name: {"x": np.float32(p[:, :64]) / 16, "y": p[:, 64]} for name, p in parts.items()}
    return {name: covey.Dataset.from_tensor_slices(own).batch(20) for name, own in examples.items()}


model = covey.learning.FunctionalModel(
    initial_weights={"w": np.zeros((64, 10), np.float32), "b": np.zeros(10, np.float32)},
    predict_on_batch=lambda weights, x, training: x @ weights["w"] + weights["b"],
    loss=optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": lambda logits, y: logits.argmax(-1) == y},
    input_spec="<x=float32[?,64],y=int32[?]>",
)
process = covey.learning.build_fed_avg(model, optax.sgd(0.5))
evaluate = covey.learning.build_federated_evaluation(model)
