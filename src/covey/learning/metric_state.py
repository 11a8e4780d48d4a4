"""Metrics that are sums over examples, until they are finalised."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.errors import FederatedTypeError


@dataclass(frozen=True)
class Metric:
    """A metric that is no plain mean.

    `statistics(output, label)` gives arrays with one entry for each example along their first
    axis. They are summed over examples and clients, and `finalize(sums)` makes the result.
    """

    statistics: Callable[[Any, Any], Any]
    finalize: Callable[[Any], Any]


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
                if any(jnp.shape(x)[:1] != (rows,) for x in jax.tree.leaves(found[name])):
                    raise FederatedTypeError(
                        f"The statistics of {name!r} need one entry for each example along "
                        "their first axis. Do not sum them."
                    )
            else:
                found[name] = one_per_example(f"The metric {name!r}", metric(output, label), rows)
        return found | {"num_examples": jnp.ones(rows, jnp.int32)}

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

    def total(values: Any) -> Any:
        floating = jnp.issubdtype(values.dtype, jnp.floating)
        dtype = jnp.promote_types(values.dtype, jnp.float32 if floating else jnp.int32)
        real = None if mask is None else mask.reshape(-1, *[1] * (values.ndim - 1))
        return jnp.sum(values, axis=0, dtype=dtype, where=real)

    return jax.tree.map(total, statistics)


def one_per_example(what: str, values: Any, rows: int) -> Any:
    if jnp.shape(values) not in ((rows,), (rows, 1)):
        cure = (
            "Reduce over the other axes, and check that output and label have matching shapes."
            if jnp.ndim(values)
            else "Leave out the mean or sum over the batch: covey takes it."
        )
        raise FederatedTypeError(
            f"{what} must give one value for each example, but for {rows} examples its shape is "
            f"{list(jnp.shape(values))}. {cure}"
        )
    return jnp.reshape(values, rows)
