"""Typed values as bytes. Both sides know the type, so the bytes say only what it leaves open.

The tensors follow one another, in little-endian order. Each starts with its rank and sizes where
its type has unknowns, as 8 bytes each. A text is its length, whether it is raw bytes, and itself.
"""

import math
from collections.abc import Iterator

import numpy as np

from covey.core.errors import InputError
from covey.core.representation import structs
from covey.core.representation.values import RuntimeValue
from covey.core.types import STRING, TensorType, Type

Buffer = bytes | memoryview | np.ndarray  # of bytes
_ALIGNED, _ALIGNMENT = 4096, 64  # a tensor this large is aligned, so that it can be used in place
_MOST_DIMENSIONS = 32


def encode(value: RuntimeValue, type_: Type) -> list[memoryview]:
    """The pieces of a struct of tensors. Large ones are views, not copies."""
    pieces: list[memoryview] = []
    size = 0
    for leaf, tensor in zip(structs.flatten(value), type_.tensors, strict=True):
        for piece in _pieces(leaf, tensor):
            gap = -size % _ALIGNMENT if isinstance(piece, np.ndarray) else 0
            gap *= len(piece) >= _ALIGNED
            pieces += [memoryview(bytes(gap)), memoryview(piece)]  # type: ignore[arg-type]
            size += gap + len(piece)
    return pieces


def most_bytes(type_: Type) -> int | None:
    """A bound on the size of the encoding, where the type gives one."""
    return None if type_.nbytes is None else type_.nbytes + _ALIGNMENT * len(type_.tensors)


def decode(buffer: Buffer, type_: Type) -> RuntimeValue:
    """Refuses bytes that are not exactly one value. It allocates in proportion to their number."""
    reader = _Reader(buffer, type_)
    leaves = [reader.tensor(tensor) for tensor in type_.tensors]
    if reader.left:
        raise reader.error("they go on after it")
    return structs.unflatten(leaves, type_)


def _pieces(leaf: RuntimeValue, type_: TensorType) -> Iterator[bytes | np.ndarray]:
    array = np.asarray(leaf, object if type_.dtype == STRING else type_.dtype, order="C")
    assert type_.fits(array.shape), f"{array.shape} is no shape of {type_}"
    if not type_.has_known_shape:
        yield np.array([array.ndim, *array.shape], "<u8").tobytes()
    if type_.dtype != STRING:
        yield array.reshape(-1).view(np.uint8)
        return
    for item in array.flat:
        raw = item if isinstance(item, bytes) else item.encode(errors="surrogatepass")
        yield (2 * len(raw) + isinstance(item, bytes)).to_bytes(8, "little") + raw


class _Reader:
    def __init__(self, buffer: Buffer, type_: Type) -> None:
        self.bytes, self.type, self.at = np.frombuffer(buffer, np.uint8), type_, 0

    @property
    def left(self) -> int:
        return len(self.bytes) - self.at

    def error(self, why: str) -> InputError:
        return InputError(f"The bytes are no value of the type {str(self.type)[:200]}: {why}.")

    def take(self, size: int) -> np.ndarray:
        if size > self.left:
            raise self.error("they end too soon")
        self.at += size
        return self.bytes[self.at - size : self.at]

    def number(self) -> int:
        return int.from_bytes(self.take(8).tobytes(), "little")

    def tensor(self, type_: TensorType) -> RuntimeValue:
        shape = type_.dims
        if not type_.has_known_shape:
            rank = self.number()
            shape = tuple(self.number() for _ in range(min(rank, _MOST_DIMENSIONS)))
            vast = math.prod(filter(None, shape)) > max(len(self.bytes), 1 << 24)
            if rank > _MOST_DIMENSIONS or vast or not type_.fits(shape):
                raise self.error("a tensor has another shape")
        count = math.prod(shape)
        if type_.dtype == STRING:
            items = [self.text() for _ in range(count)]
            return np.array(items, object).reshape(shape)[()]
        size = count * type_.dtype.itemsize
        self.take(-self.at % _ALIGNMENT if size >= _ALIGNED else 0)
        raw = self.take(size)
        if type_.dtype == bool and raw.max(initial=0) > 1:
            raise self.error("a bool is neither true nor false")
        return (raw if size >= _ALIGNED else raw.copy()).view(type_.dtype).reshape(shape)

    def text(self) -> str | bytes:
        size, is_raw = divmod(self.number(), 2)
        raw = self.take(size).tobytes()
        try:
            return raw if is_raw else raw.decode(errors="surrogatepass")
        except UnicodeDecodeError:
            raise self.error("a text is not UTF-8") from None
