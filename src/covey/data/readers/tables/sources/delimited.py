"""Delimited files such as CSV. DuckDB cuts them into cells, which all come back as text."""

import functools
import itertools
import os
import re
import reprlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.errors import InputError, option
from covey.data.readers.limits import MAX_ROW_BYTES
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources import base, header
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.readers.tables.sources.dialect import find_dialect
from covey.data.readers.tables.sources.stray_quotes import find_swallowed_rows


class Delimited(Source):
    def __init__(self, path: Path, encoding: str, options: Options) -> None:
        super().__init__(path)
        self.encoding, self.options = encoding, options
        head, size = [], 0
        with base.open_text(path, encoding) as file:
            for line in itertools.islice(base.lines(file, path), header.HEAD_ROWS):
                head.append(line)
                if (size := size + len(line)) > 2**20 and len(head) > 20:
                    break
        if head and "\0" in head[0]:
            raise base.not_encoded(f"{path}, row 1", encoding)
        self.dialect, rows = find_dialect(head, options)
        self.separator = self.dialect.separator
        self.names, self.skip = header.find_header(rows, self.name, options)
        self.chunk_rows = base.rows_per_chunk(size / len(head))

    def chunks(self) -> Iterator[Chunk]:
        count, last = 0, None
        cursor = _database(os.getpid()).cursor()
        with cursor, tempfile.TemporaryDirectory(prefix="covey-") as folder:
            for batch in self._parse(cursor, self._plain_copy(Path(folder, "table.csv"))):
                self._refuse_swallowed_rows(batch, count)
                if arrays := _filled_rows(batch):
                    count += len(arrays[0])
                    yield (last := Chunk(self.names, arrays, [True] * len(arrays), len(arrays[0])))
            self._refuse_broken_rows(cursor)
        if last:
            header.refuse_totals(last, self, count)
        else:
            yield base.no_rows(self.names)

    def row_number(self, record: int) -> int:
        """The row in a spreadsheet, which is the line unless some cells have several."""
        with base.open_text(self.path, self.encoding) as file:
            rows = enumerate(self.dialect.records(self.dialect.plain(file)), 1)
            data = (number for number, row in rows if number > self.skip and any(row))
            return next(itertools.islice(data, record, None), self.skip + record + 1)

    def _plain_copy(self, copy: Path) -> Path:
        """Copies the data rows as UTF-8 with line feeds. DuckDB knows few encodings and one kind
        of line end a file, and takes [ ] in a file's name for wildcards."""
        with (
            base.open_text(self.path, self.encoding) as file,
            copy.open("w", encoding="utf-8", newline="") as out,
        ):
            lines = iter(self.dialect.plain(base.lines(file, self.path)))
            for _ in itertools.islice(self.dialect.records(lines), self.skip):
                pass
            if self.dialect.delimiter == self.separator:
                shutil.copyfileobj(file, out, 2**20)
            else:
                out.writelines(lines)
        return copy

    def _parse(self, cursor: duckdb.DuckDBPyConnection, path: Path) -> pa.RecordBatchReader:
        columns = {f"c{index}": "VARCHAR" for index in range(len(self.names))}
        query = """FROM read_csv(?, delim = ?, quote = ?, escape = ?, columns = ?,
            max_line_size = ?, buffer_size = ?, auto_detect = false, header = false,
            store_rejects = true, hive_partitioning = false)"""
        size = min(path.stat().st_size + 1024, MAX_ROW_BYTES)
        quote = self.dialect.quote
        values = [str(path), self.dialect.delimiter, quote, quote, columns, size, 2 * size]
        return cursor.sql(query, params=values).to_arrow_reader(self.chunk_rows)

    def _refuse_broken_rows(self, cursor: duckdb.DuckDBPyConnection) -> None:
        query = """SELECT line, error_type, trim(csv_line, chr(10)) FROM reject_errors
            WHERE regexp_matches(csv_line, ?) ORDER BY line, error_type DESC LIMIT 1"""
        filled = f"[^\\s\\x{{a0}}{self.dialect.delimiter}]"
        if (reject := cursor.execute(query, [filled]).fetchone()) is None:
            return
        line, kind, text = reject
        place = f"{self.name}, row {self.skip + line}"
        if "LINE SIZE" in kind:
            raise base.row_too_long(place)
        shown = reprlib.repr(text.replace(self.dialect.delimiter, self.separator))
        quote = self.dialect.quote
        if "COLUMNS" not in kind:
            raise InputError(
                f"{place}: a quoted cell does not end at a quote, in {shown}. Close it, and write "
                f"a quote inside a quoted cell as {quote * 2}. {_if_never_quoted()}"
            )
        cells = len(next(self.dialect.records(text.splitlines(keepends=True)), []))
        names = f"{option('columns')} names" if self.options.columns else "the header has"
        cure = f"If that is not the separator, give {option('separator')}."
        rows_named = cells == len(self.names) + 1 and re.match(r'"?1"?\D', text)
        note = " If R wrote this file, write it again with row.names=FALSE." * bool(rows_named)
        raise InputError(
            f"{place}: {names} {len(self.names)} columns, but the row has {cells}: {shown}. Every "
            f"row needs one cell for each column, and a cell that holds {self.separator!r} needs "
            f"quotes.{note} {_if_never_quoted() if quote and quote in text else cure}"
        )

    def _refuse_swallowed_rows(self, batch: pa.RecordBatch, start: int) -> None:
        if self.options.quote is not None:
            return
        if (place := find_swallowed_rows(batch, self.dialect.separator)) is None:
            return
        row, index = place
        above = sum(map(len, _filled_rows(batch[:row])[:1]))
        raise base.Cell(self, start + above, self.names[index], batch[index][row].as_py()).error(
            "may be one quoted cell, or several rows between two stray quotes. "
            f"{_if_never_quoted()} If it does, say {option('quote', self.dialect.quote)}."
        )


def _if_never_quoted() -> str:
    return f"If the file does not quote its cells, say {option('quote', 'none')}."


def _filled_rows(batch: pa.RecordBatch) -> list[pa.Array]:
    """The columns, without the spaces around cells and the rows that have nothing in them."""
    arrays = [
        pc.utf8_trim(column.fill_null(""), " \t\N{NO-BREAK SPACE}") for column in batch.columns
    ]
    blank = pa.scalar(True)
    for array in arrays:
        blank = pc.and_(blank, pc.equal(array, ""))
        if not blank.true_count:
            return arrays if batch.num_rows else []
    return [array.filter(pc.invert(blank)) for array in arrays] if blank.false_count else []


@functools.cache
def _database(process: int) -> duckdb.DuckDBPyConnection:
    """Starting DuckDB takes longer than reading a small file, so each process does it once."""
    return connect()


def connect(folder: str = "") -> duckdb.DuckDBPyConnection:
    """DuckDB, set to download nothing and to keep its overflow files in `folder`."""
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "memory_limit": "2GB",
        "temp_directory": folder,
    }
    return duckdb.connect(config=config)
