"""Metrics that are sums over examples, until they are finalised."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.errors import FederatedTypeError, InputError, InputTypeError
from covey.learning.metrics.conventions import Order
from covey.learning.trees import Tree

MATCH_SHAPES = (
    "Each output seems to meet every label, as when shapes [n, 1] and [n] broadcast. Squeeze the "
    "output, as in output[:, 0], or give output and label the same shape."
)


@dataclass(frozen=True)
class Metric:
    """A metric that is no plain mean.

    `statistics(output, label)` gives arrays with one entry for each example along their first
    axis. They are summed over examples and clients, and `finalize(sums)` makes the result.
    """

    statistics: Callable[[Any, Any], Any]
    finalize: Callable[[Any], Any]


class BuiltinMetric(Metric):
    """One of `covey.learning.metrics`, which takes scores and class labels."""


class LogitMetric(BuiltinMetric):
    """A built-in metric that reads the output as logits."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tally:
    """A statistic that counts: each example adds one to its `cells` of a table of `size` cells.

    The sum has one more cell, at the end, for whatever lies outside the table.
    """

    cells: Any
    size: int = field(metadata={"static": True})


class MetricSet:
    """The loss, the user's metrics and the number of examples.

    `probabilities` says that the output is known to be probabilities.
    """

    def __init__(
        self, metrics: Mapping[str, Any] | None, probabilities: bool, order: Order
    ) -> None:
        self.metrics = dict(metrics or {})
        for name, metric in self.metrics.items():
            if name in ("loss", "loss_weight", "num_examples"):
                raise InputError(f"{name!r} is always reported. Give the metric another name.")
            if not (callable(metric) or isinstance(metric, Metric)):
                raise InputTypeError(
                    f"The metric {name!r} must be a function of (output, label) that gives one "
                    f"value for each example, or a Metric, not {metric!r}."
                )
            if probabilities and isinstance(metric, LogitMetric):
                raise InputError(
                    f"The metric {name!r} reads logits, but the model's last layer or its loss "
                    "says that the output is probabilities. Give the metric probabilities=True."
                )
            if isinstance(metric, BuiltinMetric):
                continue
            if isinstance(metric, Metric):  # it is covey's own form, so Keras's habit does not hold
                own = Order(order.label_first)
                self.metrics[name] = replace(
                    metric, statistics=own.of_metric(name, metric.statistics)
                )
            else:
                self.metrics[name] = order.of_metric(name, metric)

    def statistics(
        self, losses: Any, output: Tree, label: Tree, known: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """What each example adds to the sums. `known` has the functions' values, if they were
        computed in another framework."""
        rows = losses.shape[0]
        found = {"loss": losses}
        for name, metric in self.metrics.items():
            if isinstance(metric, Metric):
                found[name] = metric.statistics(output, label)
                if any(np.shape(x)[:1] != (rows,) for x in jax.tree.leaves(found[name])):
                    raise FederatedTypeError(
                        f"The statistics of {name!r} need one entry for each example along "
                        "their first axis. Do not sum them."
                    )
                if _has_rows_twice(metric, found[name], output, label, rows):
                    raise FederatedTypeError(
                        f"The statistics of {name!r} have the examples along two axes. "
                        + MATCH_SHAPES
                    )
            else:
                values = known[name] if known else metric(output, label)
                found[name] = one_per_example(f"The metric {name!r}", values, rows)
        return found | {"num_examples": namespace(losses).ones(rows, np.int32)}

    def finalize(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """With no examples, the means are NaN."""
        count = sums["num_examples"]
        results = {"loss": sums["loss"] / sums.get("loss_weight", count)}
        for name, metric in self.metrics.items():
            is_mean = not isinstance(metric, Metric)
            results[name] = sums[name] / count if is_mean else metric.finalize(sums[name])
        return results | {"num_examples": count}


def _has_rows_twice(metric: Metric, found: Any, output: Tree, label: Tree, rows: Any) -> bool:
    """An axis may be as long as the batch by chance, so the metric is tried on a row fewer."""

    def other_axes(statistics: Tree) -> list[tuple[int, ...]]:
        return [np.shape(x)[1:] for x in jax.tree.leaves(statistics)]

    if not isinstance(rows, int) or rows < 3 or all(rows not in s for s in other_axes(found)):
        return False
    fewer = jax.tree.map(lambda x: x[1:] if np.shape(x)[:1] == (rows,) else x, (output, label))
    return other_axes(metric.statistics(*fewer)) != other_axes(found)


def summed(statistics: Tree) -> Tree:
    """Sums over the rows, in at least 32 bits."""

    def total(values: Any) -> Tree:
        if isinstance(values, Tally):
            cells, size = values.cells, values.size
            cells = namespace(cells).where((cells >= 0) & (cells < size), cells, size)
            if isinstance(cells, np.ndarray):
                return np.bincount(cells.ravel(), minlength=size + 1).astype(np.int32)
            return jnp.zeros(size + 1, jnp.int32).at[cells].add(1)
        floating = jnp.issubdtype(values.dtype, jnp.floating)
        dtype = jnp.promote_types(values.dtype, jnp.float32 if floating else jnp.int32)
        return values.sum(axis=0, dtype=dtype)

    return jax.tree.map(total, statistics, is_leaf=lambda node: isinstance(node, Tally))


def namespace(array: Any) -> Tree:
    return np if isinstance(array, np.ndarray) else jnp


def one_per_example(what: str, values: Any, rows: int) -> Tree:
    if np.shape(values) not in ((rows,), (rows, 1)):
        if rows in np.shape(values)[1:]:
            cure = MATCH_SHAPES
        elif np.ndim(values):
            cure = "Check that output and label have matching shapes, then reduce the other axes."
        else:
            cure = 'Leave out the mean over the batch, as with reduction="none": covey takes it.'
        raise FederatedTypeError(
            f"{what} must give one value for each example, but for {rows} examples its shape is "
            f"{list(np.shape(values))}. {cure}"
        )
    return values if values.ndim == 1 else values.reshape(rows)
