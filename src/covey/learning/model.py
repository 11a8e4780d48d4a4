"""The one model interface that the algorithms use. Each kind of model adapts to it."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

from covey.core.errors import FederatedTypeError
from covey.core.table import row_type_of
from covey.core.types import StructType, Type, to_type
from covey.learning.local_work import LocalWork


class ModelWeights(NamedTuple):
    """Weights of which only some are trained."""

    trainable: Any
    non_trainable: Any = ()


class Parts(NamedTuple):
    """A model's weights by what becomes of them in a round.

    `trainable` goes through the optimisers. `buffers`, such as BatchNorm's statistics, change in
    the forward pass and are averaged. `frozen` never changes and never leaves a client.
    """

    trainable: Any
    buffers: Any = ()
    frozen: Any = ()


class Received(NamedTuple):
    """What the server sends to each client. `shared` is the algorithm's own."""

    weights: Parts
    shared: Any
    round: Any


class ClientResult(NamedTuple):
    """What a client's work in a round gives.

    `update` goes to the aggregator: for FedAvg, the change in the trainable weights. `metrics`
    are unfinalised. `examples` counts each row used once. `kept` stays with the client.
    """

    update: Any
    buffers: Any
    metrics: Any
    examples: Any
    kept: Any = ()


class Model(abc.ABC):
    """`initial_weights` are in the user's own form, and `input_spec` is the type of a batch."""

    initial_weights: Any
    input_spec: StructType

    def split(self, weights: Any) -> Parts:
        if isinstance(self.initial_weights, ModelWeights):
            return Parts(weights.trainable, (), weights.non_trainable)
        return Parts(weights)

    def join(self, parts: Parts) -> Any:
        if isinstance(self.initial_weights, ModelWeights):
            return ModelWeights(parts.trainable, parts.frozen)
        return parts.trainable

    @abc.abstractmethod
    def evaluation(self, stepwise: bool) -> Any:
        """A local function of `(weights, dataset)` that gives unfinalised metrics."""

    @abc.abstractmethod
    def finalize_metrics(self, state: Any) -> Any:
        """Turns unfinalised metrics, or their sum over clients, into results."""

    @abc.abstractmethod
    def training(self, optimizer: Any, work: LocalWork) -> Any:
        """A local function of `(Received, dataset)` that trains, and gives a `ClientResult`."""

    @abc.abstractmethod
    def describe(self, optimizer: Any) -> dict[str, Any]:
        """JSON that tells this model, trained with this client optimiser, from others."""


def batch_spec(input_spec: Any) -> StructType:
    spec: Type = to_type(input_spec)
    paired = isinstance(spec, StructType) and (
        {"x", "y"} <= set(spec.names) or spec.names == (None, None)
    )
    if not isinstance(spec, StructType) or not paired or row_type_of(spec) is None:
        raise FederatedTypeError(
            "input_spec is the type of a batch: x and y, by name or as a pair, with '?' for the "
            f"number of rows and all other sizes known, as in '<x=float32[?,784],y=int32[?]>'. "
            f"Got {spec}."
        )
    return spec


def inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        return batch["x"], batch["y"]
    return (batch.x, batch.y) if hasattr(batch, "x") else (batch[0], batch[1])
