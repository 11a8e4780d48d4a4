"""A client's value as a list of tensors, or as one flat vector."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import Type, from_leaves, leaf_names, leaves_of, to_type
from covey.core.errors import FederatedTypeError

Array = jax.Array | np.ndarray  # JAX's in compiled code, NumPy's in a `python_computation`


class Vectors:
    """Converts values of one type, a struct of float tensors, to flat vectors and back.

    A vector has `size` entries of `dtype`. That has at least 32 bits, as a sum in 16 would stall.

    >>> Vectors("<w=float32[2],b=float32>").from_vector(np.arange(3.0))
    {'w': array([0., 1.], dtype=float32), 'b': array(2., dtype=float32)}
    """

    def __init__(self, value_type: Type | str) -> None:
        self.type = type_ = to_type(value_type)
        for path, leaf in zip(leaf_names(type_), type_.leaves, strict=True):
            if not (leaf.is_static and jnp.issubdtype(leaf.tensors[0].dtype, jnp.floating)):
                raise FederatedTypeError(
                    f"Aggregators take float tensors of fixed shape, but {path or 'the value'} is "
                    f"{leaf}. Cast it to a float, or add it up with federated_sum."
                )
        self._sizes = [math.prod(leaf.dims) for leaf in type_.tensors]
        self.size = sum(self._sizes)
        self.dtype = np.result_type(np.float32, *(_widened(leaf.dtype) for leaf in type_.tensors))

    def tensors(self, value: Any) -> list[Array]:
        """The leaves of a value, with those of 16 bits widened to float32."""
        return [x.astype(_widened(x.dtype)) for x in leaves_of(value, self.type)]

    def from_tensors(self, tensors: Iterable[Array]) -> Any:
        """The inverse of `tensors`."""
        pairs = zip(tensors, self.type.tensors, strict=True)
        return from_leaves((x.astype(leaf.dtype) for x, leaf in pairs), self.type)

    def vector(self, value: Any, xp: Any = None) -> Array:
        """All entries of a value, leaf after leaf. In a `python_computation`, pass `xp=np`."""
        xp = xp or jnp
        parts = (x.reshape(-1) for x in leaves_of(value, self.type))
        return xp.concatenate([xp.zeros(0, self.dtype), *(x.astype(self.dtype) for x in parts)])

    def from_vector(self, vector: Array) -> Any:
        """The inverse of `vector`. The rows of a matrix become the first axis of each tensor."""
        pieces = zip(np.cumsum(self._sizes), self._sizes, self.type.tensors, strict=True)
        return self.from_tensors(
            vector[..., end - size : end].reshape((*vector.shape[:-1], *leaf.dims))
            for end, size, leaf in pieces
        )

    def clip(self, tensors: list[Array], limit: Array | float) -> tuple[list[Array], Array]:
        """The tensors scaled to a joint L2 norm of at most `limit`, and the norm that they had.

        If any is not finite, they become zeros and the norm is NaN. Squares are taken in units of
        the largest element, so that they neither overflow nor vanish.
        """
        wide = [x.astype(self.dtype) for x in tensors]
        peak = jnp.max(jnp.array([0, *(jnp.max(jnp.abs(x), initial=0) for x in wide)], self.dtype))
        range_ = np.finfo(self.dtype)
        unit = jnp.clip(peak, range_.tiny * 2**24, range_.max / 2**24)  # 1 / unit must be normal
        length = jnp.sqrt(sum((jnp.sum(jnp.square(x / unit)) for x in wide), self.dtype.type(0)))
        finite = jnp.isfinite(length)
        norm = jnp.where(finite, length * unit, jnp.nan)
        scaled = (jnp.where(norm > limit, x / unit * (limit / length), x) for x in wide)
        pairs = zip(scaled, tensors, strict=True)
        return [jnp.where(finite, new, 0).astype(old.dtype) for new, old in pairs], norm


def _widened(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float32)
