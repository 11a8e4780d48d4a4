"""One client in five attacks. Which aggregators survive which attacks, on Fashion-MNIST?"""

import argparse

import optax
from fashion_mnist import load
from softmax import MODEL, accuracy

import covey
from covey import aggregators
from covey.program import attacks

TRAIN, TEST = load("train"), load("test")
ATTACKS = {
    "none": None,
    "wrong labels": attacks.flip_labels(0.2, 10),
    "times -10": attacks.scale_update(0.2, -10),
    "noise": attacks.add_noise(0.2, 1.0),
    "a little": attacks.little_is_enough(0.2, z=1.5),
}
AGGREGATORS = {
    "mean": aggregators.mean(),
    "median": aggregators.median(),
    "trimmed mean": aggregators.trimmed_mean(0.3),
    "geometric median": aggregators.geometric_median(),
    "Multi-Krum": aggregators.krum(15, keep=35),
}


def trial(seed, attack, aggregator):
    return {
        "process": covey.learning.build_fed_avg(MODEL, optax.sgd(0.1), aggregator=aggregator),
        "data": covey.data.partition_iid(TRAIN, 1000, seed=seed).preprocess(lambda d: d.batch(20)),
        "attack": attack,
        "evaluate": lambda weights: {"accuracy": accuracy(weights, TEST)},
    }


def main(rounds, seeds, out, grid):
    options = {"rounds": rounds, "clients_per_round": 50, "evaluate_every": 10}
    runs = covey.program.sweep(trial, grid, seeds=seeds, **options)
    covey.program.report(runs, out)
    return runs.table()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", default="attacks.html")
    print(main(**vars(parser.parse_args()), grid={"attack": ATTACKS, "aggregator": AGGREGATORS}))
