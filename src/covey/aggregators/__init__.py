"""Ways to combine the clients' values. They share one protocol, and compose by wrapping."""

from covey.aggregators.base import Aggregator
from covey.aggregators.linear import mean

__all__ = ["Aggregator", "mean"]
