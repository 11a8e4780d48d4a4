"""Mime Lite (Karimireddy et al., "Mime: Mimicking Centralized Stochastic Algorithms in Federated
Learning", 2021).

A base optimiser is a step U(g, s) and an update V(g, s) of its state s, such as momentum. Clients
step with the server's s and leave it alone. Only the server updates it, from their gradients at x:

    client:  y = x, then for each batch y = y + U(g(y), s); send y - x and the full gradient at x
    server:  x = x + mean(y - x);  s = V(mean gradient, s)
"""

from typing import Any

import jax
import optax

from covey.aggregators import Aggregator
from covey.learning.fed_sgd import full_gradient
from covey.learning.local_work import LocalWork
from covey.learning.model import ClientResult, Model, Received
from covey.learning.optimizers import lasting, or_plain_step
from covey.learning.process import LearningProcess
from covey.learning.rounds import Algorithm, build_process
from covey.learning.server import Aggregate, Server, Variables, descending
from covey.learning.settings import describing, require_jax_model


def build_mime_lite(
    model: Model,
    base_optimizer: Any,
    server_optimizer: Any = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: str = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds Mime Lite. The options are FedAvg's.

    A client's update is `{"change": ..., "gradient": ...}`. The aggregator takes the two as one
    value, so whatever it guarantees holds for both.
    """
    jax_model = require_jax_model(model, "Mime Lite")
    work, server_optimizer = (
        LocalWork(epochs, steps, shuffle, seed),
        or_plain_step(server_optimizer),
    )
    descent = descending(server_optimizer)

    def train_with_fixed_state(received: Received, data: Any) -> ClientResult:
        base, s = lasting(base_optimizer, received.round), received.shared
        fixed = optax.stateless(lambda gradient, y: base.update(gradient, s, y)[0])
        result = jax_model.train(received, data, fixed, work)
        key = jax.random.fold_in(work.key(received.round, data), 2**32 - 1)  # no step has this one
        gradient = full_gradient(jax_model, received.weights, data, key).update
        return result._replace(update={"change": result.update, "gradient": gradient})

    def init(x: Any) -> Variables:
        return descent.init(x)._replace(shared=lasting(base_optimizer).init(x))

    def step(old: Variables, mean: Aggregate) -> Variables:
        base = lasting(base_optimizer, mean.round)
        _, s = base.update(mean.update["gradient"], old.shared, old.trainable)
        return descent.step(old, mean._replace(update=mean.update["change"]))._replace(shared=s)

    describe = describing(model, base_optimizer, server_optimizer, work)
    algorithm = Algorithm("mime_lite", model, train_with_fixed_state, Server(init, step), describe)
    return build_process(algorithm, aggregator, weighting, client_results)
