"""Finds and reads one column of the clients' datasets, and groups rows by a column."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from covey import Dataset, FederatedType, SequenceType, Type, Value, leaf_names, leaves_of
from covey.core.errors import FederatedTypeError, InputError, InputTypeError, Refusal
from covey.queries import ID_PREFIX


def row_type(data: Value | Type) -> Type:
    """The type of one row of the clients' datasets, or of such elements, however batched."""
    if isinstance(data, Value):
        placed = data.type_signature
        if not isinstance(placed, FederatedType) or not isinstance(placed.member, SequenceType):
            wanted = "the clients' datasets, {T*}@CLIENTS"
            raise InputTypeError(f"Expected {wanted}, but got {placed}.")
        data = placed.member.element
    empty = Dataset.from_elements([], data)
    return (empty if empty.batch_size is None else empty.unbatch()).element_type


class Column:
    """One column of the clients' datasets, whose `kind` is "numbers" or "text"."""

    def __init__(self, row: Type, index: int, name: str) -> None:
        self.row, self.index, self.name, self.type = row, index, name, row.tensors[index]
        self.kind = "text" if self.type.dtype.kind == "U" else "numbers"

    @classmethod
    def all_of(cls, data: Value | Type) -> list[Self]:
        row = row_type(data)
        return [cls(row, index, name) for index, name in enumerate(leaf_names(row))]

    @classmethod
    def find(
        cls,
        data: Value | Type,
        name: str | None,
        kind: str | None = None,
        *,
        but: str | None = None,
    ) -> Self:
        """Without a name, the only column of that kind, leaving aside the one named `but`."""
        columns = cls.all_of(data)
        ids = [column.name for column in columns if column.name.startswith(ID_PREFIX)]
        columns = [column for column in columns if column.name not in ids]
        if name is not None and ID_PREFIX + name in ids:
            raise Refusal(f"{name!r} holds record numbers, which serve only to count people.")
        listed = ", ".join(f"{column.name!r} ({column.kind})" for column in columns)
        if name is None:
            fitting = [each for each in columns if kind in (None, each.kind) and each.name != but]
            if len(fitting) != 1:
                raise InputError(
                    f"Name a column of {kind or 'the data'} with column=. There are {listed}."
                )
        elif not (fitting := [each for each in columns if each.name == name]):
            raise InputError(f"There is no column {name!r}. The columns are {listed}.")
        return fitting[0].checked(kind)

    def checked(self, kind: str | None = None) -> Self:
        if self.type.dtype.kind == "c":
            raise InputTypeError(
                f"The column {self.name!r} is complex. Map it to real numbers first."
            )
        if kind not in (None, self.kind):
            raise InputTypeError(
                f"The column {self.name!r} holds {self.kind}, not {kind}. Choose another, or have "
                f"read_table read it as {kind} with {kind}=[{self.name!r}]."
            )
        return self

    @staticmethod
    def read_each(columns: Sequence["Column"], dataset: Dataset) -> list[Any]:
        """Like `read` for each, but takes the dataset apart only once."""
        leaves = leaves_of(dataset.columns(), columns[0].row) if columns else []
        return [column.flat(leaves[column.index]) for column in columns]

    def read(self, dataset: Dataset) -> Any:
        """All its values in one flat array: Arrow for text, else NumPy."""
        return self.flat(self._stored(dataset))

    def flat(self, values: Any) -> Any:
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

    def repeat(self, dataset: Dataset, by_row: np.ndarray) -> np.ndarray:
        """Repeats each row's entry once for each value that `read` gives for that row."""
        if self.type.shape == ():
            return by_row
        return np.repeat(by_row, np.fromiter(map(np.size, self._stored(dataset)), np.intp))

    def _stored(self, dataset: Dataset) -> Any:
        return leaves_of(dataset.columns(), self.row)[self.index]


class Groups:
    """Groups rows by their value in the column `by`. Without `by`, all rows are in one group.

    A group's key is its value as JSON, so that groups of any type travel as text.
    """

    def __init__(
        self, data: Value | Type, by: str | None, listed: Iterable[Any] | None = None
    ) -> None:
        self.column = None if by is None else Column.find(data, by)
        self.listed: dict[str, Any] | None = None  # the only groups to report, by key
        if self.column is None:
            if listed is not None:
                raise InputError("groups= lists values of a column. Name that column with by=.")
            self.listed = {key_of(None): None}
        elif self.column.type.shape != ():
            raise InputTypeError(f"by= needs one value a row, but {by!r} is {self.column.type}.")
        elif listed is not None:
            self.listed = _keyed(listed, self.column)

    def split(self, dataset: Dataset) -> tuple[list[str], np.ndarray]:
        """The keys of a client's groups, and each row's place among them: -1 if it has none."""
        if self.column is None:
            return [key_of(None)], np.zeros(dataset.num_examples, np.intp)
        values, codes = distinct(self.column.read(dataset))
        keys = list(map(key_of, values))
        if self.listed is None:
            return keys, codes
        kept = np.array([key in self.listed for key in keys], bool)
        places = np.where(kept, np.cumsum(kept) - 1, -1)
        return [key for key in keys if key in self.listed], places[codes]

    def in_order(self, occurring: Iterable[str]) -> list[str]:
        """The keys to report: those listed, or else those that occur, sorted with NaN last."""
        if self.listed is not None:
            return list(self.listed)
        return sorted(occurring, key=lambda key: (key == "NaN", json.loads(key)))

    def label(self, value: Any) -> Any:
        """A group as the user wrote it. NaN, which no dict can look up, is None."""
        key = key_of(value.item() if isinstance(value, np.generic) else value)
        if self.listed is not None:
            return self.listed[key]
        return None if key == "NaN" else json.loads(key)


def distinct(values: Any) -> tuple[list[Any], np.ndarray]:
    """A column's distinct values, and each value's place among them."""
    if isinstance(values, np.ndarray):
        floats = values.dtype.kind not in "biu"
        unique, codes = np.unique(values.astype(float) if floats else values, return_inverse=True)
        return unique.tolist(), codes
    encoded = values.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.intp)


def split_integers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Integers of 64 bits as floats that are exact, and the 11 low bits that those leave out."""
    low_bits = values & 0x7FF
    return (values - low_bits).astype(np.float64), low_bits


def key_of(value: Any) -> str:
    return json.dumps(value + 0.0 if isinstance(value, float) else value)  # -0.0 is 0.0


def _keyed(listed: Iterable[Any], column: Column) -> dict[str, Any]:
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        raise InputTypeError(f"groups= is a list of values of {column.name!r}, not {listed!r}.")
    keyed: dict[str, Any] = {}
    for group in listed:
        try:
            (value,) = Dataset.from_elements([np.nan if group is None else group], column.type)
        except FederatedTypeError as error:
            wanted = f"values of the column {column.name!r}, which holds {column.type}"
            raise FederatedTypeError(f"groups= lists {wanted}, but has {group!r}.") from error
        key = key_of(value if isinstance(value, str) else value.item())
        if key in keyed:
            raise InputError(f"groups= has {group!r} twice. List each group once.")
        keyed[key] = group
    return keyed
