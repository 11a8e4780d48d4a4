"""Serialises what the driver and its workers exchange, sending large, immutable objects once.

A dataset refers to its whole table and a cohort to its whole source, so a plain pickle of one
shard would hold the population. Such objects go into Ray's store, and a `Parcel` holds their keys.
"""

from __future__ import annotations

import functools
import io
import itertools
import operator
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import ray
from ray import cloudpickle

from covey.compiler.stages import Stage
from covey.core.datasets.cohort import Lasting
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table
from covey.core.representation import resident
from covey.core.user_code.freezing import Named, originals

SMALL_TABLE = 64 << 10  # bytes. A smaller one costs less to send again than to keep track of.
SMALL_BUFFER = 4 << 10


class Parcel(NamedTuple):
    """A pickle, with its large arrays apart so that they are read in place from Ray's store."""

    head: bytes
    buffers: list[np.ndarray]

    @property
    def nbytes(self) -> int:
        return len(self.head) + sum(buffer.nbytes for buffer in self.buffers)

    def open(self, find: Callable[[int], Any] | None = None, *, copy: bool = False) -> Any:
        """`find` gives the stored object for a key. Arrays are read-only unless copied."""

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                ours = (module, name) == (__name__, _stored.__name__)
                return find if ours else super().find_class(module, name)

        buffers = [buffer.copy() for buffer in self.buffers] if copy else self.buffers
        return Unpickler(io.BytesIO(self.head), buffers=buffers).load()


@dataclass(frozen=True, eq=False)
class Stored:
    """A parcel in Ray's object store. `needs` are those it refers to, at any depth."""

    key: int
    reference: Any
    nbytes: int
    is_stage: bool
    needs: tuple[Stored, ...]


class Store:
    """The driver's objects that are in Ray's store. Each stays there while the object lives."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Stored]] = {}
        self._storing: set[int] = set()
        self._keys = itertools.count()

    def pack(self, value: Any) -> tuple[Parcel, tuple[Stored, ...]]:
        """Returns the parcel, and the stored objects that are needed to open it."""
        needs: dict[Stored, None] = {}

        def by_key(part: Any) -> Any:
            if not _lasts(part) or id(part) in self._storing:
                return NotImplemented
            stored = self.put(part)
            needs.update(dict.fromkeys((stored, *stored.needs)))
            return _stored, (stored.key,)

        return pack(value, by_key), tuple(needs)

    def put(self, value: Any) -> Stored:
        identity, entries = id(value), self._entries
        if identity not in entries:
            self._storing.add(identity)
            try:
                parcel, needs = self.pack(value)
            finally:
                self._storing.remove(identity)
            is_stage = isinstance(value, Stage)
            stored = Stored(next(self._keys), ray.put(parcel), parcel.nbytes, is_stage, needs)
            entries[identity] = weakref.ref(value, lambda _: entries.pop(identity, None)), stored
        return entries[identity][1]

    def clear(self) -> None:
        self._entries.clear()


def pack(value: Any, reduce: Callable[[Any], Any] = lambda part: NotImplemented) -> Parcel:
    """`reduce` may say how to pickle a part, as `__reduce__` would."""
    head, buffers = io.BytesIO(), []

    def in_head(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < SMALL_BUFFER):
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return small

    pickler = _Pickler(head, protocol=5, buffer_callback=in_head)
    pickler.reduce = reduce
    pickler.dump(value)
    return Parcel(head.getvalue(), buffers)


class _Pickler(cloudpickle.CloudPickler):
    reduce: Callable[[Any], Any]

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, jax.Array) and part.dtype.name in _WIDE:
            return _wide_array, (np.asarray(part), part.weak_type)
        if isinstance(part, Named) and part in originals:
            try:
                cloudpickle.dumps(part)
            except (TypeError, pickle.PicklingError):  # its module holds a lock or a connection
                return operator.getitem, ([originals[part]], 0)
        if isinstance(part, ContextVar) and (name := _global_name(part)):
            return pkgutil.resolve_name, (name,)
        reduced = self.reduce(part)
        return super().reducer_override(part) if reduced is NotImplemented else reduced


@functools.cache
def _global_name(variable: ContextVar[Any]) -> str | None:
    """A nested function takes its globals along, as does one under `numpy.errstate`. A context
    variable among them must be the worker's own."""
    for name, module in sorted(sys.modules.copy().items()):
        for key, value in list(getattr(module, "__dict__", {}).items()):
            if value is variable and name.startswith(("covey.", "numpy.")):
                return f"{name}:{key}"
    return None


def own_rows(part: Any) -> Any:
    """For `pack`: a dataset takes only its own rows along."""
    if type(part) is not Dataset or part.num_examples == part._table.length:
        return NotImplemented
    table = Table.concatenate([(part._table, part._start, part._stop)], part._table.shared)
    return Dataset, (table, 0, None, part._cuts, part._owner)


def on_host(value: Any) -> Any:
    """A runtime's value with NumPy's arrays for JAX's, which a pickle would copy three times."""
    if type(value) in (tuple, list):
        return type(value)(map(on_host, value))
    return np.asarray(value) if isinstance(value, jax.Array) else value


def _lasts(part: Any) -> bool:
    if type(part) is not Table:
        is_resident = resident.held(part) is not None and part.nbytes >= SMALL_BUFFER
        return is_resident or isinstance(part, Stage | Lasting)
    ragged = (c for c in part.columns if isinstance(c, np.ndarray) and c.dtype == object)
    rows = (getattr(row, "nbytes", 64) for column in ragged for row in column.flat)
    sizes = itertools.chain((column.nbytes for column in part.columns), rows)
    return any(total >= SMALL_TABLE for total in itertools.accumulate(sizes))


def _stored(key: int) -> Any:
    raise AssertionError("Parcel.open puts its `find` in the place of this function.")


_WIDE = ("float64", "int64", "uint64", "complex128")


def _wide_array(array: np.ndarray, weak: bool) -> jax.Array:
    """JAX's own unpickling narrows to 32 bits without a word."""
    with jax.enable_x64(True):
        return jax.numpy.asarray(array.tolist() if weak and not array.ndim else array)
