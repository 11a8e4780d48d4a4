"""FedBuff (Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", 2022).

Clients start when they are free, and the server takes a step whenever enough updates have come.
A round is one such step. A client that started s rounds ago trains from the weights of that time:

    client:  y = x(t - s), then local steps;  send (y - x(t - s)) / sqrt(1 + s)
    server:  x(t + 1) = x(t) + the mean of what was sent
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp

from covey import InputError
from covey.aggregators import Aggregator
from covey.learning.kit import (
    Amount,
    Client,
    ClientResult,
    LearningProcess,
    Model,
    Optimizer,
    Server,
    Weighting,
    Weights,
    build_algorithm,
)


def build_fed_buff(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    max_staleness: int = 20,
    discount: Callable[[Any], Any] | None = None,
    epochs: Amount | None = None,
    steps: Amount | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: Weighting = "uniform",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedBuff, for `program.train(..., devices=..., concurrency=...)`, or for a loop of your
    own that calls `process.next(state, cohort, staleness=[...])`.

    The state holds the weights of the last `max_staleness` rounds, and an update from before those
    is rejected. `discount(staleness)` scales an update, by default by `1 / sqrt(1 + staleness)`.
    Buffers, such as BatchNorm's, are never stale. The other options are FedAvg's.
    """
    if not isinstance(max_staleness, Integral) or (most := int(max_staleness)) < 1:
        raise InputError(f"max_staleness is a number of rounds from 1 up, not {max_staleness!r}.")

    def history(weights: Weights) -> dict[str, Any]:
        """Past weights, the newest first, and the last round in which each was the server's."""
        past = jax.tree.map(lambda w: jnp.broadcast_to(w, (most, *w.shape)), weights)
        return {"weights": past, "until": jnp.full(most, -1, jnp.int32)}

    def client_step(client: Client) -> ClientResult:
        staleness, past = client.given["staleness"], client.shared
        back = (past["until"] >= client.round - staleness).sum()
        start = jax.tree.map(
            lambda now, then: jnp.where(back > 0, then[back - 1], now),
            client.weights,
            past["weights"],
        )
        result = client.train(start)
        scale = discount(staleness) if discount else (1.0 + staleness) ** -0.5
        scale = jnp.where((staleness >= 0) & (staleness <= most), scale, jnp.nan)
        return result.send(jax.tree.map(lambda d: (d * scale).astype(d.dtype), result.change))

    def server_step(server: Server, update: Weights) -> Server:
        now = {"weights": server.weights, "until": server.round}
        past = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs[:-1]]), now, server.shared)
        return server.apply(update).replace(shared=past)

    return build_algorithm(
        "fed_buff",
        model,
        client_step,
        server_step,
        shared=history,
        given={"staleness": 0},
        settings={"max_staleness": most},
        client_optimizer=client_optimizer,
        server_optimizer=server_optimizer,
        epochs=epochs,
        steps=steps,
        shuffle=shuffle,
        seed=seed,
        aggregator=aggregator,
        weighting=weighting,
        client_results=client_results,
    )
