"""Random choices of clients that no library's version can change.

Each draw reads SHAKE-256 of a key, a purpose and a number, so the tenth needs none of the nine
before it. Its cost follows the number of clients chosen, not the population.
"""

import hashlib
import math
import numbers
import secrets
import struct
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from covey.core.errors import InputError, InputTypeError

KEY_BYTES = 32
_BLOCK = struct.Struct(">128Q")


def key_for(seed: int | None) -> bytes:
    """The key of a seed. Without one, it comes from the system's entropy."""
    if seed is None:
        return secrets.token_bytes(KEY_BYTES)
    return hashlib.sha256(str(whole_number("seed", seed)).encode()).digest()


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputTypeError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise InputError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def words(key: bytes, purpose: str, number: int) -> Iterator[int]:
    """An endless stream of uniform 64-bit numbers."""
    for block in count():
        stream = hashlib.shake_256(key + f"{purpose} {number} {block}".encode())
        yield from _BLOCK.unpack(stream.digest(_BLOCK.size))


def choose(stream: Iterator[int], population: int, size: int) -> list[int]:
    """`size` distinct positions in random order: a Fisher-Yates shuffle that stores only swaps."""
    moved: dict[int, int] = {}
    chosen = []
    for place in range(size):
        other = place + (next(stream) * (population - place) >> 64)
        chosen.append(moved.get(other, other))
        moved[other] = moved.get(place, place)
    return chosen


def each_with_chance(stream: Iterator[int], population: int, chance: float) -> Sequence[int]:
    """Positions that are in or out independently, found by jumping the geometric gaps between."""
    if chance == 1:
        return range(population)
    chosen: list[int] = []
    position, log_miss = 0, math.log1p(-chance)
    while (gap := math.log((next(stream) + 1) / 2**64) / log_miss) < population - position:
        chosen.append(position + int(gap))
        position = chosen[-1] + 1
    return chosen
