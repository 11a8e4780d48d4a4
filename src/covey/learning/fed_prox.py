"""FedProx (Li et al., "Federated Optimization in Heterogeneous Networks", 2020).

FedAvg, in which a client minimises its loss plus (mu / 2) |w - x|², and so stays near the
server's weights x.
"""

from typing import Any

import jax

from covey.aggregators import Aggregator
from covey.learning.local_work import LocalWork
from covey.learning.model import ClientResult, Model, Received
from covey.learning.optimizers import adding, check_number, for_round, or_plain_step
from covey.learning.process import LearningProcess
from covey.learning.rounds import Algorithm, build_process
from covey.learning.server import descending
from covey.learning.settings import describing, require_jax_model


def build_fed_prox(
    model: Model,
    client_optimizer: Any,
    server_optimizer: Any = None,
    *,
    mu: float,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: str = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedProx. The reported loss leaves out the proximal term. The other options are
    FedAvg's, and `mu=0` is FedAvg."""
    jax_model, mu = require_jax_model(model, "FedProx"), check_number("mu", mu)
    work, server_optimizer = (
        LocalWork(epochs, steps, shuffle, seed),
        or_plain_step(server_optimizer),
    )

    def train_nearby(received: Received, data: Any) -> ClientResult:
        def pull(weights: Any) -> Any:
            return jax.tree.map(lambda w, x: mu * (w - x), weights, received.weights.trainable)

        optimizer = adding(pull, for_round(client_optimizer, received.round))
        return jax_model.train(received, data, optimizer, work)

    describe = describing(model, client_optimizer, server_optimizer, work, mu=mu)
    algorithm = Algorithm("fed_prox", model, train_nearby, descending(server_optimizer), describe)
    return build_process(algorithm, aggregator, weighting, client_results)
