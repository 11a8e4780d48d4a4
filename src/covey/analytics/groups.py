"""Assigns rows to groups, by their value in one column."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from covey.analytics.query import Column
from covey.core.datasets.dataset import Dataset
from covey.core.errors import FederatedTypeError, InputError, InputTypeError, add_context
from covey.core.tensors import kind_of, to_tensor
from covey.core.tracing import Value


class Groups:
    """Without `by`, all rows are in one group. A group's key is its value as JSON."""

    def __init__(self, data: Value, by: str | None, listed: Iterable[Any] | None = None) -> None:
        self.column = None if by is None else Column(data, by)
        self.listed: dict[str, Any] | None = None  # the only groups to report, by key
        if self.column is None:
            if listed is not None:
                raise InputError("groups= lists values of a column. Name that column with by=.")
            self.listed = {_key(None): None}
        elif self.column.type.shape != ():
            raise InputTypeError(f"by= needs one value a row, but {by!r} is {self.column.type}.")
        elif listed is not None:
            self.listed = _keyed(listed, self.column)

    def split(self, dataset: Dataset) -> tuple[list[str], np.ndarray]:
        """The keys of a client's groups, and each row's place among them: -1 if it has none."""
        if self.column is None:
            return [_key(None)], np.zeros(dataset.num_examples, np.intp)
        values, codes = distinct(self.column.read(dataset))
        keys = list(map(_key, values))
        if self.listed is None:
            return keys, codes
        kept = np.array([key in self.listed for key in keys], bool)
        places = np.where(kept, np.cumsum(kept) - 1, -1)
        return [key for key in keys if key in self.listed], places[codes]

    def in_order(self, found: Iterable[str]) -> list[str]:
        """The keys to report: those listed, or else those found, sorted with NaN last."""
        if self.listed is not None:
            return list(self.listed)
        return sorted(found, key=lambda key: (key == "NaN", json.loads(key)))

    def label(self, value: Any) -> Any:
        """A group as the user wrote it. NaN, which no dict can look up, is None."""
        key = _key(value.item() if isinstance(value, np.generic) else value)
        if self.listed is not None:
            return self.listed[key]
        return None if key == "NaN" else json.loads(key)


def distinct(values: Any) -> tuple[list[Any], np.ndarray]:
    """A column's distinct values, and each value's place among them."""
    if isinstance(values, np.ndarray):
        floats = kind_of(values.dtype) == "f"
        found, codes = np.unique(values.astype(float) if floats else values, return_inverse=True)
        return found.tolist(), codes
    encoded = values.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.intp)


def _key(value: Any) -> str:
    return json.dumps(value + 0.0 if isinstance(value, float) else value)  # -0.0 is 0.0


def _keyed(listed: Iterable[Any], column: Column) -> dict[str, Any]:
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        raise InputTypeError(f"groups= is a list of values of {column.name!r}, not {listed!r}.")
    keyed: dict[str, Any] = {}
    for group in listed:
        try:
            value = to_tensor(np.nan if group is None else group, column.type)
        except FederatedTypeError as error:
            add_context(error, f"  in groups=, which lists values of the column {column.name!r}")
            raise
        key = _key(value if isinstance(value, str) else value.item())
        if key in keyed:
            raise InputError(f"groups= has {group!r} twice. List each group once.")
        keyed[key] = group
    return keyed
