"""A list of byte strings as TFF writes it: the whole, and each item, after an 8-byte length."""

from collections.abc import Iterable

from covey.core.errors import InputError, InputTypeError


def pack(items: Iterable[bytes]) -> bytes:
    body = b"".join(len(item).to_bytes(8) + item for item in items)
    return len(body).to_bytes(8) + body


def unpack(buffer: bytes) -> tuple[list[bytes], bytes]:
    """The items, and whatever follows the list."""
    if not isinstance(buffer, bytes | bytearray | memoryview):
        raise InputTypeError(f"Expected bytes from to_bytes(), but got a {type(buffer).__name__}.")
    buffer = bytes(buffer)
    end, position, items = _end_of(buffer, 0, len(buffer)), 8, []
    while position < end:
        start, position = position + 8, _end_of(buffer, position, end)
        items.append(buffer[start:position])
    return items, buffer[end:]


def _end_of(buffer: bytes, position: int, limit: int) -> int:
    end = position + 8 + int.from_bytes(buffer[position : position + 8])
    if end > limit:
        raise InputError(
            f"The bytes are cut or corrupt: the part at byte {position} ends at byte {end}, "
            f"but only {limit} are there."
        )
    return end
