"""FedPer (Arivazhagan et al., "Federated Learning with Personalization Layers", 2019).

FedAvg on the base layers. A client trains its personal layers along with them, keeps those from
round to round, and never sends them. With the BatchNorm layers as the personal ones it is FedBN
(Li et al., 2021).
"""

from collections.abc import Sequence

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


def build_fed_per(
    model: Model,
    client_optimizer: Optimizer | None = None,
    server_optimizer: Optimizer | None = None,
    *,
    local: str | Sequence[str],
    epochs: Amount | None = None,
    steps: Amount | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: Weighting = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedAvg with layers that stay at the clients. The other options are FedAvg's.

    `local` names them by their path in the weights, such as "head" or "layers.2.bias"; `*` stands
    for any text. `process.get_model_weights(state, client_id=...)` gives a client's whole model.
    """
    return build_algorithm(
        "fed_per",
        model,
        Client.train,
        local=local,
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
