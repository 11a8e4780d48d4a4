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


def is_opaque(type_: Type | None) -> bool:
    """Whether that is the type, or the type of a sequence in it."""
    if type_ is None or type_.key == OPAQUE.key:
        return type_ is not None
    return any(isinstance(t, SequenceType) and t.element.key == OPAQUE.key for t in type_.walk())


def takes_objects(program: Any) -> bool:
    """Whether a computation, or a process's round, takes its clients' data as it is."""
    return is_opaque(getattr(getattr(program, "round", program), "type_signature", None))


class OpaqueDataset(Dataset):
    """It has no elements. Its `value` is made by `load` when that is first needed, from random
    numbers that depend only on the client, so that a random split is the same in every round."""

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
        with SeededDraws([seed_of(self._owner)], pytorchs_generator()):
            return self._load()

    def _as(self, element_type: Type) -> Self:
        return self

    def _owned_by(self, owner: str | int) -> Self:
        return type(self)(self._load, owner)
