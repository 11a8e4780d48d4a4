"""What the readers of all table formats share."""

from __future__ import annotations

import abc
import contextlib
import io
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from covey.core.errors import EncodingError, InputError, add_context, option
from covey.data.readers.limits import MAX_COLUMNS, MAX_NESTING, MAX_ROW_BYTES
from covey.data.variables import Variable

CHUNK_BYTES = 16 * 2**20  # about this much of a file is handled at a time


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a source. The text in an `untyped` column may stand for numbers.

    `variables` has, by name, what the source says of a column beyond its values. A column that the
    options leave out may be all nulls.
    """

    names: list[str]
    arrays: list[pa.Array]
    untyped: list[bool]
    length: int
    variables: Mapping[str, Variable] = field(default_factory=dict)


class Source(abc.ABC):
    """A file or a table in memory, which can be read any number of times."""

    separator: str | None = None
    keeps_zeros = False  # whether whoever wrote 007 in it meant text
    shows_decimals = True  # whether a 32-bit float in it stands for the decimal that it shows
    is_harmonised = False  # whether its columns are a schema's variables

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        self.path = Path(name).absolute()  # it may be read again from another working directory

    @abc.abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """All rows that are not empty. A table without any may give a chunk for its names."""

    def row_number(self, record: int) -> int:
        """The number, as the user's editor shows it, of the row at this position in `chunks`."""
        return record + 1


@dataclass(frozen=True)
class Cell:
    """A value with its place in a source, for error messages."""

    source: Source
    record: int
    column: str
    value: Any

    def __str__(self) -> str:
        return (
            f"{self.source.name}, row {self.source.row_number(self.record)}, column {self.column!r}"
        )

    def error(self, problem: str) -> InputError:
        return InputError(f"{self}: {reprlib.repr(self.value)} {problem}")


def no_rows(names: list[str]) -> Chunk:
    return Chunk(names, [pa.nulls(0)] * len(names), [False] * len(names), 0)


def check_width(count: int, source: Source) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{source.name} has more columns than the limit of {MAX_COLUMNS:,}.")


def rows_per_chunk(row_bytes: float) -> int:
    return int(min(max(CHUNK_BYTES / max(row_bytes, 1), 1), 2**19))


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Opens a text file, compressed or not. All its lines end in a line feed."""
    try:
        with _decoded(path, encoding, "strict") as file:
            yield file
    except UnicodeError as error:
        raise not_encoded(f"{path}{_first_undecodable(path, encoding)}", encoding) from error
    except OSError as error:
        if error.errno is None:  # from a decompressor, which does not know the file's name
            add_context(error, f"  in {path}")
        raise


def not_encoded(place: str, encoding: str) -> InputError:
    return EncodingError(
        f"{place}: this is not {encoding.removesuffix('-sig')} text. Name the file's encoding, "
        f"such as cp1252 or utf-16, with {option('encoding')}."
    )


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """The file's lines. One that is too long is refused before all of it is read."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise row_too_long(f"{path}, row {number}")
        yield line


def row_too_long(place: str) -> InputError:
    return EncodingError(f"{place}: the row is longer than the limit of {MAX_ROW_BYTES >> 20} MB.")


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested deeper than the limit of {MAX_NESTING} levels.")


def _decoded(path: Path, encoding: str, errors: str) -> TextIO:
    return io.TextIOWrapper(pa.input_stream(str(path)), encoding, errors)


def _first_undecodable(path: Path, encoding: str) -> str:
    with contextlib.suppress(UnicodeError), _decoded(path, encoding, "replace") as file:
        for number, line in enumerate(lines(file, path), 1):
            if "\N{REPLACEMENT CHARACTER}" in line:
                return f", row {number}"
    return ""
