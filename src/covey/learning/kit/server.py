"""The server as an algorithm sees it."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from covey.core.errors import InputError
from covey.learning.optimizers import Optimizer, applied, optimizer_for_round
from covey.learning.trees import Array, Tree, Weights


@dataclass(frozen=True)
class Server:
    """The server in one round. It has the trainable `weights`, the `shared` value that goes to the
    clients with them, a `state` that it keeps to itself, and the `round`, counted from 0.

    The server's step is JAX code, whatever the model. It returns the next `Server`.
    """

    weights: Weights
    shared: Tree
    state: Tree
    round: Array
    _optimizer: Optimizer
    _optimizer_state: Tree
    _total_weight: Array | None

    @property
    def total_weight(self) -> Array:
        """The sum of the clients' weights: under uniform weighting, their number."""
        if self._total_weight is None:
            raise InputError(
                "With a private aggregator the server's step cannot read total_weight, since the "
                "exact figure would steer the model. Use the expected size of a cohort instead."
            )
        return self._total_weight

    def apply(self, change: Weights) -> Self:
        """Hands the negated `change` to the server's optimiser as its gradient. The default
        optimiser just adds the change to the weights."""
        optimizer = optimizer_for_round(self._optimizer, self.round)
        gradient = jax.tree.map(jnp.negative, change)
        step, state = optimizer.update(gradient, self._optimizer_state, self.weights)
        weights = applied(step, self.weights)
        return dataclasses.replace(self, weights=weights, _optimizer_state=state)

    def replace(self, *, weights: Weights = None, shared: Tree = None, state: Tree = None) -> Self:
        """This server with other values."""
        given = {"weights": weights, "shared": shared, "state": state}
        return dataclasses.replace(self, **{k: v for k, v in given.items() if v is not None})
