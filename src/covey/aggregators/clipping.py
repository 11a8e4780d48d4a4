"""Wrappers that limit each client's L2 norm, to a fixed value or to a quantile of the norms.

Sun, Kairouz, Suresh and McMahan, "Can you really backdoor federated learning?", 2019, for clipping.
For its adaptive form, Andrew, Thakkar, McMahan and Ramaswamy, "Differentially private learning with
adaptive clipping", 2021, and Charles et al., "On large-cohort training for federated learning",
2021: each client says whether its norm is within the estimate, which then moves geometrically.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

import covey
from covey import StructType, Type, Value
from covey.aggregators.base import Aggregator, at_server
from covey.aggregators.common import ONE, conclude, member_type, starting, vectors_of
from covey.core.checks import check_instance, check_number
from covey.core.errors import InputError
from covey.templates import MeasuredProcessOutput

_NORMS = "[1e-30, 1e30]"  # well inside float32


@dataclass(frozen=True)
class Quantile:
    """A norm that adapts: `multiplier` times a running estimate of the quantile `target`.

    The estimate starts at `initial`. Each round multiplies it by
    `exp(learning_rate * (target - the share of clients within it))`.
    """

    target: float
    _: KW_ONLY
    initial: float = 1.0
    learning_rate: float = 0.2
    multiplier: float = 1.0

    def __post_init__(self) -> None:
        limits = {"target": "(0, 1)", "initial": _NORMS}
        limits |= {"learning_rate": "(0, 10]", "multiplier": "[1e-6, 1e6]"}
        for name, interval in limits.items():
            object.__setattr__(self, name, check_number(name, getattr(self, name), interval))

    def moved(self, estimate: np.float32, share: float) -> np.float32:
        """The next estimate, after a round in which `share` of the clients were within it."""
        step = np.clip(self.learning_rate * (self.target - float(share)), -100, 100)
        return np.float32(np.clip(float(estimate) * np.exp(step), 1e-30, 1e30))


def check_norm(name: str, norm: float | Quantile) -> float | Quantile:
    return norm if isinstance(norm, Quantile) else check_number(name, norm, _NORMS)


def first_estimate(norm: float | Quantile) -> Any:
    """The state that a norm needs: none if it is fixed."""
    return np.float32(norm.initial) if isinstance(norm, Quantile) else ()


def limit_of(norm: float | Quantile, estimate: Any) -> Any:
    """The norm in force, given the state that `first_estimate` began."""
    return estimate * np.float32(norm.multiplier) if isinstance(norm, Quantile) else norm


def clipped(inner: Aggregator, max_norm: float | Quantile) -> Aggregator:
    """Scales a value whose norm is above `max_norm` down to it. One that is not finite is rejected.

    Measures `clipped`, `rejected` and the `clipped_above` norm, unless `inner` is private.
    """
    return _limited("clipped", inner, max_norm)


def zeroed(inner: Aggregator, max_norm: float | Quantile) -> Aggregator:
    """Replaces a value whose norm is above `max_norm` by zeros, which keep its weight. One that is
    not finite is rejected.

    Measures `zeroed`, `rejected` and the `zeroed_above` norm, unless `inner` is private.
    """
    return _limited("zeroed", inner, max_norm)


def _limited(verb: str, inner: Aggregator, max_norm: float | Quantile) -> Aggregator:
    check_instance(f"What {verb} wraps", inner, Aggregator, "an aggregator, such as mean()")
    max_norm = check_norm("max_norm", max_norm)
    if isinstance(max_norm, Quantile) and inner.mechanism is not None:
        raise InputError(
            f"A norm that adapts without noise would void the guarantee of {inner}: through it, "
            "one client changes what all the others send. Give a fixed max_norm, or pass the "
            "Quantile to private_mean as its clip_norm."
        )

    def init(value_type: Type) -> Value:
        estimate = starting(first_estimate(max_norm))(value_type)
        return covey.federated_zip(
            {"estimate": estimate, "inner": at_server(inner.init(value_type))}
        )

    def adapt(estimate: Any, total: Any) -> Any:
        found = {verb: int(total["over"]), "rejected": int(total["rejected"])}
        found[f"{verb}_above"] = limit_of(max_norm, estimate)
        if isinstance(max_norm, Quantile) and total["voters"]:
            estimate = max_norm.moved(estimate, total["within"] / total["voters"])
        return estimate, (), found

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = vectors_of(value)

        def limit_norm(value: Any, weight: Any, estimate: Any) -> Any:
            limit = limit_of(max_norm, estimate)
            tensors, norm = vectors.clip(vectors.tensors(value), limit)
            if verb == "zeroed":
                tensors = [jnp.where(norm > limit, 0, x) for x in tensors]
            facts = {"over": norm > limit, "rejected": jnp.isnan(norm)}
            if isinstance(max_norm, Quantile):
                facts |= {"within": norm <= estimate, "voters": ~jnp.isnan(norm)}
            counts = {name: ONE * (fact & (weight != 0)) for name, fact in facts.items()}
            weight = jnp.where(jnp.isnan(norm), 0, weight)
            return vectors.from_tensors(tensors), weight, {**counts, "clients": ONE}

        sent = covey.federated_broadcast(state["estimate"])
        value, weight, upload = covey.federated_map(limit_norm, (value, weight, sent))
        after, result, measurements = inner.update(state["inner"], value, weight)
        estimate = state["estimate"]
        if inner.mechanism is None:  # else these counts, which have no noise, stay at the clients
            types = {verb: "int32", "rejected": "int32", f"{verb}_above": "float32"}
            total = covey.federated_sum(upload)
            estimate, _, own = conclude(
                adapt, estimate, total, upload=upload, result=StructType([]), measures=types
            )
            measurements = _joined(own, measurements)
        state = covey.federated_zip({"estimate": estimate, "inner": at_server(after)})
        return MeasuredProcessOutput(state, result, measurements)

    return Aggregator(init, update, f"{verb}({inner}, max_norm={max_norm})", inner.mechanism)


def _joined(own: dict[str, Value], inner: dict[str, Value]) -> dict[str, Value]:
    """One dict of measurements. Counts that both have are added up."""

    def add(a: Any, b: Any) -> Any:
        return a + b

    joined = dict(own)
    if "bytes_uploaded" not in inner:  # the wrapper's own few bytes would pass for the total
        del joined["bytes_uploaded"]
    for name, measured in inner.items():
        if name in ("bytes_uploaded", "rejected"):
            step = covey.python_computation(add, returns=member_type(own[name]))
            joined[name] = covey.federated_map(step, (own[name], measured))
        else:
            joined[f"inner_{name}" if name in own else name] = measured
    return joined
