"""Mime Lite (Karimireddy et al., "Mime: Mimicking Centralized Stochastic Algorithms in Federated
Learning", 2021).

A base optimiser is a step U(g, s) and an update V(g, s) of its state s, such as momentum. Clients
step with the server's s and leave it alone. Only the server updates it, from their gradients at x:

    client:  y = x, then for each batch y = y + U(g(y), s); send y - x and the full gradient at x
    server:  x = x + mean(y - x);  s = V(mean gradient, s)
"""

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
    optimizer_for_round,
)


def build_mime_lite(
    model: Model,
    base_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    epochs: Amount | None = None,
    steps: Amount | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: Weighting = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds Mime Lite. The base optimiser is Optax's for any model. The options are FedAvg's.

    A client's update is `{"change": ..., "gradient": ...}`. The aggregator takes the two as one
    value, so whatever it guarantees holds for both.
    """

    def client_step(client: Client) -> ClientResult:
        result = client.train(optimizer_state=client.shared)
        return result.send({"change": result.change, "gradient": client.gradient()[0]})

    def server_step(server: Server, mean: dict[str, Weights]) -> Server:
        base = optimizer_for_round(base_optimizer, server.round)
        _, s = base.update(mean["gradient"], server.shared, server.weights)
        return server.apply(mean["change"]).replace(shared=s)

    return build_algorithm(
        "mime_lite",
        model,
        client_step,
        server_step,
        shared=lambda x: optimizer_for_round(base_optimizer).init(x),
        workload=lambda rows, trained: rows + trained,
        client_optimizer=base_optimizer,
        server_optimizer=server_optimizer,
        epochs=epochs,
        steps=steps,
        shuffle=shuffle,
        seed=seed,
        aggregator=aggregator,
        weighting=weighting,
        client_results=client_results,
    )
