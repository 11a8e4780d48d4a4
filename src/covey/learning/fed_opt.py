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

from covey.learning.optimizers import check_number
from covey.learning.trees import zeros


class Moments(NamedTuple):
    """Of the gradient, which is the negated change."""

    m: Any
    v: Any


def fed_adagrad(learning_rate: Any, *, b1: float = 0.0, tau: float = 1e-3) -> Any:
    """The server optimiser of FedAdagrad. `tau` bounds how far it adapts."""
    return _adaptive(learning_rate, b1, tau, lambda v, square: v + square)


def fed_yogi(learning_rate: Any, *, b1: float = 0.9, b2: float = 0.99, tau: float = 1e-3) -> Any:
    """The server optimiser of FedYogi. `tau` bounds how far it adapts."""
    b2 = check_number("b2", b2, below=1)
    return _adaptive(
        learning_rate, b1, tau, lambda v, square: v - (1 - b2) * square * jnp.sign(v - square)
    )


def fed_adam(learning_rate: Any, *, b1: float = 0.9, b2: float = 0.99, tau: float = 1e-3) -> Any:
    """The server optimiser of FedAdam. `tau` bounds how far it adapts."""
    b2 = check_number("b2", b2, below=1)
    return _adaptive(learning_rate, b1, tau, lambda v, square: b2 * v + (1 - b2) * square)


def _adaptive(rate: Any, b1: float, tau: float, next_v: Callable[[Any, Any], Any]) -> Any:
    rate = rate if callable(rate) else check_number("The learning rate", rate)
    b1, tau = check_number("b1", b1, below=1), check_number("tau", tau, positive=True)

    def init(weights: Any) -> Moments:
        return Moments(zeros(weights), jax.tree.map(lambda v: v + tau**2, zeros(weights)))

    def update(gradient: Any, old: Moments, weights: Any = None) -> tuple[Any, Moments]:
        m = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, old.m, gradient)
        v = jax.tree.map(lambda v, g: next_v(v, g * g), old.v, gradient)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + tau), m, v), Moments(m, v)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(rate)
    )
