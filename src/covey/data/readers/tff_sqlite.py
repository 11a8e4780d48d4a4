"""Reads the SQLite databases of clients that TensorFlow Federated writes and hosts."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Column, Table, stack
from covey.core.errors import InputError, InputTypeError, MissingFileError, add_context
from covey.core.representation.tensors import cast
from covey.core.types import STRING, StructType, TensorType, Type, to_type
from covey.data import digest
from covey.data.client_data import ClientData
from covey.data.readers import example_proto
from covey.data.readers.example_proto import Values

_SAMPLED_EXAMPLES = 1000


def read_tff_sqlite(
    path: str | os.PathLike[str], split: str | None = None, *, element_type: Any = None
) -> ClientData:
    """The clients of one split, with sorted ids. Each is read from the file when it is needed.

    The file stores flat lists of int64, float32 or bytes. Without `element_type`, features come
    sorted by name, as scalars or vectors like those of the split's first 1,000 examples. With it,
    such as "<label=int32,pixels=float32[28,28]>", those named are read, reshaped and cast.
    `split` may be left out where the file has only one.
    """
    return _Database(Path(path).expanduser().absolute(), split, element_type)


class _Database(ClientData):
    def __init__(self, path: Path, split: str | None, element_type: Any) -> None:
        if not path.is_file():
            raise MissingFileError(f"There is no file {path}.")
        self._path = path
        with self._connection() as database:
            query = "SELECT DISTINCT split_name FROM client_metadata ORDER BY 1"
            splits = [name for (name,) in database.execute(query)]
            self._split = splits[0] if split is None and len(splits) == 1 else split
            if self._split not in splits:
                raise InputError(
                    f"{path} has the splits {splits}. Choose one, not split={split!r}."
                )
            query = "SELECT DISTINCT client_id FROM client_metadata WHERE split_name = ?"
            super().__init__(sorted(name for (name,) in database.execute(query, [self._split])))
            self._row_ids = self._index(database)
            self._type = self._infer(database) if element_type is None else _declared(element_type)

    @property
    def element_type(self) -> Type:
        return self._type

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        with self._connection() as database:
            for client_id in client_ids:
                try:
                    table = self._table(self._decode(self._blobs(database, client_id)))
                except (TypeError, ValueError) as error:
                    add_context(error, f"  in the data of client {client_id!r} in {self._path}")
                    raise
                yield Dataset(table, owner=client_id)

    @functools.cached_property
    def _digest(self) -> str:
        return digest.of_json([self._split, digest.of_files([self._path])])

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        """A connection for one caller, which may hand its generator to another thread."""
        import sqlite3

        try:
            uri = f"{self._path.as_uri()}?mode=ro"
            with contextlib.closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as db:
                yield db
        except sqlite3.Error as error:
            raise InputError(f"{self._path} is not a TFF client database: {error}.") from error

    def _index(self, database: Any) -> dict[str, tuple[int, int]] | None:
        """Each client's first and last row, where SQLite would have to search all rows for it."""
        query = (
            "SELECT serialized_example_proto FROM examples WHERE split_name = ? AND client_id = ?"
        )
        plan = database.execute(f"EXPLAIN QUERY PLAN {query}", [self._split, ""]).fetchall()
        if "client_id=?" in str(plan):
            return None
        query = """SELECT client_id, min(rowid), max(rowid) FROM examples WHERE split_name = ?
            GROUP BY client_id"""
        return {name: (first, last) for name, first, last in database.execute(query, [self._split])}

    def _blobs(self, database: Any, client_id: str) -> list[tuple[bytes]]:
        query = "SELECT serialized_example_proto FROM examples WHERE client_id = ? AND "
        if self._row_ids is None:
            query, bounds = query + "split_name = ?", ()
        else:
            query += "+split_name = ? AND rowid BETWEEN ? AND ?"  # + turns off other indexes
            bounds = self._row_ids.get(client_id, (0, -1))  # type: ignore[assignment]
        values = [client_id, self._split, *bounds]
        return database.execute(f"{query} ORDER BY rowid", values).fetchall()

    def _decode(self, blobs: list[tuple[bytes]]) -> list[dict[str, Values]]:
        try:
            return [example_proto.decode(blob) for (blob,) in blobs]
        except (TypeError, ValueError) as error:
            raise InputError(f"An example in {self._path} is damaged: {error}.") from error

    def _infer(self, database: Any) -> StructType:
        query = "SELECT serialized_example_proto FROM examples WHERE split_name = ? LIMIT ?"
        examples = self._decode(
            database.execute(query, [self._split, _SAMPLED_EXAMPLES]).fetchall()
        )
        leaves = {}
        for name in sorted({name for example in examples for name in example}):
            values = [example.get(name, []) for example in examples]
            sizes = set(map(len, values))
            shape = () if sizes == {1} else (sizes.pop() if len(sizes) == 1 else None,)
            leaves[name] = TensorType(getattr(max(values, key=len), "dtype", STRING), shape)
        if not leaves:
            raise InputError(f"The split {self._split!r} of {self._path} has no examples.")
        return StructType(leaves)

    def _table(self, examples: list[dict[str, Values]]) -> Table:
        if not examples:
            return Table.empty(self._type)
        leaves = zip(map(str, self._type.names), self._type.tensors, strict=True)
        return Table([_column(examples, name, leaf) for name, leaf in leaves], self._type)


def _declared(element_type: Any) -> StructType:
    type_ = to_type(element_type)
    if isinstance(type_, StructType) and len(type_) and None not in type_.names:
        shapes = [leaf.shape if isinstance(leaf, TensorType) else None for leaf in type_]
        if all(shape is not None and shape.count(None) < 2 for shape in shapes):
            return type_
    raise InputTypeError(
        f"element_type= names features with at most one unknown dimension each, like "
        f"<label=int32,pixels=float32[28,28]>, but is {type_}."
    )


def _column(examples: list[dict[str, Values]], name: str, leaf: TensorType) -> Column:
    shape = [-1 if size is None else size for size in leaf.shape or ()]
    size = abs(math.prod(shape))
    rows = [example.get(name, []) for example in examples]
    for number, row in enumerate(rows):
        if len(row) != size if leaf.has_known_shape else len(row) % size:
            raise InputError(
                f"The feature {name!r} has {len(row)} values in example {number}, which do not "
                f"make a {leaf}. That example has {sorted(examples[number])}. Pass the "
                "element_type= that fits, with ? for a size that varies."
            )
    parts = [np.array(row, object) if isinstance(row, list) else row for row in rows if len(row)]
    flat = np.concatenate(parts or [np.empty(0)])
    if leaf.dtype == bool and flat.dtype == np.int64 and np.isin(flat, (0, 1)).all():
        flat = flat.astype(bool)
    try:
        flat = flat if flat.dtype == leaf.dtype else cast(flat, leaf)
    except TypeError as error:
        add_context(error, f"  in the feature {name!r}")
        raise
    if leaf.has_known_shape:
        return flat.reshape(len(rows), *shape)
    ends = np.cumsum(list(map(len, rows)))
    return stack([row.reshape(shape) for row in np.split(flat, ends[:-1])], leaf)
