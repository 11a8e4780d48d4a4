"""Ways to combine the clients' values. They share one protocol, and compose by wrapping."""

from covey.aggregators.base import Aggregator
from covey.aggregators.clipping import clipped, zeroed
from covey.aggregators.krum import krum
from covey.aggregators.linear import mean, sum
from covey.aggregators.private import private_mean, private_tree_mean
from covey.aggregators.quantile import Quantile
from covey.aggregators.quantization import quantized_mean
from covey.aggregators.reservoir import sample
from covey.aggregators.secure import secure_mean, secure_sum
from covey.aggregators.sparsification import top_k_mean
from covey.aggregators.trimming import median, trimmed_mean

__all__ = [
    "Aggregator",
    "Quantile",
    "clipped",
    "krum",
    "mean",
    "median",
    "private_mean",
    "private_tree_mean",
    "quantized_mean",
    "sample",
    "secure_mean",
    "secure_sum",
    "sum",
    "top_k_mean",
    "trimmed_mean",
    "zeroed",
]
