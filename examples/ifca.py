"""IFCA (Ghosh et al., 2020): each client trains the one of several models that fits it best."""

import jax.numpy as jnp
from jax import lax
from jax.tree import map as each

from covey.learning import kit


def client_step(client):
    best = jnp.argmin(jnp.array([client.loss(weights) for weights in client.shared]))
    result = client.train(each(lambda *options: lax.select_n(best, *options), *client.shared))
    chosen = [jnp.float32(best == j) for j in range(len(client.shared))]
    changes = [each(lambda d, one=one: d * one, result.change) for one in chosen]
    return result.send((changes, chosen), keep=best)


def server_step(server, means):
    def moved(weights, change, share):  # by its members' mean change, if it has any
        return each(lambda w, d: w + d / jnp.where(share > 0, share, 1), weights, change)

    return server.replace(shared=list(map(moved, server.shared, *means)))


def build(model, client_optimizer, *, starts, **options):  # starts: a list of trainable weights
    options |= {"client_optimizer": client_optimizer, "weighting": "uniform"}
    options |= {"shared": lambda _: starts, "client_state": lambda _: 0}
    options |= {"client_weights": lambda weights, shared, best: shared[best]}
    return kit.build_algorithm("ifca", model, client_step, server_step, **options)
