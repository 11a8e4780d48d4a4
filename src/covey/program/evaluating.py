"""How a run measures a state, where clients may have weights of their own."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from covey.core.errors import warn
from covey.data.client_data import ClientData
from covey.learning import LearningProcess
from covey.learning.evaluation import Evaluation
from covey.program.store.layout import Layout, retained

# From a state and its round to the result of `evaluate`, and what else to log of it.
Evaluator = Callable[[Any, int], tuple[Any, dict[str, int]]]


def is_personal(process: object) -> bool:
    return isinstance(process, LearningProcess) and process.client_weights_of is not None


def weights_getter(process: object) -> Callable[[Any], Any]:
    return getattr(process, "get_model_weights", lambda state: state)


def evaluator_for(
    process: Any, data: ClientData, evaluate: Any, eval_data: ClientData | None
) -> Evaluator:
    weights_of = weights_getter(process)

    def with_shared_weights(state: Any, number: int) -> Any:
        cohort = () if eval_data is None else (eval_data.in_round(number).datasets(),)
        return evaluate(weights_of(state), *cohort), {}

    if not is_personal(process):
        return with_shared_weights
    if eval_data is None or not isinstance(evaluate, Evaluation):
        warn(
            "The clients have weights of their own, but this `evaluate` gets only the server's, in "
            "which the local layers may be untrained. To evaluate each client with its own, pass "
            "evaluate=learning.build_federated_evaluation(model) and eval_data."
        )
        return with_shared_weights
    if strangers := sum(client_id not in data._ids for client_id in eval_data._ids):
        warn(
            f"{strangers} clients of eval_data never train, so they are evaluated with the "
            "server's weights, in which the local layers may be untrained. Hold out rows with "
            "split_within_clients, or measure new clients with build_personalization."
        )

    def with_own_weights(state: Any, number: int) -> Any:
        cohort = eval_data.in_round(number).datasets()
        untrained = {"untrained_clients": process._untrained(state, cohort)}
        return process._evaluate(evaluate, state, cohort), untrained

    return with_own_weights


def untrained_layers(process: Any, start: Any, state: Any) -> list[str]:
    """The server's weights that are still as in `start`, although a client has trained its own."""
    if not is_personal(process) or not state.clients:
        return []
    first, shared = map(process.get_model_weights, (start, state))
    kept = next(iter(state.clients.values()))
    if retained(state):  # any other state than the first shows which layers are the clients' own
        kept = jax.tree.map(lambda x: x + np.ones_like(x), process.client_state)
    own = process.client_weights_of(state.server, kept)
    first, shared, own = map(Layout(first).take_apart, (first, shared, own))
    same = np.array_equal
    return [name for name, x in first.items() if same(x, shared[name]) and not same(x, own[name])]
