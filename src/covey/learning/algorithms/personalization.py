"""Personalisation by local fine-tuning (Wang et al., "Federated Evaluation of On-device
Personalization", 2019).

Each client measures the server's model on its test data, trains a copy on its training data, and
measures again. Only metrics leave the client.
"""

from typing import Any

import covey
from covey.learning.kit import (
    Client,
    Model,
    Optimizer,
    client_computation,
)


def build_personalization(
    model: Model,
    client_optimizer: Optimizer | None = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
) -> covey.Computation:
    """Builds `personalize(weights, train, test)`, for two cohorts of the same clients in the same
    order. The options are FedAvg's.

    Its result has the metrics over all test examples `"before"` and `"after"` fine-tuning, and
    under `"clients"` the same two for each client.
    """

    def before_and_after(client: Client, test: covey.Dataset) -> dict[str, Any]:
        return {
            "before": client.evaluate(data=test),
            "after": client.evaluate(client.train(), test),
        }

    measure = client_computation(
        model,
        before_and_after,
        client_optimizer,
        epochs=epochs,
        steps=steps,
        shuffle=shuffle,
        seed=seed,
    )
    model = model.for_building()
    weights_type, data_type = model.evaluation_types
    cohort = covey.FederatedType(data_type, covey.CLIENTS)

    def finalize(sums: dict[str, Any]) -> dict[str, Any]:
        return {when: model.finalize_metrics(each) for when, each in sums.items()}

    @covey.federated_computation(covey.FederatedType(weights_type, covey.SERVER), cohort, cohort)
    def personalize(weights: Any, train: Any, test: Any) -> dict[str, Any]:
        sums = covey.federated_map(measure, (covey.federated_broadcast(weights), train, test))
        before, after = covey.federated_map(finalize, covey.federated_sum(sums))
        return {"before": before, "after": after, "clients": covey.federated_map(finalize, sums)}

    return model.watching(personalize, model.initial_weights, client_optimizer)
