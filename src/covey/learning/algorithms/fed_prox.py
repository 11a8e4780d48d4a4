"""FedProx (Li et al., "Federated Optimization in Heterogeneous Networks", 2020).

FedAvg, in which a client minimises its loss plus (mu / 2) |w - x|², and so stays near the
server's weights x.
"""

from covey.aggregators import Aggregator
from covey.learning.kit import Amount, LearningProcess, Model, Optimizer, Weighting, build_algorithm


def build_fed_prox(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    mu: float,
    epochs: Amount | None = None,
    steps: Amount | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: Weighting = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedProx. The reported loss leaves out the proximal term. The other options are
    FedAvg's, and `mu=0` is FedAvg."""
    return build_algorithm(
        "fed_prox",
        model,
        lambda client: client.train(pull=mu),
        settings={"mu": mu},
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
