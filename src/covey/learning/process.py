"""A learning algorithm as users drive it, round by round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from covey.aggregators.base import Aggregator
from covey.core.computation import Computation


class StateWithClients(NamedTuple):
    """The state of an algorithm whose clients keep something between rounds.

    `clients` maps the id of each client that has taken part to what it keeps.
    """

    server: Any
    clients: Mapping[str, Any]


@dataclass(frozen=True)
class LearningProcess:
    """`initialize()` makes a state, and `next(state, cohort)` returns `(state, metrics)`.

    `round` is the federated computation behind `next`. Where clients keep state, it is
    `(state, data, client states) -> (state, metrics, client states)`, and `client_state` is what
    a client holds before its first round. Otherwise `next` is `round` itself.

    `settings` identify the algorithm in JSON, so that a run can refuse to resume as another.
    `unprotected` names what the server learns other than through `aggregator`.
    """

    initialize_server: Computation
    round: Computation
    weights_of: Callable[[Any], Any]
    with_weights: Callable[[Any, Any], Any]
    client_state: Any = None
    aggregator: Aggregator | None = None
    describe: Callable[[], Mapping[str, Any]] = dict
    unprotected: Sequence[str] = ()

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        return self.describe()

    @property
    def initialize(self) -> Callable[[], Any]:
        if self.client_state is None:
            return self.initialize_server
        return lambda: StateWithClients(self.initialize_server(), {})

    @property
    def next(self) -> Callable[..., Any]:
        return self.round if self.client_state is None else self._next_with_clients

    def get_model_weights(self, state: Any) -> Any:
        """The model's weights in `state`, shaped like its `initial_weights`."""
        return self.weights_of(state if self.client_state is None else state.server)

    def set_model_weights(self, state: Any, weights: Any) -> Any:
        """A copy of `state` with other weights."""
        if self.client_state is None:
            return self.with_weights(state, weights)
        return state._replace(server=self.with_weights(state.server, weights))

    def _next_with_clients(self, state: StateWithClients, cohort: Any) -> tuple[Any, Any]:
        ids = client_ids(cohort)
        before = [state.clients.get(client_id, self.client_state) for client_id in ids]
        server, metrics, after = self.round(state.server, cohort, before)
        updated = dict(zip(ids, after, strict=True))
        return StateWithClients(server, {**state.clients, **updated}), metrics


def client_ids(cohort: Any) -> list[str]:
    ids = getattr(cohort, "client_ids", None)
    ids = [getattr(data, "_owner", None) for data in cohort] if ids is None else list(ids)
    if not all(isinstance(client_id, str) for client_id in ids):
        raise TypeError(
            "This algorithm keeps state for each client, so it must know who they are. "
            "Pass `clients.datasets(ids)` as the cohort."
        )
    if len(set(ids)) < len(ids):
        twice = next(client_id for client_id in ids if ids.count(client_id) > 1)
        raise ValueError(f"The client {twice!r} keeps state, so it can join a round only once.")
    return ids
