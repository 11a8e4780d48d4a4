"""Clients of a table that is too large to hold, read a cohort at a time."""

from __future__ import annotations

import functools
import itertools
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError
from covey.core.types import Type
from covey.data import digest
from covey.data.client_data import ClientData
from covey.data.readers.tables.client_column import Owners
from covey.data.readers.tables.columns.scan import Scan
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.readers.tables.sources.delimited import connect

_COPYING = threading.Lock()


class OnDisk(ClientData):
    """Holds the clients' ids and sizes, and no rows."""

    def __init__(self, scan: Scan, owners: Owners) -> None:
        super().__init__(owners.ids)
        self._scan, self._owners = scan, owners
        self._bytes = {source: source.path.stat().st_size for source in owners.source_ids}

    @property
    def element_type(self) -> Type:
        return self._scan.row_type

    @functools.cached_property
    def _digest(self) -> str:
        files = digest.of_files(source.path for source in self._bytes)
        return digest.of_json([files, digest.of_dataset(self._sample())])

    def _dataset(self, batches: Sequence[pa.RecordBatch], client_id: str) -> Dataset:
        return Dataset(self._scan.to_table(batches), owner=client_id)

    def _chunks(self, source: Source) -> Iterator[Chunk]:
        if source.path.stat().st_size != self._bytes[source]:
            raise InputError(f"{source.name} has changed since it was opened. Read it again.")
        return filter(lambda chunk: chunk.length, source.chunks())


class FilePerClient(OnDisk):
    """Reads a client's file each time that it is needed."""

    def __init__(self, scan: Scan, owners: Owners) -> None:
        super().__init__(scan, owners)
        self._sources = {client_id: source for source, client_id in owners.source_ids.items()}

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        for client_id in client_ids:
            source = self._sources[client_id]
            batches = [self._scan.convert(chunk, source) for chunk in self._chunks(source)]
            yield self._dataset(batches, client_id)


class SortedCopy(OnDisk):
    """Reads from a temporary Arrow file in which each client's rows lie together.

    The file goes when this object does. A copy of the object that cannot find the file, as on
    another machine, makes its own from the table's files.
    """

    def __init__(self, scan: Scan, owners: Owners) -> None:
        super().__init__(scan, owners)
        self._starts = np.concatenate([[0], np.cumsum(owners.sizes)])
        self._folder = Path(tempfile.gettempdir(), f"covey-{uuid.uuid4().hex}")
        self._copy()

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        folder = self._copy()
        bounds = np.load(folder / "bounds.npy")
        for client_id in client_ids:
            start, stop = self._starts[self._ids.positions[client_id] :][:2]
            first, last = np.searchsorted(bounds, [start, stop - 1], side="right") - 1
            # Mapping the file anew for each client lets go of the pages that were read.
            with pa.memory_map(str(folder / "rows.arrow")) as file:
                reader = pa.ipc.open_file(file)
                batches = [
                    reader.get_batch(at)[max(start - bounds[at], 0) : stop - bounds[at]]
                    for at in range(first, last + 1)
                ]
                dataset = self._dataset(batches, client_id)
            yield dataset

    def _copy(self) -> Path:
        own = self._folder.with_name(f"{self._folder.name}-{os.getpid()}")
        with _COPYING:
            for folder in (self._folder, own):
                if (folder / "bounds.npy").exists():
                    return folder
            own.mkdir(mode=0o700, parents=True)
            remove = weakref.finalize(self, _remove, own, os.getpid())
            try:
                self._write(own)
            except BaseException:
                remove()
                raise
            self._folder = own
            return own

    def _write(self, folder: Path) -> None:
        rows, unsorted = folder / "rows.arrow", folder / "unsorted.arrow"
        _write_batches(unsorted, self._numbered(), pa.ipc.new_stream)
        with connect(str(folder / "sort")) as connection, pa.OSFile(str(unsorted)) as file:
            stream = pa.ipc.open_stream(file)
            schema = stream.schema
            ordered = connection.from_arrow(stream).order("client, position")
            batches = (batch.cast(schema) for batch in ordered.to_arrow_reader(8192))
            lengths = _write_batches(rows, batches, pa.ipc.new_file)
        unsorted.unlink()
        np.save(folder / "bounds.npy", np.cumsum([0, *lengths]))

    def _numbered(self) -> Iterator[pa.RecordBatch]:
        position = 0
        for source in self._bytes:
            first = position
            for chunk in self._chunks(source):
                clients = self._owners.of(chunk, source, position - first)
                batch = self._scan.convert(chunk, source)
                batch = batch.append_column("client", pa.array(clients))
                yield batch.append_column("position", pa.array(position + np.arange(chunk.length)))
                position += chunk.length


def _write_batches(path: Path, batches: Iterable[pa.RecordBatch], new_writer: Any) -> list[int]:
    rest = iter(batches)
    first = next(rest)
    lengths = []
    with new_writer(str(path), first.schema) as writer:
        for batch in itertools.chain([first], rest):
            writer.write_batch(batch)
            lengths.append(len(batch))
    return lengths


def _remove(folder: Path, process: int) -> None:
    if os.getpid() == process:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)
