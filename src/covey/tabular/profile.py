"""The statistics of columns, by a federated computation: no row leaves its client."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from covey import analytics
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Column
from covey.core.errors import InputError, warn
from covey.data import ClientData
from covey.tabular import values

MOST_CLASSES = 1000


@dataclass(frozen=True)
class Profile:
    """One column's statistics, over the `count` cells that have a value.

    `categories` counts each value, commonest first: for text, and for a label of up to
    `MOST_CLASSES` different numbers. `written` has each category's commonest spelling.
    """

    name: str
    kind: Literal["numbers", "text", "other"]
    count: int = 0
    missing: int = 0
    numbers: analytics.NumberSummary | None = None
    categories: dict[str, int] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict)

    @property
    def distinct(self) -> int:
        return len(self.categories)

    def warn_of_lookalikes(self) -> None:
        """Warns of categories like `Yes` and `yes.`: probably a slip, but never merged."""
        seen: dict[str, str] = {}
        for value in self.categories:
            if (first := seen.setdefault(value.casefold().rstrip("."), value)) != value:
                warn(
                    f"In the column {self.name!r}, {first!r} and {value!r} count as different "
                    "values. If they are one, spell them the same."
                )
                return

    @property
    def scale(self) -> tuple[float, float] | None:
        """The mean and the standard deviation, or 1 in its place if all values are equal. None
        if they are beyond float64."""
        assert self.numbers is not None
        mean, varies = self.numbers.mean, self.numbers.min < self.numbers.max
        deviation = math.sqrt(self.numbers.variance) if varies else 1.0
        return (mean, deviation) if math.isfinite(mean) and 0 < deviation < math.inf else None


def of_columns(clients: ClientData, names: Sequence[str], exact: bool = False) -> list[Profile]:
    return of_groups(clients, names, None, exact)[None][2]


def of_groups(
    clients: ClientData, names: Sequence[str], by: str | None, exact: bool
) -> dict[str | None, tuple[int, int, list[Profile]]]:
    """For each value of the column `by`: the numbers of clients and rows, and the profiles.
    `exact` is for the quartiles, and takes another pass."""
    kinds = _kinds(clients)
    if by is not None and kinds[by] == "other":
        raise InputError(f"The column {by!r} holds lists or bytes, which make no groups.")

    def tidy(rows: Dataset) -> Dataset:
        columns = rows.columns()
        found = {f"c{at}": _tidy(columns[n]) for at, n in enumerate(names) if kinds[n] != "other"}
        if by is not None or not found:
            found["by"] = _as_names(np.zeros(len(rows)) if by is None else columns[by])
        return Dataset.from_tensor_slices(found)

    summary = analytics.summarize(
        clients.preprocess(tidy), by=None if by is None else "by", exact=exact
    )
    return {
        group: (
            each.clients,
            each.rows,
            [_profile(name, each.columns.get(f"c{at}")) for at, name in enumerate(names)],
        )
        for group, each in ({None: summary} if by is None else summary).items()
    }


def of_label(clients: ClientData, name: str) -> Profile:
    if _kinds(clients)[name] != "numbers":
        return of_columns(clients, [name])[0]

    def both_ways(rows: Dataset) -> Dataset:
        column = rows.columns()[name]
        listed = np.unique(column[np.isfinite(column)])[: MOST_CLASSES + 1]
        few = column if column.dtype == bool else np.where(np.isin(column, listed), column, np.nan)
        return Dataset.from_tensor_slices({"numbers": column, "text": _as_names(few)})

    numbers, text = of_columns(clients.preprocess(both_ways), ["numbers", "text"])
    return replace(numbers, name=name, categories=text.categories)


def _kinds(clients: ClientData) -> dict[str, str]:
    def kind(column: Column) -> str:
        if isinstance(column, np.ndarray):
            return "numbers" if column.ndim == 1 and column.dtype != object else "other"
        return "text" if column.type == pa.large_string() else "other"

    first = next(rows for rows in clients.datasets() if len(rows))
    return {name: kind(column) for name, column in first.columns().items()}


def _tidy(column: Column) -> Column:
    return values.numbers(column) if isinstance(column, np.ndarray) else column


def _as_names(column: Column) -> Column:
    names, codes = values.categories(column)
    return pa.array(names, pa.large_string()).take(codes)


def _profile(name: str, found: analytics.NumberSummary | analytics.TextSummary | None) -> Profile:
    if found is None:
        return Profile(name, "other")
    if isinstance(found, analytics.NumberSummary):
        return Profile(name, "numbers", found.count, found.missing, found)
    counts: Counter[str] = Counter()
    for value, count in found.counts.items():
        counts[values.category(value)] += count
    written = {values.category(v): v for v in sorted(found.counts, key=found.counts.__getitem__)}
    missing = found.missing + counts.pop("", 0)
    ordered = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
    return Profile(name, "text", counts.total(), missing, None, ordered, written)
