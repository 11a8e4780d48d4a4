"""One client in five sends its update reversed and ten times as large. Which aggregators survive?

python examples/robust_median.py --out robust_median.png
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from fashion_mnist import load
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from softmax import MODEL, accuracy

import covey
from covey import aggregators


def attacked(inner):
    """An aggregator that corrupts every fifth client's value before `inner` sees it."""

    def corrupt(value, index):
        return jax.tree.map(lambda x: jnp.where(index % 5 == 0, -10 * x, x), value)

    def update(state, value, weight):
        sent = covey.federated_map(corrupt, (value, covey.federated_index()))
        return inner.update(state, sent, weight)

    return aggregators.Aggregator(inner.init, update, f"attacked({inner})")


RUNS = {
    "mean, no attack": (aggregators.mean(), "k--"),
    "median": (attacked(aggregators.median()), "C0"),
    "trimmed mean, 20% off each end": (attacked(aggregators.trimmed_mean(0.2)), "C2"),
    "Multi-Krum, keeping 40": (attacked(aggregators.krum(10, keep=40)), "C1"),
    "mean": (attacked(aggregators.mean()), "C3"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--out", default="robust_median.png")
    options = parser.parse_args()

    clients = covey.data.partition_iid(load("train"), 1000).preprocess(lambda ds: ds.batch(20))
    test = load("test")
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, (aggregator, style) in RUNS.items():
        run = covey.program.train(
            covey.learning.build_fed_avg(MODEL, optax.sgd(0.1), aggregator=aggregator),
            clients,
            rounds=options.rounds,
            clients_per_round=50,
            evaluate=lambda weights: {"accuracy": accuracy(weights, test)},
            progress=False,
        )
        scores = [metrics["eval"]["accuracy"] for metrics in run.history]
        print(f"{label}: {scores[-1]:.1%}")
        axes.plot(range(1, len(scores) + 1), scores, style, label=f"{label}: {scores[-1]:.1%}")
    axes.set(xlabel="round", ylabel="test accuracy", ylim=(0, 0.9))
    axes.set_title("Fashion-MNIST when 10 of each round's 50 clients are corrupt")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="center right")
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
