"""The one model interface that the algorithms use. Each kind of model adapts to it."""

import abc
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from covey.core import structs
from covey.core.computation import Computation
from covey.core.datasets.table import row_type_of
from covey.core.errors import FederatedTypeError
from covey.core.tracing import federated_computation
from covey.core.types import SequenceType, StructType, Type, to_type
from covey.core.values import from_python, owned, to_python, type_of
from covey.learning.local_work import LocalWork


class ModelWeights(NamedTuple):
    """Weights of which only some are trained."""

    trainable: Any
    non_trainable: Any = ()


class BatchOutput(NamedTuple):
    """One pass over a batch. `loss` is its mean. Without `num_examples`, the predictions count."""

    loss: Any
    predictions: Any
    num_examples: Any = None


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

    @property
    def evaluation_types(self) -> tuple[Type, Type]:
        return type_of(self.initial_weights), SequenceType(self.input_spec)

    @abc.abstractmethod
    def counted_evaluation(self, stepwise: bool) -> Computation:
        """A local computation from `(weights, dataset)` to the result of `counted`."""

    def evaluation(self, stepwise: bool) -> Computation:
        """A local computation from `(weights, dataset)` to unfinalised metrics."""
        local = self.counted_evaluation(stepwise)

        @federated_computation(*self.evaluation_types)
        def evaluate_locally(weights: Any, data: Any) -> Any:
            return local(weights, data)["local_outputs"]

        return evaluate_locally

    @abc.abstractmethod
    def finalize_metrics(self, state: Any) -> Any:
        """Turns unfinalised metrics, or their sum over clients, into results."""

    def finalizer(self) -> Any:
        """`finalize_metrics`, as an operator takes it."""
        return self.finalize_metrics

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


def example_batch(input_spec: StructType) -> Any:
    """Three rows of ones, on which a model is tried to find the types of its results."""
    columns = (np.full((3, *t.dims[1:]), 1, t.dtype) for t in input_spec.tensors)
    return structs.build(columns, input_spec)


def counted(metrics: Any, examples: Any) -> dict[str, Any]:
    return {"local_outputs": metrics, "num_examples": examples}


def checked_copy(weights: Any, like: Any) -> Any:
    """NumPy copies of `weights`, which must have the type of `like`, in its containers."""
    type_ = type_of(like)
    return to_python(from_python(weights, type_), type_, lambda x: owned(x).copy())


def leaves(value: Any) -> list[Any]:
    return structs.leaves_of(value, structs.outline(value))


def checksum(weights: Any) -> str:
    total = 0
    for leaf in leaves(weights):
        total = zlib.crc32(np.asarray(leaf).tobytes(), total)
    return f"{total:08x}"
