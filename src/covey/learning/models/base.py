"""The one model interface that the algorithms use. Each kind of model adapts to it."""

import abc
import copy
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from covey.compiler.fusion import has_64_bits
from covey.core.computation import Computation, Function
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputTypeError
from covey.core.kernel import Kernel
from covey.core.representation import resident, structs
from covey.core.representation.values import from_python, owned, type_of
from covey.core.tracing import Value, federated_computation
from covey.core.types import SequenceType, StructType, Type
from covey.core.user_code.edits import Edits
from covey.core.user_code.freezing import Kept
from covey.learning.metrics.sums import MetricSet
from covey.learning.models.in_python import python_kernel
from covey.learning.models.local_work import Correction, Session
from covey.learning.optimizers import Optimizer, probe_optimizer, readable
from covey.learning.trees import Array, Batch, Tree, Weights, leaves

# `(totals, parts, columns, rows, words)` gives the totals, one for each trainable leaf, plus the
# clipped gradients of those rows of the columns. Each row has two random words, as for dropout.
# One more total, the last, counts the rows that added nothing.
Clipper = Callable[..., Sequence[Array]]
ROUNDING = 1 + 2.0**-16  # a norm counts for so much more, lest rounding carry it over the clip

_SCHEDULING = (
    "To schedule a setting, compute it from the round: an optimiser may be a function of the round "
    "number, as in `lambda parameters, round_number: ...`, the kit has `client.round`, and "
    "from_functions has `settings`. Or else build the process again."
)


class ModelWeights(NamedTuple):
    """Weights of which only some are trained."""

    trainable: Weights
    non_trainable: Weights = ()


class BatchOutput(NamedTuple):
    """One pass over a batch. `loss` is its mean. Without `num_examples`, the predictions count."""

    loss: Any
    predictions: Tree
    num_examples: Array | int | None = None


class Parts(NamedTuple):
    """A model's weights by what becomes of them in a round.

    `trainable` goes through the optimisers. `buffers`, such as BatchNorm's statistics, change in
    the forward pass and are averaged. `frozen` never changes and never leaves a client.
    """

    trainable: Weights
    buffers: Tree = ()
    frozen: Tree = ()


class Outcome(NamedTuple):
    """What a pass over a client's data gave. `metrics` are unfinalised."""

    change: Weights
    buffers: Tree
    metrics: Tree
    examples: Any
    steps: Any


class Evaluable(abc.ABC):
    """What evaluation needs of a model. `initial_weights` are in the user's own form, and
    `input_spec` is the type of a batch."""

    initial_weights: Weights
    input_spec: StructType
    edits = Edits()  # over the user's code, of which the model has a copy
    readable: Callable[[Tree], Tree] | None = None  # puts metrics into the form that users get

    def watching(self, computation: Computation, weights: Tree = (), *code: Any) -> Any:
        """Tells a computation that runs this model, and perhaps more `code`, what to warn of, and
        which of the `weights` that its argument begins with are frozen."""
        computation._edits = self.edits.including(*code, cure=_SCHEDULING)
        computation._readable = self.readable
        held = (resident.held(leaf) is not None for leaf in leaves(weights))
        computation._resident = frozenset(itertools.compress(itertools.count(), held))
        return computation

    @property
    def evaluation_types(self) -> tuple[Type, Type]:
        return type_of(self.initial_weights), SequenceType(self.input_spec)

    @abc.abstractmethod
    def counted_evaluation(self, stepwise: bool) -> Computation:
        """A local computation from `(weights, dataset)` to the result of `counted`."""

    def evaluation(self) -> Computation:
        """A local computation from `(weights, dataset)` to unfinalised metrics."""
        local = self.counted_evaluation(stepwise=False)

        @federated_computation(*self.evaluation_types)
        def evaluate_locally(weights: Value, data: Value) -> Value:
            return local(weights, data)["local_outputs"]

        return evaluate_locally

    @abc.abstractmethod
    def finalize_metrics(self, state: Tree) -> Tree:
        """Turns unfinalised metrics, or their sum over clients, into results."""

    def finalizer(self) -> Callable[[Tree], Tree]:
        """`finalize_metrics`, as an operator takes it."""
        return self.finalize_metrics


class Model(Evaluable):
    """A model that can be trained: a `FunctionalModel`, or the result of `from_flax`, `from_keras`
    or `from_torch`. Algorithms use it through `kit.Client`."""

    metric_set: MetricSet
    has_own_optimizer = False
    runs_python = False  # whether the server's step may be any Python too
    _code: Kept[dict[str, Any]] | None = None

    def _keep(self, *names: str, leave: Callable[[Any], bool] = lambda value: False) -> None:
        """Freezes the attributes that hold the user's code, and makes frozen weights resident."""
        code = {name: getattr(self, name) for name in (*names, "loss", "metric_set")}
        self._code, self.edits = Kept(code, leave), self.edits.including(code)
        vars(self).update(self._code.first)
        parts = self.split(self.initial_weights)
        outline = structs.outline(parts.frozen)
        frozen = structs.build(map(resident.hold, leaves(parts.frozen)), outline)
        if outline.leaves:
            self.initial_weights = self.join(parts._replace(frozen=frozen))

    def for_building(self) -> Self:
        """This model, or a copy of it if a variable that it reads was set for the next process."""
        if self._code is None or (code := self._code.for_building()) is self._code.first:
            return self
        twin, first = copy.copy(self), self._code.first
        vars(twin).update({n: code[n] for n in code if getattr(self, n) is first[n]}, _code=None)
        vars(twin).update(_shapes={})  # what was found by tracing the old code
        return twin

    @abc.abstractmethod
    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        """Local training, with an optimiser whose state starts anew."""

    @abc.abstractmethod
    def gradient(self, parts: Parts, session: Session) -> tuple[Weights, Outcome]:
        """The gradient of the mean loss over all examples, in floats of at least 32 bits."""

    @abc.abstractmethod
    def evaluate(self, parts: Parts, data: Dataset) -> Tree:
        """The unfinalised metrics, in evaluation mode."""

    @abc.abstractmethod
    def probe_loss(self) -> float:
        """The loss on a fixed batch, which tells this model's code from another's."""

    @abc.abstractmethod
    def clipper(self, clip_norm: float) -> Clipper:
        """Adds up gradients of single rows, in training mode, that are scaled to at most that
        norm. One that fails or is not finite adds nothing."""

    @abc.abstractmethod
    def batch_losses(self, parts: Parts, batches: Sequence[Batch]) -> tuple[list[Array], Tree]:
        """Each batch's losses in training mode, from the same random numbers, and the buffers
        after one of them."""

    def as_optax(self, optimizer: Optimizer, round_number: Array) -> Optimizer:
        """A client's optimiser in a form that JAX code can use."""
        return optimizer

    def lend(self, start: Parts, session: Session, function: Callable[..., object]) -> Outcome:
        raise InputTypeError(
            "Only a PyTorch model has a module to lend. In JAX, write your own steps with "
            "client.gradient(weights, data), or with client.data.reduce."
        )

    def lend_to_server(self, parts: Parts, function: Callable[[Any], object]) -> Parts:
        """The weights after `function(module)`."""
        raise InputTypeError("Only a model from from_torch has a module to lend to the server.")

    def python_kernel(self, typed: Function, known: tuple[Tree, ...]) -> Kernel:
        return python_kernel(typed, known, self.x64)

    def mean_loss(self, parts: Parts, data: Dataset) -> Array:
        sums = self.evaluate(parts, data)
        return sums["loss"] / sums.get("loss_weight", sums["num_examples"]).astype(
            sums["loss"].dtype
        )

    def local_computation(self, function: Callable[..., Tree], *known: Tree) -> Callable[..., Tree]:
        """`function`, which calls the methods above, as the operators take it. A model that must
        run it to find its type uses the `known` values for the arguments that have their types."""
        return function

    def split(self, weights: Weights) -> Parts:
        if isinstance(self.initial_weights, ModelWeights):
            return Parts(weights.trainable, (), weights.non_trainable)
        return Parts(weights)

    def join(self, parts: Parts) -> Weights:
        if isinstance(self.initial_weights, ModelWeights):
            return ModelWeights(parts.trainable, parts.frozen)
        return parts.trainable

    def finalize_metrics(self, state: Tree) -> Tree:
        return self.metric_set.finalize(state)

    @property
    def x64(self) -> bool:
        """Whether JAX needs its 64-bit mode for this model."""
        return has_64_bits(StructType([type_of(self.initial_weights), self.input_spec]))

    def describe(self) -> dict[str, Any]:
        """JSON that tells this model from others."""
        checksum = 0
        for leaf in leaves(self.initial_weights):
            checksum = zlib.crc32(np.ravel(leaf).view(np.uint8).data, checksum)
        return {
            "batch": str(self.input_spec),
            "initial weights": f"{checksum:08x}",
            "loss on a fixed batch": float(np.nan_to_num(self.probe_loss())),
            "metrics": list(self.metric_set.metrics),
        }

    def describe_optimizer(self, optimizer: Optimizer) -> tuple[list[Any], str]:
        """A client optimiser as JSON to compare, and as text to read."""
        trainable = self.split(self.initial_weights).trainable
        return probe_optimizer(optimizer, trainable), readable(optimizer)


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputTypeError(
            "Expected a FunctionalModel, or the result of from_flax, from_keras, from_torch or "
            f"from_functions, but got {model!r}."
        )
    for leaf in jax.tree.leaves(model.initial_weights):
        if dataclasses.is_dataclass(leaf):
            raise InputTypeError(
                f"To train weights that are held in a {type(leaf).__name__}, JAX must see inside "
                "it. Decorate the class with @jax.tree_util.register_dataclass."
            )


def counted(metrics: Tree, examples: Array | int) -> dict[str, Any]:
    return {"local_outputs": metrics, "num_examples": examples}


def checked_copy(weights: Weights, like: Weights) -> Weights:
    """NumPy copies of `weights`, which must have the type of `like`, in its containers. What equals
    a resident array of `like` is that array."""
    type_ = type_of(like)
    given = structs.flatten(from_python(weights, type_))
    pairs = zip(given, structs.leaves_of(like, type_), strict=True)
    return structs.build((owned(resident.reused(new, old)) for new, old in pairs), type_)
