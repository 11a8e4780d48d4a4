"""A client's data: the value of a sequence type."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from covey.core.checks import check_integer
from covey.core.datasets import elements
from covey.core.datasets.elements import Cuts
from covey.core.datasets.permutation import permutation, to_key
from covey.core.datasets.table import Table, batch_type, row_type_of
from covey.core.errors import FederatedTypeError, InputError, InputTypeError
from covey.core.representation import structs
from covey.core.types import SequenceType, TensorType, Type, TypeSpec, map_leaves, to_type

State = TypeVar("State")

_READ_AHEAD = 1024  # rows turned into NumPy values at a time


class Dataset:
    """An immutable sequence of rows, or of batches of rows, stored as columns.

    >>> ds = Dataset.from_tensor_slices({"x": [1.0, 2.0, 3.0], "y": [0, 1, 0]}).batch(2)
    >>> str(ds.element_type), len(ds), ds.num_examples
    ('<x=float32[?],y=int32[?]>', 2, 3)

    A dataset is a view: the rows from `_start` to `_stop` of `_table`, grouped by `_cuts`.
    `_owner` is its client's id, or the client's position in the cohort where it has no id.
    """

    __slots__ = ("__weakref__", "_cuts", "_owner", "_start", "_stop", "_table")

    is_lazy = False  # whether its elements are made only as they are read

    def __init__(
        self,
        table: Table,
        start: int = 0,
        stop: int | None = None,
        cuts: Cuts = None,
        owner: str | int | None = None,
    ) -> None:
        if type(table) is not Table:
            raise InputTypeError("Make a dataset with Dataset.from_tensor_slices or from_elements.")
        self._table = table
        self._start = start
        self._stop = table.length if stop is None else stop
        self._cuts = cuts
        self._owner = owner

    @classmethod
    def from_tensor_slices(cls, columns: Any) -> Self:
        """One row for each entry along the first axis of an array or list, or of several in a
        dict, tuple or table. The data is copied."""
        return cls(Table.from_slices(columns))

    @classmethod
    def from_elements(cls, values: Iterable[Any], element_type: TypeSpec | None = None) -> Self:
        """The given elements, which may differ in size. Their type is inferred unless given."""
        values = list(values)
        if element_type is None and not values:
            raise InputError("No elements were given, so `element_type` is needed.")
        type_ = elements.infer(values) if element_type is None else to_type(element_type)
        table, cuts = elements.store(values, SequenceType(type_).element)
        return cls(table, cuts=cuts)

    @property
    def element_type(self) -> Type:
        row_type = self._table.row_type
        return row_type if self._cuts is None else batch_type(row_type)

    @property
    def num_examples(self) -> int:
        """The number of rows, however they are batched."""
        return self._stop - self._start

    @property
    def size(self) -> int:
        """The number of elements. Unlike `len`, it can be compiled in a `jax_computation`."""
        return len(self)

    @property
    def batch_size(self) -> int | None:
        """The size of a full batch, or None if the dataset is not batched."""
        if isinstance(self._cuts, np.ndarray):
            return int(np.diff(self._cuts).max(initial=1))
        return self._cuts

    @property
    def client_seed(self) -> np.uint32:
        """A number that differs between clients: mix it into seeds for dropout and shuffling."""
        return np.uint32(seed_of(self._owner))

    def memo(self) -> dict[Any, Any]:
        """A dict for what is derived from these rows, which lasts as long as they are in memory."""
        return self._table.cache.setdefault(("memo", self._start, self._stop), {})

    def columns(self) -> Any:
        """All rows at once, in the elements' containers: NumPy arrays, and Arrow for strings."""
        parts = (column[self._start : self._stop] for column in self._table.columns)
        return structs.build(parts, self._table.row_type)

    def __len__(self) -> int:
        if isinstance(self._cuts, np.ndarray):
            return len(self._cuts) - 1
        return -(-self.num_examples // (self._cuts or 1))

    def __iter__(self) -> Iterator[Any]:
        if self._cuts is not None:
            for start, stop in itertools.pairwise((self._start + self._bounds()).tolist()):
                yield self._element(self._table.read(start, stop))
            return
        for start in range(self._start, self._stop, _READ_AHEAD):
            chunk = self._table.read(start, min(start + _READ_AHEAD, self._stop))
            yield from map(self._element, zip(*chunk, strict=True))

    def __repr__(self) -> str:
        return f"Dataset({len(self)} of {self.element_type})"

    def batch(self, size: int, *, drop_remainder: bool = False) -> Self:
        """Groups the elements by `size`. The last batch may be short, unless `drop_remainder`
        leaves it out; the type has `?` rows either way. Copies nothing."""
        size = check_integer("The batch size", size, least=1)
        if drop_remainder:
            return self.batch(size).take(len(self) // size)
        if self._cuts is None and all(leaf.has_known_shape for leaf in self.element_type.tensors):
            return self._view(self._start, self._stop, size)
        stacked = self._like(list(self))
        if len(self) and (stacked._cuts is not None or stacked.element_type == self.element_type):
            raise InputError(
                f"The elements of type {self.element_type} differ in size, so they cannot be "
                "batched. To change the size of batches, call unbatch() first."
            )
        return stacked.batch(size) if len(self) else self

    def unbatch(self) -> Self:
        """The rows of a batched dataset. Copies nothing."""
        self._require_batches("unbatch")
        return self._view(self._start, self._stop, None)

    def take(self, count: int) -> Self:
        """The first `count` elements, or all if there are fewer. Copies nothing."""
        return self._slice(0, check_integer("The count", count))

    def skip(self, count: int) -> Self:
        """All but the first `count` elements. Copies nothing."""
        return self._slice(check_integer("The count", count), len(self))

    def shuffle(self, *, seed: Any = 0) -> Self:
        """The elements in an order that depends only on `seed` and their number."""
        return self._select(permutation(len(self), to_key(seed)))

    def repeat(self, count: int, *, reshuffle: Any = None) -> Self:
        """`count` passes over the elements. With a seed for `reshuffle`, every pass deals the
        rows out in a new order, into batches of the same sizes."""
        count = check_integer("The count", count)
        if reshuffle is None:
            return self if count == 1 else self._select(np.tile(np.arange(len(self)), count))
        key = to_key(reshuffle)
        rows = [permutation(self.num_examples, key, epoch) for epoch in range(count)]
        sizes = np.tile(np.diff(self._bounds()), count)
        return self._gather(np.concatenate([np.arange(0), *rows]), sizes)

    def map(self, function: Callable[[Any], Any]) -> Self:
        """Applies `function` to every element, at once."""
        results = self._like([function(element) for element in self])
        if self._cuts is None or not len(self):
            return results
        # Batches that happen to have one size must keep the type of batches that do not.
        sizes = np.diff(self._bounds())
        shapes = [leaf.shape or () for leaf in results.element_type.tensors]
        if results._cuts is None and all(s[:1] == (sizes.min(),) for s in shapes):
            results = results._as(map_leaves(_free_first_axis, results.element_type))
        if results._cuts is not None and np.array_equal(np.diff(results._bounds()), sizes):
            results._cuts = self._cuts
        return results

    def flat_map(self, function: Callable[[Any], Iterable[Any]]) -> Self:
        """Joins the elements of the datasets or lists that `function` returns."""
        groups = [list(function(element)) for element in self]
        results = self._like([part for group in groups for part in group])
        if self._cuts is None and any(len(group) > 1 for group in groups):
            results._table.multiplied = True
        # As in `map`: batches that happen to have one size keep their type.
        if self._cuts is not None and self.element_type.is_assignable_from(results.element_type):
            return results._as(map_leaves(_free_first_axis, results.element_type))
        return results

    def filter(self, predicate: Callable[[Any], Any]) -> Self:
        """The elements for which `predicate` is true."""
        return self._select(np.flatnonzero([bool(predicate(element)) for element in self]))

    def unique(self) -> Self:
        """The first of each set of equal elements."""
        first: dict[tuple[Any, ...], int] = {}
        for index, element in enumerate(self):
            leaves = structs.leaves_of(element, self.element_type)
            first.setdefault(tuple(map(_identity, leaves)), index)
        return self._select(np.fromiter(first.values(), np.intp))

    def reduce(self, state: State, function: Callable[[State, Any], State]) -> State:
        """Folds the elements into `state`, in order. Batches have their exact sizes."""
        for element in self:
            state = function(state, element)
        return state

    def reduce_padded(
        self, state: State, function: Callable[[State, Any, Any], State], *, trim: bool = False
    ) -> State:
        """Like `reduce`, with `function(state, batch, mask)` and batches of one size.

        A short batch is filled with copies of its last row; `mask` is true for the real rows.
        `trim` promises that the amount of padding does not matter to `function`, so that compiled
        code may use less where that pays.
        """
        self._require_batches("reduce_padded")
        slots = np.arange(padded_size([self]))
        for start, stop in itertools.pairwise((self._start + self._bounds()).tolist()):
            rows = np.minimum(slots, stop - start - 1)
            batch = self._element(column[rows] for column in self._table.read(start, stop))
            state = function(state, batch, self._leaf(slots < stop - start))
        return state

    def _as(self, element_type: Type) -> Self:
        """This dataset with elements of the given type. Where possible, nothing is copied."""
        if not len(self):
            table, cuts = elements.store([], element_type)
            return type(self)(table, cuts=cuts, owner=self._owner)
        row_type = row_type_of(element_type)
        if (row_type is None) == (self._cuts is None):
            table = self._table.converted(row_type or element_type)
            if table is self._table:
                return self
            return type(self)(table, self._start, self._stop, self._cuts, self._owner)
        try:
            return self._like(list(self), element_type)
        except FederatedTypeError as error:
            cure = "Batch the dataset with .batch(n)." if row_type else "Leave it unbatched."
            raise FederatedTypeError(
                f"Expected elements of type {element_type} but got {self.element_type}. {cure}"
            ) from error

    def _owned_by(self, owner: str | int) -> Self:
        return type(self)(self._table, self._start, self._stop, self._cuts, owner)

    def _view(self, start: int, stop: int, cuts: Cuts) -> Self:
        return type(self)(self._table, start, stop, cuts, self._owner)

    def _like(self, values: list[Any], element_type: Type | None = None) -> Self:
        """Other elements, for the same client. With none to go by, the type stays."""
        result = self.from_elements(values, element_type if values else self.element_type)
        result._owner = self._owner
        return result._derived_from(self)

    @property
    def _is_multiplied(self) -> bool:
        return self._table.multiplied

    def _derived_from(self, source: Dataset) -> Self:
        """This dataset, marked if it has more rows than its source, or if that is marked."""
        multiplied = source._is_multiplied or self.num_examples > source.num_examples
        if not multiplied or self._table.multiplied:
            return self
        table = Table(self._table.columns, self._table.row_type, multiplied=True)
        return type(self)(table, self._start, self._stop, self._cuts, self._owner)

    def _bounds(self) -> np.ndarray:
        """The row at which each element starts, then the number of rows."""
        if isinstance(self._cuts, np.ndarray):
            return self._cuts
        return np.append(np.arange(0, self.num_examples, self._cuts or 1), self.num_examples)

    def _slice(self, first: int, last: int) -> Self:
        first, last = min(first, len(self)), min(last, len(self))
        if isinstance(self._cuts, np.ndarray):
            cuts = self._cuts[first : last + 1]
            return self._view(self._start + cuts[0], self._start + cuts[-1], cuts - cuts[0])
        start, stop = (min(self._start + i * (self._cuts or 1), self._stop) for i in (first, last))
        return self._view(start, stop, self._cuts)

    def _select(self, chosen: np.ndarray) -> Self:
        bounds = self._bounds()
        sizes = np.diff(bounds)[chosen]
        shifts = np.repeat(bounds[chosen] - (np.cumsum(sizes) - sizes), sizes)
        return self._gather(np.arange(len(shifts)) + shifts, sizes)

    def _gather(self, rows: np.ndarray, sizes: np.ndarray) -> Self:
        cuts = None if self._cuts is None else elements.cuts_for(sizes)
        taken = type(self)(self._table.take(self._start + rows), cuts=cuts, owner=self._owner)
        return taken._derived_from(self)

    def _element(self, leaves: Iterable[Any]) -> Any:
        return structs.build(map(self._leaf, leaves), self._table.row_type)

    def _leaf(self, array: Any) -> Any:
        return array

    def _require_batches(self, method: str) -> None:
        if self._cuts is None:
            raise not_batched(method, self.element_type)


def seed_of(owner: str | int | None) -> int:
    return (
        zlib.crc32(ascii(owner).encode()) if owner and isinstance(owner, str) else int(owner or 0)
    )


def padded_size(datasets: Sequence[Dataset]) -> int:
    """The size to which these datasets' batches are padded.

    It is their batch size. Where they have none in common, or it dwarfs their rows, it is a power
    of two, so that few different shapes are compiled.
    """
    sizes = [ds._cuts for ds in datasets if isinstance(ds._cuts, int)]
    declared = max(sizes, default=0)
    if len(sizes) == len(datasets) and declared <= 256:
        return declared
    largest = max(min(ds.batch_size or 1, ds.num_examples) for ds in datasets)
    rounded = 1 << (max(largest, 256 if declared > 256 else 8) - 1).bit_length()
    return min(declared, rounded) if declared >= max(largest, 1) else rounded


def not_batched(method: str, element_type: Type) -> FederatedTypeError:
    return FederatedTypeError(
        f"{method} needs batches of rows, but the elements are {element_type}. "
        "Batch the dataset with .batch(n)."
    )


def _free_first_axis(leaf: TensorType) -> TensorType:
    return TensorType(leaf.dtype, (None, *(leaf.shape or ())[1:]))


def _identity(leaf: Any) -> Any:
    if isinstance(leaf, str | bytes):
        return leaf
    array = np.asarray(leaf)
    return array.shape, tuple(array.ravel().tolist())
