"""Tables in memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.readers.tables.sources.typed_columns import to_chunk


class Frame(Source):
    """A pandas or Arrow table, or a mapping from names to columns."""

    def __init__(self, table: Any, options: Options, name: str = "The table") -> None:
        super().__init__(name)
        self.options = options
        if hasattr(table, "iloc"):
            levels = [(n, table.index.get_level_values(n)) for n in table.index.names if n]
            columns = [*(item for item in levels if item[0] not in table), *table.items()]
        elif isinstance(table, Mapping):
            columns = list(table.items())
            self.shows_decimals = False  # arrays for a model keep their dtype
        else:
            table = pa.table(table)
            columns = list(zip(table.column_names, table.columns, strict=True))
        self.columns = [(str(name), values) for name, values in columns]

    def chunks(self) -> Iterator[Chunk]:
        if self.columns:
            yield to_chunk(self.columns, self, self.options)
