"""Metrics that are sums over examples, until they are finalised."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.errors import FederatedTypeError


@dataclass(frozen=True)
class Metric:
    """A metric that is no plain mean.

    `statistics(output, label)` gives arrays with one entry for each example along their first
    axis. They are summed over examples and clients, and `finalize(sums)` makes the result.
    """

    statistics: Callable[[Any, Any], Any]
    finalize: Callable[[Any], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tally:
    """A statistic that counts: each example adds one to its `cells` of a table of `size` cells.

    The sum has one more cell, at the end, for whatever lies outside the table.
    """

    cells: Any
    size: int = field(metadata={"static": True})


class MetricSet:
    """The loss, the user's metrics and the number of examples."""

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        self.metrics = dict(metrics or {})
        for name, metric in self.metrics.items():
            if name in ("loss", "num_examples"):
                raise ValueError(f"{name!r} is always reported. Give the metric another name.")
            if not (callable(metric) or isinstance(metric, Metric)):
                raise TypeError(
                    f"The metric {name!r} must be a function of (output, label) that gives one "
                    f"value for each example, or a Metric, not {metric!r}."
                )

    def statistics(self, losses: Any, output: Any, label: Any) -> dict[str, Any]:
        """What each example adds to the sums."""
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
            else:
                found[name] = one_per_example(f"The metric {name!r}", metric(output, label), rows)
        return found | {"num_examples": namespace(losses).ones(rows, np.int32)}

    def finalize(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """With no examples, the means are NaN."""
        count = sums["num_examples"]
        results = {"loss": sums["loss"] / count}
        for name, metric in self.metrics.items():
            is_mean = not isinstance(metric, Metric)
            results[name] = sums[name] / count if is_mean else metric.finalize(sums[name])
        return results | {"num_examples": count}


def summed(statistics: Any, mask: Any = None) -> Any:
    """Sums over the real rows, in at least 32 bits."""

    def real(values: Any) -> Any:
        return True if mask is None else mask.reshape(-1, *[1] * (values.ndim - 1))

    def total(values: Any) -> Any:
        if isinstance(values, Tally):
            cells, size = values.cells, values.size
            cells = namespace(cells).where((cells >= 0) & (cells < size), cells, size)
            if isinstance(cells, np.ndarray):
                return np.bincount(cells.ravel(), minlength=size + 1).astype(np.int32)
            return jnp.zeros(size + 1, jnp.int32).at[cells].add(jnp.int32(real(cells)))
        floating = jnp.issubdtype(values.dtype, jnp.floating)
        dtype = jnp.promote_types(values.dtype, jnp.float32 if floating else jnp.int32)
        if mask is None:
            return values.sum(axis=0, dtype=dtype)
        return jnp.sum(values, axis=0, dtype=dtype, where=real(values))

    return jax.tree.map(total, statistics, is_leaf=lambda node: isinstance(node, Tally))


def namespace(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp


def one_per_example(what: str, values: Any, rows: int) -> Any:
    if np.shape(values) not in ((rows,), (rows, 1)):
        cure = (
            "Reduce over the other axes, and check that output and label have matching shapes."
            if np.ndim(values)
            else 'Leave out the mean over the batch, as with reduction="none": covey takes it.'
        )
        raise FederatedTypeError(
            f"{what} must give one value for each example, but for {rows} examples its shape is "
            f"{list(np.shape(values))}. {cure}"
        )
    return values.reshape(rows)
