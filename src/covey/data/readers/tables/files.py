"""Finds the files of a table, and the reader for each."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from covey.core.errors import InputError, MissingFileError, warn
from covey.data.readers.tables.delimited import Delimited
from covey.data.readers.tables.names import listed
from covey.data.readers.tables.schema import Options
from covey.data.readers.tables.source import Source
from covey.data.readers.tables.typed import JsonLines, Parquet

_COMPRESSED = (".gz", ".bz2", ".zst")
_PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".data", *_PARQUET, *_JSON_LINES)
_MAYBE_TABLES = (".txt", ".dat")  # in a folder, these count only where there is nothing else
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_NOT_DATA = re.compile(
    r"[.~]|_(success|(common_)?metadata)$|(readme|licen[cs]e)\b|(thumbs\.db|desktop\.ini)$", re.I
)


def client_files(path: Path) -> list[Path]:
    """The file itself, or the tables in a folder, in the order of their names."""
    if not path.exists():
        raise MissingFileError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    entries = sorted(entry for entry in path.iterdir() if not _NOT_DATA.match(entry.name))
    for suffixes in (_TABLES + _SPREADSHEETS, _MAYBE_TABLES):
        if tables := [e for e in entries if not e.is_dir() and _split(e)[1] in suffixes]:
            if others := sorted(entry.name for entry in set(entries) - set(tables)):
                warn(f"In {path}, these are not read as tables: {listed(others, 5)}.")
            return tables
    raise InputError(f"The folder {path} has no table in it: no file ends in {', '.join(_TABLES)}.")


def client_id(path: Path) -> str:
    return _split(path)[0]


def open_source(
    path: Path, options: Options, columns: Sequence[str] | None, encoding: str
) -> Source:
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        "".encode(encoding)
    except LookupError:
        raise InputError(
            f"There is no encoding {encoding!r}. Try utf-8, cp1252 or utf-16."
        ) from None
    suffix = _split(path)[1]
    if suffix in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    if suffix in _PARQUET:
        return Parquet(path, None if options.select is None else options.named)
    if suffix in (*_JSON_LINES, ".json"):
        return JsonLines(path, encoding)
    return Delimited(path, encoding, columns, options.named)


def _split(path: Path) -> tuple[str, str]:
    plain = Path(path.stem) if path.suffix in _COMPRESSED else path
    return plain.stem, plain.suffix.lower()
