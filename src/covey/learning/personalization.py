"""Personalisation by local fine-tuning (Wang et al., "Federated Evaluation of On-device
Personalization", 2019).

Each client measures the server's model on its test data, trains a copy on its training data, and
measures again. Only metrics leave the client.
"""

from typing import Any

import optax

from covey.core.computation import Computation
from covey.core.operators import federated_broadcast, federated_map, federated_sum, federated_zip
from covey.core.tracing import Value, federated_computation
from covey.core.types import CLIENTS, SERVER, FederatedType, SequenceType
from covey.core.values import type_of
from covey.learning.local_work import LocalWork
from covey.learning.model import ClientResult, Model, Parts, Received
from covey.learning.settings import require_model


def build_personalization(
    model: Model,
    client_optimizer: Any,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
) -> Computation:
    """Builds `personalize(weights, train, test)`, for two cohorts of the same clients in the same
    order. The options are FedAvg's.

    Its result has the metrics over all test examples `"before"` and `"after"` fine-tuning, and
    under `"clients"` the same two for each client.
    """
    require_model(model)
    fine_tune = model.training(client_optimizer, LocalWork(epochs, steps, shuffle, seed))
    evaluate = model.evaluation(stepwise=False)
    weights_type = FederatedType(type_of(model.initial_weights), SERVER)
    data_type = FederatedType(SequenceType(model.input_spec), CLIENTS)

    def receive(weights: Any) -> Received:
        return Received(model.split(weights), (), 0)

    def tuned(start: Parts, result: ClientResult) -> Any:
        trainable = optax.apply_updates(start.trainable, result.update)
        return model.join(Parts(trainable, result.buffers, start.frozen))

    @federated_computation(weights_type, data_type, data_type)
    def personalize(weights: Value, train: Value, test: Value) -> Any:
        shared = federated_broadcast(weights)
        received = federated_map(receive, shared)
        own = federated_map(tuned, (received.weights, federated_map(fine_tune, (received, train))))
        sums = {
            "before": federated_map(evaluate, (shared, test)),
            "after": federated_map(evaluate, (own, test)),
        }
        each = {when: federated_map(model.finalize_metrics, s) for when, s in sums.items()}
        pooled = {
            w: federated_map(model.finalize_metrics, federated_sum(s)) for w, s in sums.items()
        }
        return pooled | {"clients": federated_zip(each)}

    return personalize
