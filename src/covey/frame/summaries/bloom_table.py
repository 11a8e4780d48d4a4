"""An invertible Bloom lookup table of words and their counts (Goodrich and Mitzenmacher, 2011).

Tables add up cell by cell, so they can pass through a secure sum. A word goes to one cell in each
third of the table. A cell holds the sum of its words' counts and, modulo a prime, the sums of
count times checksum and of count times each piece of the word. In a cell with one word, dividing
by the count gives that word back; taking it out of its other cells then frees more.
"""

import hashlib
import math
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from covey.core.errors import SiteError

PRIME = 2**31 - 1  # the product of two residues fits in int64

_HASHES = 3
_CELLS_PER_WORD = 1.35  # peeling stalls below 1.222
_LEAST_CELLS = 1024  # for each hash. In fewer, two words too often share all their cells.
_ABOVE_LEAST = 2500  # words that need more cells than that
_PIECE = 3  # bytes
_SHIFTS = 8 * np.arange(_PIECE)


class BloomTable:
    """The layout of a table for `capacity` distinct words of at most `max_bytes` each."""

    TRIES = 4

    def __init__(self, capacity: int, max_bytes: int) -> None:
        self._third = max(math.ceil(capacity * _CELLS_PER_WORD / _HASHES), _LEAST_CELLS)
        self._pieces = -(-max_bytes // _PIECE)
        self.shape = (_HASHES * self._third, 2 + self._pieces)

    @classmethod
    async def gather(
        cls, ask: Callable[[int], Awaitable[np.ndarray]], words: int, max_bytes: int
    ) -> dict[bytes, int]:
        """The counts of about so many `words`. `ask(capacity)` gives the sum of the clients'
        tables, and is called until all of one can be decoded, at most `TRIES` times."""
        for attempt in range(cls.TRIES):  # in a table of another size, other words share cells
            capacity = max(words, _ABOVE_LEAST) << attempt if attempt else words
            counts, undecoded = cls(capacity, max_bytes).decode(await ask(capacity))
            if not undecoded:
                return counts
        raise SiteError("The sum of the sites' tables of values cannot be read. Ask again.")

    def encode(self, words: Sequence[bytes], counts: np.ndarray) -> np.ndarray:
        """The table of words that have no zero byte."""
        table = np.zeros(self.shape, np.int64)
        self._insert(table, words, counts)
        return table

    def decode(self, total: np.ndarray) -> tuple[dict[bytes, int], int]:
        """The words that a sum of tables gives up, and how many occurrences are left in it."""
        table = total.copy()
        table[:, 1:] %= PRIME
        found: dict[bytes, int] = {}
        changed = np.arange(len(table))
        while alone := self._alone(table, changed):
            found |= alone
            changed = self._insert(table, list(alone), -np.array(list(alone.values())))
        return found, int(table[: self._third, 0].sum())

    def _insert(self, table: np.ndarray, words: Sequence[bytes], counts: np.ndarray) -> np.ndarray:
        """Returns the cells that it changed."""
        cells, checksums = self._hash(words)
        padded = np.array(words, f"S{self._pieces * _PIECE}").view(np.uint8)
        pieces = (padded.reshape(len(words), self._pieces, _PIECE) << _SHIFTS).sum(axis=2)
        residues = np.column_stack([checksums, pieces]) * (counts % PRIME)[:, None] % PRIME
        np.add.at(table, cells, np.column_stack([counts, residues])[:, None])
        changed = np.unique(cells)
        table[changed, 1:] %= PRIME
        return changed

    def _alone(self, table: np.ndarray, cells: np.ndarray) -> dict[bytes, int]:
        """The words that have one of these cells to themselves.

        A mixture would have to look like bytes, hash to this very cell and match the checksum.
        """
        cells = cells[table[cells, 0] % PRIME != 0]
        inverses = np.array([pow(n, -1, PRIME) for n in table[cells, 0].tolist()], np.int64)
        quotients = table[cells, 1:] * inverses[:, None] % PRIME
        plausible = (quotients[:, 1:] < 256**_PIECE).all(axis=1)
        cells, quotients = cells[plausible], quotients[plausible]
        spelled = (quotients[:, 1:, None] >> _SHIFTS).astype(np.uint8)
        words = [row.tobytes().rstrip(b"\0") for row in spelled]
        homes, checksums = self._hash(words)
        true = (checksums == quotients[:, 0]) & (homes == cells[:, None]).any(axis=1)
        return {words[index]: int(table[cells[index], 0]) for index in np.flatnonzero(true)}

    def _hash(self, words: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """Each word's cells and checksum, the same in every process."""
        digests = b"".join([hashlib.blake2b(word, digest_size=16).digest() for word in words])
        numbers = np.frombuffer(digests, "<u4").reshape(-1, _HASHES + 1).astype(np.int64)
        cells = numbers[:, :_HASHES] % self._third + self._third * np.arange(_HASHES)
        return cells, numbers[:, _HASHES] % PRIME
