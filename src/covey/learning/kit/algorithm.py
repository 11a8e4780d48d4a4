"""`build_algorithm`: checks the parts of an algorithm, and makes a process of them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from covey.aggregators import Aggregator, mean
from covey.core.checks import check_integer
from covey.core.errors import InputError, InputTypeError
from covey.core.tracing import federated_computation
from covey.core.user_code.edits import Edits
from covey.core.user_code.freezing import frozen
from covey.learning.kit.client import Client, ClientResult
from covey.learning.kit.local_layers import LocalLayers
from covey.learning.kit.rounds import Intercept, Rounds
from covey.learning.kit.screening import Weighting
from covey.learning.kit.server import Server
from covey.learning.models.base import Model, require_model
from covey.learning.models.local_work import Amount, LocalWork
from covey.learning.optimizers import Optimizer
from covey.learning.process import LearningProcess
from covey.learning.trees import Tree, Weights


def build_algorithm(
    name: str,
    model: Model,
    client_step: Callable[[Client], ClientResult],
    server_step: Callable[[Server, Tree], Server] = Server.apply,
    *,
    client_optimizer: Optimizer | None = None,
    server_optimizer: Optimizer | None = None,
    shared: Callable[[Weights], Tree] | None = None,
    server_state: Callable[[Weights], Tree] | None = None,
    client_state: Callable[..., Tree] | None = None,
    client_weights: Callable[[Weights, Tree, Tree], Weights] | None = None,
    local: str | Sequence[str] | None = None,
    num_clients: int | None = None,
    settings: Mapping[str, Any] | None = None,
    given: Mapping[str, Any] | None = None,
    workload: Callable[[int, int], float] | None = None,
    epochs: Amount | None = None,
    steps: Amount | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: Weighting = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds a process from `client_step(client)` and `server_step(server, update)`, where `update`
    is the aggregate of what the clients sent. By default the server applies it to the weights.

    `shared`, `server_state` and `client_state` make the first values of `client.shared`,
    `server.state` and `client.state` from the first trainable weights. With a second parameter,
    `client_state` also gets the buffers. `client_weights(weights, shared, state)` gives the
    trainable weights of a client's own model, or a `Snapshot` of it.
    `local` names layers that stay at the clients, as for `build_fed_per`. More than `num_clients`
    clients with a state are refused. `settings` is JSON of the algorithm's own numbers, which a
    resumed run compares. `given` has the names and defaults of `client.given`, which the call
    `process.next(state, cohort, name=[...])` sets for each client. A simulated clock charges a
    client for `workload(its rows, the rows in its epochs or steps)`, by default the latter. The
    other options are FedAvg's.
    """
    require_model(model)
    if not isinstance(aggregator, Aggregator | None):
        raise InputTypeError(
            f"Expected an aggregator such as aggregators.mean(), not {aggregator!r}."
        )
    aggregator, own = aggregator or mean(), dict(settings or {})
    if num_clients is not None:
        own["num_clients"] = check_integer("The number of clients", num_clients, least=1)
    if local is not None:
        own["local"] = [local] if isinstance(local, str) else list(local)
    amounts: dict[str, Any] = {"epochs": epochs, "steps": steps}
    varying = {unit: amount for unit, amount in amounts.items() if callable(amount)}
    if taken := amounts.keys() & (given or {}):
        raise InputError(
            f"To vary the {taken.pop()}, give a function of the client's id and round."
        )
    code: dict[str, Any] = {
        "given": {**(given or {}), **varying},
        "client_step": client_step,
        "server_step": server_step,
        "client_optimizer": client_optimizer,
        "server_optimizer": optax.sgd(1.0) if server_optimizer is None else server_optimizer,
        "shared": shared,
        "server_state": server_state,
        "client_state": client_state,
        "client_weights": client_weights,
        "weighting": _checked_weighting(weighting, aggregator),
    }
    rounds = Rounds(
        model=model.for_building(),
        **frozen(code),
        layers=None if local is None else LocalLayers(model, own["local"]),
        work=LocalWork(**amounts | dict.fromkeys(varying, 1), shuffle=shuffle, seed=seed),
        aggregator=aggregator,
        client_results=client_results,
    )
    if rounds.private and rounds.has_buffers:
        raise InputError(
            "The model has buffers, such as BatchNorm's statistics. They are averaged without "
            "noise, so the trained model would not be private. Use LayerNorm or GroupNorm "
            "instead, or keep those layers local with build_fed_per."
        )
    return _process(name, rounds, own, frozen(workload), Edits(code))


def _process(
    name: str, rounds: Rounds, settings: dict[str, Any], workload: Any, edits: Edits
) -> LearningProcess:
    def intercepted(given: Mapping[str, Any], intercept: Intercept) -> LearningProcess:
        changed = dataclasses.replace(rounds, given={**rounds.given, **given}, intercept=intercept)
        return _process(name, changed, settings, workload, edits)

    initialize = federated_computation(rounds.initialize)
    next_ = federated_computation(
        rounds.next if len(rounds.client_types) == 1 else rounds.next_with_clients,
        initialize.type_signature.result,
        *rounds.client_types,
    )
    next_.__name__ = name
    rounds.model.watching(next_, rounds.view.split(rounds.model.initial_weights), edits)
    process = LearningProcess(
        initialize,
        next_,
        weights_of=lambda state: rounds.view.join(state.weights),
        with_weights=rounds.with_weights,
        client_state=rounds.kept,
        aggregator=rounds.aggregator,
        describe=lambda: {"algorithm": name} | rounds.describe() | settings,
        unprotected=rounds.unprotected(),
        client_weights_of=rounds.client_weights_of
        if rounds.layers or rounds.client_weights
        else None,
        num_clients=settings.get("num_clients"),
        for_clients=lambda state: state._replace(optimizer=(), aggregator=()),
        given=rounds.given,
    )
    # Not fields, so that a copy with another round has neither.
    vars(process).update(_work=(rounds.work, workload), _intercepted=intercepted)
    return process


def _checked_weighting(weighting: Weighting, aggregator: Aggregator) -> Weighting:
    """Under a private aggregator all clients weigh the same."""
    if not callable(weighting) and weighting not in ("examples", "uniform"):
        raise InputError(
            f'The weighting is "examples", "uniform" or a function, not {weighting!r}.'
        )
    if callable(weighting) and aggregator.mechanism is not None:
        raise InputError("A private aggregator weighs all clients alike. Leave `weighting` out.")
    return weighting if aggregator.mechanism is None else "uniform"
