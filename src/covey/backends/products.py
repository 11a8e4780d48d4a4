"""The matrix products and sums in a small batch's gradient, in forms that suit a CPU."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# With no more rows than this, a matrix library spends longer repacking than multiplying.
_FEW_ROWS = 32
# How many float32 values fit in a typical first- and second-level cache.
_L1, _L2 = 2**13, 2**17
# A product adds its terms one after another. Longer sums need XLA's tree to stay accurate.
_SHORT_SUM = 256


def dot_general(
    a: jax.Array, b: jax.Array, *, dimension_numbers: Any, precision: Any, **params: Any
) -> jax.Array | None:
    """The rule for `dot_general`: the two products in a dense layer's gradient."""
    contracted, (batched, _) = dimension_numbers
    dtypes = a.dtype, b.dtype, params["preferred_element_type"] or a.dtype
    if batched or a.ndim != 2 or b.ndim != 2 or len(a) > _FEW_ROWS:
        return None
    if any(dtype != jnp.float32 for dtype in dtypes):
        return None
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None

    if contracted == ((0,), (0,)) and a.size <= _L1 <= a.size * b.shape[1]:
        # The weights' gradient. As a sum of outer products it fuses with the optimiser's update,
        # so it is never stored. JAX puts first the operand that the innermost loop will reread.
        terms = [a[row : row + 1].T * b[row : row + 1] for row in range(len(a))]
        return sum(terms[1:], terms[0])
    if contracted == ((1,), (1,)) and b.size > _L2:
        # The input's gradient. Transpose the two small matrices and spare the large one;
        # without the barriers XLA would undo that.
        return lax.optimization_barrier(b @ lax.optimization_barrier(a.T)).T
    return None


def reduce_sum(x: jax.Array, *, axes: Sequence[int], **_: Any) -> jax.Array | None:
    """The rule for `reduce_sum`: a bias's gradient, which XLA would sum a column at a time."""
    leading = x.ndim > 1 and sorted(axes) == list(range(x.ndim - 1))
    if leading and x.dtype == jnp.float32 and x.size > _L1 and x.shape[-1] > 1:
        return column_sums(x, len(axes))
    return None


def column_sums(x: jax.Array, axes: int) -> jax.Array:
    """Sums over the first `axes` axes, starting with a product by a row of ones."""
    if len(x) <= _SHORT_SUM:
        x = (jnp.ones((1, len(x)), x.dtype) @ x.reshape(len(x), -1)).reshape(1, *x.shape[1:])
    return x.sum(range(axes))
