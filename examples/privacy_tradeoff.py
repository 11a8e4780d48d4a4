"""What client-level differential privacy costs in accuracy. Needs the `privacy` extra.

python examples/privacy_tradeoff.py --out privacy_tradeoff.png

The noise and the cohorts come from the system's entropy, so the figures vary a little.
"""

import argparse
from functools import partial

import numpy as np
import optax
from fashion_mnist import load
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from softmax import MODEL, accuracy

import covey
from covey import aggregators, privacy

CLIENTS, PERIOD, DELTA = 3000, 20, 1e-5  # a client takes part in one round of 20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.25, 0.5, 1, 2, 4, 8])
    parser.add_argument("--out", default="privacy_tradeoff.png")
    options = parser.parse_args()

    clients = covey.data.partition_iid(load("train"), CLIENTS).preprocess(lambda ds: ds.batch(20))
    test, rounds, ids = load("test"), options.rounds, list(clients.client_ids)
    turns = privacy.HandPicked(-(-rounds // PERIOD), separation=PERIOD)
    in_turn = turns, {"cohorts": lambda number: ids[number % PERIOD :: PERIOD]}
    sampled = privacy.Poisson(1 / PERIOD), {"sampling_rate": 1 / PERIOD}
    plain = partial(aggregators.private_mean, clip_norm=0.3)
    adaptive = partial(aggregators.private_mean, clip_norm=aggregators.Quantile(0.5))
    tree = partial(aggregators.private_tree_mean, clip_norm=0.3)
    buffered = partial(
        aggregators.private_buffered_mean, clip_norm=0.3, rounds=rounds, participation=turns
    )
    methods = {
        "secret samples, independent noise": (plain, privacy.Gaussian, *sampled),
        "the same, with a clip that adapts": (adaptive, privacy.Gaussian, *sampled),
        "public turns, buffered noise": (buffered, privacy.Buffered, *in_turn),
        "public turns, tree noise": (tree, privacy.Tree, *in_turn),
        "public turns, independent noise": (plain, privacy.Gaussian, *in_turn),
    }

    def scores(aggregator, **settings):
        process = covey.learning.build_fed_avg(MODEL, optax.sgd(0.1), aggregator=aggregator)
        train = partial(covey.program.train, process, clients, rounds=rounds, progress=False)
        runs = [train(**settings) for _ in range(options.repeats)]
        return [accuracy(run.weights, test) for run in runs], runs[0].privacy

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    exact = np.mean(scores(aggregators.mean(), **sampled[1])[0])
    print(f"no privacy: {exact:.1%}")
    axes.axhline(exact, color="k", linestyle="--", label="no clip, no noise")
    for label, (build, mechanism, sampling, cohorts) in methods.items():
        spent, found = [], []
        for epsilon in options.epsilons:
            budget = {"epsilon": epsilon, "delta": DELTA}
            noise = privacy.noise_for(sampling, rounds=rounds, mechanism=mechanism, **budget)
            aggregator = build(noise_multiplier=noise, clients_per_round=CLIENTS / PERIOD)
            accuracies, guarantee = scores(aggregator, **cohorts, **budget)
            spent.append(guarantee.epsilon)  # what the run itself accounted for
            found.append(accuracies)
            print(f"{label}, epsilon {spent[-1]:.2f}, noise {noise:.2f}: {np.mean(found[-1]):.1%}")
        axes.plot(spent, np.mean(found, axis=1), "o-", label=label)
        axes.fill_between(spent, np.min(found, axis=1), np.max(found, axis=1), alpha=0.2)
    axes.set(xscale="log", xlabel=f"epsilon, at delta {DELTA:g}", ylabel="test accuracy")
    axes.set_xticks(options.epsilons, [f"{epsilon:g}" for epsilon in options.epsilons])
    axes.minorticks_off()
    axes.set_title(f"Fashion-MNIST after {rounds} rounds: mean and range of the repeats")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="lower right")
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
