"""FedSGD (McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
Data", 2017): each client sends its gradient over all its examples, and the server takes one step.
"""

from typing import Any

import jax
import jax.numpy as jnp

from covey.aggregators import Aggregator
from covey.learning.jax_model import JaxModel
from covey.learning.local_work import LocalWork
from covey.learning.model import ClientResult, Model, Parts, Received
from covey.learning.process import LearningProcess
from covey.learning.rounds import Algorithm, build_process
from covey.learning.server import descending
from covey.learning.settings import describing, require_jax_model
from covey.learning.trees import zeros


def build_fed_sgd(
    model: Model,
    server_optimizer: Any,
    *,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: str = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedSGD. A client's update is its negated gradient. The options are FedAvg's."""
    jax_model, work = require_jax_model(model, "FedSGD"), LocalWork(seed=seed)

    def send_gradient(received: Received, data: Any) -> ClientResult:
        result = full_gradient(jax_model, received.weights, data, work.key(received.round, data))
        return result._replace(update=jax.tree.map(jnp.negative, result.update))

    describe = describing(model, None, server_optimizer, work)
    algorithm = Algorithm("fed_sgd", model, send_gradient, descending(server_optimizer), describe)
    return build_process(algorithm, aggregator, weighting, client_results)


def full_gradient(model: JaxModel, weights: Parts, data: Any, key: Any) -> ClientResult:
    """A result whose update is the gradient of the mean loss over all of a client's examples."""

    def add_batch(state: Any, x: Any, y: Any, mask: Any) -> Any:
        total, buffers, metrics, number = state
        parts = weights._replace(buffers=buffers)
        gradient, result = model.gradient(parts, x, y, mask, jax.random.fold_in(key, number))
        rows = len(result.losses) if mask is None else mask.sum()
        total = jax.tree.map(lambda t, g: t + g.astype(t.dtype) * rows, total, gradient)
        return total, result.buffers, model.add_metrics(metrics, result, y, mask), number + 1

    start = zeros(weights.trainable), weights.buffers, model.initialize_metrics_state()
    total, buffers, metrics, _ = model.fold(data, (*start, jnp.int32(0)), add_batch, training=True)
    gradient = jax.tree.map(lambda t: t / jnp.maximum(data.num_examples, 1), total)
    return ClientResult(gradient, buffers, metrics, data.num_examples)
