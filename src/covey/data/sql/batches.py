"""A table as batches with the types that SQL needs, without holding it in memory."""

import dataclasses
import datetime
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from covey.core.errors import InputError, add_context, option
from covey.data.conversions import ISO_DATE, as_timestamps
from covey.data.readers.tables.addresses import DatabaseTable
from covey.data.readers.tables.codebook import is_date_format
from covey.data.readers.tables.columns import arrays, cells
from covey.data.readers.tables.columns.scan import Scan
from covey.data.readers.tables.loading import open_sources
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import key
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.readers.tables.sources.database import Database
from covey.data.variables import SECONDS, Variable

# What programs write into a text file for NULL.
NULLS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?")


class Spool(Source):
    """The needed columns of a source, copied to a file: finding their types takes a pass over all
    rows, and a database should be asked once."""

    keeps_zeros = True  # 0389 and 389 are different diagnoses

    def __init__(self, source: Source, options: Options, path: Path) -> None:
        super().__init__(source.name)
        self.row_number = source.row_number  # type: ignore[method-assign]
        self.separator, self._file = source.separator, path
        self.header: dict[str, None] = {}  # all of the source's columns
        self.untyped: set[str] = set()
        self._chunks: list[Chunk] = []  # without their arrays
        with pa.OSFile(str(path), "wb") as file:
            for chunk in source.chunks():
                self.header |= dict.fromkeys(chunk.names)
                if chunk.length:
                    self._write(chunk, options.unread(chunk.names), file)

    @property
    def length(self) -> int:
        return sum(chunk.length for chunk in self._chunks)

    def chunks(self) -> Iterator[Chunk]:
        with pa.OSFile(str(self._file)) as file:
            for chunk in self._chunks:
                (batch,) = pa.ipc.open_stream(file)
                yield dataclasses.replace(chunk, arrays=batch.columns)

    def _write(self, chunk: Chunk, unread: set[str], file: pa.NativeFile) -> None:
        kept = [index for index, name in enumerate(chunk.names) if name not in unread]
        names, untyped = [chunk.names[i] for i in kept], [chunk.untyped[i] for i in kept]
        batch = pa.record_batch([chunk.arrays[index] for index in kept], names)
        with pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_batch(batch)
        self.untyped |= {key(chunk.names[index]) for index in kept if chunk.untyped[index]}
        self._chunks.append(Chunk(names, [], untyped, chunk.length, chunk.variables))


class Batches:
    """A table's `needed` columns, or all for None. What is missing is null, dates are timestamps,
    and numbers have 64 bits. Text that is among `literals` is never taken for NULL."""

    def __init__(
        self,
        table: Any,
        given: Mapping[str, Any],
        needed: Sequence[str] | None,
        literals: set[str],
        folder: Path,
    ) -> None:
        given = dict(given)
        self._formats = _date_formats(given.pop("date_format", None))
        self._options = dataclasses.replace(Options.checked(**given), needed=needed)
        self._nulls = pa.array([text for text in NULLS if text not in literals], pa.large_string())
        self._scan = self._scanned(table, folder)
        self.variables: dict[str, Variable] = self._scan.variables if self._scan else {}
        self._is_date: dict[str, bool] = {}
        for batch, _ in self._converted():
            self._find_dates(batch)

    @property
    def header(self) -> list[str]:
        """All of the table's columns."""
        return list({name.strip(): None for spool in self._spools for name in spool.header})

    @property
    def columns(self) -> list[str]:
        """The needed ones. Only a table with rows has `variables` and batches for them."""
        unread = self._options.unread(self.header)
        return list(self.variables) or [name for name in self.header if name and name not in unread]

    @property
    def length(self) -> int:
        return sum(spool.length for spool in self._spools)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for batch, spool in self._converted():
            columns = [self._typed(name, batch[name], spool) for name in batch.schema.names]
            yield pa.record_batch(columns, batch.schema.names)

    def _scanned(self, table: Any, folder: Path) -> Scan | None:
        """None if there is no cell to read."""
        options = self._options
        if isinstance(table, DatabaseTable):
            sources: list[Source] = [Database(table, options)]
        else:
            sources = list(open_sources(table, options))
        self._spools = [Spool(each, options, folder / str(i)) for i, each in enumerate(sources)]
        unread = options.unread(self.header)
        present = {key(name) for name in self.header if name not in unread}
        if not (present and self.length):
            return None
        # An option may name a column of another table.
        scan = Scan(
            dataclasses.replace(
                options,
                text=[name for name in options.text if key(name) in present],
                numbers=[name for name in options.numbers if key(name) in present],
                missing=Codes(options.missing.written, options.missing.own),
            ),
            has_nulls=True,
        )
        for spool in filter(lambda spool: spool.length, self._spools):
            for _ in scan.observe(spool):
                pass
        if coded := scan.partly_labelled():
            self._options = dataclasses.replace(options, numbers=[*options.numbers, *coded])
            return self._scanned(table, folder)
        scan.settle()
        return scan

    def _converted(self) -> Iterator[tuple[pa.RecordBatch, Spool]]:
        if self._scan is None:
            return
        for spool in self._spools:
            for chunk in spool.chunks():
                yield self._scan.convert(chunk, spool).rename_columns(self.columns), spool

    def _find_dates(self, batch: pa.RecordBatch) -> None:
        """A column is one of dates if most of its first values are. As text they would be compared
        letter by letter."""
        for name in batch.schema.names:
            if name in self._is_date:
                continue
            if batch[name].type != pa.large_string() or self._is_named_as_text(name):
                self._is_date[name] = False
            elif len(texts := batch[name].filter(~cells.is_missing(batch[name], cells.MISSING))):
                fits = pc.match_substring_regex(texts[:1000], f"^(?:{cells.ANY_DATE})$")
                self._is_date[name] = fits.true_count >= fits.false_count

    def _is_named_as_text(self, name: str) -> bool:
        return key(name) in map(key, self._options.text)

    def _typed(self, name: str, array: pa.Array, spool: Spool) -> pa.Array:
        if self._is_date.get(name):
            try:
                return _timestamps(array, self._formats)
            except InputError as error:
                add_context(error, f"  in {spool.name}, column {name!r}")
                raise
        if array.type == pa.large_string():
            is_null = pc.equal(array, "")
            if key(name) in spool.untyped and not self._is_named_as_text(name):
                is_null = pc.or_(is_null, pc.is_in(array, self._nulls))
            return pc.if_else(is_null, None, array)
        if pa.types.is_floating(array.type):
            array = pc.if_else(pc.is_nan(array), None, arrays.as_decimals(array))
        elif pa.types.is_integer(array.type):
            array = array.cast(pa.int64())
        if self.variables[name].unit == SECONDS:
            return pc.round(pc.multiply(array, 1e6)).cast(pa.int64()).cast(pa.duration("us"))
        return array


def _date_formats(given: str | Sequence[str] | None) -> list[str]:
    formats = [given] if isinstance(given, str) else list(given or ())
    for each in formats:
        if not isinstance(each, str) or not is_date_format(each):
            raise InputError(
                f'{option("date_format")} needs the year, month and day, such as "%d/%m/%Y", and '
                f"cannot be {each!r}."
            )
    return formats


def _timestamps(texts: pa.Array, formats: list[str]) -> pa.Array:
    encoded = texts.dictionary_encode()
    distinct = encoded.dictionary
    is_other = pc.invert(pc.match_substring_regex(distinct, ISO_DATE))
    others = [_as_iso(text, formats) for text in distinct.filter(is_other).to_pylist()]
    distinct = pc.replace_with_mask(distinct, is_other, pa.array(others, distinct.type))
    return as_timestamps(distinct).take(encoded.indices)


def _as_iso(text: str, formats: list[str]) -> str:
    if text.lower() in cells.MISSING:
        return ""
    for each in formats:
        try:
            return datetime.datetime.strptime(text, each).isoformat()
        except ValueError:
            continue
    raise InputError(
        f"{text!r} is no date like {' or '.join(['2024-12-31', *formats])}. Say how it is written, "
        f"as in {option('date_format', '%d/%m/%Y')}, or name it in {option('missing')}, or name "
        f"the column in {option('text')}."
    )
