"""Wrappers that limit each client's L2 norm before another aggregator sees it.

Sun, Kairouz, Suresh and McMahan, "Can you really backdoor federated learning?", 2019, for
clipping; Charles et al., "On large-cohort training for federated learning", 2021, for its
adaptive form.
"""

from typing import Any

import jax.numpy as jnp

from covey.aggregators.base import Aggregator, at_server
from covey.aggregators.quantile import Quantile, check_norm, first_estimate, limit_of
from covey.aggregators.steps import ONE, conclude, in_numpy, starting, vectors_of
from covey.core.errors import InputError, InputTypeError
from covey.core.operators import federated_broadcast, federated_map, federated_sum, federated_zip
from covey.core.tracing import Value
from covey.core.types import StructType, Type
from covey.templates import MeasuredProcessOutput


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
    if not isinstance(inner, Aggregator):
        raise InputTypeError(f"{verb} wraps an aggregator, such as mean(), not {inner!r}.")
    max_norm = check_norm("max_norm", max_norm)
    if isinstance(max_norm, Quantile) and inner.mechanism is not None:
        raise InputError(
            f"A norm that adapts without noise would void the guarantee of {inner}: through it, "
            "one client changes what all the others send. Give a fixed max_norm, or pass the "
            "Quantile to private_mean as its clip_norm."
        )

    def init(value_type: Type) -> Value:
        estimate = starting(first_estimate(max_norm))(value_type)
        return federated_zip({"estimate": estimate, "inner": at_server(inner.init(value_type))})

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

        sent = federated_broadcast(state["estimate"])
        value, weight, upload = federated_map(limit_norm, (value, weight, sent))
        after, result, measurements = inner.update(state["inner"], value, weight)
        estimate = state["estimate"]
        if inner.mechanism is None:  # else these counts, which have no noise, stay at the clients
            types: dict[str, Any] = {verb: "int32", "rejected": "int32", f"{verb}_above": "float32"}
            total = federated_sum(upload)
            estimate, _, own = conclude(
                adapt, estimate, total, upload=upload, result=StructType([]), **types
            )
            measurements = _joined(own, measurements)
        state = federated_zip({"estimate": estimate, "inner": at_server(after)})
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
            joined[name] = in_numpy(add, own[name].type_signature.parts[0], own[name], measured)
        else:
            joined[f"inner_{name}" if name in own else name] = measured
    return joined
