"""One client's rows, as a query sees them."""

import functools
import math
from typing import Any

import numpy as np
import pyarrow as pa

from covey.core.datasets.dataset import Dataset
from covey.data.variables import columns_of
from covey.queries.counts import Count, Spread, Total
from covey.queries.policy import Policy

# A column named so says whose each row is, and is no variable. The person's outranks other ids.
ID_PREFIX, PERSON_PREFIX = "(id) ", "(id) (person) "


def sum_by(by: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """The sums of `values` along their first axis, for each group from 0 up to `size`. Rows of the
    group -1 are left out. Unlike those of `np.bincount`, they are floats even without any rows.

    >>> sum_by(np.array([1, -1, 1]), np.array([2, 3, 4]), 2)
    array([0., 6.])
    """
    columns = values.reshape(len(values), math.prod(values.shape[1:])).T
    sums, bins = np.zeros((len(columns), size)), by + 1
    for total, column in zip(sums, columns, strict=True):
        total[:] = np.bincount(bins, column, size + 1)[1:]
    return sums.T.reshape(size, *values.shape[1:])


class Rows:
    """A client's `dataset`, under its `policy`.

    The methods that count take `by`, each row's group from 0 up to `size`, or -1 for a row that is
    in none. With it they give an array with an entry for each group.
    """

    def __init__(self, dataset: Dataset, policy: Policy, name: str = "") -> None:
        self.dataset, self.policy, self._name = dataset, policy, name
        self._positions: np.ndarray | None = None  # of these rows in the dataset, if not all

    def __len__(self) -> int:
        return self.dataset.num_examples if self._positions is None else len(self._positions)

    @property
    def site(self) -> str:
        """The client's name. Totals that depend on it are results by site."""
        self.policy.require_by_site("The site as a variable")
        return self._name

    @functools.cached_property
    def columns(self) -> dict[str, Any]:
        """The columns by name, without the ids: NumPy arrays, and Arrow for text."""
        return self._columns(ids=False)

    @functools.cached_property
    def person(self) -> np.ndarray | None:
        """For each row a number from 0 that stands for its person, or None if no id is known."""
        return min(self._ids, key=lambda numbers: numbers.max(initial=0), default=None)

    @property
    def ids(self) -> dict[str, Any]:
        """The columns of ids, for a view that passes them on with other columns."""
        return self._columns(ids=True)

    def numbered(self, name: str) -> np.ndarray:
        """For each row a number from 0 that stands for its value in a column, or its id."""
        ids = self._columns(ids=True)
        hidden = [
            ids[prefix + name] for prefix in (PERSON_PREFIX, ID_PREFIX) if prefix + name in ids
        ]
        return _numbered(hidden[0] if hidden else self.columns[name])

    def take(self, chosen: Any) -> "Rows":
        """The rows that a mask, a slice or an array of positions chooses."""
        fewer = Rows(self.dataset, self.policy, self._name)
        if self._positions is None and isinstance(chosen, slice):
            fewer._positions = np.arange(*chosen.indices(len(self)))
        else:
            positions = np.arange(len(self)) if self._positions is None else self._positions
            fewer._positions = positions[chosen]
        return fewer

    def count(self, by: np.ndarray | None = None, size: int = 1) -> Count:
        """The rows, people and sites, in all or in each group."""
        if by is None:
            return self.count(np.zeros(len(self), np.intp))[0]
        by = by.astype(np.intp, copy=False)
        rows = np.bincount(by + 1, minlength=size + 1)[1:]
        people = rows
        for person in () if self.policy.is_open else self._repeating_ids:
            groups = np.unique((by * len(self) + person)[by >= 0]) // len(self)
            people = np.minimum(people, np.bincount(groups, minlength=size))
        return Count(rows, people, np.minimum(rows, 1))

    def count_where(self, chosen: np.ndarray) -> Count:
        """The rows, people and sites where `chosen` is true."""
        return self.count(chosen.astype(np.intp) - 1)[0]

    def total(self, values: Any, by: np.ndarray | None = None, size: int = 1) -> Total:
        """The sum of `values`, whose first axis is the rows, with what it rests on."""
        values, count = np.asarray(values, np.float64), self.count(by, size)
        if by is None:
            return Total(values.sum(axis=0), count.rows, count)
        return Total(sum_by(by, values, size), count.rows, count)

    def spread(self, deviations: np.ndarray, by: np.ndarray | None = None, size: int = 1) -> Spread:
        """How a variable lies around its mean, given each row's value less that mean."""
        if by is None:
            return self.spread(deviations, np.zeros(len(self), np.intp))[0]
        cells = np.where((by >= 0) & ~np.isnan(deviations), 2 * by + (deviations >= 0), -1)
        distances = np.abs(deviations)

        def sums(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
            return sum_by(groups, values, 2 * size).reshape(size, 2)

        squares = distances**2
        roots, fourths, sixths = np.zeros((3, size, 2))
        if not self.policy.is_open:
            groups, by_person = self.sums_by_person(distances, cells)
            roots = sums(groups, np.sqrt(by_person))
            groups, by_person = self.sums_by_person(squares, cells)
            powers = by_person * by_person
            fourths, sixths = sums(groups, powers), sums(groups, powers * by_person)
        count = self.count(cells, 2 * size).reshape(size, 2)
        return Spread(count, sums(cells, distances), sums(cells, squares), roots, fourths, sixths)

    def by_person(self, values: np.ndarray) -> np.ndarray:
        """For each person, the sum of their rows' values along the first axis."""
        if self.person is None:
            return values
        return sum_by(self.person, values, self.person.max(initial=-1) + 1)

    def sums_by_person(self, values: np.ndarray, by: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each person in each group: that group, and the sum of their `values` in it."""
        if not self._repeating_ids:
            return by, values
        pairs, positions = np.unique(by * len(self) + self.person, return_inverse=True)
        return pairs // len(self), np.bincount(positions, values)

    @functools.cached_property
    def _ids(self) -> list[np.ndarray]:
        ids = self._columns(ids=True)
        named = [name for name in ids if name.startswith(PERSON_PREFIX)]
        return [_numbered(ids[name]) for name in named or ids]

    @functools.cached_property
    def _repeating_ids(self) -> list[np.ndarray]:
        """Of several ids, any may be the person's, so the fewest different ones count."""
        return [numbers for numbers in self._ids if numbers.max(initial=-1) + 1 < len(self)]

    def _columns(self, *, ids: bool) -> dict[str, Any]:
        if not columns_of(self.dataset.element_type):
            return {}
        columns = self.dataset.columns()
        chosen = {name: columns[name] for name in columns if name.startswith(ID_PREFIX) == ids}
        if self._positions is None:
            return chosen
        return {name: _taken(column, self._positions) for name, column in chosen.items()}


def _taken(column: Any, positions: np.ndarray) -> Any:
    return column[positions] if isinstance(column, np.ndarray) else column.take(positions)


def _numbered(ids: Any) -> np.ndarray:
    """Numbers from 0 in place of ids. A row without an id is a person of its own."""
    if isinstance(ids, np.ndarray):
        return np.unique(ids, return_inverse=True, equal_nan=False)[1].reshape(-1)
    encoded = ids.dictionary_encode()
    numbers = encoded.indices.to_numpy().astype(np.float64)
    blank = encoded.dictionary.index(pa.scalar("", ids.type)).as_py()
    return _numbered(np.where(numbers == blank, np.nan, numbers))
