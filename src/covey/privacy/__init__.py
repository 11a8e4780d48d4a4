"""What private aggregation and training cost, by `dp-accounting` (the `privacy` extra)."""

from covey.core.entropy import secret_bytes
from covey.privacy.flow import marked
from covey.privacy.gaussian import epsilon, noise_multiplier
from covey.privacy.guarantees import FixedSize, Guarantee, HandPicked, Poisson, noise_for, spent
from covey.privacy.mechanisms import Buffered, Gaussian, Tree
from covey.privacy.noise import fresh_normal, keyed_normal

__all__ = [
    "Buffered",
    "FixedSize",
    "Gaussian",
    "Guarantee",
    "HandPicked",
    "Poisson",
    "Tree",
    "epsilon",
    "fresh_normal",
    "keyed_normal",
    "marked",
    "noise_for",
    "noise_multiplier",
    "secret_bytes",
    "spent",
]
