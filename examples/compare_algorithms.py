"""Compares the algorithms on Fashion-MNIST under label skew, and plots their test accuracy.

A softmax classifier learns from 100 clients, 10 a round. Each holds 200 images of about two
labels. Every algorithm tries five learning rates on the same cohorts. Half of the test set
chooses the rate, and the other half scores it, on three new sequences of cohorts.
"""

import argparse

import fashion_mnist
import matplotlib.pyplot as plt
import numpy as np
import optax

import covey
from covey import learning

CLIENTS, COHORT, BATCH, SEEDS = 100, 10, 20, (1, 2, 3)
LOW, HIGH = (0.001, 0.003, 0.01, 0.03, 0.1), (0.03, 0.1, 0.3, 1.0, 3.0)
MIDDLE = (0.003, 0.01, 0.03, 0.1, 0.3)

MODEL = learning.FunctionalModel(
    initial_weights={"w": np.zeros((784, 10), np.float32), "b": np.zeros(10, np.float32)},
    predict_on_batch=lambda weights, x, training: x @ weights["w"] + weights["b"],
    loss=optax.softmax_cross_entropy_with_integer_labels,
    input_spec="<x=float32[?,784],y=int32[?]>",
)


def adaptive(server):
    """The rate to choose is the server's. The clients' is fixed."""
    return lambda rate: learning.build_fed_avg(MODEL, optax.sgd(0.03), server(rate))


def momentum(rate):
    """Momentum as an average of gradients, so that its rates compare with plain SGD's."""
    return optax.chain(optax.ema(0.9, debias=False), optax.scale(-rate))


ALGORITHMS = {
    "FedSGD": (HIGH, lambda rate: learning.build_fed_sgd(MODEL, optax.sgd(rate))),
    "FedAvg": (MIDDLE, lambda rate: learning.build_fed_avg(MODEL, optax.sgd(rate))),
    "FedProx": (MIDDLE, lambda rate: learning.build_fed_prox(MODEL, optax.sgd(rate), mu=0.1)),
    "Mime Lite": (MIDDLE, lambda rate: learning.build_mime_lite(MODEL, momentum(rate))),
    "SCAFFOLD": (LOW, lambda rate: learning.build_scaffold(MODEL, rate, num_clients=CLIENTS)),
    "FedAdagrad": (MIDDLE, adaptive(learning.fed_adagrad)),
    "FedAdam": (LOW, adaptive(learning.fed_adam)),
    "FedYogi": (LOW, adaptive(learning.fed_yogi)),
}


def accuracies(process, clients, held_out, checks, seed):
    """The accuracy on `held_out` after each of the rounds in `checks`."""
    cohorts = covey.program.ClientIdDataSource(clients.client_ids, seed=seed).iterator()
    state, found = process.initialize(), []
    for number in range(1, max(checks) + 1):
        state, _ = process.next(state, clients.datasets(cohorts.select(COHORT)))
        if number in checks:
            logits = MODEL.predict_on_batch(process.get_model_weights(state), held_out["x"], False)
            found.append(np.mean(logits.argmax(1) == held_out["y"]))
    return found


def main(rounds, out, tries):
    rows = {key: column[: 200 * CLIENTS] for key, column in fashion_mnist.load("train").items()}
    test = fashion_mnist.load("test")
    clients = covey.data.partition_shards(rows, CLIENTS, label="y")
    clients = clients.preprocess(lambda ds: ds.batch(BATCH))
    choosing, scoring = ({key: column[i::2].copy() for key, column in test.items()} for i in (0, 1))
    checks = np.unique(np.linspace(0, rounds, 26).round().astype(int))[1:]
    last = checks > 0.8 * rounds

    _, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    print("algorithm    rate  accuracy in the last fifth of the rounds (worst and best seed)")
    for name, (rates, build) in ALGORITHMS.items():
        middle_first = sorted(rates, key=lambda rate: abs(rates.index(rate) - 2))
        tried = {rate: build(rate) for rate in middle_first[:tries]}
        rate = max(
            tried, key=lambda r: np.mean(accuracies(tried[r], clients, choosing, checks[last], 0))
        )
        curves = np.array([accuracies(tried[rate], clients, scoring, checks, s) for s in SEEDS])
        ends = curves[:, last].mean(1)
        print(f"{name:<10} {rate:>6}  {ends.mean():.1%} ({ends.min():.1%} to {ends.max():.1%})")
        axes.plot(checks, 100 * curves.mean(0), label=f"{name}, rate {rate}")
    axes.set(xlabel="round", ylabel="test accuracy, % (mean of three seeds)", ylim=(50, 85))
    axes.set_title("Fashion-MNIST: 100 clients with about two labels each, 10 a round")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", ncols=2)
    plt.savefig(out, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--tries", type=int, default=5, choices=range(1, 6), help="rates to try")
    parser.add_argument("--out", default="compare_algorithms.png")
    main(**vars(parser.parse_args()))
