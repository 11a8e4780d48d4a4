"""Reads all sources once, and makes clients of them in memory or on disk."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.errors import InputError, InputTypeError, option
from covey.data.client_data import ClientData
from covey.data.in_memory import InMemory
from covey.data.readers.tables import files
from covey.data.readers.tables.on_disk import FilePerClient, SortedCopy
from covey.data.readers.tables.owners import Owners
from covey.data.readers.tables.schema import Options, Schema
from covey.data.readers.tables.source import Chunk, Source
from covey.data.readers.tables.typed import Frame

MEMORY_BUDGET = 2**30  # bytes of cells; converting them takes about three times as much


def assemble(
    table: Any,
    options: Options,
    columns: Sequence[str] | None,
    encoding: str,
    in_memory: bool | None,
) -> ClientData:
    if isinstance(table, str | os.PathLike):
        paths = files.client_files(Path(table).expanduser())
        if options.client is None:
            _require_distinct_ids(paths)
        sources = {
            files.open_source(p, options, columns, encoding): files.client_id(p) for p in paths
        }
    elif isinstance(table, Mapping) or hasattr(table, "__arrow_c_stream__"):
        sources = {Frame(table, None if options.select is None else options.named): "table"}
        in_memory = True
    else:
        raise InputTypeError(
            "Expected a path, a pandas or Arrow table, or a dict of columns, but got a "
            f"{type(table).__name__}."
        )
    if columns is not None and not any(source.separator for source in sources):
        raise InputError(
            f"{option('columns')} names the columns of a CSV file without a header, but this "
            f"table has its own names. To choose among them, use {option('select')}."
        )
    budget = {None: MEMORY_BUDGET, True: np.inf, False: -1}[in_memory]
    schema = Schema(options)
    owners = Owners(schema, options.client, sources)
    held: list[tuple[Chunk, Source, np.ndarray]] = []
    for source in sources:
        for chunk, start in schema.scan(source):
            owners.count(numbers := owners.of(chunk, source, start))
            held.append((chunk, source, numbers))
            budget -= sum(array.nbytes for array in chunk.arrays)
            if budget < 0:
                held.clear()
    schema.settle()
    owners.warn_of_lookalikes()
    if not held:
        return (FilePerClient if options.client is None else SortedCopy)(schema, owners)
    numbers = np.concatenate([numbers for _, _, numbers in held])
    rows = schema.to_table([schema.convert(chunk, source) for chunk, source, _ in held])
    held.clear()
    if (numbers[1:] >= numbers[:-1]).all():
        return InMemory(owners.ids, rows, owners.sizes)
    return InMemory.of_rows(owners.ids, rows, np.argsort(numbers, kind="stable"), owners.sizes)


def _require_distinct_ids(paths: list[Path]) -> None:
    seen: dict[str, Path] = {}
    for path in paths:
        if (other := seen.setdefault(files.client_id(path), path)) != path:
            raise InputError(
                f"{other} and {path} would both be the client {files.client_id(path)!r}. "
                "Rename or remove one."
            )
