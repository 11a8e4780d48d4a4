"""Arrays that never change and that every party holds already, such as frozen weights.

A resident array is read-only. It passes through computations without being copied, a checkpoint
leaves it out, Ray sends it once, and real sites get only its hash.
"""

import hashlib
import weakref
from typing import Any

import numpy as np

DIGEST_BYTES = 32

_arrays = weakref.WeakValueDictionary[Any, np.ndarray]()
_digests: dict[Any, bytes] = {}


def hold(array: Any) -> Any:
    """A resident array on the same memory, which nothing may write to. A scalar stays as it is."""
    if not isinstance(array, np.ndarray) or not array.ndim or array.dtype.hasobject:
        return array
    view = array.view()
    view.flags.writeable = False
    _digests.pop(_place(view), None)
    return _arrays.setdefault(_place(view), view)


def held(value: Any) -> np.ndarray | None:
    """The resident array that `value` is, or is a view of the whole of."""
    if not _arrays or type(value) is not np.ndarray or value.flags.writeable:
        return None
    return _arrays.get(_place(value))


def reused(value: Any, known: Any) -> Any:
    """`known` if that is resident and equals `value`, or else `value`."""
    if held(known) is None or held(value) is not None:
        return value
    return known if digest(value) == digest(known) else value


def digest(value: Any) -> bytes:
    """SHA-256 of an array's type and contents. That of a resident one is computed once."""
    if (array := held(value)) is None:
        return _sha256(np.asarray(value))
    if (place := _place(array)) not in _digests:
        _digests[place] = _sha256(array)
    return _digests[place]


def by_digest() -> dict[bytes, np.ndarray]:
    """All that this process holds."""
    return {digest(array): array for array in list(_arrays.values())}


def _sha256(array: np.ndarray) -> bytes:
    hasher = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.digest()


def _place(array: np.ndarray) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype
