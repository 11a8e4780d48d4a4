"""The round that the learning algorithms share: broadcast, local work, aggregation, server step.

An algorithm brings the clients' work and the server's step. This file adds what all need: the
rejection of updates that are not finite, the averaging of buffers, metrics, and skipped rounds.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from covey.aggregators import Aggregator, mean
from covey.backends import jax_computation
from covey.core.computation import Computation
from covey.core.errors import FederatedTypeError, InputError, InputTypeError
from covey.core.operators import (
    federated_broadcast,
    federated_map,
    federated_sum,
    federated_value,
    federated_zip,
)
from covey.core.tracing import Value, federated_computation
from covey.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    SequenceType,
    StructType,
    Type,
    unplaced,
)
from covey.core.values import type_of
from covey.learning.model import ClientResult, Parts, Received, checked_copy
from covey.learning.process import LearningProcess
from covey.learning.screening import Screened, Tally, averaged, screen
from covey.learning.server import Aggregate, Server, Variables
from covey.learning.trees import select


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


class Subject(Protocol):
    """What a round needs to know of the model that it trains."""

    initial_weights: Any
    input_spec: StructType

    def split(self, weights: Any) -> Parts: ...
    def join(self, parts: Parts) -> Any: ...
    def finalize_metrics(self, state: Any) -> Any: ...


@dataclass(frozen=True)
class Algorithm:
    """`client(received, data)` is a local function that gives a `ClientResult`. Where there is a
    `client_state`, it takes what the client kept as a third argument. `describe()` gives the
    algorithm's own settings as JSON."""

    name: str
    model: Subject
    client: Any
    server: Server
    describe: Callable[[], Mapping[str, Any]]
    client_state: Any = None


def build_process(
    algorithm: Algorithm, aggregator: Aggregator | None, weighting: str, client_results: bool
) -> LearningProcess:
    """Under a private aggregator all clients weigh the same, whatever `weighting` says."""
    if weighting not in ("examples", "uniform"):
        raise InputError(f'The weighting is "examples" or "uniform", not {weighting!r}.')
    if not isinstance(aggregator, Aggregator | None):
        raise InputTypeError(
            f"Expected an aggregator such as aggregators.mean(), not {aggregator!r}."
        )
    aggregator = aggregator or mean()
    weighting = weighting if aggregator.mechanism is None else "uniform"
    rounds = _Rounds(algorithm, aggregator, weighting, client_results)
    if rounds.private and rounds.has_buffers:
        raise InputError(
            "The model has buffers, such as BatchNorm's statistics. They are averaged without "
            "noise, so the trained model would not be private. Use LayerNorm or GroupNorm "
            "instead, or keep those layers local with build_fed_per."
        )
    initialize = federated_computation(rounds.initialize)
    next_ = federated_computation(
        rounds.next if algorithm.client_state is None else rounds.next_with_clients,
        initialize.type_signature.result,
        *rounds.client_types,
    )
    next_.__name__ = algorithm.name
    return LearningProcess(
        initialize,
        next_,
        weights_of=rounds.weights_of,
        with_weights=rounds.with_weights,
        client_state=algorithm.client_state,
        aggregator=aggregator,
        describe=rounds.describe,
        unprotected=rounds.unprotected(),
    )


@dataclass(frozen=True)
class _Rounds:
    algorithm: Algorithm
    aggregator: Aggregator
    weighting: str
    client_results: bool

    def initialize(self) -> Value:
        weights, optimizer, shared = self._begin()
        update, _, _ = unplaced(self._work.type_signature.result).parts
        aggregator = self.aggregator.init(update)
        round_number = federated_value(0, SERVER)
        return federated_zip(ServerState(weights, optimizer, shared, aggregator, round_number))

    def next(self, state: Value, data: Value) -> RoundOutput:
        return self._finish(state, self._work(_broadcast(state), data))

    def next_with_clients(self, state: Value, data: Value, kept: Value) -> Any:
        clients = self._work(_broadcast(state), data, kept)
        return *self._finish(state, clients), clients.kept

    def _finish(self, state: Value, clients: Value) -> RoundOutput:
        """Aggregates the clients' results, and takes the server's step."""
        combined = self.aggregator.update(state.aggregator, clients.update, clients.tally.weight)
        _require_one_update(self.aggregator, clients.update, combined.result)
        total = federated_sum(clients.tally)
        # The frozen weights go round the step, which would copy them.
        variables = Variables(state.weights.trainable, state.optimizer, state.shared)
        old = variables, state.weights.buffers, state.aggregator
        found = combined.result, combined.state, total, state.round
        new, round_number, train, skipped = federated_map(self.update_server, (old, *found))
        (trainable, optimizer, shared), buffers, aggregator = new
        weights = Parts(trainable, buffers, state.weights.frozen)
        # JAX sorts dicts. Passing through a declared type puts the keys back in their order.
        as_before = federated_computation(lambda state: state, state.type_signature)
        state = as_before(ServerState(weights, optimizer, shared, aggregator, round_number))
        metrics = {
            "train": train,
            "rejected": total.rejected,
            "skipped": skipped,
            "aggregator": combined.measurements,
        }
        if self.client_results:
            return RoundOutput(state, metrics | {"clients": self._results_of(clients)})
        return RoundOutput(state, federated_zip(metrics))

    def update_server(
        self, old: Any, update: Any, aggregator: Any, total: Tally, round_number: Any
    ) -> Any:
        variables, buffers, _ = old
        aggregate = Aggregate(update, None if self.private else total.weight, round_number)
        new = self.algorithm.server.step(variables, aggregate), averaged(buffers, total), aggregator
        # A private round must look the same whoever took part, so it is never skipped.
        counts = (total.weight > 0) | self.private
        train = self.algorithm.model.finalize_metrics(total.metrics)
        return select(counts, new, old), round_number + 1, train, ~counts

    def _results_of(self, clients: Value) -> Value:
        metrics = federated_map(self.algorithm.model.finalize_metrics, clients.tally.metrics)
        own = {"metrics": metrics, "update": clients.update, "rejected": clients.tally.rejected}
        return federated_zip(own)

    @cached_property
    def _begin(self) -> Computation:
        """Gives the first weights, and the first `optimizer` and `shared` of the server."""

        def start_server(trainable: Any) -> Any:
            return self.algorithm.server.init(trainable)[1:]

        @federated_computation
        def begin() -> Any:
            weights = federated_value(self._first, SERVER)
            return weights, *federated_map(start_server, weights.trainable)

        return begin

    @cached_property
    def _work(self) -> Computation:
        """All that clients do. It is traced on its own, since the state of the aggregator depends
        on the type of their update."""
        weights: Any
        weights, _, shared = unplaced(self._begin.type_signature.result).parts
        received = FederatedType(Received(weights, shared, "int32"), CLIENTS, all_equal=True)

        @jax_computation
        def screen_result(result: ClientResult, buffers: Any, kept: Any = ()) -> Screened:
            return screen(result, buffers, kept, by_examples=self.weighting == "examples")

        @federated_computation(received, *self.client_types)
        def work(received: Value, data: Value, *kept: Value) -> Value:
            result = federated_map(self.algorithm.client, (received, data, *kept))
            return federated_map(screen_result, (result, received.weights.buffers, *kept))

        return work

    @property
    def client_types(self) -> list[Type]:
        own: list[Type] = [SequenceType(self.algorithm.model.input_spec)]
        if self.algorithm.client_state is not None:
            own.append(type_of(self.algorithm.client_state))
        return [FederatedType(member, CLIENTS) for member in own]

    @cached_property
    def _first(self) -> Parts:
        return self.algorithm.model.split(self.algorithm.model.initial_weights)

    @property
    def private(self) -> bool:
        return self.aggregator.mechanism is not None

    @property
    def has_buffers(self) -> bool:
        return bool(type_of(self._first.buffers).leaves)

    def weights_of(self, state: ServerState) -> Any:
        return self.algorithm.model.join(state.weights)

    def with_weights(self, state: ServerState, weights: Any) -> ServerState:
        model = self.algorithm.model
        return state._replace(weights=model.split(checked_copy(weights, model.initial_weights)))

    def describe(self) -> dict[str, Any]:
        return {
            "algorithm": self.algorithm.name,
            "aggregator": self.aggregator.name,
            "weighting": self.weighting,
            **self.algorithm.describe(),
        }

    def unprotected(self) -> list[str]:
        leaks = {
            "the training metrics, and the numbers of clients, examples and rejected updates": True,
            "the averaged buffers, such as BatchNorm statistics": self.has_buffers,
            "each client's own metrics and update": self.client_results,
            "the ids of the clients that took part, and the state that each keeps": (
                self.algorithm.client_state is not None
            ),
        }
        return [what for what, applies in leaks.items() if applies]


def _broadcast(state: Any) -> Value:
    return federated_broadcast(Received(state.weights, state.shared, state.round))


def _require_one_update(aggregator: Aggregator, update: Value, result: Value) -> None:
    """A stack of the updates, say, would be broadcast against the weights without complaint."""
    sent, combined = (unplaced(federated_zip(value).type_signature) for value in (update, result))
    if sorted(map(str, _shapes(sent))) != sorted(map(str, _shapes(combined))):
        raise FederatedTypeError(
            f"Training needs an aggregator whose result is shaped like one client's update, "
            f"{sent}, but {aggregator} gives {combined}."
        )


def _shapes(type_: Type) -> list[Any]:
    return [leaf.shape for leaf in type_.tensors]
