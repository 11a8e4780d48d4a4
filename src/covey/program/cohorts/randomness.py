"""Random choices of clients, made from a hash so that no library's version can change them.

Each draw reads SHAKE-256 of a key, a purpose and a number, so the tenth needs none of the nine
before it. Its cost follows the number of clients chosen, not the population.
"""

import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import TypeVar

from covey.core.checks import check_integer
from covey.core.entropy import secret_bytes

T = TypeVar("T")

KEY_BYTES = 32
_BLOCK = struct.Struct(">128Q")


def key_for(seed: int | None) -> bytes:
    """The key of a seed. Without one, it comes from the system's entropy."""
    if seed is None:
        return secret_bytes(KEY_BYTES)
    seed = check_integer("seed", seed, least=-math.inf)  # type: ignore[arg-type]
    return hashlib.sha256(str(seed).encode()).digest()


def stream_for(key: bytes, purpose: str, number: int) -> Iterator[int]:
    """An endless stream of uniform 64-bit numbers."""
    for block in count():
        stream = hashlib.shake_256(key + f"{purpose} {number} {block}".encode())
        yield from _BLOCK.unpack(stream.digest(_BLOCK.size))


def choose(stream: Iterator[int], items: Sequence[T], size: int) -> list[T]:
    """`size` of the items, in random order."""
    return list(islice(shuffled(stream, items), size))


def shuffled(stream: Iterator[int], items: Sequence[T]) -> Iterator[T]:
    """A Fisher-Yates shuffle that stores only its swaps."""
    moved: dict[int, int] = {}
    for place in range(len(items)):
        other = place + (next(stream) * (len(items) - place) >> 64)
        yield items[moved.get(other, other)]
        moved[other] = moved.get(place, place)


def fractions(key: bytes, purpose: str, size: int) -> list[float]:
    """Uniform numbers between 0 and 1, and never either."""
    words = struct.unpack(f">{size}Q", hashlib.shake_256(key + purpose.encode()).digest(8 * size))
    return [((word >> 12) + 0.5) / 2**52 for word in words]


def each_with_chance(stream: Iterator[int], items: Sequence[T], chance: float) -> list[T]:
    """Takes or leaves each item independently, by jumping the geometric gaps between them."""
    if chance == 1:
        return list(items)
    chosen = []
    position, log_miss = 0, math.log1p(-chance)
    while (gap := math.log((next(stream) + 1) / 2**64) / log_miss) < len(items) - position:
        chosen.append(items[position + int(gap)])
        position += int(gap) + 1
    return chosen
