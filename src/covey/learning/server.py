"""The server's side of a learning algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from covey.learning.optimizers import lasting


class Variables(NamedTuple):
    """What a server's step changes. `optimizer` stays at the server, and `shared` goes to the
    clients with the weights."""

    trainable: Any
    optimizer: Any = ()
    shared: Any = ()


class Aggregate(NamedTuple):
    """What the server has to go on. `weight` is the clients' total; a private round has none,
    since the exact figure must not steer the model."""

    update: Any
    weight: Any
    round: Any


@dataclass(frozen=True)
class Server:
    """JAX code: `init(trainable)` gives `Variables`, and `step(variables, aggregate)` the next."""

    init: Callable[[Any], Variables]
    step: Callable[[Variables, Aggregate], Variables]


def descending(optimizer: Any) -> Server:
    """A server that hands the negated update to an Optax optimiser as its gradient."""

    def init(trainable: Any) -> Variables:
        return Variables(trainable, lasting(optimizer).init(trainable))

    def step(old: Variables, aggregate: Aggregate) -> Variables:
        gradient = jax.tree.map(jnp.negative, aggregate.update)
        chosen = lasting(optimizer, aggregate.round)
        change, state = chosen.update(gradient, old.optimizer, old.trainable)
        return Variables(optax.apply_updates(old.trainable, change), state, old.shared)

    return Server(init, step)
