"""Runs a question on the clients, or adds it to the federated computation being traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from covey.backends import python_computation
from covey.core import structs
from covey.core.datasets.cohort import Cohort
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import row_type_of
from covey.core.errors import InputError, InputTypeError
from covey.core.operators import federated_map
from covey.core.tracing import Value, federated_computation
from covey.core.types import CLIENTS, STRING, FederatedType, SequenceType, TensorType, Type
from covey.core.values import to_dataset


def ask(clients: Any, question: Callable[[Value], Any], present: Callable[[Any], Any]) -> Any:
    """`question` maps `{T*}@CLIENTS` to a value at the server, and `present` that to the answer.

    A traced value gets a traced value back, so a question can be part of a larger computation.
    """
    if isinstance(clients, Value):
        return question(clients)
    datasets, element = _datasets(clients)
    computation = federated_computation(question, FederatedType(SequenceType(element), CLIENTS))
    return present(computation(datasets))


def local(name: str, function: Any, returns: Any, *, pure: bool = True) -> Any:
    """Python code for an operator, under the name that `explain` shows."""

    def named(*arguments: Any) -> Any:
        return function(*arguments)

    named.__name__ = name
    return python_computation(returns=returns, pure=pure)(named)


def apply(name: str, function: Any, returns: Any, *values: Any, pure: bool = True) -> Value:
    """Calls `function(*values)` where the values are."""
    return federated_map(local(name, function, returns, pure=pure), values)


def _datasets(clients: Any) -> tuple[Any, Type]:
    if hasattr(clients, "datasets"):
        return clients.datasets(), clients.element_type
    if isinstance(clients, Cohort):
        return clients, clients.source.element_type  # type: ignore[attr-defined]
    if isinstance(clients, str | Mapping | Dataset) or not isinstance(clients, Iterable):
        raise InputTypeError(
            f"Expected a ClientData, a cohort or a list with a dataset for each client, but got "
            f"one {type(clients).__name__}. To read a table, use covey.data.read_table."
        )
    given = list(clients)
    datasets = [c if isinstance(c, list) and not c else to_dataset(c) for c in given]
    typed = sorted((d for d in datasets if isinstance(d, Dataset)), key=lambda d: not len(d))
    return datasets, typed[0].element_type if typed else TensorType(STRING)


def row_type(data: Value) -> Type:
    """The type of one row of the clients' datasets, however they are batched."""
    placed = data.type_signature
    if not isinstance(placed, FederatedType) or not isinstance(placed.member, SequenceType):
        raise InputTypeError(f"Expected the clients' datasets, {{T*}}@CLIENTS, but got {placed}.")
    return row_type_of(placed.member.element) or placed.member.element


class Column:
    """One column of the clients' datasets. Without a name, it is the only one of its kind, apart
    from `but`."""

    def __init__(
        self, data: Value, name: str | None, kind: str | None = None, *, but: str | None = None
    ) -> None:
        self._row = row_type(data)
        names, leaves = structs.paths(self._row), self._row.tensors
        kinds = ["text" if leaf.dtype == STRING else "numbers" for leaf in leaves]
        listed = ", ".join(f"{n!r} ({k})" for n, k in zip(names, kinds, strict=True))
        if name is None:
            fitting = [
                i for i, found in enumerate(kinds) if kind in (None, found) and names[i] != but
            ]
            if len(fitting) != 1:
                raise InputError(
                    f"Name a column of {kind or 'the data'} with column=. There are {listed}."
                )
        elif not (fitting := [index for index, found in enumerate(names) if found == name]):
            raise InputError(f"There is no column {name!r}. The columns are {listed}.")
        self._index = fitting[0]
        self.name, self.kind, self.type = names[fitting[0]], kinds[fitting[0]], leaves[fitting[0]]
        if self.type.dtype.kind == "c":
            raise InputTypeError(
                f"The column {self.name!r} is complex. Map it to real numbers first."
            )
        if kind not in (None, self.kind):
            raise InputTypeError(
                f"The column {name!r} holds {self.kind}, not {kind}. Choose another, or have "
                f"read_table read it as {kind} with {kind}=[{name!r}]."
            )

    def read(self, dataset: Dataset) -> Any:
        """All its values in one flat array: Arrow for text, else NumPy."""
        values = self._stored(dataset)
        if isinstance(values, np.ndarray):
            if not self.type.has_known_shape:
                values = np.concatenate([np.zeros(0, self.type.dtype), *map(np.ravel, values)])
            if self.kind == "numbers":
                return values.ravel()
        elif values.type == pa.large_string():
            return values
        try:
            if isinstance(values, np.ndarray):
                return pa.array(values.ravel(), pa.large_string())
            return values.cast(pa.large_string())
        except pa.ArrowInvalid:
            raise InputError(
                f"The column {self.name!r} holds bytes that are not UTF-8. Decode them first."
            ) from None

    def spread(self, dataset: Dataset, by_row: np.ndarray) -> np.ndarray:
        """Repeats each row's entry once for each value that `read` gives for that row."""
        if self.type.shape == ():
            return by_row
        return np.repeat(by_row, np.fromiter(map(np.size, self._stored(dataset)), np.intp))

    def _stored(self, dataset: Dataset) -> Any:
        return structs.leaves_of(dataset.columns(), self._row)[self._index]
