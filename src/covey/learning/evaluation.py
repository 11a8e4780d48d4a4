"""Federated evaluation: broadcast the weights, measure at each client, sum, then finalise."""

from typing import Any

from covey.core.computation import Computation
from covey.core.operators import federated_broadcast, federated_map, federated_sum, federated_zip
from covey.core.tracing import Value, federated_computation
from covey.core.types import CLIENTS, SERVER, FederatedType, SequenceType
from covey.core.values import type_of
from covey.learning.model import Model


def build_federated_evaluation(model_fn: Model) -> Computation:
    """Builds `evaluate(weights, cohort)`, whose result holds the metrics under "eval"."""
    model = model_fn
    local = model.evaluation(stepwise=False)
    weights_type = FederatedType(type_of(model.initial_weights), SERVER)

    @federated_computation(weights_type, FederatedType(SequenceType(model.input_spec), CLIENTS))
    def evaluate(weights: Value, data: Value) -> Any:
        metrics = federated_map(local, (federated_broadcast(weights), data))
        return federated_zip(
            {"eval": federated_map(model.finalize_metrics, federated_sum(metrics))}
        )

    return evaluate
