"""What the aggregators' tests share."""

import numpy as np

from covey import aggregators as agg

_PRIVATE = {"noise_multiplier": 0.01, "clients_per_round": 4, "seed": 0}

# With settings so mild that each comes close to the mean of equal values.
AVERAGING = {
    "mean": agg.mean(),
    "clipped": agg.clipped(agg.mean(), max_norm=50.0),
    "adaptive": agg.clipped(agg.mean(), agg.Quantile(0.8, initial=50.0)),
    "zeroed": agg.zeroed(agg.mean(), agg.Quantile(0.98, initial=25.0, multiplier=2.0)),
    "median": agg.median(),
    "trimmed": agg.trimmed_mean(0.1),
    "krum": agg.krum(1),
    "sample": agg.sample(2),
    "quantized": agg.quantized_mean(),
    "top_k": agg.top_k_mean(1.0),
    "secure": agg.secure_mean(4.0),
}
PRIVATE = {
    "private": agg.private_mean(clip_norm=8.0, **_PRIVATE),
    "private_adaptive": agg.private_mean(clip_norm=agg.Quantile(0.5, initial=8.0), **_PRIVATE),
    "tree": agg.private_tree_mean(clip_norm=8.0, **_PRIVATE),
}
ALL = {**AVERAGING, **PRIVATE, "sum": agg.sum(), "secure_sum": agg.secure_sum(4.0)}


class Rounds:
    """Calls an aggregator on the rows of a matrix, round after round."""

    def __init__(self, aggregator, size, dtype="float32"):
        self.process = aggregator.create(f"{dtype}[{size}]")
        self.state = self.process.initialize()

    def __call__(self, rows, weights=None):
        weights = np.ones(len(rows)) if weights is None else weights
        self.state, result, self.measured = self.process.next(self.state, list(rows), list(weights))
        return result


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
