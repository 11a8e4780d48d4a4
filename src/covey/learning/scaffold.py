"""SCAFFOLD: Algorithm 1, with option II, of Karimireddy et al., "SCAFFOLD: Stochastic Controlled
Averaging for Federated Learning" (2020).

Client i keeps a control variate c_i, an estimate of its gradient, and the server keeps c, their
mean over all N clients. The difference corrects the client's drift. For a cohort S:

    client:  y = x, then K times y = y - rate (g(y) - c_i + c)
             c_i' = c_i - c + (x - y) / (K rate);  send y - x and c_i' - c_i
    server:  x = x + mean(y - x);  c = c + |S| / N mean(c_i' - c_i)
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey.aggregators import Aggregator, mean
from covey.core.checks import check_integer
from covey.core.errors import InputError
from covey.learning.local_work import LocalWork
from covey.learning.model import ClientResult, Model, Received
from covey.learning.optimizers import adding, check_number, or_plain_step
from covey.learning.process import LearningProcess
from covey.learning.rounds import Algorithm, build_process
from covey.learning.server import Aggregate, Server, Variables, descending
from covey.learning.settings import describing, require_jax_model
from covey.learning.trees import zeros


def build_scaffold(
    model: Model,
    client_learning_rate: Any,
    server_optimizer: Any = None,
    *,
    num_clients: int,
    epochs: int | None = None,
    steps: int | None = None,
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
    jax_model = require_jax_model(model, "SCAFFOLD")
    population = check_integer("The number of clients", num_clients, least=1)
    work, server_optimizer = (
        LocalWork(epochs, steps, shuffle, seed),
        or_plain_step(server_optimizer),
    )
    descent = descending(server_optimizer)
    if isinstance(aggregator, Aggregator) and aggregator.name != mean().name:
        raise InputError(
            f"SCAFFOLD cannot use {aggregator}: the server's control variate must stay the exact "
            "mean of the clients', and any error in it would bias every later round. Use the "
            "mean, or an algorithm without control variates, such as FedAvg or FedProx."
        )

    def rate_in(round_number: Any) -> Any:
        rate = client_learning_rate
        rate = rate(round_number) if callable(rate) else rate
        return check_number("SCAFFOLD's client_learning_rate", rate, positive=True)

    def train_with_control(received: Received, data: Any, c_i: Any) -> ClientResult:
        c, rate = received.shared, rate_in(received.round)
        correction = jax.tree.map(jnp.subtract, c, c_i)
        result = jax_model.train(
            received, data, adding(lambda _: correction, optax.sgd(rate)), work
        )
        k = work.batches(received.round, data)[0].size
        control = jax.tree.map(lambda c, dy: -c - dy.astype(c.dtype) / (k * rate), c, result.update)
        update = {"change": result.update, "control": control}
        return result._replace(update=update, kept=jax.tree.map(jnp.add, c_i, control))

    def step(old: Variables, means: Aggregate) -> Variables:
        share = means.weight / population
        c = jax.tree.map(lambda c, dc: c + share * dc, old.shared, means.update["control"])
        return descent.step(old, means._replace(update=means.update["change"]))._replace(shared=c)

    algorithm = Algorithm(
        "scaffold",
        model,
        client=train_with_control,
        server=Server(lambda x: descent.init(x)._replace(shared=zeros(x)), step),
        describe=describing(
            model, lambda r: optax.sgd(rate_in(r)), server_optimizer, work, num_clients=population
        ),
        client_state=jax.tree.map(_no_control, model.split(model.initial_weights).trainable),
    )
    process = build_process(algorithm, aggregator, "uniform", client_results)
    return dataclasses.replace(process, num_clients=population)


def _no_control(weight: Any) -> np.ndarray:
    return np.zeros(weight.shape, jnp.promote_types(weight.dtype, np.float32))
