"""A client's value as a list of tensors or as one vector, in floats of 32 bits at least."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey.core import structs
from covey.core.errors import FederatedTypeError
from covey.core.folds import widened
from covey.core.tensors import kind_of
from covey.core.types import TensorType, Type


class Vectors:
    """The values of one type."""

    def __init__(self, type_: Type) -> None:
        for path, leaf in zip(structs.paths(type_), type_.leaves, strict=True):
            if not (isinstance(leaf, TensorType) and kind_of(leaf.dtype) == "f" and leaf.is_static):
                raise FederatedTypeError(
                    f"Aggregators take float tensors of fixed shape, but {path or 'the value'} is "
                    f"{leaf}. Cast it to a float, or add it up with federated_sum."
                )
        self.type = type_
        self.sizes = [math.prod(leaf.dims) for leaf in type_.tensors]
        self.size = sum(self.sizes)
        self.dtype = np.result_type(np.float32, *(widened(leaf.dtype) for leaf in type_.tensors))

    def tensors(self, value: Any) -> list[Any]:
        return [x.astype(widened(x.dtype)) for x in structs.leaves_of(value, self.type)]

    def from_tensors(self, tensors: Any) -> Any:
        pairs = zip(tensors, self.type.tensors, strict=True)
        return structs.build((x.astype(leaf.dtype) for x, leaf in pairs), self.type)

    def vector(self, value: Any, xp: Any = jnp) -> Any:
        parts = (x.reshape(-1) for x in structs.leaves_of(value, self.type))
        return xp.concatenate([xp.zeros(0, self.dtype), *(x.astype(self.dtype) for x in parts)])

    def from_vector(self, vector: Any) -> Any:
        """The inverse of `vector`. The rows of a matrix become the first axis of each tensor."""
        pieces = zip(np.cumsum(self.sizes), self.sizes, self.type.tensors, strict=True)
        return self.from_tensors(
            vector[..., end - size : end].reshape((*vector.shape[:-1], *leaf.dims))
            for end, size, leaf in pieces
        )

    def clip(self, tensors: list[Any], limit: Any) -> tuple[list[Any], Any]:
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
