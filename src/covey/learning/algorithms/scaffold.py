"""SCAFFOLD: Algorithm 1, with option II, of Karimireddy et al., "SCAFFOLD: Stochastic Controlled
Averaging for Federated Learning" (2020).

Client i keeps a control variate c_i, an estimate of its gradient, and the server keeps c, their
mean over all N clients. The difference corrects the client's drift. For a cohort S:

    client:  y = x, then K times y = y - rate (g(y) - c_i + c)
             c_i' = c_i - c + (x - y) / (K rate);  send y - x and c_i' - c_i
    server:  x = x + mean(y - x);  c = c + |S| / N mean(c_i' - c_i)
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from covey import InputError, InputTypeError
from covey.aggregators import Aggregator, mean
from covey.learning.kit import (
    Amount,
    Client,
    ClientResult,
    LearningProcess,
    Model,
    Optimizer,
    Server,
    Weights,
    build_algorithm,
)


def build_scaffold(
    model: Model,
    client_learning_rate: float | Callable[..., Any],
    server_optimizer: Optimizer | None = None,
    *,
    num_clients: int,
    epochs: Amount | None = None,
    steps: Amount | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    client_results: bool = False,
) -> LearningProcess:
    """Builds SCAFFOLD for a population of `num_clients`, who all weigh the same.

    Clients take plain SGD steps, at a rate that is a number or a function of the round. A client's
    update is `{"change": ..., "control": ...}`. The other options are FedAvg's, but the only
    aggregator that serves is the mean.
    """
    if isinstance(aggregator, Aggregator) and aggregator.name != mean().name:
        raise InputError(
            f"SCAFFOLD cannot use {aggregator}: the server's control variate must stay the exact "
            "mean of the clients', and any error in it would bias every later round. Use the "
            "mean, or an algorithm without control variates, such as FedAvg or FedProx."
        )
    rate = client_learning_rate
    if not callable(rate) and not hasattr(rate, "__float__"):
        raise InputTypeError(f"SCAFFOLD's client_learning_rate must be a number, not {rate!r}.")
    if not callable(rate) and not 0 < rate < math.inf:
        raise InputError(f"SCAFFOLD's client_learning_rate must be above 0 and finite, not {rate}.")
    rate_in = rate if callable(rate) else lambda _: float(rate)

    def client_step(client: Client) -> ClientResult:
        c, c_i = client.shared, client.state
        result = client.train(offset=jax.tree.map(operator.sub, c, c_i))
        length = result.steps.astype("float32") * rate_in(client.round)
        move = jax.tree.map(lambda c, dy: -c - dy.astype(c.dtype) / length, c, result.change)
        update = {"change": result.change, "control": move}
        return result.send(update, keep=jax.tree.map(operator.add, c_i, move))

    def server_step(server: Server, means: dict[str, Weights]) -> Server:
        share = server.total_weight / num_clients
        c = jax.tree.map(lambda c, dc: c + share * dc, server.shared, means["control"])
        return server.apply(means["change"]).replace(shared=c)

    return build_algorithm(
        "scaffold",
        model,
        client_step,
        server_step,
        shared=_zeros,
        client_state=_zeros,
        num_clients=num_clients,
        client_optimizer=lambda round_number: optax.sgd(rate_in(round_number)),
        server_optimizer=server_optimizer,
        epochs=epochs,
        steps=steps,
        shuffle=shuffle,
        seed=seed,
        aggregator=aggregator,
        weighting="uniform",
        client_results=client_results,
    )


def _zeros(weights: Weights) -> Weights:
    return jax.tree.map(
        lambda w: jnp.zeros(w.shape, jnp.promote_types(w.dtype, "float32")), weights
    )
