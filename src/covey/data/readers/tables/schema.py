"""A table's schema: the columns that all its files share, and the type of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from covey.core.datasets.table import Table
from covey.core.errors import InputError, option
from covey.core.types import StructType
from covey.data.readers.tables import arrays
from covey.data.readers.tables.inference import Column, decimal_mark
from covey.data.readers.tables.names import Spellings, listed
from covey.data.readers.tables.source import Chunk, Source


@dataclass(frozen=True)
class Options:
    """The arguments of `read_table`, checked."""

    client: str | None
    select: Sequence[str] | None
    ignore: Sequence[str]
    text: Sequence[str]
    numbers: Sequence[str]
    missing: Sequence[str]
    decimal: str | None
    columns: Sequence[str] | None
    encoding: str

    @property
    def only(self) -> list[str] | None:
        """The only columns that need reading, or None for all."""
        return None if self.select is None else self.named

    @property
    def named(self) -> list[str]:
        """The columns that every source must have."""
        client = [] if self.client is None else [self.client]
        return [*client, *(self.select or ()), *self.text, *self.numbers]


class Schema:
    """First `scan` every source, then `settle`, and then `convert` every chunk."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._spellings = spellings = Spellings()
        self._select = None if options.select is None else spellings.resolve(options.select)
        self._client = None if options.client is None else spellings.resolve([options.client])[0]
        self._text, self._numbers = map(spellings.resolve, (options.text, options.numbers))
        self._named = [spellings.resolve([name])[0] for name in options.named]
        self._ignore = [spellings.resolve([name])[0] for name in options.ignore]
        if both := set(self._text) & set(self._numbers):
            kinds = f"{option('text')} and {option('numbers')}"
            raise InputError(f"The column {listed(both)} is named in both {kinds}.")
        self._columns: dict[str, Column] = {}
        self._headers: dict[Source, dict[str, None]] = {}
        self._unnamed: set[str] = set()
        self._decimals: dict[Source, str] = {}

    def scan(self, source: Source) -> Iterator[tuple[Chunk, int]]:
        """Observes a source's chunks, and yields each with the position of its first row."""
        header = self._headers[source] = {}
        start = 0
        for chunk in filter(lambda chunk: chunk.length, source.chunks()):
            names = self._names(chunk)
            for name, count in Counter(names).items():
                if count > 1 and (self._keeps(name) or name == self._client):
                    raise InputError(
                        f"{source.name} has {count} columns named {name!r}. Rename them."
                    )
            for name, array, untyped in zip(names, chunk.arrays, chunk.untyped, strict=True):
                if self._keeps(name):
                    if start and name not in header:
                        self._column(name).observe_gap(source, 0)
                    self._column(name).observe(array, untyped, source, start)
            for name in filter(self._keeps, header.keys() - set(names)):
                self._column(name).observe_gap(source, start)
            header |= dict.fromkeys(names)
            if self._client is not None and self._client not in header:
                raise self._lacks(source, self._client)
            yield chunk, start
            start += chunk.length
        if not start:
            raise InputError(f"{source.name} has no rows of data. Add some, or leave it out.")
        for name in self._named:
            if name not in header:
                raise self._lacks(source, name)

    def settle(self) -> None:
        unnamed = self._unnamed.difference(self._select or ())
        blank = {name for name, c in self._columns.items() if name in unnamed and c.is_blank}
        names = [n for n in self._select or self._columns if self._keeps(n) and n not in blank]
        self._columns = {name: self._columns[name] for name in names}
        for name in () if self._select else self._ignore:
            if not any(name in header for header in self._headers.values()):
                raise self._lacks(next(iter(self._headers)), name)
        if not names:
            ignored = f"those in {option('ignore')}"
            rest = ignored if self._ignore else f"{self._client!r}, the client's id"
            raise InputError(f"There is no column to read besides {rest}.")
        for source, header in self._headers.items():
            for name in names:
                if name not in header:
                    other = next(s for s, theirs in self._headers.items() if name in theirs)
                    raise InputError(
                        f"{source.name} has no column {name!r}, which {other.name} has. Give all "
                        f"files the same columns, or name this one in {option('ignore')}."
                    )
        columns = list(self._columns.values())
        for column in columns:
            column.settle()
        self._decimals = {s: decimal_mark(columns, s, self._options.decimal) for s in self._headers}
        self.row_type = StructType({column.name: column.type for column in columns})

    def ids(self, chunk: Chunk) -> pa.Array:
        """The client column as it is stored."""
        return self._arrays(chunk).get(self._client, pa.nulls(chunk.length))

    def convert(self, chunk: Chunk, source: Source) -> pa.RecordBatch:
        """An Arrow record batch, with one schema for all chunks."""
        found, gap, decimal = self._arrays(chunk), pa.nulls(chunk.length), self._decimals[source]
        converted = [c.convert(found.get(name, gap), decimal) for name, c in self._columns.items()]
        return pa.record_batch(converted, [f"c{index}" for index in range(len(converted))])

    def to_table(self, batches: Sequence[pa.RecordBatch]) -> Table:
        """Copies converted batches into one table."""
        leaves = enumerate(self.row_type.tensors)
        columns = (arrays.to_column([b.column(at) for b in batches], leaf) for at, leaf in leaves)
        return Table(columns, self.row_type)

    def _names(self, chunk: Chunk) -> list[str]:
        names = [name.strip() or f"Unnamed: {at}" for at, name in enumerate(chunk.names)]
        self._unnamed |= set(names).difference(map(str.strip, chunk.names))
        return self._spellings.resolve(names)

    def _arrays(self, chunk: Chunk) -> dict[str | None, pa.Array]:
        return dict(zip(self._names(chunk), chunk.arrays, strict=True))

    def _keeps(self, name: str) -> bool:
        if name in self._ignore:
            return False
        return name != self._client if self._select is None else name in self._select

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            forced: Literal["text", "numbers"] | None = None
            if name in self._numbers:
                forced = "numbers"
            elif name in self._text or name == self._client:
                forced = "text"
            self._columns[name] = Column(name, forced, self._options.missing)
        return self._columns[name]

    def _lacks(self, source: Source, name: str) -> InputError:
        present = listed(self._headers[source])
        return InputError(f"{source.name} has no column {name!r}. Its columns are {present}.")
