"""The one federated computation behind counts, moments, histograms and quantiles."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.analytics import sparse
from covey.analytics.groups import Groups
from covey.analytics.noise import Privacy, check_privacy, gaussian
from covey.analytics.query import Column, apply, ask
from covey.core import structs
from covey.core.checks import check_number
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, InputTypeError
from covey.core.tracing import Value
from covey.core.types import SequenceType, StructType, to_type


@dataclass(frozen=True)
class Statistic:
    """A client turns its values into one row of floats for each group. The rows of a group are
    reduced to one, and the server finishes that."""

    name: str
    result: Any  # the type of one group's answer
    # Takes each value's group, the number of groups, the values, and the weight that each has.
    measure: Callable[[np.ndarray, int, np.ndarray, float], np.ndarray]
    finish: Callable[[np.ndarray], Any]
    reduce: sparse.Reducer = sparse.add
    sensitivity: float = 1.0  # the greatest L2 norm of the row of one value with weight 1
    reads_values: bool = True


def estimate(
    statistic: Statistic,
    clients: Any,
    column: str | None,
    by: str | None,
    listed: Iterable[Any] | None,
    privacy: Privacy | None,
) -> Any:
    """The statistic of a column, or a dict of it by group."""
    noise = _noise(statistic, privacy, groups_are_public=by is None or listed is not None)
    empty = statistic.measure(np.zeros(0, np.intp), 1, np.zeros(0), 1.0)[0]
    result = to_type(statistic.result)
    groups: Groups

    def question(data: Value) -> Value:
        nonlocal groups
        groups = Groups(data, by, listed)
        numbers = Column(data, column, "numbers", but=by) if statistic.reads_values else None

        def measure(dataset: Dataset) -> sparse.Keyed:
            keys, codes = groups.split(dataset)
            values = numbers.read(dataset) if numbers else codes
            codes = numbers.spread(dataset, codes) if numbers else codes
            values, codes = values[codes >= 0], codes[codes >= 0]
            # Unlike dropping values, weighing them down favours no part of the client's data.
            weight = privacy.per_client / max(len(codes), privacy.per_client) if privacy else 1.0
            return sparse.pack(keys), statistic.measure(codes, len(keys), values, weight)

        def finish(total: sparse.Keyed) -> Any:
            rows = dict(zip(sparse.unpack(total[0]), total[1], strict=True))
            answers = [
                (json.loads(key), statistic.finish(noise(rows.get(key, empty))))
                for key in groups.in_order(rows)
            ]
            return answers if groups.column else answers[0][1]

        sent = apply(statistic.name, measure, f"<str,float64[?,{len(empty)}]>", data)
        total = sparse.federated_combine(sent, statistic.reduce)
        gives = SequenceType(StructType([groups.column.type, result])) if groups.column else result
        return apply(f"finish_{statistic.name}", finish, gives, total, pure=privacy is None)

    def plain(answer: Any) -> Any:
        return structs.build((leaf.tolist() for leaf in structs.leaves_of(answer, result)), result)

    def present(answer: Any) -> Any:
        return plain(answer) if by is None else {groups.label(g): plain(a) for g, a in answer}

    question.__name__ = statistic.name
    return ask(clients, question, present)


def _noise(
    statistic: Statistic, privacy: Privacy | None, groups_are_public: bool
) -> Callable[[np.ndarray], np.ndarray]:
    if privacy is None:
        return lambda row: row
    check_privacy(privacy)
    if not groups_are_public:
        raise InputError(
            "A private answer cannot take its groups from the data, because a rare one would give "
            "its client away. List them with groups=."
        )
    stddev = privacy.noise_multiplier * privacy.per_client * statistic.sensitivity
    return gaussian(stddev, privacy.seed)


def tally(
    codes: np.ndarray, size: int, bins: np.ndarray | int, width: int, weight: float
) -> np.ndarray:
    """For each group, the weight of its values in each of `width` bins."""
    return weight * np.bincount(codes * width + bins, minlength=size * width).reshape(size, width)


def check_bounds(bounds: Any) -> tuple[float, float]:
    if np.shape(bounds) != (2,):
        raise InputTypeError(f"bounds= is a pair, (low, high), not {bounds!r}.")
    low, high = (check_number("A bound", bound, "(-inf, inf)") for bound in bounds)
    if not 0 < high - low < np.inf:
        raise InputError(f"bounds= is (low, high) with low below high, not {bounds!r}.")
    return low, high
