"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from covey.core.checks import require
from covey.core.errors import InputError
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources import base
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.readers.tables.sources.typed_columns import to_chunk


class Parquet(Source):
    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path)
        self.options = options

    def chunks(self) -> Iterator[Chunk]:
        import pyarrow.parquet as pq

        try:
            _register_pandas_types(pq.read_schema(self.path))
            with pa.OSFile(str(self.path)) as raw, pq.ParquetFile(raw, pre_buffer=False) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                row_bytes = sum(g.total_byte_size for g in groups) / max(file.metadata.num_rows, 1)
                names = file.schema_arrow.names
                unread = self.options.unread(names)
                needed = [name for name in names if name not in unread] if unread else None
                if not file.metadata.num_rows:
                    yield base.no_rows(names)
                for batch in file.iter_batches(base.rows_per_chunk(8 * row_bytes), columns=needed):
                    columns = list(zip(batch.schema.names, batch.columns, strict=True))
                    columns += [(name, pa.nulls(len(batch))) for name in names if name in unread]
                    yield to_chunk(columns, self, self.options)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.name} cannot be read as Parquet: {error}") from error


def _register_pandas_types(schema: pa.Schema) -> None:
    """Arrow knows pandas' own types only once pandas has converted a value of one."""
    if any(b"pandas." in (f.metadata or {}).get(b"ARROW:extension:name", b"") for f in schema):
        pa.array(require("pandas", extra="pandas").array([], "period[D]"))
