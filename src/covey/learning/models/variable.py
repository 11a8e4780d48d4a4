"""A model as an object with mutable weights, which keeps its own metrics."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from covey.backends import python_computation
from covey.core.computation import Computation
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, InputTypeError, add_context
from covey.core.representation import structs
from covey.core.representation.values import type_of
from covey.learning.models.base import (
    BatchOutput,
    Evaluable,
    checked_copy,
    counted,
)
from covey.learning.models.batches import batch_spec, example_batch
from covey.learning.models.variable_weights import (
    read_weights,
    replaced_weights,
    require_use,
    write_weights,
)
from covey.learning.trees import Batch, Tree, Weights, leaves


class VariableModel(abc.ABC):
    """Each client builds one, sets its `weights`, and passes its batches through it in order.

    The methods run as ordinary Python on NumPy arrays. `input_spec` is the type of a batch.
    The arrays in `weights` are set in place. `trainable_variables` and `non_trainable_variables`
    may stand in for it. The model is first tried on a made-up batch of ones.
    """

    weights: Weights
    input_spec: Any

    @abc.abstractmethod
    def forward_pass(self, batch: Batch, training: bool = True) -> BatchOutput:
        """Runs the model on a batch, and adds the batch to the model's metrics."""

    @abc.abstractmethod
    def report_local_unfinalized_metrics(self) -> Mapping[str, Any]:
        """The metrics so far, by name, in a form that can be summed over clients."""

    @abc.abstractmethod
    def metric_finalizers(self) -> Mapping[str, Callable[[Any], Any]]:
        """For each metric, the function that turns its sum into the result."""


class AdaptedVariableModel(Evaluable):
    """Adds "loss" and "num_examples" from the batches' outputs, unless the model reports them."""

    def __init__(self, build: Callable[[], VariableModel], first: VariableModel) -> None:
        second = build()
        if second is first:
            raise InputError(
                "model_fn returned the same VariableModel twice, so the clients' metrics would "
                "mix. Build a new one in each call."
            )
        self._build = build
        self.initial_weights = read_weights(first)
        self._replaced = replaced_weights(first, second)
        self.input_spec = batch_spec(first.input_spec)
        own, reported = first.metric_finalizers(), first.report_local_unfinalized_metrics()
        if set(own) != set(reported):
            raise InputError(
                f"The model reports the metrics {list(reported)} but has finalizers for "
                f"{list(own)}. Give one finalizer for each metric."
            )
        self._try_out()
        mean_loss = {"loss": lambda s: s[0] / s[1]} if self._has_loss else {}
        self._finalizers: dict[str, Any] = {**mean_loss, "num_examples": np.int32, **own}

    def counted_evaluation(self, stepwise: bool) -> Computation:
        @python_computation(*self.evaluation_types, returns=type_of(self._sample))
        def evaluate_locally(weights: Weights, data: Dataset) -> Tree:
            return self._evaluate(weights, data)

        return evaluate_locally

    def finalize_metrics(self, state: Tree) -> Tree:
        with np.errstate(all="ignore"):
            return {name: finalize(state[name]) for name, finalize in self._finalizers.items()}

    def finalizer(self) -> Computation:
        state = self._sample["local_outputs"]
        with _on_made_up_batch():
            returns = type_of(self.finalize_metrics(checked_copy(state, state)))
        return python_computation(type_of(state), returns=returns)(self.finalize_metrics)

    def _loaded(self, weights: Weights) -> VariableModel:
        model = self._build()
        write_weights(model, weights, self._replaced)
        return model

    def _try_out(self) -> None:
        """Finds the metrics' types, and checks that the model sees the weights it is given."""
        batches = [example_batch(self.input_spec)]
        model = self._loaded(self.initial_weights)
        with _on_made_up_batch():
            output = _forward(model, batches[0])
            reported = leaves(dict(model.report_local_unfinalized_metrics()))
        self._has_loss = output.loss is not None
        # A total that begins as Python's 0 may meet its first float on any batch.
        self._widened = [type(leaf) is int for leaf in reported]
        with _on_made_up_batch():
            self._sample = self._evaluate(self.initial_weights, batches)
        with np.errstate(all="ignore"):
            for position in sorted(self._replaced):
                require_use(self._build(), position, lambda model: _forward(model, batches[0]))

    def _evaluate(self, weights: Weights, batches: Iterable[Any]) -> dict[str, Any]:
        model = self._loaded(weights)
        loss, examples = 0.0, 0
        for batch in batches:
            output = _forward(model, batch)
            if (output.loss is not None) != self._has_loss:
                raise InputTypeError("forward_pass must give a loss for every batch, or for none.")
            rows = output.num_examples
            if rows is None:
                rows = len(leaves(batch if output.predictions is None else output.predictions)[0])
            examples += int(rows)
            loss += float(np.mean(output.loss)) * int(rows) if self._has_loss else 0
        standard = {"loss": (loss, float(examples))} if self._has_loss else {}
        own = dict(model.report_local_unfinalized_metrics())
        found = leaves(own)
        if len(found) == len(self._widened):  # if not, the check of the result's type says how
            pairs = zip(found, self._widened, strict=True)
            found = [np.float64(leaf) if widen else leaf for leaf, widen in pairs]
        own = structs.build(found, structs.outline(own))
        return counted({**standard, "num_examples": examples, **own}, examples)


def _forward(model: VariableModel, batch: Batch) -> BatchOutput:
    output = model.forward_pass(batch, training=False)
    if not isinstance(output, BatchOutput):
        raise InputTypeError(f"forward_pass must return a BatchOutput, not {output!r}.")
    return output


@contextlib.contextmanager
def _on_made_up_batch() -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        add_context(
            error,
            "This happened on a made-up batch of three rows of ones, not on your data. covey runs "
            "the model on it to find the types of its metrics, so the model must accept it.",
        )
        raise
