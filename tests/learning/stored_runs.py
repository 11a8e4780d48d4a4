"""Runs of every algorithm, as the first release stored them in `runs_v1.zip`.

That file is what `python stored_runs.py runs_v1.zip` writes under the commit 6694f03: for each run
its folder after two rounds, and the weights after four.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from learning.regression import CLIENTS, COHORTS, SPEC, START, linear

import covey
from covey import aggregators, learning


def dropping():
    """A model that draws random numbers, so that a resumed run must draw the same."""

    def predict(weights, x, training, key):
        kept = jax.random.bernoulli(key, 0.8, x.shape) if training else 1
        return (x * kept) @ weights["w"] + weights["b"]

    plain = linear()
    return learning.FunctionalModel(
        initial_weights=plain.initial_weights,
        predict_on_batch=predict,
        loss=plain.loss,
        input_spec=SPEC,
    )


def in_torch(build, **options):
    import torch

    module = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1), torch.nn.Tanh())
    weights = {"weight": torch.tensor(START[None, :3]), "bias": torch.tensor(START[3:])}
    module[1].load_state_dict(weights)
    model = learning.from_torch(module, loss=lambda o, y: (o[:, 0] - y) ** 2, input_spec=SPEC)
    return build(model, lambda p: torch.optim.Adam(p, lr=0.1), shuffle=True, **options)


def tree_noise():
    return aggregators.private_tree_mean(
        noise_multiplier=0.1, clip_norm=1.0, clients_per_round=3, seed=1
    )


STEP = optax.sgd(0.1, momentum=0.5)
PROCESSES = {
    "fed_avg": lambda: learning.build_fed_avg(dropping(), STEP, optax.adam(0.1), shuffle=True),
    "fed_sgd": lambda: learning.build_fed_sgd(dropping(), STEP),
    "fed_prox": lambda: learning.build_fed_prox(linear(), STEP, mu=1, steps=3),
    "mime_lite": lambda: learning.build_mime_lite(dropping(), STEP),
    "scaffold": lambda: learning.build_scaffold(linear(), 0.1, num_clients=4),
    "fed_per": lambda: learning.build_fed_per(linear(), STEP, local="b"),
    "kmeans": lambda: learning.build_fed_kmeans(np.eye(3), input_spec=SPEC, running_mean=True),
    "private": lambda: learning.build_fed_avg(linear(), STEP, aggregator=tree_noise()),
    "torch_fed_avg": lambda: in_torch(learning.build_fed_avg, aggregator=tree_noise()),
    "torch_fed_per": lambda: in_torch(learning.build_fed_per, local="*.bias"),
}


def train(name, rounds, directory):
    options = {"clients_per_round": 3, "seed": 5, "directory": directory, "progress": False}
    if name in ("private", "torch_fed_avg"):  # the tree's bound needs cohorts that are not drawn
        options |= {"clients_per_round": None, "cohorts": COHORTS}
    run = covey.program.train(PROCESSES[name](), CLIENTS, rounds=rounds, **options)
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(run.weights)]).tolist()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in PROCESSES:
            train(name, 2, Path(folder, name))
        later = {name: train(name, 4, None) for name in PROCESSES}
        Path(folder, "weights.json").write_text(json.dumps(later))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", folder)
