"""The statistics of columns, by a federated computation: no row leaves its client."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from covey import analytics
from covey.analytics.summary import at_sites
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Column
from covey.core.errors import InputError, warn
from covey.core.types import STRING
from covey.data import ClientData
from covey.data.built_ins import check_size, view
from covey.data.remote import RemoteClients
from covey.tabular import reading, values

MOST_CLASSES = 1000
_BYTES = "\uffff"  # stands for any bytes, whose type is that of text. Unicode keeps it out of text


@dataclass(frozen=True)
class Profile:
    """One column's statistics, over the `count` cells that have a value.

    `categories` counts each value, commonest first: for text, and for a label of up to
    `MOST_CLASSES` different numbers. `written` has each category's commonest spelling.
    Sites leave out rare values, of which there are `withheld` cells. `fractions` says that some of
    a label's numbers are not whole.
    """

    name: str
    kind: Literal["numbers", "text", "other"]
    count: int = 0
    missing: int = 0
    numbers: analytics.NumberSummary | None = None
    categories: dict[str, int] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict)
    withheld: int = 0
    fractions: bool = False

    @property
    def distinct(self) -> int:
        return len(self.categories)

    @property
    def constant(self) -> bool:
        """Whether all values are one. Sites withhold an extreme only where they are not."""
        if self.numbers is not None:
            return self.numbers.min == self.numbers.max
        return self.distinct == 1 and not self.withheld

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
        if they are beyond float64, or withheld."""
        assert self.numbers is not None
        mean = self.numbers.mean
        deviation = 1.0 if self.constant else math.sqrt(self.numbers.variance)
        return (mean, deviation) if math.isfinite(mean) and 0 < deviation < math.inf else None


def of_columns(clients: ClientData, names: Sequence[str], exact: bool = False) -> list[Profile]:
    return of_groups(clients, names, None, exact)[None][2]


def of_groups(
    clients: ClientData, names: Sequence[str], by: str | None, exact: bool, merged: bool = True
) -> dict[str | None, tuple[int, int, list[Profile]]]:
    """For each value of the column `by`: the numbers of clients and rows, and the profiles.

    `exact` is for the quartiles and, at sites, the extremes. It takes more passes. Sites have the
    spellings of a category `merged` first, since a rare one would be withheld.
    """
    grouped, least = None if by is None else "by", 0
    if isinstance(clients, RemoteClients):
        least = clients._link.rules.min_rows
        tidy = _tidy(clients, names=names, by=by, merged=merged)
        found = at_sites(tidy, grouped, exact, ranks=exact)  # type: ignore[arg-type]
    else:
        tidy = _tidy(clients, names=names, by=by, merged=False)
        found = analytics.summarize(tidy, by=grouped, exact=exact)
        found = {None: found} if by is None else found  # type: ignore[dict-item]
    if _BYTES in found:
        raise InputError(f"The column {by!r} holds lists or bytes, which make no groups.")
    return {
        group: (
            each.clients,
            each.rows,
            [_profile(name, each.columns.get(f"c{at}"), least) for at, name in enumerate(names)],
        )
        for group, each in found.items()
    }


def of_label(clients: ClientData, name: str) -> Profile:
    remote, leaf = isinstance(clients, RemoteClients), reading.column_types(clients)[name]
    if leaf.dtype == STRING or leaf.shape != ():
        found = of_columns(clients, [name])[0]
        spelled = of_groups(clients, [name], None, False, False)[None][2][0] if remote else found
        return replace(found, written=spelled.written)
    names = ["numbers", "text", *["whole"] * remote]
    numbers, text, *whole = of_columns(_as_label(clients, name=name), names)
    fractions = any(each.missing > numbers.missing for each in whole)
    fractions |= any(
        not float(value).is_integer() for value in text.categories if leaf.dtype != bool
    )
    withheld = numbers.count - sum(text.categories.values()) if remote else 0
    return replace(
        numbers, name=name, categories=text.categories, withheld=withheld, fractions=fractions
    )


@view("tabular.as_label")
def _as_label(clients: ClientData, *, name: str) -> ClientData:
    """A column of numbers as it is, as categories, and with a gap for each that is not whole."""

    def of_client(rows: Dataset) -> Dataset:
        column = rows.columns()[name]
        listed = np.unique(column[np.isfinite(column)])[: MOST_CLASSES + 1]
        few = column if column.dtype == bool else np.where(np.isin(column, listed), column, np.nan)
        whole = np.where(values.numbers(column) % 1 == 0, 0.0, np.nan)
        return Dataset.from_tensor_slices(
            {"numbers": column, "text": _as_names(few), "whole": whole}
        )

    return clients.preprocess(of_client)


@view("tabular.tidy")
def _tidy(clients: ClientData, *, names: Sequence[str], by: str | None, merged: bool) -> ClientData:
    """The columns that hold one value a row, named by their positions, and the groups."""
    types = reading.column_types(clients)
    check_size(len(names), 256)
    plain = {f"c{at}": name for at, name in enumerate(names) if types[name].shape == ()}

    def tidy(name: str, column: Column, as_names: bool) -> Column:
        if isinstance(column, np.ndarray) and types[name].shape == ():
            return _as_names(column) if as_names and name == by else values.numbers(column)
        if isinstance(column, np.ndarray) or column.type != pa.large_string():
            return pa.array([_BYTES] * len(column), pa.large_string())
        return _as_names(column) if as_names else column

    def of_client(rows: Dataset) -> Dataset:
        columns = rows.columns()
        found = {key: tidy(name, columns[name], merged) for key, name in plain.items()}
        if by is not None or not found:
            found["by"] = (
                _as_names(np.zeros(len(rows))) if by is None else tidy(by, columns[by], True)
            )
        return Dataset.from_tensor_slices(found)

    return clients.preprocess(of_client)


def _as_names(column: Column) -> Column:
    names, codes = values.categories(column)
    return pa.array(names, pa.large_string()).take(codes)


def _profile(
    name: str, found: analytics.NumberSummary | analytics.TextSummary | None, least: int
) -> Profile:
    if found is None or _BYTES in getattr(found, "counts", ()):
        return Profile(name, "other")
    if isinstance(found, analytics.NumberSummary):
        withheld = found.count if found.count < least else 0
        return Profile(name, "numbers", found.count, found.missing, found, withheld=withheld)
    counts: Counter[str] = Counter()
    for value, count in found.counts.items():
        counts[values.category(value)] += count
    written = {values.category(v): v for v in sorted(found.counts, key=found.counts.__getitem__)}
    missing = found.missing + counts.pop("", 0)
    ordered = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
    count = counts.total() + found.withheld
    return Profile(name, "text", count, missing, None, ordered, written, found.withheld)
