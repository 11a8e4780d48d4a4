"""FedAdagrad, FedYogi and FedAdam: Algorithm 2 of Reddi et al., "Adaptive Federated Optimization"
(2021), as Optax optimisers for the server of `build_fed_avg`.

With the clients' mean change d:

    m = b1 m + (1 - b1) d
    v = v + d²                              FedAdagrad
    v = v - (1 - b2) d² sign(v - d²)        FedYogi
    v = b2 v + (1 - b2) d²                  FedAdam
    x = x + rate m / (sqrt(v) + tau)

Unlike Optax's own versions they start from v = tau², and correct no bias.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from covey.core.checks import check_number
from covey.learning.optimizers import Optax
from covey.learning.trees import Array, Weights, zeros

Rate = float | Array | Callable[..., Any]  # or an Optax schedule


class Moments(NamedTuple):
    """Of the gradient, which is the negated change."""

    m: Weights
    v: Weights


def fed_adagrad(learning_rate: Rate, *, b1: float = 0.0, tau: float = 1e-3) -> Optax:
    """The server optimiser of FedAdagrad. `tau` bounds how far it adapts."""
    return _adaptive(learning_rate, b1, tau, lambda v, square: v + square)


def fed_yogi(learning_rate: Rate, *, b1: float = 0.9, b2: float = 0.99, tau: float = 1e-3) -> Optax:
    """The server optimiser of FedYogi. `tau` bounds how far it adapts."""
    b2 = _checked("b2", b2, "[0, 1)")
    return _adaptive(
        learning_rate, b1, tau, lambda v, square: v - (1 - b2) * square * jnp.sign(v - square)
    )


def fed_adam(learning_rate: Rate, *, b1: float = 0.9, b2: float = 0.99, tau: float = 1e-3) -> Optax:
    """The server optimiser of FedAdam. `tau` bounds how far it adapts."""
    b2 = _checked("b2", b2, "[0, 1)")
    return _adaptive(learning_rate, b1, tau, lambda v, square: b2 * v + (1 - b2) * square)


def _checked(name: str, value: Any, interval: str) -> Any:
    """A setting that is computed from the round has no value yet."""
    return value if isinstance(value, jax.core.Tracer) else check_number(name, value, interval)


def _adaptive(rate: Rate, b1: float, tau: float, next_v: Callable[[Any, Any], Any]) -> Optax:
    rate = rate if callable(rate) else _checked("The learning rate", rate, "[0, inf)")
    b1, tau = _checked("b1", b1, "[0, 1)"), _checked("tau", tau, "(0, inf)")

    def init(weights: Weights) -> Moments:
        return Moments(zeros(weights), jax.tree.map(lambda v: v + tau**2, zeros(weights)))

    def update(gradient: Weights, old: Moments, weights: Weights = None) -> tuple[Any, Moments]:
        m = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, old.m, gradient)
        v = jax.tree.map(lambda v, g: next_v(v, g * g), old.v, gradient)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + tau), m, v), Moments(m, v)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(rate)
    )
