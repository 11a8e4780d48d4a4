"""Federated evaluation: broadcast the weights, measure at each client, sum, then finalise."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from covey.backends import python_computation
from covey.core.computation import Computation
from covey.core.errors import FederatedTypeError, InputError, InputTypeError
from covey.core.operators import (
    federated_broadcast,
    federated_map,
    federated_secure_sum,
    federated_zip,
)
from covey.core.tracing import Value, current_trace, federated_computation, to_node
from covey.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    SequenceType,
    StructType,
    is_at,
    to_type,
)
from covey.core.user_code.freezing import frozen
from covey.learning.metrics.aggregators import sum_then_finalize
from covey.learning.models.base import Evaluable, Model
from covey.learning.models.variable import AdaptedVariableModel, VariableModel
from covey.templates import MeasuredProcess, is_stateful

ModelFn = Model | Callable[[], VariableModel | Model]


class Evaluation(Computation):
    """`evaluate(weights, cohort)`. `personal()` builds its twin, in which each client has its own
    weights; see `LearningProcess.evaluate`."""

    def __init__(self, shared: Computation, personal: Callable[[], Computation]) -> None:
        super().__init__(shared.node, shared.__name__)
        self.personal = functools.cache(personal)


def build_federated_evaluation(
    model_fn: ModelFn,
    broadcast_process: MeasuredProcess | None = None,
    metrics_aggregator: Callable[[Any, Value], Any] | None = None,
    use_experimental_simulation_loop: bool = False,
) -> Computation:
    """Builds `evaluate(weights, cohort)`, whose result holds the metrics under "eval".

    `model_fn` is a model, or a function that builds one or a `VariableModel`.
    A stateless `broadcast_process` sends the weights; its measurements come back under "broadcast".
    `metrics_aggregator(finalize, metrics)` combines the clients' unfinalised metrics; the default
    is `sum_then_finalize`. The last flag drives the batches from Python, one by one.
    """
    model = _to_model(model_fn)
    if broadcast_process is not None and (
        not isinstance(broadcast_process, MeasuredProcess) or is_stateful(broadcast_process)
    ):
        raise InputError(
            "broadcast_process must be a MeasuredProcess whose state is empty, such as "
            "quantized_broadcast(weights): an evaluation keeps nothing between calls."
        )
    aggregate = sum_then_finalize if metrics_aggregator is None else frozen(metrics_aggregator)
    local = model.counted_evaluation(use_experimental_simulation_loop)
    weights_type, data_type = model.evaluation_types

    def measure(weights: Value, data: Value, **measured: Value) -> Any:
        metrics, examples = federated_map(local, (weights, data))
        # Summed securely, so that it tells no more than the most careful aggregator does.
        active = federated_secure_sum(federated_map(_has_examples, examples), 1)
        result = {"eval": _unless_empty(active, aggregate(model.finalizer(), metrics)), **measured}
        at_server = all(is_at(t, SERVER) for t in _to_value(result).type_signature.leaves)
        return federated_zip(result) if at_server else result

    @federated_computation(FederatedType(weights_type, SERVER), FederatedType(data_type, CLIENTS))
    def evaluate(weights: Value, data: Value) -> Any:
        if broadcast_process is None:
            sent, measured = federated_broadcast(weights), {}
        else:
            _, sent, measurements = broadcast_process.next(broadcast_process.initialize(), weights)
            measured = {"broadcast": measurements}
        return measure(sent, data, **measured)

    if broadcast_process is not None:
        return model.watching(evaluate)
    takes = FederatedType(weights_type, CLIENTS), FederatedType(data_type, CLIENTS)
    both = Evaluation(evaluate, lambda: model.watching(federated_computation(measure, *takes)))
    return model.watching(both, model.initial_weights)


def build_local_evaluation(
    model_fn: ModelFn,
    model_weights_type: Any = None,
    batch_type: Any = None,
    use_experimental_simulation_loop: bool = False,
) -> Computation:
    """Builds one client's half, `(weights, dataset) -> {"local_outputs", "num_examples"}`.

    The outputs are unfinalised metrics. The types are the model's, and are checked if given.
    """
    model = _to_model(model_fn)
    _check_types(model, model_weights_type, batch_type)
    return model.counted_evaluation(use_experimental_simulation_loop)


def build_functional_local_evaluation(
    model: Model, model_weights_type: Any = None, batch_type: Any = None
) -> Computation:
    """Builds `(weights, dataset) -> state`, where `model.finalize_metrics(state)` is the result."""
    if not isinstance(model, Model):
        raise InputTypeError(f"Expected a FunctionalModel, or an adapted model, but got {model!r}.")
    _check_types(model, model_weights_type, batch_type)
    return model.for_building().evaluation()


def _to_model(model_fn: Any) -> Evaluable:
    if isinstance(model_fn, Model):
        return model_fn.for_building()
    got = repr(model_fn)
    if callable(model_fn) and _needs_no_arguments(model_fn):
        model_fn = frozen(model_fn)
        built = model_fn()
        if isinstance(built, Model):
            return built.for_building()
        if isinstance(built, VariableModel):
            return AdaptedVariableModel(model_fn, built)
        got = f"a function that returns {built!r}"
    raise InputTypeError(
        "model_fn must be a FunctionalModel, a model from from_flax, from_keras or from_torch, or "
        f"a function without arguments that builds one, or a VariableModel. Got {got}."
    )


def _needs_no_arguments(function: Callable[..., Any]) -> bool:
    try:  # a framework's module takes *args, and is no builder
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return inspect.isclass(function) or not hasattr(function, "training")


def _check_types(model: Evaluable, weights_type: Any, batch_type: Any) -> None:
    given = weights_type, None if batch_type is None else SequenceType(batch_type)
    for want, got in zip(model.evaluation_types, given, strict=True):
        if got is not None and not want.is_assignable_from(to_type(got)):
            raise FederatedTypeError(
                f"The model takes {want}, not {to_type(got)}. Leave the type out to use its own."
            )


def _has_examples(examples: Any) -> Any:
    return (examples > 0).astype(np.int32)


@python_computation(returns=lambda active, result: result)
def require_examples(active: int, result: Any) -> Any:
    if not active:
        raise InputError(
            "There are no examples to evaluate on: the cohort is empty, or all its clients are."
        )
    return result


def _unless_empty(active: Value, result: Any) -> Any:
    """`result`, whose parts at the server can be had only if some client has examples."""
    value = _to_value(result)
    type_ = value.type_signature
    if isinstance(type_, StructType):
        return type_.container.build(_unless_empty(active, part) for part in value)
    return federated_map(require_examples, (active, value)) if is_at(type_, SERVER) else value


def _to_value(values: Any) -> Value:
    return Value(to_node(values), current_trace("Evaluation"))
