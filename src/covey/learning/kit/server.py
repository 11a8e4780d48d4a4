"""The server as an algorithm sees it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from covey.core.errors import InputError, InputTypeError
from covey.learning.optimizers import Optimizer, applied, optimizer_for_round
from covey.learning.trees import Array, Tree, Weights, arrays


@dataclass(frozen=True)
class Server:
    """The server in one round. It has the trainable `weights`, the `shared` value that goes to the
    clients with them, a `state` that it keeps to itself, and the `round`, counted from 0.

    The server's step returns the next `Server`. It is JAX code, or with a PyTorch model or one from
    `from_functions`, any Python on NumPy arrays.
    """

    weights: Weights
    shared: Tree
    state: Tree
    round: Array
    _optimizer: Optimizer
    _optimizer_state: Tree
    _total_weight: Array | None
    _buffers: Tree = ()
    _lend: Callable[..., Any] | None = None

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
        gradient = jax.tree.map(jnp.negative, arrays(change))
        step, state = optimizer.update(gradient, self._optimizer_state, self.weights)
        weights = applied(step, self.weights)
        return dataclasses.replace(self, weights=weights, _optimizer_state=state)

    def train_with(self, function: Callable[[Any], object]) -> Self:
        """Lends a PyTorch module with these weights to `function(module)`, which trains it."""
        if self._lend is None:
            raise InputTypeError(
                "server.train_with needs a model from from_torch, without `local` layers."
            )
        weights, buffers, _ = self._lend(self.weights, self._buffers, function)
        return dataclasses.replace(self, weights=weights, _buffers=buffers)

    def replace(self, *, weights: Weights = None, shared: Tree = None, state: Tree = None) -> Self:
        """This server with other values."""
        given = {"weights": weights, "shared": shared, "state": state}
        return dataclasses.replace(
            self, **{k: arrays(v) for k, v in given.items() if v is not None}
        )
