"""The round that the learning algorithms share: broadcast, local work, aggregation, server step.

An algorithm brings the clients' work and the server's step. This file adds what all need: the
rejection of updates that are not finite, the averaging of buffers, metrics, and skipped rounds.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from covey.aggregators import Aggregator, mean
from covey.core.operators import (
    federated_broadcast,
    federated_map,
    federated_sum,
    federated_value,
    federated_zip,
)
from covey.core.tracing import Value, federated_computation
from covey.core.types import CLIENTS, SERVER, FederatedType, SequenceType, Type, unplaced
from covey.core.values import from_python, owned, to_python, type_of
from covey.learning.model import ClientResult, Model, Parts, Received
from covey.learning.optimizers import for_round
from covey.learning.process import LearningProcess


class ServerState(NamedTuple):
    """`optimizer` stays at the server, and `shared` goes to the clients with the weights."""

    weights: Parts
    optimizer: Any
    shared: Any
    aggregator: Any
    round: Any


class RoundOutput(NamedTuple):
    state: Any
    metrics: Any


@dataclass(frozen=True)
class Server:
    """The server's side of an algorithm, as JAX code.

    `init(trainable)` gives `(optimizer, shared)`. `step(trainable, optimizer, shared, update,
    round)` gives the next `(trainable, optimizer, shared)` from the aggregated update.
    """

    init: Callable[[Any], tuple[Any, Any]]
    step: Callable[[Any, Any, Any, Any, Any], tuple[Any, Any, Any]]


def descending(optimizer: Any) -> Server:
    """A server that hands the negated update to an Optax optimiser as its gradient."""

    def step(trainable: Any, state: Any, shared: Any, update: Any, round_number: Any) -> Any:
        gradient = jax.tree.map(jnp.negative, update)
        change, state = for_round(optimizer, round_number).update(gradient, state, trainable)
        return optax.apply_updates(trainable, change), state, shared

    return Server(lambda trainable: (for_round(optimizer, jnp.int32(0)).init(trainable), ()), step)


def build_process(
    name: str,
    model: Model,
    client_work: Any,
    server: Server,
    *,
    describe: Callable[[], Mapping[str, Any]],
    aggregator: Aggregator | None = None,
    weighting: str = "examples",
    client_state: Any = None,
    client_results: bool = False,
) -> LearningProcess:
    """`client_work(received, data)` gives a `ClientResult`. Where `client_state` is given, it
    takes what the client kept as a third argument."""
    if weighting not in ("examples", "uniform"):
        raise ValueError(f'The weighting is "examples" or "uniform", not {weighting!r}.')
    if not isinstance(aggregator, Aggregator | None):
        raise TypeError(f"Expected an aggregator such as aggregators.mean(), not {aggregator!r}.")
    combine = aggregator or mean()
    first = model.split(model.initial_weights)
    takes: list[Type] = [FederatedType(SequenceType(model.input_spec), CLIENTS)]
    if client_state is not None:
        takes.append(FederatedType(type_of(client_state), CLIENTS))

    @federated_computation
    def begin() -> Any:
        weights = federated_value(first, SERVER)
        return weights, federated_map(server.init, weights.trainable)

    weights_type, (_, shared_type) = unplaced(begin.type_signature.result)
    received_type = FederatedType(Received(weights_type, shared_type, "int32"), CLIENTS, True)

    def screen(result: ClientResult, buffers: Any, kept: Any) -> dict[str, Any]:
        return _screen(result, buffers, kept, weighting == "examples")

    @federated_computation(received_type, *takes)
    def work(received: Value, *own: Value) -> Any:
        result = federated_map(client_work, (received, *own))
        before = (received.weights.buffers, own[1] if own[1:] else result.kept)
        return federated_map(screen, (result, *before))

    def initialize() -> Any:
        weights, (optimizer, shared) = begin()
        state = combine.init(unplaced(work.type_signature.result)["update"])
        return federated_zip(
            ServerState(weights, optimizer, shared, state, federated_value(0, SERVER))
        )

    def update_server(old: Any, new_aggregator: Any, update: Any, totals: Any) -> Any:
        trainable, buffers, optimizer, shared, aggregator_state, round_number = old
        trainable, optimizer, shared = server.step(
            trainable, optimizer, shared, update, round_number
        )
        buffers = jax.tree.map(
            functools.partial(_moved, totals["weight"]), buffers, totals["moves"]
        )
        # A private round must look the same whoever took part, so it is never skipped.
        skipped = (totals["weight"] == 0) & (combine.mechanism is None)
        new = _where(skipped, old[:-1], (trainable, buffers, optimizer, shared, new_aggregator))
        metrics = {
            "train": model.finalize_metrics(totals["metrics"]),
            "rejected": totals["rejected"],
            "skipped": skipped,
        }
        return (*new, round_number + 1), metrics

    def next_round(state: Value, data: Value, kept: Value | None = None) -> Any:
        sent = federated_zip(Received(state.weights, state.shared, state.round))
        clients = work(federated_broadcast(sent), data, *([] if kept is None else [kept]))
        combined = combine.update(state.aggregator, clients["update"], clients["totals"]["weight"])
        old = (*state.weights[:2], state.optimizer, state.shared, state.aggregator, state.round)
        totals = federated_sum(clients["totals"])
        new, found = federated_map(update_server, (old, combined.state, combined.result, totals))
        weights = Parts(new[0], new[1], state.weights.frozen)
        metrics = {key: found[key] for key in ("train", "rejected", "skipped")}
        metrics["aggregator"] = combined.measurements
        if client_results:
            own = federated_map(model.finalize_metrics, clients["totals"]["metrics"])
            each = {
                "metrics": own,
                "update": clients["update"],
                "rejected": clients["totals"]["rejected"],
            }
            metrics["clients"] = federated_zip(each)
        state = federated_zip(ServerState(weights, *new[2:]))
        output = RoundOutput(state, metrics if client_results else federated_zip(metrics))
        return output if kept is None else (*output, clients["kept"])

    def with_weights(state: ServerState, weights: Any) -> ServerState:
        type_ = type_of(model.initial_weights)
        checked = to_python(from_python(weights, type_), type_, owned)
        return state._replace(weights=model.split(checked))

    initial = federated_computation(initialize)
    round_ = federated_computation(next_round, initial.type_signature.result, *takes)
    round_.__name__ = name
    unprotected = ["the training metrics, and the numbers of examples and of rejected updates"]
    unprotected += ["the averaged buffers, such as BatchNorm statistics"] * bool(
        weights_type[1].leaves
    )
    unprotected += ["each client's own metrics and update"] * client_results
    common = {"algorithm": name, "aggregator": combine.name, "weighting": weighting}
    return LearningProcess(
        initial,
        round_,
        weights_of=lambda state: model.join(state.weights),
        with_weights=with_weights,
        client_state=client_state,
        aggregator=combine,
        describe=lambda: {**common, **describe()},
        unprotected=unprotected,
    )


def _screen(result: ClientResult, buffers: Any, kept: Any, by_examples: bool) -> dict[str, Any]:
    """Gives a client without examples, or with a result that is not finite, no say."""
    moves = jax.tree.map(lambda new, old: _real(new) - _real(old), result.buffers, buffers)
    finite = jnp.all(
        jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves((result.update, moves))])
    )
    has_data = result.examples > 0
    usable = finite & has_data
    weight = jnp.where(usable, result.examples if by_examples else 1, 0).astype(jnp.float32)
    update, moves, metrics = jax.tree.map(
        lambda x: jnp.where(usable, x, jnp.zeros_like(x)), (result.update, moves, result.metrics)
    )
    totals = {
        "weight": weight,
        "moves": jax.tree.map(lambda move: move * weight, moves),
        "metrics": metrics,
        "rejected": (has_data & ~finite).astype(jnp.int32),
    }
    return {"update": update, "totals": totals, "kept": _where(~usable, kept, result.kept)}


def _real(array: Any) -> Any:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _moved(weight: Any, old: Any, move: Any) -> Any:
    """A buffer after the clients' mean change. An integer moves by the nearest integer."""
    move = move / jnp.maximum(weight, 1)
    if old.dtype == bool:
        return _real(old) + move > 0.5
    return old + (
        move if jnp.issubdtype(old.dtype, jnp.inexact) else jnp.round(move).astype(jnp.int32)
    )


def _where(condition: Any, old: Any, new: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, jnp.asarray(b, a.dtype)), old, new)
