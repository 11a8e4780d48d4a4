"""Turns what users pass into arrays of a given type, or refuses it. Nothing wraps or truncates."""

import reprlib
import sys
from typing import Any

import numpy as np

from covey.core.errors import FederatedTypeError
from covey.core.types import BFLOAT16, STRING, TensorType

# A NumPy or JAX array, a JAX tracer, or a `str`. Which one depends on the backend, not on the type.
Tensor = Any

_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}  # a number converts to its own rank or a higher


def kind_of(dtype: np.dtype) -> str:
    """NumPy's one-letter kind, with bfloat16 among the floats."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _is_on_gpu(value: Any) -> bool:
    concrete = not isinstance(value, np.ndarray | np.generic) and not is_tracer(value)
    return concrete and any(device.platform != "cpu" for device in value.devices())


def is_tracer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def to_tensor(value: Any, type_: TensorType) -> Tensor:
    """Returns a NumPy or JAX array of that type, or a `str` for a scalar string."""
    if type(value) is str and type_.dtype == STRING and type_.shape == ():
        return value
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray:
        if np.ma.is_masked(value):
            raise _refusal(value, type_, "it has masked entries")
        value = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic) or is_jax_array(value):
        array: Any = np.asarray(value) if _is_on_gpu(value) else value  # or code would follow it
    else:
        try:
            array = np.asarray(value, object) if type_.dtype == STRING else _numbers(value)
        except ValueError:
            raise _refusal(value, type_, "its rows differ in length") from None
    if array.shape == (0,) and len(type_.dims) > 1 and not type_.dims[0]:
        array = array.reshape(type_.dims)  # [] has no way to state its other dimensions
    if array.dtype != type_.dtype or type_.dtype == STRING:
        if is_tracer(array):
            raise _refusal(value, type_, f"it holds {array.dtype}")
        array = cast(np.asarray(array), type_)
    if not type_.fits(array.shape):
        raise _refusal(value, type_, f"its shape is {list(array.shape)}")
    return array.item() if type_.dtype == STRING and not array.shape else array


def _numbers(value: Any) -> np.ndarray:
    """`np.asarray`, without its two accidents."""
    try:
        array = np.asarray(value)
    except TypeError:  # it cannot stack JAX's bfloat16 scalars
        if not isinstance(value, list | tuple):
            raise
        return np.asarray(list(map(_numbers, value)))
    if array.dtype == np.float64 and array.size and isinstance(value, list | tuple):
        whole = (array == np.trunc(array)).all()  # it rounds integers such as [2**63, 1] to floats
        items = np.asarray(value, object) if whole and array.max() >= 2**53 else array
        if all(isinstance(item, int | np.integer) for item in items.flat):
            return items.astype(np.uint64) if array.min() >= 0 else items
    return array


def cast(array: np.ndarray, type_: TensorType) -> np.ndarray:
    """Converts to the type's dtype. Floats may round; any other loss is an error."""
    dtype = type_.dtype
    if dtype == STRING:
        return _to_text(array, type_)
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if array.dtype == object:
        array = _numbers(array.tolist())
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):
        if kind_of(dtype) not in "fc":
            raise _refusal(array, type_, "it is out of that type's range")
        array = array.astype(np.float64)
    if _RANKS.get(kind_of(array.dtype), 4) > _RANKS[kind_of(dtype)]:
        found = {"U": "text", "S": "text", "O": "no number"}.get(array.dtype.kind, array.dtype)
        raise _refusal(array, type_, f"it holds {found}")
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise _refusal(array, type_, "it is out of that type's range")
        return array.astype(dtype)
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if np.isinf(result).any() and (np.isinf(result) & np.isfinite(array)).any():
        raise _refusal(array, type_, "it is out of that type's range")
    return result


def _to_text(array: np.ndarray, type_: TensorType) -> np.ndarray:
    array = array.astype(object, copy=False)
    kinds = set(map(type, array.flat))
    if kinds <= {str}:
        return array
    if not all(issubclass(kind, str | bytes) for kind in kinds):
        raise _refusal(array, type_, "it holds something other than text")
    return np.fromiter(map(_decode, array.flat), object, array.size).reshape(array.shape)


def _decode(item: str | bytes) -> str | bytes:
    try:
        return str(item) if isinstance(item, str) else item.decode()
    except UnicodeDecodeError:
        return item  # `str` is also the type of raw bytes, as in TFF


def infer_tensor(value: Any) -> np.ndarray:
    """Makes an array. Python's numbers become int32 (int64 where needed) and float32."""
    first = value
    while isinstance(first, list | tuple) and len(first):
        first = first[0]
    if isinstance(first, str | bytes):
        return cast(np.asarray(value, dtype=object), TensorType(STRING, None))
    try:
        array = _numbers(value)
    except ValueError:
        raise FederatedTypeError(f"The rows of {_show(value)} differ in length.") from None
    if array.dtype.kind in "USOT":
        if not all(isinstance(item, str | bytes) for item in np.asarray(value, object).flat):
            raise FederatedTypeError(f"{_show(value)} is not an array of numbers, or of text.")
        return cast(array, TensorType(STRING, None))
    if hasattr(first, "dtype") or hasattr(first, "__array__"):
        return array
    if array.dtype.kind == "i" and np.array_equal(array, array.astype(np.int32)):
        return array.astype(np.int32)
    narrow = {"f": np.float32, "c": np.complex64}.get(array.dtype.kind)
    return cast(array, TensorType(narrow, None)) if narrow else array


def _show(value: object) -> str:
    if isinstance(value, np.ndarray | np.generic):
        small = value.size <= 6
        return reprlib.repr(value.tolist()) if small else f"an array of shape {list(value.shape)}"
    return reprlib.repr(value)


def _refusal(value: object, type_: TensorType, reason: str) -> FederatedTypeError:
    return FederatedTypeError(
        f"Expected {type_} but got {_show(value)}: {reason}. "
        "Convert the value, or declare the type that it has."
    )
