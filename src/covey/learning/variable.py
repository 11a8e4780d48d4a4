"""A model as an object with mutable weights, which keeps its own metrics."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from covey.backends import python_computation
from covey.core.computation import Computation
from covey.core.values import type_of
from covey.learning.model import (
    BatchOutput,
    Model,
    batch_spec,
    checked_copy,
    counted,
    example_batch,
    leaves,
)


class VariableModel(abc.ABC):
    """Each client builds one, sets its `weights`, and passes its batches through it in order.

    The methods run as ordinary Python on NumPy arrays. `input_spec` is the type of a batch.
    """

    weights: Any
    input_spec: Any

    @abc.abstractmethod
    def forward_pass(self, batch: Any, training: bool = True) -> BatchOutput:
        """Runs the model on a batch, and adds the batch to the model's metrics."""

    @abc.abstractmethod
    def report_local_unfinalized_metrics(self) -> Mapping[str, Any]:
        """The metrics so far, by name, in a form that can be summed over clients."""

    @abc.abstractmethod
    def metric_finalizers(self) -> Mapping[str, Callable[[Any], Any]]:
        """For each metric, the function that turns its sum into the result."""


class AdaptedVariableModel(Model):
    """Adds "loss" and "num_examples" from the batches' outputs, unless the model reports them."""

    def __init__(self, build: Callable[[], VariableModel], first: VariableModel) -> None:
        if build() is first:
            raise ValueError(
                "model_fn returned the same VariableModel twice, so the clients' metrics would "
                "mix. Build a new one in each call."
            )
        self._build = build
        self.initial_weights = checked_copy(first.weights, first.weights)
        self.input_spec = batch_spec(first.input_spec)
        own, reported = first.metric_finalizers(), first.report_local_unfinalized_metrics()
        if set(own) != set(reported):
            raise ValueError(
                f"The model reports the metrics {list(reported)} but has finalizers for "
                f"{list(own)}. Give one finalizer for each metric."
            )
        self._finalizers = {"loss": lambda s: s[0] / s[1], "num_examples": np.int32, **own}
        with np.errstate(all="ignore"):
            self._sample = self._evaluate(self.initial_weights, [example_batch(self.input_spec, 0)])

    def counted_evaluation(self, stepwise: bool) -> Computation:
        @python_computation(*self.evaluation_types, returns=type_of(self._sample))
        def evaluate_locally(weights: Any, data: Any) -> Any:
            return self._evaluate(weights, data)

        return evaluate_locally

    def finalize_metrics(self, state: Any) -> Any:
        with np.errstate(all="ignore"):
            return {name: finalize(state[name]) for name, finalize in self._finalizers.items()}

    def finalizer(self) -> Computation:
        state = self._sample["local_outputs"]
        returns = type_of(self.finalize_metrics(checked_copy(state, state)))
        return python_computation(type_of(state), returns=returns)(self.finalize_metrics)

    def training(self, optimizer: Any, work: Any) -> NoReturn:
        raise TypeError("A VariableModel can only be evaluated. To train, use a FunctionalModel.")

    def describe(self, optimizer: Any) -> dict[str, Any]:
        return {"batch": str(self.input_spec), "metrics": list(self._finalizers)}

    def _evaluate(self, weights: Any, batches: Iterable[Any]) -> dict[str, Any]:
        model = self._build()
        model.weights = checked_copy(weights, weights)
        loss, examples = 0.0, 0
        for batch in batches:
            output = model.forward_pass(batch, training=False)
            if not isinstance(output, BatchOutput):
                raise TypeError(f"forward_pass must return a BatchOutput, not {output!r}.")
            rows = output.num_examples
            rows = len(leaves(output.predictions)[0]) if rows is None else int(rows)
            loss, examples = loss + float(np.mean(output.loss)) * rows, examples + rows
        standard = {"loss": (loss, float(examples)), "num_examples": examples}
        return counted({**standard, **model.report_local_unfinalized_metrics()}, examples)
