"""Decodes `tf.train.Example` protocol buffers, without TensorFlow or the protobuf library."""

from collections.abc import Iterator

import numpy as np

from covey.core.errors import InputError

Values = list[bytes] | np.ndarray

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5  # the wire types
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3  # the fields of a Feature


def decode(blob: bytes) -> dict[str, Values]:
    """Each feature's bytes, float32 or int64 values. Damage raises ValueError."""
    features = {}
    for message in _field(blob, 1):
        for entry in _field(message, 1):
            parts = dict(_fields(entry))
            features[parts.get(1, b"").decode()] = _values(parts.get(2, b""))
    return features


def _values(feature: bytes) -> Values:
    for kind, message in _fields(feature):
        # Packed or not, the values' bytes are the same when they are joined.
        if kind == _BYTES:
            return _field(message, 1)
        if kind == _FLOATS:
            return np.frombuffer(b"".join(_field(message, 1)), "<f4")
        if kind == _INTEGERS:
            return _integers(b"".join(_field(message, 1)))
    return []


def _integers(packed: bytes) -> np.ndarray:
    raw = np.frombuffer(packed, np.uint8)
    if packed.isascii():  # every value has one byte
        return raw.astype(np.int64)
    ends = np.flatnonzero(raw < 0x80) + 1
    lengths = np.diff(ends, prepend=0)
    if raw[-1] >= 0x80 or lengths.max() > 10:
        raise InputError("an integer has no end")
    shifts = 7 * (np.arange(len(raw)) - np.repeat(ends - lengths, lengths))
    parts = (raw & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    return np.bitwise_or.reduceat(parts, ends - lengths).view(np.int64)


def _field(message: bytes, number: int) -> list[bytes]:
    return [payload for found, payload in _fields(message) if found == number]


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of each field."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        if tag & 7 == _SIZED:
            size, start = _varint(message, start)
            at = start + size
        elif tag & 7 == _VARINT:
            at = _varint(message, start)[1]
        elif tag & 7 in (_FIXED32, _FIXED64):
            at = start + (4 if tag & 7 == _FIXED32 else 8)
        else:
            raise InputError(f"a field has the wire type {tag & 7}")
        if at > len(message):
            raise InputError("it is cut short")
        yield tag >> 3, message[start:at]


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise InputError("it is cut short")
