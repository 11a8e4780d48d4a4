"""Numbers the clients of a table in the order they appear, and counts their rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.errors import InputError, warn
from covey.data.readers.tables.columns import arrays
from covey.data.readers.tables.columns.scan import Scan
from covey.data.readers.tables.sources.base import Cell, Chunk, Source


class Owners:
    """Rows belong to the client in their `column`, or without one to their source's client."""

    def __init__(self, scan: Scan, column: str | None, source_ids: dict[Source, str]) -> None:
        self._scan, self.column, self.source_ids = scan, column, source_ids
        self._numbers: dict[str, int] = {}
        self._sizes = np.zeros(0, np.int64)

    @property
    def ids(self) -> list[str]:
        return list(self._numbers)

    @property
    def sizes(self) -> np.ndarray:
        return self._sizes[: len(self._numbers)]

    def of(self, chunk: Chunk, source: Source, start: int) -> np.ndarray:
        """The number of each row's client."""
        if self.column is None:
            return np.full(chunk.length, self._number([self.source_ids[source]])[0])
        encoded = self._ids(chunk, source, start, self.column).dictionary_encode()
        return self._number(encoded.dictionary.to_pylist())[encoded.indices.to_numpy()]

    def count(self, numbers: np.ndarray) -> None:
        if len(self._sizes) < len(self._numbers):
            self._sizes = np.pad(self._sizes, (0, len(self._numbers)))
        np.add.at(self._sizes, numbers, 1)

    def warn_of_lookalikes(self) -> None:
        """Warns of ids like `North` and `north`: probably a slip, but they are never merged."""
        ids = pa.array(self._numbers, pa.large_string())
        plain = pc.utf8_trim(pc.utf8_lower(pc.utf8_normalize(ids, "NFKC")), " \t.")
        numbers = plain.dictionary_encode().indices.to_numpy()
        if len(repeats := np.flatnonzero(numbers != np.arange(len(numbers)))):
            earlier, later = ids.take([numbers[repeats[0]], repeats[0]]).to_pylist()
            warn(
                f"The ids {earlier!r} and {later!r} look alike, and are read as two clients. "
                "If they are one, spell them the same."
            )

    def _number(self, ids: list[str]) -> np.ndarray:
        known = self._numbers
        return np.array([known.setdefault(client_id, len(known)) for client_id in ids])

    def _ids(self, chunk: Chunk, source: Source, start: int, column: str) -> pa.Array:
        def cell(at: int) -> Cell:
            return Cell(source, start + at, column, None)

        values, shape, _ = arrays.unnest(self._scan.ids(chunk), cell)
        if shape:
            raise InputError(f"{cell(0)}: a client's id is text or a number, not a list.")
        try:
            ids = arrays.as_text(values)
        except pa.ArrowInvalid:
            raise InputError(f"{source.name}, column {column!r}: the ids are not text.") from None
        if (blank := pc.index(ids, "").as_py()) >= 0:
            raise InputError(
                f"{cell(blank)}: the client's id is missing. Fill it in, or drop the row."
            )
        return ids
