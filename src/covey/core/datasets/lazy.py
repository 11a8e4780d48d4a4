"""Datasets whose elements are made as they are read, and perhaps differ at each pass."""

from __future__ import annotations

import abc
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from covey.core.checks import check_integer
from covey.core.datasets import elements
from covey.core.datasets.dataset import Dataset, seed_of
from covey.core.datasets.permutation import permutation, to_key
from covey.core.datasets.table import batch_type, row_type_of
from covey.core.errors import FederatedTypeError, InputError
from covey.core.representation import structs
from covey.core.representation.tensors import to_tensor
from covey.core.types import TensorType, Type, map_leaves
from covey.core.user_code.draws import TURNS

Seeds = tuple[int, ...] | None  # None leaves the random generators as they are


class LazyDataset(Dataset, abc.ABC):
    """Iterating, `take`, `repeat` and `map` hold one element at a time. Each pass draws random
    numbers of its own, which follow from the client and from what `seeded` was given.

    Whatever needs the rows as columns reads one pass into memory, once.
    """

    is_lazy = True
    is_batched = True
    _is_multiplied = False

    def __init__(self) -> None:
        self._owner = None
        self._declared: Type | None = None
        self._seeds: Seeds = ()

    @abc.abstractmethod
    def _read(self, seeds: Seeds) -> Iterator[Any]:
        """One pass over the elements."""

    @abc.abstractmethod
    def _count(self) -> Iterable[int]:
        """The number of rows in each element."""

    def _reordered(self, rows: np.ndarray, sizes: np.ndarray) -> LazyDataset | None:
        """The `rows` at these positions, in batches of these `sizes`. None if the source has an
        order of its own, as a stream or a loader with a sampler has."""
        return None

    def _reshuffled(self, key: Any, epoch: int) -> LazyDataset:
        reordered = self._reordered(self._permutation(key, epoch), self._sizes)
        return self if reordered is None else reordered

    def _permutation(self, key: Any, epoch: int) -> np.ndarray:
        return permutation(self.num_examples, key, epoch)

    def seeded(self, words: Iterable[Any]) -> Self:
        return self._changed(_seeds=tuple(map(int, words)))

    def unseeded(self) -> Self:
        """For a reader that has seeded the generators itself."""
        return self._changed(_seeds=None)

    def __iter__(self) -> Iterator[Any]:
        return self._checked(None if self._seeds is None else (*self._seeds, seed_of(self._owner)))

    def _checked(self, seeds: Seeds) -> Iterator[Any]:
        is_empty = True
        for element in self._read(seeds):
            is_empty = False
            if (type_ := self._declared) is not None:
                leaves = map(to_tensor, structs.leaves_of(element, type_), type_.tensors)
                element = structs.build(leaves, type_)
            yield element
        was_counted = "_sizes" in vars(self)
        if is_empty and was_counted and len(self):
            raise InputError(
                "This dataset gave its elements once, to be counted, and now gives none. Let its "
                "`__iter__` start from the beginning each time."
            )

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return np.fromiter(self._count(), np.intp)

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def num_examples(self) -> int:
        return int(self._sizes.sum())

    @property
    def batch_size(self) -> int | None:
        return int(self._sizes.max(initial=1)) if self.is_batched else None

    @property
    def element_type(self) -> Type:
        if self._declared is not None:
            return self._declared
        for first in self:
            type_ = elements.infer([first])
            return batch_type(map_leaves(_one_row, type_)) if self.is_batched else type_
        raise InputError("This dataset is empty, so its type is unknown. Pass `element_type`.")

    def take(self, count: int) -> Any:
        return _Taken(self, check_integer("The count", count))

    def repeat(self, count: int, *, reshuffle: Any = None) -> Any:
        return _Repeated(self, check_integer("The count", count), reshuffle)._derived_from(self)

    def map(self, function: Callable[[Any], Any]) -> Any:
        return _Mapped(self, function)

    @functools.cached_property
    def _in_memory(self) -> Dataset:
        with TURNS:  # or it would take numbers from a client that trains meanwhile
            values = list(self._checked(None))
        same_shapes = len({tuple(map(_row_shape, _leaves(value))) for value in values}) < 2
        whole = Dataset.from_elements(values, self.element_type if same_shapes else self._declared)
        if self._is_multiplied:
            whole = whole._derived_from(self)
        return whole if self._owner is None else whole._owned_by(self._owner)

    def __getattr__(self, name: str) -> Any:
        if name in ("_table", "_start", "_stop", "_cuts"):
            return getattr(self._in_memory, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        state = {name: value for name, value in vars(self).items() if name != "_in_memory"}
        return state, {"_owner": self._owner}

    def _inherit(self, source: LazyDataset) -> None:
        self._owner, self._seeds = source._owner, source._seeds
        self._is_multiplied = source._is_multiplied

    def _changed(self, **fields: Any) -> Self:
        changed = copy.copy(self)
        for name, value in fields.items():
            setattr(changed, name, value)
        return changed

    def _as(self, element_type: Type) -> Any:
        if row_type_of(element_type) is not None and not self.is_batched:
            raise FederatedTypeError(
                f"Expected batches of type {element_type} but got rows. Batch the dataset with "
                ".batch(n), or pass a DataLoader."
            )
        return self._changed(_declared=element_type)

    def _derived_from(self, source: Dataset) -> Self:
        multiplied = source._is_multiplied or self.num_examples > source.num_examples
        return self._changed(_is_multiplied=True) if multiplied else self

    def _owned_by(self, owner: str | int) -> Self:
        return self._changed(_owner=owner)

    def _view(self, *arguments: Any) -> Any:
        return self._in_memory._view(*arguments)

    def _gather(self, *arguments: Any) -> Any:
        return self._in_memory._gather(*arguments)

    @classmethod
    def from_elements(cls, *arguments: Any) -> Any:  # type: ignore[override]
        return Dataset.from_elements(*arguments)


class _Derived(LazyDataset):
    def __init__(self, source: LazyDataset, sizes: np.ndarray) -> None:
        self._inherit(source)
        self._source, self._counted = source, sizes
        self._declared, self.is_batched = source._declared, source.is_batched

    def _count(self) -> Iterable[int]:
        return self._counted

    def _from_source(self, rows: np.ndarray, sizes: np.ndarray) -> LazyDataset | None:
        reordered = self._source._reordered(rows, sizes)
        return None if reordered is None else reordered._changed(_declared=self._declared)


class _Taken(_Derived):
    def __init__(self, source: LazyDataset, count: int) -> None:
        super().__init__(source, source._sizes[:count])
        self._most = count

    def _read(self, seeds: Seeds) -> Iterator[Any]:
        return itertools.islice(self._source._checked(seeds), self._most)

    def _reordered(self, rows: np.ndarray, sizes: np.ndarray) -> LazyDataset | None:
        return self._from_source(rows, sizes)


class _Repeated(_Derived):
    def __init__(self, source: LazyDataset, count: int, reshuffle: Any) -> None:
        super().__init__(source, np.tile(source._sizes, count))
        self._epochs, self._key = count, None if reshuffle is None else to_key(reshuffle)

    def _read(self, seeds: Seeds) -> Iterator[Any]:
        for epoch in range(self._epochs):
            source = self._source
            if self._key is not None:
                source = source._reshuffled(self._key, epoch)
            yield from source._checked(None if seeds is None else (*seeds, epoch + 1))

    def _reordered(self, rows: np.ndarray, sizes: np.ndarray) -> LazyDataset | None:
        if self._key is not None:
            return None
        return self._from_source(rows % self._source.num_examples, sizes)


class _Mapped(_Derived):
    def __init__(self, source: LazyDataset, function: Callable[[Any], Any]) -> None:
        super().__init__(source, source._sizes)
        self._function, self._declared = function, None

    def _read(self, seeds: Seeds) -> Iterator[Any]:
        return map(self._function, self._source._checked(seeds))

    def _reordered(self, rows: np.ndarray, sizes: np.ndarray) -> LazyDataset | None:
        reordered = self._source._reordered(rows, sizes)
        if reordered is None:
            return None
        return _Mapped(reordered, self._function)._changed(_declared=self._declared)


def _leaves(element: Any) -> list[Any]:
    return structs.leaves_of(element, structs.outline(element))


def _row_shape(leaf: Any) -> tuple[int, ...]:
    return np.shape(leaf)[1:]


def _one_row(leaf: TensorType) -> TensorType:
    return TensorType(leaf.dtype, (leaf.shape or ())[1:])
