"""The matrix products and sums in a small batch's gradient, in forms that suit a CPU."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# With no more rows than this, a matrix library spends longer repacking than multiplying.
_FEW_ROWS = 32
# Outer products reread their operands, so those must stay in a near cache (64 KB).
_CACHED = 2**14
# Fewer operations than this are not worth more code to compile.
_TRIVIAL = 2**13
# A product adds its terms one after another. Longer sums need XLA's tree to stay accurate.
_SHORT_SUM = 256


def dot_general(
    a: jax.Array, b: jax.Array, *, dimension_numbers: Any, precision: Any, **params: Any
) -> jax.Array | None:
    """The rule for `dot_general`: the gradient of a dense layer's weights.

    As a sum of outer products it fuses with the optimiser's update, so it is never stored.
    """
    over_rows = dimension_numbers == (((0,), (0,)), ((), ())) and a.ndim == b.ndim == 2
    dtypes = a.dtype, b.dtype, params["preferred_element_type"] or a.dtype
    if not over_rows or any(dtype != jnp.float32 for dtype in dtypes):
        return None
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None
    if len(a) > _FEW_ROWS or max(a.size, b.size) > _CACHED or a.size * b.shape[1] < _TRIVIAL:
        return None
    terms = [a[row : row + 1].T * b[row : row + 1] for row in range(len(a))]
    return sum(terms[1:], terms[0])


def reduce_sum(x: jax.Array, *, axes: Sequence[int], **_: Any) -> jax.Array | None:
    """The rule for `reduce_sum`: a bias's gradient, which XLA would sum a column at a time."""
    leading = x.ndim > 1 and sorted(axes) == list(range(x.ndim - 1))
    if leading and x.dtype == jnp.float32 and x.size > _TRIVIAL and x.shape[-1] > 1:
        return column_sums(x, len(axes))
    return None


def column_sums(x: jax.Array, axes: int) -> jax.Array:
    """Sums over the first `axes` axes, starting with a product by a row of ones."""
    if len(x) <= _SHORT_SUM:
        x = (jnp.ones((1, len(x)), x.dtype) @ x.reshape(len(x), -1)).reshape(1, *x.shape[1:])
    return x.sum(range(axes))
