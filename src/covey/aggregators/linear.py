"""The sum and the weighted mean (McMahan et al., 2017)."""

from typing import Any

from covey import Value, federated_map, federated_sum
from covey.aggregators.base import Aggregator
from covey.aggregators.common import ONE, conclude, divisor, if_counts, starting, vectors_of
from covey.templates import MeasuredProcessOutput


def mean() -> Aggregator:
    """The mean of the clients' values, weighted.

    >>> process = mean().create("float32")
    >>> process.next(process.initialize(), [1.0, 5.0], [3.0, 1.0]).result
    np.float32(2.0)
    """

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = vectors_of(value)

        def weigh(value: Any, weight: Any) -> Any:
            terms = [if_counts(weight, x) * weight for x in vectors.tensors(value)]
            return {"value": terms, "weight": weight, "clients": ONE}

        def divide(state: Any, total: Any) -> Any:
            weight = divisor(total["weight"])
            return state, vectors.from_tensors(x / weight for x in total["value"]), {}

        upload = federated_map(weigh, (value, weight))
        return conclude(divide, state, federated_sum(upload), upload=upload, result=vectors.type)

    return Aggregator(starting(), update, "mean()")


def sum() -> Aggregator:
    """The sum of the clients' values. Each counts once, unless its weight is zero."""

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = vectors_of(value)

        def select(value: Any, weight: Any) -> Any:
            return {"value": [if_counts(weight, x) for x in vectors.tensors(value)], "clients": ONE}

        def narrow(state: Any, total: Any) -> Any:
            return state, vectors.from_tensors(total["value"]), {}

        upload = federated_map(select, (value, weight))
        return conclude(narrow, state, federated_sum(upload), upload=upload, result=vectors.type)

    return Aggregator(starting(), update, "sum()")
