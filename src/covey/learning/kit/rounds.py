"""The round that all algorithms share: broadcast, clients' step, aggregation, server's step.

An algorithm brings the two steps. This file adds the screening of bad updates, the averaging of
buffers, the metrics, and the skipping of rounds in which no client counts.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from covey.aggregators import Aggregator
from covey.backends import jax_computation
from covey.backends.jax.values import on_cpu
from covey.compiler.fusion import has_64_bits
from covey.core.computation import Computation, decorator
from covey.core.datasets.dataset import Dataset
from covey.core.errors import FederatedTypeError, InputTypeError
from covey.core.operators import (
    federated_broadcast,
    federated_map,
    federated_sum,
    federated_value,
    federated_zip,
)
from covey.core.representation.values import type_of
from covey.core.tracing import Value, federated_computation
from covey.core.types import CLIENTS, SERVER, FederatedType, SequenceType, Type, unplaced
from covey.core.user_code.draws import SeededDraws, generators_in, pytorchs_generator
from covey.learning.kit import screening
from covey.learning.kit.client import Client, ClientResult, Snapshot
from covey.learning.kit.local_layers import LocalLayers
from covey.learning.kit.screening import ClientReport, Tally, Upload, Weighting
from covey.learning.kit.server import Server
from covey.learning.metrics.conventions import parameters
from covey.learning.models.base import Model, Parts, checked_copy
from covey.learning.models.local_work import LocalWork, Session
from covey.learning.optimizers import Optimizer, optimizer_for_round, probe_optimizer, readable
from covey.learning.process import examples_of
from covey.learning.trees import Array, Tree, Weights, select

# `intercept(aggregate, update, weight, given)` stands between the clients and the aggregator. It
# returns the output of `aggregate(update, weight)`, and more metrics.
Intercept = Callable[..., tuple[Any, dict[str, Value]]]


class ServerState(NamedTuple):
    """`optimizer` stays at the server: it is the optimiser's state, or a pair of that and the
    algorithm's `server_state`. `shared` goes to the clients with the weights."""

    weights: Parts
    optimizer: Tree
    shared: Tree
    aggregator: Tree
    round: Any


class Received(NamedTuple):
    """What the server sends to each client."""

    weights: Any
    shared: Tree
    round: Any


class WithReports(NamedTuple):
    """The model's unfinalised metrics, and the sums of those that a client's step reported."""

    model: Tree
    totals: dict[str, Array]
    examples: Array


class RoundOutput(NamedTuple):
    state: Any
    metrics: Any


@dataclass(frozen=True)
class Rounds:
    """The functions that are traced into a process. The fields are `build_algorithm`'s."""

    model: Model
    client_step: Callable[[Client], ClientResult]
    server_step: Callable[[Server, Tree], Server]
    client_optimizer: Optimizer | None
    server_optimizer: Optimizer
    shared: Callable[[Weights], Tree] | None
    server_state: Callable[[Weights], Tree] | None
    client_state: Callable[..., Tree] | None
    client_weights: Callable[[Weights, Tree, Tree], Weights] | None
    layers: LocalLayers | None
    work: LocalWork
    aggregator: Aggregator
    weighting: Weighting
    client_results: bool
    given: Mapping[str, Any]
    intercept: Intercept | None = None

    def initialize(self) -> Value:
        weights, optimizer, shared = self._begin()
        update, _, _ = unplaced(self._clients.type_signature.result).parts
        aggregator = self.aggregator.init(update)
        round_number = federated_value(0, SERVER)
        return federated_zip(ServerState(weights, optimizer, shared, aggregator, round_number))

    def next(self, state: Value, data: Value) -> RoundOutput:
        return self._finish(state, self._clients(_broadcast(state), data))

    def next_with_clients(self, state: Value, data: Value, *own: Value) -> tuple[Any, ...]:
        clients = self._clients(_broadcast(state), data, *own)
        output = self._finish(state, clients, own[0])
        return output if self.kept is None else (*output, clients.kept)

    def train_locally(self, received: Received, data: Dataset, *own: Tree) -> Upload:
        """Runs the algorithm's step at one client."""
        given, kept = own[0] if self.given else {}, () if self.kept is None else own[-1]
        parts, state = self._at_client(received.weights, kept)
        session = Session(self.work.but(given), data, received.round)
        client = Client(
            self.model, parts, self.client_optimizer, session, received.shared, state, given
        )
        try:
            result = self.client_step(client)
        except KeyError as error:
            if error.args == ("0",) and getattr(data, "_owner", "") is None:
                error.add_note('The step is first tried with the id "0". Look ids up with .get().')
            raise
        if not isinstance(result, ClientResult):
            raise InputTypeError(
                "A client's step returns the result of client.train(), or result.send(update), "
                f"not a {type(result).__name__}."
            )
        update, buffers, kept = result.update, result.buffers, result.state
        if self.layers:
            update, buffers, layers = self.layers.withhold(result)
            kept = (layers, kept) if self.client_state else layers
        metrics = result.metrics
        if result.reported:
            examples = jnp.asarray(result.examples, jnp.float32)
            totals = {name: jnp.float32(x) * examples for name, x in result.reported.items()}
            metrics = WithReports(metrics, totals, examples)
        return Upload(update, buffers, metrics, result.examples, result.steps, kept)

    def finalize_metrics(self, sums: Tree) -> Tree:
        if not isinstance(sums, WithReports):
            return self.model.finalize_metrics(sums)
        metrics = self.model.finalize_metrics(sums.model)
        if not isinstance(metrics, Mapping):
            raise InputTypeError(
                "This model's metrics are no dict, so `report` cannot add to them."
            )
        if "num_examples" in sums.totals:
            raise InputTypeError("'num_examples' is always reported. Give the metric another name.")
        return {**metrics, **{name: x / sums.examples for name, x in sums.totals.items()}}

    def screen_result(self, result: Upload, buffers: Tree, kept: Tree = ()) -> screening.Screened:
        weight: Array | float = result.examples if self.weighting == "examples" else 1
        if callable(self.weighting):
            metrics = self.finalize_metrics(result.metrics)
            try:
                weight = self.weighting(ClientReport(result.examples, result.steps, metrics))
            except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as e:
                raise InputTypeError(
                    "The `weighting` function is compiled as JAX code, so Python's `min` and `if` "
                    "and NumPy cannot read its values. Use jnp.minimum, jnp.where and the like."
                ) from e
        return screening.screen(result, weight, buffers, kept)

    def update_server(
        self, old: Tree, update: Tree, aggregator: Tree, total: Tally, number: Array
    ) -> Tree:
        """Runs the algorithm's step at the server."""
        return self._update_server(old, update, aggregator, total, number, lend=None)

    def update_server_in_python(
        self, old: Tree, update: Tree, aggregator: Tree, total: Tally, number: Array, frozen: Tree
    ) -> Tree:
        def lend(weights: Weights, buffers: Tree, function: Callable[[Any], object]) -> Parts:
            return self.model.lend_to_server(Parts(weights, buffers, frozen), function)

        generators, _ = generators_in(self.server_step)
        words = self.work.seed % 2**64, int(number)
        draws = SeededDraws(words, [*pytorchs_generator(), *generators])
        with draws, on_cpu(self.model.x64 or has_64_bits(type_of(old))):
            given = old, update, aggregator, total, number
            return self._update_server(*given, lend=None if self.layers else lend)

    def _update_server(
        self, old: Tree, update: Tree, aggregator: Tree, total: Tally, number: Array, lend: Any
    ) -> Tree:
        trainable, private, shared, buffers, _ = old
        optimizer, state = private if self.server_state else (private, ())
        weight = None if self.private else total.weight
        before = Server(
            trainable,
            shared,
            state,
            number,
            _optimizer=self.server_optimizer,
            _optimizer_state=optimizer,
            _total_weight=weight,
            _buffers=screening.averaged(buffers, total),
            _lend=lend,
        )
        after = self.server_step(before, update)
        if not isinstance(after, Server):
            raise InputTypeError(
                "The server's step returns server.apply(change) or server.replace(...), not a "
                f"{type(after).__name__}."
            )
        for field in ("weights", "shared", "state"):
            screening.require_shapes(
                f"server.{field}", getattr(after, field), getattr(before, field)
            )
        private = (
            (after._optimizer_state, after.state) if self.server_state else after._optimizer_state
        )
        new = after.weights, private, after.shared, after._buffers, aggregator
        # A private round must look the same whoever took part, so it is never skipped.
        counts = jnp.array(True) if self.private else total.weight > 0
        return (
            select(counts, new, old),
            number + 1,
            self.finalize_metrics(total.metrics),
            ~counts,
        )

    def _step_server(self, arguments: tuple[Any, ...], frozen: Value) -> Value:
        """Compiles the server's step, or else runs it in Python if the model allows that."""
        try:
            return federated_map(self.update_server, arguments)
        except Exception:  # if the step itself is at fault, it fails again in Python
            if not self.model.runs_python:
                raise
        build = functools.partial(self.model.python_kernel, known=tuple(self._first))
        step = decorator(build, [self.update_server_in_python])
        return federated_map(step, (*arguments, frozen))

    def _finish(self, state: Value, clients: Value, given: Value | None = None) -> RoundOutput:
        """Aggregates the clients' results, and takes the server's step."""
        aggregate = functools.partial(self.aggregator.update, state.aggregator)
        sent = clients.update, clients.tally.weight
        combined, more = (
            self.intercept(aggregate, *sent, given) if self.intercept else (aggregate(*sent), {})
        )
        _require_one_update(self.aggregator, clients.update, combined.result)
        total, weights = federated_sum(clients.tally), state.weights
        # The frozen weights go round the step, which would copy them.
        old = weights.trainable, state.optimizer, state.shared, weights.buffers, state.aggregator
        arguments = old, combined.result, combined.state, total, state.round
        new, round_number, train, skipped = self._step_server(arguments, weights.frozen)
        trainable, optimizer, shared, buffers, aggregator = new
        parts = Parts(trainable, buffers, weights.frozen)
        # JAX sorts dicts. Passing through a declared type puts the keys back in their order.
        as_before = federated_computation(lambda state: state, state.type_signature)
        state = as_before(ServerState(parts, optimizer, shared, aggregator, round_number))
        metrics = {
            "train": train,
            "rejected": total.rejected,
            "skipped": skipped,
            "aggregator": combined.measurements,
            **more,
        }
        if not self.client_results:
            return RoundOutput(state, federated_zip(metrics))
        each = federated_map(self.finalize_metrics, clients.tally.metrics)
        own = {"metrics": each, "update": clients.update, "rejected": clients.tally.rejected}
        return RoundOutput(state, metrics | {"clients": federated_zip(own)})

    def _at_client(self, weights: Parts, kept: Tree) -> tuple[Parts, Tree]:
        """The model's parts at a client, and the algorithm's state there."""
        if not self.layers:
            return weights, kept
        own, state = kept if self.client_state else (kept, ())
        return self.layers.whole(weights, own), state

    @cached_property
    def _begin(self) -> Computation:
        """Gives the first weights, and the first `optimizer` and `shared` of the server."""

        def start_server(trainable: Weights) -> Tree:
            optimizer = optimizer_for_round(self.server_optimizer).init(trainable)
            private = (optimizer, self.server_state(trainable)) if self.server_state else optimizer
            return private, self.shared(trainable) if self.shared else ()

        @federated_computation
        def begin() -> tuple[Value, ...]:
            weights = federated_value(self._first, SERVER)
            return weights, *federated_map(start_server, weights.trainable)

        return begin

    @cached_property
    def _clients(self) -> Computation:
        """All that clients do. It is traced on its own, since the state of the aggregator depends
        on the type of their update."""
        weights, _, shared = unplaced(self._begin.type_signature.result).parts
        received = FederatedType(Received(weights, shared, "int32"), CLIENTS, all_equal=True)
        known = self._first, self.kept, *([examples_of(self.given)] if self.given else [])
        train = self.model.local_computation(self.train_locally, *known)

        @federated_computation(received, *self.client_types)
        def work(received: Value, data: Value, *own: Value) -> Value:
            result = federated_map(train, (received, data, *own))
            screen, kept = jax_computation(self.screen_result), own[bool(self.given) :]
            return federated_map(screen, (result, received.weights.buffers, *kept))

        return work

    @cached_property
    def kept(self) -> Tree:
        """What a client holds before its first round, or None if clients keep nothing."""
        own = self._first.frozen[0] if self.layers else None
        if not self.client_state:
            return own
        with on_cpu(self.model.x64):
            trainable, buffers, _ = self.model.split(self.model.initial_weights)
            if _takes_buffers(self.client_state):
                state = self.client_state(trainable, buffers)
            else:
                state = self.client_state(trainable)
            state = checked_copy(state, state)
        return (own, state) if self.layers else state

    @property
    def client_types(self) -> list[Type]:
        """Of a client's data, what it is given, and what it keeps."""
        own = [type_of(examples_of(self.given))] if self.given else []
        own += [] if self.kept is None else [type_of(self.kept)]
        return [FederatedType(t, CLIENTS) for t in (SequenceType(self.model.input_spec), *own)]

    @property
    def view(self) -> Model | LocalLayers:
        """What splits the user's weights into the server's parts, and joins them again."""
        return self.layers or self.model

    @cached_property
    def _first(self) -> Parts:
        return self.view.split(self.model.initial_weights)

    @property
    def private(self) -> bool:
        return self.aggregator.mechanism is not None

    @property
    def has_buffers(self) -> bool:
        return bool(type_of(self._first.buffers).leaves)

    def with_weights(self, state: ServerState, weights: Weights) -> ServerState:
        weights = checked_copy(weights, self.model.initial_weights)
        return state._replace(weights=self.view.split(weights))

    def client_weights_of(self, server: ServerState, kept: Tree) -> Weights:
        parts, state = self._at_client(server.weights, kept)
        if self.client_weights:
            personal = self.client_weights(parts.trainable, server.shared, state)
            if isinstance(personal, Snapshot):
                parts = parts._replace(buffers=checked_copy(personal.buffers, parts.buffers))
                personal = personal.weights
            parts = parts._replace(trainable=checked_copy(personal, parts.trainable))
        return self.model.join(parts)

    def describe(self) -> dict[str, Any]:
        """The settings as JSON. Finding them runs the model and the optimisers."""
        trainable = self.model.split(self.model.initial_weights).trainable
        steps = words = None
        if self.client_optimizer is not None:
            steps, words = self.model.describe_optimizer(self.client_optimizer)
        return {
            "aggregator": self.aggregator.name,
            "weighting": getattr(self.weighting, "__name__", "a function")
            if callable(self.weighting)
            else self.weighting,
            **self.model.describe(),
            **dataclasses.asdict(self.work),
            **{name: "by client" for name, value in self.given.items() if callable(value)},
            "client optimizer": steps,
            "server optimizer": probe_optimizer(self.server_optimizer, trainable),
            "readable": {
                "client optimizer": words,
                "server optimizer": readable(self.server_optimizer),
            },
        }

    def unprotected(self) -> list[str]:
        leaks = {
            "the training metrics, and the numbers of clients, examples and rejected updates": True,
            "the averaged buffers, such as BatchNorm statistics": self.has_buffers,
            "each client's own metrics and update": self.client_results,
            "the ids of the clients that took part, and the state that each keeps": (
                self.kept is not None
            ),
        }
        return [what for what, applies in leaks.items() if applies]


def _takes_buffers(client_state: Callable[..., Any]) -> bool:
    required = [p for p in parameters(client_state).values() if p.default is p.empty]
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in required) == 2


def _broadcast(state: Value) -> Value:
    return federated_broadcast(Received(state.weights, state.shared, state.round))


def _require_one_update(aggregator: Aggregator, update: Value, result: Value) -> None:
    """A stack of the updates, say, would be broadcast against the weights without complaint."""
    sent, combined = (unplaced(federated_zip(value).type_signature) for value in (update, result))
    shapes = [sorted(str(leaf.shape) for leaf in type_.tensors) for type_ in (sent, combined)]
    if shapes[0] != shapes[1]:
        raise FederatedTypeError(
            f"Training needs an aggregator whose result is shaped like one client's update, "
            f"{sent}, but {aggregator} gives {combined}."
        )
