"""A client's data as any Python object, for code that reads it in its own way."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

from covey.core.datasets.dataset import Dataset, seed_of
from covey.core.datasets.table import Table, row_type_of
from covey.core.types import SequenceType, Type, to_type
from covey.core.user_code.draws import SeededDraws, pytorchs_generator

# The element type with which a computation asks for its clients' data as it is.
OPAQUE = to_type("<python_object=bool[?]>")


def is_opaque(element: Type | None) -> bool:
    return getattr(element, "names", None) == ("python_object",)


def takes_objects(program: Any) -> bool:
    """Whether a computation, or a process's round, takes its clients' data as it is."""
    type_ = getattr(getattr(program, "round", program), "type_signature", None)
    parts = () if type_ is None else type_.walk()
    return any(isinstance(part, SequenceType) and is_opaque(part.element) for part in parts)


def draws_of(owner: str | int | None) -> SeededDraws:
    """Random numbers that depend only on the client, for the function that makes its data. So a
    random split is the same in every round, and in the training and the test data."""
    return SeededDraws([seed_of(owner)], pytorchs_generator())


class OpaqueDataset(Dataset):
    """It has no elements. Its `value` is made by `load` when that is first needed."""

    is_lazy = True

    def __init__(self, load: Callable[[], Any], owner: str | int | None = None) -> None:
        super().__init__(Table.empty(row_type_of(OPAQUE) or OPAQUE), cuts=1, owner=owner)
        self._load = load

    @classmethod
    def of(cls, value: Any) -> OpaqueDataset:
        if isinstance(value, cls):
            return value
        return cls(lambda: value, value._owner if isinstance(value, Dataset) else None)

    @functools.cached_property
    def value(self) -> Any:
        with draws_of(self._owner):
            return self._load()

    def _as(self, element_type: Type) -> Self:
        return self

    def _owned_by(self, owner: str | int) -> Self:
        return type(self)(self._load, owner)
