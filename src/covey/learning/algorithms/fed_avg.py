"""Federated averaging (McMahan et al., 2017), with an optimiser at the server (Reddi et al., 2021).

Each client trains from the server's weights and sends the change. The server takes the mean
change, negated, as a gradient.
"""

from covey.aggregators import Aggregator
from covey.learning.kit import (
    Amount,
    Client,
    LearningProcess,
    Model,
    Optimizer,
    Weighting,
    build_algorithm,
)


def build_fed_avg(
    model: Model,
    client_optimizer: Optimizer | None = None,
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
    """Builds FedAvg. Either optimiser may be a function of the round number, counted from 0.

    A model from `from_functions` or `from_flower` needs none for the clients.
    The server's is `optax.sgd(1.0)` unless given, which makes the new weights the clients' mean.
    Clients train for `epochs` passes (one by default) or for `steps` batches. Either may be a
    Python function of the client's id and the round. `weighting` is "examples", "uniform", or a JAX
    function that gives a client's weight from a record of its `examples`, `steps` and `metrics`.
    With `client_results`, `metrics["clients"]` lists each client's own metrics and update.
    """
    return build_algorithm(
        "fed_avg",
        model,
        Client.train,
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
