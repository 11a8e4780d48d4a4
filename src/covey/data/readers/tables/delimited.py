"""Delimited files such as CSV. DuckDB cuts them into cells, which all come back as text."""

import functools
import itertools
import os
import reprlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.errors import InputError, option
from covey.data.readers.limits import MAX_ROW_BYTES, MAX_TITLE_ROWS
from covey.data.readers.tables import source
from covey.data.readers.tables.dialect import find_layout, records
from covey.data.readers.tables.source import Chunk, Source

_HEAD_ROWS = 3 * MAX_TITLE_ROWS
_TOTALS = ("total", "totals", "total:", "grand total", "sum")


class Delimited(Source):
    def __init__(
        self, path: Path, encoding: str, columns: Sequence[str] | None, wanted: Sequence[str]
    ) -> None:
        super().__init__(path)
        self.encoding, self.named = encoding, columns is not None
        head, size = [], 0
        with source.open_text(path, encoding) as file:
            for line in itertools.islice(source.lines(file, path), _HEAD_ROWS):
                head.append(line)
                if (size := size + len(line)) > 2**20 and len(head) > 20:
                    break
        if head and "\0" in head[0]:
            raise source.not_encoded(f"{path}, row 1", encoding)
        self.layout = find_layout(head, self.name, columns, wanted)
        self.separator = self.layout.separator
        self.chunk_rows = source.rows_per_chunk(size / len(head))

    def chunks(self) -> Iterator[Chunk]:
        count, arrays = 0, []
        cursor = _database(os.getpid()).cursor()
        with cursor, tempfile.TemporaryDirectory(prefix="covey-") as folder:
            for batch in self._parse(cursor, self._plain_copy(Path(folder, "table.csv"))):
                if filled := _filled_rows(batch):
                    arrays = filled
                    count += len(arrays[0])
                    yield Chunk(self.layout.names, arrays, [True] * len(arrays), len(arrays[0]))
            self._refuse_broken_rows(cursor)
        if count > 2:
            self._refuse_totals(arrays, count)

    def row_number(self, record: int) -> int:
        """The row in a spreadsheet, which is the line unless some cells have several."""
        with source.open_text(self.path, self.encoding) as file:
            rows = enumerate(records(file, self.layout.separator), 1)
            data = (number for number, row in rows if number > self.layout.skip and any(row))
            return next(itertools.islice(data, record, None), self.layout.skip + record + 1)

    def _plain_copy(self, copy: Path) -> Path:
        """Copies the data rows as UTF-8 with line feeds. DuckDB knows few encodings and one kind
        of line end a file, and takes [ ] in a file's name for wildcards."""
        with (
            source.open_text(self.path, self.encoding) as file,
            copy.open("w", encoding="utf-8", newline="") as out,
        ):
            for _ in itertools.islice(records(file, self.layout.separator), self.layout.skip):
                pass
            shutil.copyfileobj(file, out, 2**20)
        return copy

    def _parse(self, cursor: duckdb.DuckDBPyConnection, path: Path) -> pa.RecordBatchReader:
        columns = {f"c{index}": "VARCHAR" for index in range(len(self.layout.names))}
        query = """FROM read_csv(?, delim = ?, columns = ?, max_line_size = ?, buffer_size = ?,
            auto_detect = false, header = false, quote = '"', escape = '"', store_rejects = true,
            hive_partitioning = false)"""
        size = min(path.stat().st_size + 1024, MAX_ROW_BYTES)
        values = [str(path), self.separator, columns, size, 2 * size]
        return cursor.sql(query, params=values).to_arrow_reader(self.chunk_rows)

    def _refuse_broken_rows(self, cursor: duckdb.DuckDBPyConnection) -> None:
        query = """SELECT line, error_type, trim(csv_line, chr(10)) FROM reject_errors
            WHERE regexp_matches(csv_line, ?) ORDER BY line, error_type DESC LIMIT 1"""
        filled = f"[^\\s\\x{{a0}}{self.separator}]"
        if (reject := cursor.execute(query, [filled]).fetchone()) is None:
            return
        line, kind, text = reject
        place = f"{self.name}, row {self.layout.skip + line}"
        if "LINE SIZE" in kind:
            raise source.row_too_long(place)
        if "COLUMNS" not in kind:
            raise InputError(
                f"{place}: a quoted cell does not end at a quote, in {reprlib.repr(text)}. Close "
                'it, and write a quote inside a quoted cell as "".'
            )
        cells = len(next(records(text.splitlines(keepends=True), self.layout.separator), []))
        names = f"{option('columns')} names" if self.named else "the header has"
        raise InputError(
            f"{place}: {names} {len(self.layout.names)} columns, but the row has {cells}: "
            f"{reprlib.repr(text)}. Every row needs one cell for each column, and a cell that "
            f"holds {self.separator!r} needs quotes."
        )

    def _refuse_totals(self, arrays: list[pa.Array], count: int) -> None:
        """Refuses a last row of totals, which would pass for one more example or client."""
        first, *rest = (array[-1].as_py() for array in arrays)
        if first.casefold() not in _TOTALS or pc.sum(pc.equal(arrays[0], first)).as_py() > 1:
            return
        if any(rest) and not any(character.isalpha() for character in "".join(rest)):
            cell = source.Cell(self, count - 1, self.layout.names[0], first)
            raise cell.error("starts a row of totals. Delete that row, or rename it if it is data.")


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
