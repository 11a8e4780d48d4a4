"""What client-level differential privacy costs in accuracy. Needs the `privacy` extra.

python examples/privacy_tradeoff.py --out privacy_tradeoff.png

The noise and the cohorts come from the system's entropy, so the figures vary a little.
"""

import argparse

import numpy as np
import optax
from fashion_mnist import load
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from softmax import MODEL, accuracy

import covey
from covey import aggregators, privacy

CLIENTS, RATE, DELTA = 3000, 0.05, 1e-5
EPSILONS = (0.25, 0.5, 1, 2, 4, 8)
CLIPS = {"fixed clip of 0.3": 0.3, "clip adapts to the median": aggregators.Quantile(0.5)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--out", default="privacy_tradeoff.png")
    options = parser.parse_args()

    clients = covey.data.partition_iid(load("train"), CLIENTS).preprocess(lambda ds: ds.batch(20))
    test = load("test")

    def scores(aggregator, **budget):
        process = covey.learning.build_fed_avg(MODEL, optax.sgd(0.1), aggregator=aggregator)
        settings = {"rounds": options.rounds, "sampling_rate": RATE, "progress": False, **budget}
        runs = [covey.program.train(process, clients, **settings) for _ in range(options.repeats)]
        return [accuracy(run.weights, test) for run in runs], runs[0].privacy

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    plain = np.mean(scores(aggregators.mean())[0])
    print(f"no privacy: {plain:.1%}")
    axes.axhline(plain, color="k", linestyle="--", label="no clip, no noise")
    for label, clip_norm in CLIPS.items():
        spent, found = [], []
        for epsilon in EPSILONS:
            noise = privacy.noise_multiplier(
                epsilon=epsilon, delta=DELTA, sampling_rate=RATE, rounds=options.rounds
            )
            aggregator = aggregators.private_mean(
                noise_multiplier=noise, clip_norm=clip_norm, clients_per_round=CLIENTS * RATE
            )
            accuracies, guarantee = scores(aggregator, epsilon=epsilon, delta=DELTA)
            spent.append(guarantee.epsilon)  # what the run itself accounted for
            found.append(accuracies)
            print(f"{label}, epsilon {spent[-1]:.2f}, noise {noise:.2f}: {np.mean(found[-1]):.1%}")
        axes.plot(spent, np.mean(found, axis=1), "o-", label=label)
        axes.fill_between(spent, np.min(found, axis=1), np.max(found, axis=1), alpha=0.2)
    axes.set(xscale="log", xlabel=f"epsilon, at delta {DELTA:g}", ylabel="test accuracy")
    axes.set_xticks(EPSILONS, map(str, EPSILONS))
    axes.minorticks_off()
    axes.set_title(f"Fashion-MNIST after {options.rounds} rounds: mean and range of the repeats")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="lower right")
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
