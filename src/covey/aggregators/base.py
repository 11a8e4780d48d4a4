"""The protocol that all aggregators share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import covey
from covey import CLIENTS, SERVER, FederatedType, Type, Value
from covey.privacy import Buffered, Gaussian, Tree, marked
from covey.templates import MeasuredProcess, MeasuredProcessOutput


@dataclass(frozen=True)
class Aggregator:
    """A way to combine the clients' values, as two functions that use the federated operators.

    `init(value_type)` returns the state, at the server. `update(state, value, weight)` takes each
    client's value and float32 weight, and returns a `MeasuredProcessOutput` of the new state, the
    result and a dict of measurements, all at the server. A client of weight zero does not count,
    and if no client counts the result is zeros.

    `name` says what it does, with all its settings. `mechanism` describes the noise of an
    aggregator that is differentially private, for the accountant, which takes its word for the
    noise and finds its uses in a round.
    """

    init: Callable[[Type], Value]
    update: Callable[[Value, Value, Value], MeasuredProcessOutput]
    name: str = "custom"
    mechanism: Gaussian | Tree | Buffered | None = None

    def __post_init__(self) -> None:
        if self.mechanism is not None:
            object.__setattr__(self, "update", marked(self.update, self.mechanism))

    def create(self, value_type: Any) -> MeasuredProcess:
        """A process that aggregates values of one type: `next(state, values, weights)`."""
        member = covey.to_type(value_type)
        initialize = covey.federated_computation(lambda: self.init(member))
        takes = FederatedType(member, CLIENTS), FederatedType("float32", CLIENTS)

        @covey.federated_computation(initialize.type_signature.result, *takes)
        def aggregate(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
            return MeasuredProcessOutput(*map(at_server, self.update(state, value, weight)))

        return MeasuredProcess(initialize, aggregate)

    def __repr__(self) -> str:
        return self.name


def at_server(values: Any) -> Value:
    """One value at the server, from a container of them that may be empty."""
    empty = isinstance(values, dict | tuple) and not values
    return covey.federated_value(values, SERVER) if empty else covey.federated_zip(values)
