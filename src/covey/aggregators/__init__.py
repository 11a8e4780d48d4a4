"""Ways to combine the clients' values. They share one protocol, and compose by wrapping."""

from covey.aggregators.base import Aggregator
from covey.aggregators.clipping import Quantile, clipped, zeroed
from covey.aggregators.compression import quantized_mean, top_k_mean
from covey.aggregators.linear import mean, sum
from covey.aggregators.private import private_buffered_mean, private_mean, private_tree_mean
from covey.aggregators.reservoir import sample
from covey.aggregators.robust import gathering, geometric_median, krum, median, trimmed_mean
from covey.aggregators.secure import secure_mean, secure_sum
from covey.aggregators.vectors import Vectors

__all__ = [
    "Aggregator",
    "Quantile",
    "Vectors",
    "clipped",
    "gathering",
    "geometric_median",
    "krum",
    "mean",
    "median",
    "private_buffered_mean",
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
