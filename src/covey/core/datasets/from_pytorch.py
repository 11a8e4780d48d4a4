"""A PyTorch `Dataset` or `DataLoader` as a client's data. PyTorch is never imported here."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from covey.core.checks import check_integer
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.lazy import LazyDataset, Seeds
from covey.core.datasets.permutation import permutation, to_key
from covey.core.representation import structs
from covey.core.types import BFLOAT16
from covey.core.user_code.draws import SeededDraws, is_generator, pytorchs_generator
from covey.core.user_code.freezing import can_copy
from covey.core.user_code.reach import Reach


def _library() -> Any:
    return sys.modules.get("torch.utils.data")


def is_pytorch_data(value: Any) -> bool:
    library = _library()
    return library is not None and isinstance(value, library.Dataset | library.DataLoader)


def dataset_of(value: Any) -> Dataset:
    """Tensors in memory that are read in order become columns. All else is read when needed."""
    library = _library()
    if not isinstance(value, library.DataLoader):
        columns = _columns(value)
        return Rows(value) if columns is None else Dataset.from_tensor_slices(columns)
    if _is_in_order(value) and value.collate_fn is library.default_collate:
        columns = _columns(value.dataset)
        if columns is not None:
            rows = Dataset.from_tensor_slices(columns)
            return rows.batch(value.batch_size, drop_remainder=value.drop_last)
    return Batches(value)


def generators_of(source: Any) -> list[Any]:
    """The random generators that a loader or a dataset holds, or its sampler or transforms."""
    library = _library()
    kinds = library.Dataset, library.DataLoader, library.Sampler, _MappedItems

    def enters(value: Any) -> bool:
        return can_copy(value) or callable(value) or isinstance(value, kinds)

    held = filter(is_generator, Reach(source, enters).objects.values())
    return [each for each in held if each not in pytorchs_generator()]


def to_numpy(tensor: Any) -> np.ndarray:
    """An array on a tensor's memory, if that is the CPU's."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().cpu().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy(force=True)


class Rows(LazyDataset):
    """The items of a `Dataset`."""

    is_batched = False

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source = source

    def _read(self, seeds: Seeds) -> Iterator[Any]:
        items = source = self.source
        if not _is_stream(source):
            items = map(source.__getitem__, range(len(source)))
        return _drawn(items, seeds, source)

    def _count(self) -> Iterable[int]:
        return (1 for _ in self) if _is_stream(self.source) else np.ones(len(self.source), np.intp)

    def batch(self, size: int, *, drop_remainder: bool = False) -> Any:
        size = check_integer("The batch size", size, least=1)
        batches = Batches(_library().DataLoader(self.source, size, drop_last=drop_remainder))
        batches._inherit(self)
        return batches

    def take(self, count: int) -> Any:
        return Dataset.take(self, count)

    def repeat(self, count: int, *, reshuffle: Any = None) -> Any:
        if _is_stream(self.source):
            return super().repeat(count, reshuffle=reshuffle)
        passes = [
            np.arange(len(self)) if reshuffle is None else self._permutation(to_key(reshuffle), n)
            for n in range(check_integer("The count", count))
        ]
        return self._select(np.concatenate([np.arange(0), *passes]))._derived_from(self)

    def map(self, function: Callable[[Any], Any]) -> Any:
        if _is_stream(self.source):
            return super().map(function)
        return self._over(_MappedItems(self.source, function))

    def column(self, position: int) -> np.ndarray:
        """One field of all items. A dataset's own `targets` spare reading its images."""
        source, chosen = _unwrapped(self.source)
        targets = getattr(source, "targets", None)
        is_label = position == 1 and getattr(source, "target_transform", None) is None
        if is_label and targets is not None and len(targets) == len(source):
            listed = np.asarray(targets)[chosen]
            read = [_field(item, position) for item in self.take(8)]
            if np.array_equal(read, listed[:8]):
                return listed
        return np.array([_field(item, position) for item in self])

    def _slice(self, first: int, last: int) -> Any:
        return self._select(np.arange(len(self))[first:last])

    def _select(self, chosen: np.ndarray) -> Any:
        if _is_stream(self.source):
            return self._in_memory._select(chosen)
        subset = _library().Subset(self.source, chosen.tolist())
        return self._over(subset)._changed(_declared=self._declared)

    def _over(self, source: Any) -> Rows:
        rows = Rows(source)
        rows._inherit(self)
        return rows


class Batches(LazyDataset):
    """What a `DataLoader` gives."""

    def __init__(self, loader: Any) -> None:
        super().__init__()
        self.loader = loader

    def _read(self, seeds: Seeds) -> Iterator[Any]:
        return _drawn(self.loader, seeds, self.loader)

    def _count(self) -> Iterable[int]:
        loader = self.loader
        if _is_stream(loader.dataset) or loader.batch_sampler is None:
            return [len(_field(batch, 0)) for batch in self]
        with SeededDraws([0], [*pytorchs_generator(), *generators_of(loader)]):
            return [len(rows) for rows in loader.batch_sampler]

    def _permutation(self, key: Any, epoch: int) -> np.ndarray:
        """With `drop_last`, each pass leaves out other rows."""
        count = len(self.loader.dataset) if _is_in_order(self.loader) else self.num_examples
        return permutation(count, key, epoch)

    def _reordered(self, rows: np.ndarray, sizes: np.ndarray) -> LazyDataset | None:
        if not _is_in_order(self.loader):
            return None
        bounds = itertools.pairwise([0, *np.cumsum(sizes)])
        batches = [rows[start:stop].tolist() for start, stop in bounds]
        kept = "num_workers", "collate_fn", "worker_init_fn"
        options = {name: getattr(self.loader, name) for name in kept}
        loader = _library().DataLoader(self.loader.dataset, batch_sampler=batches, **options)
        return self._changed(loader=loader, _sizes=sizes)


class _MappedItems:
    def __init__(self, source: Any, function: Callable[[Any], Any]) -> None:
        self._source, self._function = source, function

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        return self._function(_in_numpy(self._source[index]))


def _drawn(items: Iterable[Any], seeds: Seeds, source: Any) -> Iterator[Any]:
    """Shuffling and augmentation draw from global generators, so each item is made in a turn."""
    draws: Any = contextlib.nullcontext()
    if seeds is not None:
        draws = SeededDraws(seeds, [*pytorchs_generator(), *generators_of(source)])
    with draws:
        iterator = iter(items)
    while True:
        with draws:
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield _in_numpy(item)


def _in_numpy(item: Any) -> Any:
    """A loader puts a batch's fields in a list, which covey would take for one tensor."""
    if isinstance(item, sys.modules["torch"].Tensor):
        return to_numpy(item)
    if isinstance(item, Mapping):
        return {key: _in_numpy(part) for key, part in item.items()}
    if isinstance(item, list | tuple) and not hasattr(item, "_fields"):
        parts = list(map(_in_numpy, item))
        is_tensor = isinstance(item, list) and all(np.isscalar(part) for part in parts)
        return np.array(parts) if is_tensor else tuple(parts)
    return item


def _field(item: Any, position: int) -> Any:
    return structs.leaves_of(item, structs.outline(item))[position]


def _is_stream(source: Any) -> bool:
    return isinstance(source, _library().IterableDataset)


def _is_in_order(loader: Any) -> bool:
    library = _library()
    is_plain = type(loader) is library.DataLoader and loader.batch_size is not None
    return is_plain and type(loader.sampler) is library.SequentialSampler


def _unwrapped(source: Any) -> tuple[Any, Any]:
    """The dataset beneath any subsets, and an index of the chosen items."""
    chosen: Any = slice(None)
    while type(source) is _library().Subset:
        source, chosen = source.dataset, np.asarray(source.indices, np.intp)[chosen]
    return source, chosen


def sample_of(data: Any) -> list[Any]:
    """What tells a dataset or a loader from another, without reading all of it."""
    items = data.dataset if isinstance(data, _library().DataLoader) else data
    source, chosen = _unwrapped(items)
    read = _columns(items) or list(itertools.islice(Rows(items), 1))
    count = len(items) if isinstance(items, Sized) else None
    return [count, getattr(data, "batch_size", None), None if source is items else chosen, read]


def _columns(source: Any) -> tuple[np.ndarray, ...] | None:
    source, chosen = _unwrapped(source)
    if type(source) is not _library().TensorDataset:
        return None
    return tuple(_in_numpy(tensor)[chosen] for tensor in source.tensors)
