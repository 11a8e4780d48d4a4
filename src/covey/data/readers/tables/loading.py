"""Finds a table's files, scans them once, and makes clients of them in memory or on disk."""

import codecs
import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.errors import (
    EmptyTableError,
    InputError,
    InputTypeError,
    MissingFileError,
    option,
    warn,
)
from covey.data.client_data import ClientData
from covey.data.in_memory import InMemory
from covey.data.readers.tables.addresses import DatabaseTable, without_passwords
from covey.data.readers.tables.client_column import Owners
from covey.data.readers.tables.codebook import Codebook
from covey.data.readers.tables.columns.scan import Scan
from covey.data.readers.tables.names import key, listed
from covey.data.readers.tables.on_disk import FilePerClient, SortedCopy
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.readers.tables.sources.database import SortedDatabase
from covey.data.readers.tables.sources.delimited import Delimited
from covey.data.readers.tables.sources.frames import Frame
from covey.data.readers.tables.sources.harmonised import Harmonised, as_written, warn_of_strangers
from covey.data.readers.tables.sources.json_lines import JsonLines
from covey.data.readers.tables.sources.parquet import Parquet
from covey.data.readers.tables.sources.statistics_files import READERS, StatisticsFile
from covey.data.readers.tables.sources.workbook import Workbook

_COMPRESSED = (".gz", ".bz2", ".zst")
_PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TABLES = (".csv", ".tsv", ".tab", ".data", *_PARQUET, *_JSON_LINES, *_WORKBOOKS)
_MAYBE_TABLES = (".txt", ".dat")  # in a folder, these count only where there is nothing else
NOT_DATA = re.compile(
    r"[.~]|_(success|(common_)?metadata)$|(readme|licen[cs]e)\b|(thumbs\.db|desktop\.ini)$"
    r"|.*\.sas7bcat$",
    re.I,
)

MEMORY_BUDGET = 2**30  # bytes of cells; converting them takes about three times as much


def load(table: Any, options: Options, in_memory: bool | None, book: Codebook | None) -> ClientData:
    written = as_written(options, book) if book else options
    sources = open_sources(_in_arrow(table), written)
    if not isinstance(table, str | os.PathLike):
        in_memory = True
    _require_use(options, sources)
    by_row = book and (options.client or book.client)
    if book and not by_row:  # first, since a site that is read by another's codes may fail
        warn_of_strangers(book, {book.site or name for name in sources.values()})
    if book:
        sources = {
            Harmonised(source, name, book, options): name for source, name in sources.items()
        }
        text = [name for name, variable in book.variables.items() if variable.type != "number"]
        ids = [name for name, variable in book.variables.items() if variable.type == "id"]
        options = dataclasses.replace(options, ignore=(), declared=text, schema_ids=ids)
    budget = {None: MEMORY_BUDGET, True: np.inf, False: -1}[in_memory]
    scan = Scan(options)
    owners = Owners(scan, options.client, sources)
    held: list[tuple[Chunk, Source, np.ndarray]] = []
    for source in sources:
        for chunk, start in scan.observe(source):
            owners.count(numbers := owners.of(chunk, source, start))
            held.append((chunk, source, numbers))
            budget -= sum(array.nbytes for array in chunk.arrays)
            if budget < 0:
                held.clear()
    if coded := scan.partly_labelled():
        held.clear()
        return load(
            table, dataclasses.replace(options, numbers=[*options.numbers, *coded]), in_memory, book
        )
    scan.settle()
    if book and by_row:
        warn_of_strangers(book, {s for each in sources for s in getattr(each, "sites", ())})
    owners.warn_of_lookalikes()
    if held:
        clients = _in_memory(held, scan, owners)
    else:
        clients = (FilePerClient if options.client is None else SortedCopy)(scan, owners)
    clients._variables = scan.variables
    return clients


def open_sources(table: Any, options: Options) -> dict[Source, str]:
    """A table's parts, each with the id that it has as a client."""
    if isinstance(table, DatabaseTable):
        return {SortedDatabase(table, options): table.table or "table"}
    if isinstance(table, str | os.PathLike):
        paths = table_files(require_path(table))
        if options.client is None:
            _require_distinct_ids(paths)
        return {_open_source(path, options): name_and_suffix(path)[0] for path in paths}
    if isinstance(table, Mapping) or hasattr(table, "__arrow_c_stream__"):
        return _frames(table, options)
    raise InputTypeError(
        "Expected a path, a pandas or Arrow table, or a dict of columns, but got a "
        f"{type(table).__name__}."
    )


def require_path(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser()
    if not os.path.exists(path):  # it may be a database's address, mistyped
        shown = without_passwords(str(path), given, path)
        message = f"There is no file or folder {shown}."
        if re.match(r"[\w+]{2,}:[/\\]", shown):
            message += " A database's address is written like postgresql://reader@db/ehr."
        raise MissingFileError(message)
    return path


def _in_memory(
    held: list[tuple[Chunk, Source, np.ndarray]], scan: Scan, owners: Owners
) -> ClientData:
    """Clients of the chunks, each of which comes with its rows' clients. It empties `held`."""
    numbers = np.concatenate([numbers for _, _, numbers in held])
    rows = scan.to_table([scan.convert(chunk, source) for chunk, source, _ in held])
    held.clear()
    if (numbers[1:] >= numbers[:-1]).all():
        return InMemory(owners.ids, rows, owners.sizes)
    return InMemory.of_rows(owners.ids, rows, np.argsort(numbers, kind="stable"), owners.sizes)


def _frames(table: Any, options: Options) -> dict[Source, str]:
    """A table in memory, or a dict of them, which is like a folder."""
    parts = table if isinstance(table, Mapping) else {}
    if not parts or not all(map(_is_table, parts.values())):
        return {Frame(table, options): "table"}
    if len(set(map(str, parts))) < len(parts):
        raise InputError(f"Two of the keys {listed(parts)} would be one client. Rename one.")
    names = [key(name) for part in parts.values() for name, _ in Frame(part, options).columns]
    if len(parts) > 1 and len(set(names)) == len(names):
        raise InputError(
            f"The tables {listed(parts, 5)} have no column in common. As clients they need the "
            "same names. If they are parts of one table, such as x and y, give each as an array."
        )
    return {Frame(p, options, f"The table {name!r}"): str(name) for name, p in parts.items()}


def _in_arrow(table: Any) -> Any:
    """Hugging Face's `Dataset` as an Arrow table, with its filters and its order applied."""
    if isinstance(table, Mapping):
        return {name: _in_arrow(part) for name, part in table.items()}
    is_hugging_face = hasattr(table, "with_format") and hasattr(table, "num_rows")
    if is_hugging_face and table.format["type"] == "custom":
        raise InputError(
            "This Hugging Face table has a transform, which changes rows only as they are indexed. "
            "Apply it with .map(function, batched=True), or drop it with .with_format(None)."
        )
    return table.with_format("arrow")[:] if is_hugging_face else table


def _is_table(value: Any) -> bool:
    is_frame = hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")
    return is_frame or isinstance(value, Mapping)


def _require_use(options: Options, sources: Collection[Source]) -> None:
    """Refuses an option that none of the sources has a use for."""
    text, books = (any(isinstance(s, kind) for s in sources) for kind in (Delimited, Workbook))
    if options.columns is not None and not (text or books):
        raise InputError(
            f"{option('columns')} names the columns of a CSV file without a header, but this "
            f"table has its own names. To choose among them, use {option('select')}."
        )
    for name, used, kind in (
        ("separator", text, "CSV"),
        ("quote", text, "CSV"),
        ("sheet", books, ".xlsx"),
    ):
        if getattr(options, name) is not None and not used:
            raise InputError(f"{option(name)} is for files such as {kind}. Leave it out.")


def _require_distinct_ids(paths: list[Path]) -> None:
    seen: dict[str, Path] = {}
    for path in paths:
        name = name_and_suffix(path)[0]
        if (other := seen.setdefault(name, path)) != path:
            raise InputError(f"{other} and {path} would both be the client {name!r}. Rename one.")


def table_files(path: Path) -> list[Path]:
    """The file itself, or the tables in a folder, in the order of their names."""
    if not path.is_dir():
        return [path]
    entries = sorted(entry for entry in path.iterdir() if not NOT_DATA.match(entry.name))
    files = {entry: name_and_suffix(entry) for entry in entries if not entry.is_dir()}
    exported = {name for name, suffix in files.values() if suffix in _TABLES + _MAYBE_TABLES}
    # A file of SPSS, Stata or SAS gives way to its own export.
    files = {f: (n, s) for f, (n, s) in files.items() if s not in READERS or n not in exported}
    for suffixes in ((*_TABLES, *READERS, ".numbers"), _MAYBE_TABLES):
        if tables := [file for file, (_, suffix) in files.items() if suffix in suffixes]:
            if others := sorted(entry.name for entry in set(entries) - set(tables)):
                warn(f"In {path}, these are not read as tables: {listed(others, 5)}.")
            return tables
    raise EmptyTableError(
        f"The folder {path} has no table in it: no file ends in {', '.join(_TABLES)}."
    )


def _open_source(path: Path, options: Options) -> Source:
    encoding = options.encoding
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        "".encode(encoding)
    except LookupError:
        raise InputError(
            f"There is no encoding {encoding!r}. Try utf-8, cp1252 or utf-16."
        ) from None
    suffix = name_and_suffix(path)[1]
    if suffix == ".numbers":
        raise InputError(f"{path} is a file of Apple's Numbers. Export it as CSV or .xlsx.")
    if suffix in _WORKBOOKS:
        return Workbook(path, options)
    if suffix in READERS:
        return StatisticsFile(path, options)
    if suffix in _PARQUET:
        return Parquet(path, options)
    if suffix in (*_JSON_LINES, ".json"):
        return JsonLines(path, encoding, options)
    return Delimited(path, encoding, options)


def name_and_suffix(path: Path) -> tuple[str, str]:
    """A file's name and its format's suffix, without that of any compression."""
    plain = Path(path.stem) if path.suffix in _COMPRESSED else path
    return plain.stem, plain.suffix.lower()
