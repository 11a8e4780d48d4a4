"""Named values as the bytes of a safetensors file.

What that format has no dtype for, such as text, is kept as JSON in one tensor of bytes.
"""

import errno
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from covey.core.errors import InputError, InputTypeError
from covey.core.representation import resident
from covey.core.types import BFLOAT16
from covey.formats import files

_JSON = "__json__"
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def dump(values: Mapping[str, Any], header: Any = None) -> bytes:
    """`header` is any JSON. It goes into the file's metadata, under `covey`."""
    return safetensors.numpy.save(_tensors(values), {"covey": json.dumps(header)})


def write(path: Path, values: Mapping[str, Any], header: Any = None) -> None:
    """Like `dump`, into a file, atomically, and without a copy in memory."""
    with files.replacing(path) as partial:
        try:
            safetensors.numpy.save_file(_tensors(values), partial, {"covey": json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None


def frozen_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if resident.held(value) is not None}


def digest(values: Mapping[str, Any]) -> str:
    """Of some arrays, in order."""
    return hashlib.sha256(b"".join(map(resident.digest, values.values()))).hexdigest()


def _tensors(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    tensors, others = {}, {}
    for name, value in values.items():
        if hasattr(value, "__array__") and np.asarray(value).dtype in _DTYPES.values():
            tensors[name] = np.asarray(value, order="C")
        else:
            others[name] = _to_json(value, name)
    if others:
        tensors[_JSON] = np.frombuffer(json.dumps(others).encode(), np.uint8)
    return tensors


def load(buffer: bytes) -> tuple[dict[str, Any], Any]:
    """The values and the header. Arrays without dimensions come back as NumPy scalars."""
    try:
        values = {
            name: np.frombuffer(view["data"], _DTYPES[view["dtype"]]).reshape(view["shape"])[()]
            for name, view in safetensors.deserialize(buffer)
        }
        metadata = json.loads(buffer[8 : 8 + int.from_bytes(buffer[:8], "little")])["__metadata__"]
        others = json.loads(values.pop(_JSON).tobytes()) if _JSON in values else {}
        values.update((name, _from_json(value)) for name, value in others.items())
        return values, json.loads(metadata["covey"])
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"The tensors are cut or corrupt: {error}.") from None


def _to_json(value: Any, name: str) -> Any:
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, str) or type(value) in (bool, int, float):
        return value
    if not hasattr(value, "__array__"):
        raise InputTypeError(
            f"{name} is a {type(value).__name__}, which cannot be saved. "
            "Only arrays, numbers and text can."
        )
    array = np.asarray(value)
    if array.dtype.kind in "OSUT":
        return {"shape": array.shape, "items": [_to_json(item, name) for item in array.flat]}
    return {"shape": array.shape, "dtype": array.dtype.name, "hex": array.tobytes().hex()}


def _from_json(value: Any) -> Any:
    match value:
        case {"shape": shape, "items": items}:
            return np.fromiter(map(_from_json, items), object, len(items)).reshape(shape)
        case {"shape": shape, "dtype": dtype, "hex": digits}:
            return np.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)[()]
        case {"hex": digits}:
            return bytes.fromhex(digits)
    return value
