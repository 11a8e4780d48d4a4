"""FedSGD (McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
Data", 2017): each client sends its gradient over all its examples, and the server takes one step.
"""

import jax

from covey.aggregators import Aggregator
from covey.learning.kit import (
    Client,
    ClientResult,
    LearningProcess,
    Model,
    Optimizer,
    Weighting,
    build_algorithm,
)


def build_fed_sgd(
    model: Model,
    server_optimizer: Optimizer,
    *,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: Weighting = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedSGD. A client's update is its negated gradient. The options are FedAvg's."""

    def client_step(client: Client) -> ClientResult:
        gradient, result = client.gradient()
        return result.send(jax.tree.map(lambda g: -g, gradient))

    return build_algorithm(
        "fed_sgd",
        model,
        client_step,
        server_optimizer=server_optimizer,
        seed=seed,
        aggregator=aggregator,
        weighting=weighting,
        client_results=client_results,
    )
