"""Named values as the bytes of a safetensors file.

What that format has no dtype for, such as text, is kept as JSON in one tensor of bytes.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from covey.core.errors import InputError, InputTypeError
from covey.core.types import BFLOAT16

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
    tensors, others = {}, {}
    for name, value in values.items():
        if hasattr(value, "__array__") and np.asarray(value).dtype in _DTYPES.values():
            tensors[name] = np.asarray(value, order="C")
        else:
            others[name] = _to_json(value, name)
    if others:
        tensors[_JSON] = np.frombuffer(json.dumps(others).encode(), np.uint8)
    return safetensors.numpy.save(tensors, {"covey": json.dumps(header)})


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
