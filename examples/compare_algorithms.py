"""Compares eight algorithms on Fashion-MNIST, where each client holds about two labels. One seed
and the loss on half of the test set choose each rate. Other seeds and the other half score it.
"""

import argparse

import optax
from fashion_mnist import load
from softmax import MODEL, plot, scores

import covey
from covey import learning

TRAIN, TEST = {key: column[:20_000] for key, column in load("train").items()}, load("test")
HALVES = [{key: column[i::2].copy() for key, column in TEST.items()} for i in (0, 1)]
ALGORITHMS = {
    "FedSGD": lambda rate: learning.build_fed_sgd(MODEL, optax.sgd(rate)),
    "FedAvg": lambda rate: learning.build_fed_avg(MODEL, optax.sgd(rate)),
    "FedProx": lambda rate: learning.build_fed_prox(MODEL, optax.sgd(rate), mu=0.1),
    "Mime Lite": lambda rate: learning.build_mime_lite(MODEL, optax.sgd(rate / 10, 0.9)),
    "SCAFFOLD": lambda rate: learning.build_scaffold(MODEL, rate, num_clients=100),
    "FedAdagrad": lambda r: learning.build_fed_avg(MODEL, optax.sgd(0.03), learning.fed_adagrad(r)),
    "FedAdam": lambda r: learning.build_fed_avg(MODEL, optax.sgd(0.03), learning.fed_adam(r)),
    "FedYogi": lambda r: learning.build_fed_avg(MODEL, optax.sgd(0.03), learning.fed_yogi(r)),
}


def trial(seed, algorithm, rate):
    clients = covey.data.partition_shards(TRAIN, 100, label="y", seed=seed)
    return {
        "process": ALGORITHMS[algorithm](rate),
        "data": clients.preprocess(lambda rows: rows.batch(20)),
        "evaluate": lambda weights: scores(weights, HALVES[seed > 0]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--rates", type=float, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--out", default="compare_algorithms.png")
    flags = parser.parse_args()
    rates = flags.rates or [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]
    common = {"rounds": flags.rounds, "clients_per_round": 10, "evaluate_every": 4}
    grid = {"algorithm": list(ALGORITHMS), "rate": rates}
    tried = covey.program.sweep(trial, grid, seeds=[0], **common)
    best = tried.best("rate", metric="eval/loss", last=5)
    winners = [{name: row[name] for name in grid} for row in best.table().rows]
    scored = covey.program.sweep(trial, winners, seeds=flags.seeds, **common)
    print(scored.table(last=5, target=0.75))
    plot(scored, "Fashion-MNIST: 100 clients with about two labels each", (0.5, 0.85), flags.out)
