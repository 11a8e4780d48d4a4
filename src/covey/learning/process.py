"""A learning algorithm as users drive it, round by round."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax

from covey.aggregators.base import Aggregator
from covey.backends import python_computation
from covey.core.checks import check_integer
from covey.core.computation import ClientState, Computation
from covey.core.datasets.cohort import Cohort
from covey.core.datasets.dataset import Dataset
from covey.core.errors import FederatedTypeError, InputError, InputTypeError, Refusal, warn
from covey.core.operators import federated_broadcast, federated_map
from covey.core.representation.values import from_python, type_of
from covey.core.tracing import Value, federated_computation
from covey.core.types import CLIENTS, SERVER, FederatedType, StructType, unplaced, varies_by_client
from covey.data.remote import Retained
from covey.learning.client_states import ClientStates, client_ids
from covey.learning.evaluation import Evaluation
from covey.learning.trees import Tree, Weights
from covey.templates import IterativeProcess


class StateWithClients(NamedTuple):
    """The state of an algorithm whose clients keep something between rounds.

    `clients` maps the id of each client that has taken part to what it keeps.
    """

    server: Tree
    clients: Mapping[str, Any]


@dataclass(frozen=True)
class LearningProcess:
    """`initialize()` makes a state, and `next(state, cohort)` returns `(state, metrics)`.

    `round` is the federated computation behind `next`. Where clients keep state, it is
    `(state, data, client states) -> (state, metrics, client states)`, and `client_state` is what
    a client holds before its first round. Otherwise `next` is `round` itself. An algorithm that
    relies on the size of the population states it as `num_clients`, and more are refused.

    `given` names values that the caller sets for each client, as in `next(state, cohort,
    name=[...])`. `round` takes them after the data, as one dict at the clients. Each has a default,
    or a function that gives a count from the client's id and the `round` of the server's state.

    `weights_of(state)` and `with_weights(state, weights)` find and replace the model's weights in
    the server's state; by default they are all of it. `client_weights_of(state, kept)` gives one
    client's own, where clients have their own. Real sites call it themselves, on what
    `for_clients(state)` leaves of the server's state.

    `describe()` gives the `settings` that identify the algorithm in JSON, so that a run can refuse
    to resume as another. `unprotected` names what the server learns, or a checkpoint holds, other
    than through `aggregator`.
    """

    initialize_server: Computation
    round: Computation
    weights_of: Callable[[Any], Any] | None = None
    with_weights: Callable[[Any, Any], Any] | None = None
    client_state: Any = None
    aggregator: Aggregator | None = None
    describe: Callable[[], Mapping[str, Any]] = dict
    unprotected: Sequence[str] = ()
    client_weights_of: Callable[[Any, Any], Any] | None = None
    num_clients: int | None = None
    for_clients: Callable[[Any], Any] | None = None
    given: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        IterativeProcess(self.initialize_server, self.round)
        _check_round(self.round, self.client_state, bool(self.given))
        if self.client_state is not None:
            self.round._client_state = ClientState(self.client_state, advances=True)

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        with jax.default_device("cpu"):
            return self.describe()

    @property
    def initialize(self) -> Callable[[], Any]:
        if self.client_state is None:
            return self.initialize_server
        return lambda: StateWithClients(self.initialize_server(), ClientStates())

    @property
    def next(self) -> Callable[..., Tree]:
        plain = self.client_state is None and not self.given
        return self.round if plain else self._next_with_clients

    def get_model_weights(self, state: Tree, *, client_id: str | None = None) -> Tree:
        """The model's weights in `state`, shaped like its `initial_weights`. With `client_id`,
        the weights as that client uses them, with the layers that it keeps to itself."""
        server = state if self.client_state is None else state.server
        if self.client_weights_of and client_id in state.clients:
            if isinstance(kept := state.clients[client_id], Retained):
                raise Refusal(
                    f"The weights of {client_id!r} stay at that site. Measure them there, with "
                    "process.evaluate(evaluation, state, sites.datasets())."
                )
            return self.client_weights_of(server, kept)
        return self.weights_of(server) if self.weights_of else server

    def evaluate(
        self, evaluation: Callable[..., Tree], state: Tree, cohort: Iterable[Dataset]
    ) -> Tree:
        """What `evaluation`, from `build_federated_evaluation`, gives if each client of the cohort
        uses its own weights. One that has not trained yet uses the server's, with a warning."""
        if self.client_weights_of and (new := self._untrained(state, cohort)):
            warn(
                f"{new} of the clients have not taken part in training. They are evaluated with "
                "the server's weights, in which the local layers may be untrained."
            )
        return self._evaluate(evaluation, state, cohort)

    def _untrained(self, state: Tree, cohort: Iterable[Dataset]) -> int:
        return sum(client_id not in state.clients for client_id in client_ids(cohort))

    def _evaluate(
        self, evaluation: Callable[..., Tree], state: Tree, cohort: Iterable[Dataset]
    ) -> Tree:
        if not self.client_weights_of:
            return evaluation(self.get_model_weights(state), cohort)
        if not isinstance(evaluation, Evaluation):
            raise InputTypeError(
                "To give each client its own weights, the evaluation must come from "
                "build_federated_evaluation, without a broadcast_process. For any other, call it "
                "for each client with get_model_weights(state, client_id=...)."
            )
        if isinstance(cohort, Cohort) and cohort.runtime:
            kept = [state.clients.get(name, self.client_state) for name in cohort.client_ids]
            trained = [name in state.clients for name in cohort.client_ids]
            return self._at_sites(evaluation)(self._sent(state.server), cohort, trained, kept)
        own = [self.get_model_weights(state, client_id=name) for name in client_ids(cohort)]
        return evaluation.personal()(own, cohort)

    def _sent(self, server: Tree) -> Tree:
        return self.for_clients(server) if self.for_clients else server

    @cached_property
    def _at_sites(self) -> Callable[[Evaluation], Computation]:
        """Builds an evaluation in which each client puts its own weights together."""

        def own_weights(server: Tree, trained: bool, kept: Tree) -> Tree:
            clients = {"": kept} if trained else {}
            return self.get_model_weights(StateWithClients(server, clients), client_id="")

        def build(evaluation: Evaluation) -> Computation:
            personal = evaluation.personal()
            weights, data = personal.type_signature.parts[0].parts
            own = python_computation(own_weights, returns=unplaced(weights))

            def evaluate(server: Value, data: Value, trained: Value, kept: Value) -> Value:
                sent = federated_broadcast(server)
                return personal(federated_map(own, (sent, trained, kept)), data)

            server = FederatedType(type_of(self._sent(self.initialize_server())), SERVER)
            flags, kept = (
                FederatedType("bool", CLIENTS),
                self.round.type_signature.parts[0].parts[-1],
            )
            built = federated_computation(evaluate, server, data, flags, kept)
            built._client_state = ClientState(self.client_state, advances=False)
            built._resident, built._readable = self.round._resident, personal._readable
            vars(built)["_pairs"] = self, evaluation
            return built

        return cache(build)

    def set_model_weights(self, state: Tree, weights: Weights) -> Tree:
        """A copy of `state` in which the server has other weights."""
        if self.weights_of and not self.with_weights:
            raise InputTypeError(
                "This process was made without `with_weights`, so it cannot set them."
            )
        server = state if self.client_state is None else state.server
        server = self.with_weights(server, weights) if self.with_weights else weights
        return server if self.client_state is None else state._replace(server=server)

    def _given_to(self, client_id: str, round_number: int) -> dict[str, Any]:
        def count(name: str) -> int:
            found = self.given[name](client_id, round_number)
            return check_integer(f"The number of {name} for {client_id!r}", found, 1, 2**31 - 1)

        return {name: count(name) if callable(x) else x for name, x in self.given.items()}

    def _given(self, server: Tree, cohort: Any, chosen: Mapping[str, Sequence[Any]]) -> list[Any]:
        """The argument of `round` that has what each client is given, if it takes one."""
        for name, values in chosen.items():
            if name not in self.given or len(values) != len(cohort):
                raise InputError(
                    f"This process's next takes {list(self.given)}, each a list with a value for "
                    f"each of the {len(cohort)} clients, but got {len(values)} for {name!r}."
                )
        if any(map(callable, self.given.values())):
            own = [self._given_to(name, int(server.round)) for name in client_ids(cohort)]
        else:
            own = [dict(self.given)] * len(cohort)
        own = [each | {name: chosen[name][i] for name in chosen} for i, each in enumerate(own)]
        return [own] if self.given else []

    def _next_with_clients(
        self, state: Tree, cohort: Iterable[Dataset], **given: Sequence[Any]
    ) -> tuple[Tree, Tree]:
        if self.client_state is None:
            return self.round(state, cohort, *self._given(state, cohort, given))
        ids, own = client_ids(cohort), self._given(state.server, cohort, given)
        before = [state.clients.get(client_id, self.client_state) for client_id in ids]
        server, metrics, after = self.round(state.server, cohort, *own, before)
        # A real site that was absent has no new state.
        changes = {name: kept for name, kept in zip(ids, after, strict=True) if kept is not None}
        clients = ClientStates.of(state.clients).updated(changes)
        if self.num_clients is not None and len(clients) > self.num_clients:
            raise InputError(
                f"{len(clients)} clients have now taken part, but num_clients is "
                f"{self.num_clients}. Give the size of the whole population, not of a cohort."
            )
        return StateWithClients(server, clients), metrics


def examples_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """Values of the types that a client is given."""
    return {name: 1 if callable(value) else value for name, value in given.items()}


def _check_round(round_: Computation, client_state: Any, has_given: bool) -> None:
    signature = round_.type_signature
    takes, gives = signature.parameter, signature.result
    count, form = 2, "(state, data) -> (state, metrics)"
    if client_state is not None:
        count, form = 3, "(state, data, client states) -> (state, metrics, client states)"
    form = form.replace("data", "data, given") if has_given else form
    sides = (takes, count + has_given), (gives, count)
    if not all(isinstance(side, StructType) and len(side) == size for side, size in sides):
        given = "without" if client_state is None else "with"
        raise FederatedTypeError(
            f"A round {given} `client_state` is {form}, but {round_.__name__} is {signature}."
        )
    if takes is not None and client_state is not None:
        if not (varies_by_client(takes.parts[-1]) and varies_by_client(gives.parts[2])):
            raise FederatedTypeError(
                "The clients' states must be one value at CLIENTS, such as {int32}@CLIENTS, but "
                f"{round_.__name__} is {signature}. Join several with federated_zip."
            )
        from_python(client_state, unplaced(takes.parts[-1]))
