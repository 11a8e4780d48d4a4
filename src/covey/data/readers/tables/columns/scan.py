"""A pass over all of a table's files, which finds its columns and the type of each."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from covey.core.datasets.table import Table
from covey.core.errors import EmptyTableError, InputError, option, warn
from covey.core.types import StructType
from covey.data.readers.tables.columns import arrays
from covey.data.readers.tables.columns.inference import Column, decimal_marks
from covey.data.readers.tables.names import (
    NoColumnError,
    Spellings,
    key,
    listed,
    may_be_record_number,
)
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.variables import Variable


class Scan:
    """First `observe` every source, then `settle`, and then `convert` every chunk.

    Where the batches go to what `has_nulls`, as SQL does, integers with gaps stay integers.
    """

    def __init__(self, options: Options, has_nulls: bool = False) -> None:
        self._options, self._has_nulls = options, has_nulls
        self._spellings = spellings = Spellings()
        self._select = None if options.select is None else spellings.resolve(options.select)
        self._client = None if options.client is None else spellings.resolve([options.client])[0]
        self._selected = set(self._select or ())
        self._text = set(spellings.resolve(options.text))
        self._numbers = set(spellings.resolve(options.numbers))
        self._declared = set(map(key, options.declared))
        self._schema_ids = set(map(key, options.schema_ids))
        self._named = [spellings.resolve([name])[0] for name in options.named]
        self._ignore = dict.fromkeys(spellings.resolve([name])[0] for name in options.ignore)
        if both := self._text & self._numbers:
            kinds = f"{option('text')} and {option('numbers')}"
            raise InputError(f"The column {listed(both)} is named in both {kinds}.")
        self._columns: dict[str, Column] = {}
        self._headers: dict[Source, dict[str, None]] = {}
        self._unnamed: set[str] = set()
        self._decimals: dict[Source, list[str]] = {}
        self._found: set[str] = set()  # the missing codes like a=b that some cell has

    def observe(self, source: Source) -> Iterator[tuple[Chunk, int]]:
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
            for at, (name, array) in enumerate(zip(names, chunk.arrays, strict=True)):
                if self._keeps(name):
                    column = self._column(name, names)
                    if start and name not in header:
                        column.observe_gap(source, 0)
                    variable = chunk.variables.get(chunk.names[at])
                    column.observe(array, chunk.untyped[at], source, start, variable)
                    self._look_for_codes(array)
            for name in filter(self._keeps, header.keys() - set(names)):
                self._columns[name].observe_gap(source, start)
            header |= dict.fromkeys(names)
            if self._client is not None and self._client not in header:
                raise self._lacks(source, self._client)
            yield chunk, start
            start += chunk.length
        if not start:
            raise EmptyTableError(f"{source.name} has no rows of data. Add some, or leave it out.")

    def partly_labelled(self) -> list[str]:
        """The columns that one file gave as labels, and another as codes for want of some labels.
        All files must give their codes."""
        return [name for name, column in self._columns.items() if column.is_partly_labelled]

    def settle(self) -> None:
        present = {name: None for header in self._headers.values() for name in header}
        for name in [*self._named, *(() if self._select else self._ignore)]:
            if name not in present:
                raise self._lacks(next(iter(self._headers)), name)
        self._options.missing.check(present, self._found)
        unnamed = self._unnamed.difference(self._select or ())
        blank = {name for name, c in self._columns.items() if name in unnamed and c.is_blank}
        in_order = dict.fromkeys([*(self._select or ()), *self._columns])
        names = [name for name in in_order if self._keeps(name) and name not in blank]
        self._columns = {name: self._columns[name] for name in names}
        if not names:
            ignored = f"those in {option('ignore')}"
            rest = ignored if self._ignore else f"{self._client!r}, the client's id"
            raise InputError(f"There is no column to read besides {rest}.")
        self._fill_in_absent_columns()
        columns = list(self._columns.values())
        for column in columns:
            column.settle(self._has_nulls)
        given = self._options.decimal
        self._decimals = {source: decimal_marks(columns, source, given) for source in self._headers}
        self.row_type = StructType({column.name: column.type for column in columns})
        self.variables = {column.name: column.variable for column in columns}
        if self._client in self.variables:
            self.variables[self._client] = Variable("id")

    def ids(self, chunk: Chunk) -> pa.Array:
        """The client column as it is stored."""
        return self._arrays(chunk).get(self._client, pa.nulls(chunk.length))

    def convert(self, chunk: Chunk, source: Source) -> pa.RecordBatch:
        """An Arrow record batch, with one schema for all chunks."""
        found, gap = self._arrays(chunk), pa.nulls(chunk.length)
        converted = [
            column.convert(found.get(column.name, gap), decimal)
            for column, decimal in zip(self._columns.values(), self._decimals[source], strict=True)
        ]
        return pa.record_batch(converted, [f"c{index}" for index in range(len(converted))])

    def to_table(self, batches: Sequence[pa.RecordBatch]) -> Table:
        """Copies converted batches into one table."""
        leaves = enumerate(self.row_type.tensors)
        columns = (arrays.to_column([b.column(at) for b in batches], leaf) for at, leaf in leaves)
        return Table(columns, self.row_type)

    def _fill_in_absent_columns(self) -> None:
        """A site that did not record something has it missing. A stray file is no such site."""
        holders = Counter(name for header in self._headers.values() for name in header)
        lacking: dict[tuple[str, ...], list[str]] = {}
        for source, header in self._headers.items():
            if not (absent := tuple(name for name in self._columns if name not in header)):
                continue
            if len(self._selected) != 1 and all(
                name not in header or (holders[name] == 1 and not self._select)
                for name in self._columns
            ):
                raise InputError(
                    f"{source.name} has none of the columns {listed(absent, 5)}. Its columns are "
                    f"{listed(header)}. Give it the others' header, or leave it out."
                )
            for name in absent:
                self._columns[name].observe_gap(source, 0)
            lacking.setdefault(absent, []).append(source.name)
        for absent, (first, *others) in itertools.islice(lacking.items(), 10):
            who = f"{first} and {len(others)} more have" if others else f"{first} has"
            warn(
                f"{who} no column {listed(absent, 10)}, so those cells are missing. If it has "
                f"another name there, rename it. To leave it out, name it in {option('ignore')}."
            )

    def _look_for_codes(self, array: pa.Array) -> None:
        if array.type in (pa.string(), pa.large_string()):
            for code in set(self._options.missing.unchecked) - self._found:
                if pc.index(array, code).as_py() >= 0:
                    self._found.add(code)

    def _names(self, chunk: Chunk) -> list[str]:
        names = [name.strip() or f"Unnamed: {at}" for at, name in enumerate(chunk.names)]
        self._unnamed |= set(names).difference(map(str.strip, chunk.names))
        return self._spellings.resolve(names)

    def _arrays(self, chunk: Chunk) -> dict[str | None, pa.Array]:
        return dict(zip(self._names(chunk), chunk.arrays, strict=True))

    def _keeps(self, name: str) -> bool:
        return self._is_asked_for(name) or self._is_extra_id(name)

    def _is_extra_id(self, name: str) -> bool:
        is_id = may_be_record_number(name) or key(name) in self._schema_ids
        return self._options.ids and is_id and name != self._client and not self._is_asked_for(name)

    def _is_asked_for(self, name: str) -> bool:
        if name in self._ignore:
            return False
        return name != self._client if self._select is None else name in self._selected

    def _column(self, name: str, header: Sequence[str]) -> Column:
        if name not in self._columns:
            forced: Literal["text", "numbers"] | None = None
            if name in self._numbers:
                forced = "numbers"
            elif name in self._text or name == self._client or self._is_extra_id(name):
                forced = "text"
            codes = self._options.missing
            missing = (codes.only_in if forced == "text" else codes.of)(name, header)
            forced = forced or ("text" if key(name) in self._declared else None)
            self._columns[name] = Column(name, forced, missing)
        return self._columns[name]

    def _lacks(self, source: Source, name: str) -> InputError:
        present = listed(self._headers[source])
        which = "Of the schema's variables it has" if source.is_harmonised else "Its columns are"
        error = NoColumnError(f"{source.name} has no column {name!r}. {which} {present}.")
        error.header = list(self._headers[source])
        return error
