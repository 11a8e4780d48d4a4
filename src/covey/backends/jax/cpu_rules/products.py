"""The matrix products and sums in a small batch's gradient, in forms that suit a CPU."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from covey.backends.jax.cpu_rules.slices import CACHED, positions, stored

# With no more rows than this, a matrix library spends longer repacking than multiplying.
_FEW_ROWS = 32
# Fewer operations than this are not worth more code to compile.
_TRIVIAL = 2**13
# A product adds its terms one after another. Longer sums need XLA's tree to stay accurate.
_SHORT_SUM = 256
# Each addition waits for the one before it, so a processor is kept busy by several sums at once.
_CHAINS = 4


def dot_general(
    a: jax.Array, b: jax.Array, *, dimension_numbers: Any, precision: Any, **params: Any
) -> jax.Array | None:
    """The rule for `dot_general`: the gradient of a dense layer's weights.

    As a sum of outer products it fuses with the optimiser's update, so it is never stored. Where
    the layer ran over sequences, XLA would transpose an operand while computing it, slowly.

    Of a product by a transpose, the right operand is repacked, so the few rows go there.
    """
    dtypes = a.dtype, b.dtype, params["preferred_element_type"] or a.dtype
    if any(dtype != jnp.float32 for dtype in dtypes):
        return None
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None
    if dimension_numbers == (((1,), (1,)), ((), ())) and a.ndim == b.ndim == 2:
        if len(a) > _FEW_ROWS or len(b) <= _FEW_ROWS or b.size <= CACHED:
            return None
        return stored(jnp.transpose, lax.dot_general(b, a, dimension_numbers))
    leading = tuple(range(a.ndim - 1))
    if dimension_numbers != ((leading, leading), ((), ())) or not a.ndim == b.ndim >= 2:
        return None
    if a.ndim > 2:
        return stored(_over_rows, a, b) if a.size > _TRIVIAL else None
    if len(a) > _FEW_ROWS or max(a.size, b.size) > CACHED or a.size * b.shape[1] < _TRIVIAL:
        return None
    terms = [a[row : row + 1].T * b[row : row + 1] for row in range(len(a))]
    return _total([_total(terms[first::_CHAINS]) for first in range(min(_CHAINS, len(a)))])


def _over_rows(*operands: jax.Array) -> jax.Array:
    a, b = (x.reshape(-1, x.shape[-1]) for x in operands)
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())))


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])


def reduce_sum(x: jax.Array, *, axes: Sequence[int], **_: Any) -> jax.Array | None:
    """The rule for `reduce_sum`: a bias's gradient, which XLA would sum a column at a time, and
    the total of a large array, which it would first store.

    A sum of slices fuses with the code that makes the array, and leaves an eighth to store. A few
    terms, as in the gradient of upsampling, are added that way too.
    """
    terms = [x.shape[axis] for axis in axes]
    if x.dtype == jnp.float32 and x.size > CACHED and math.prod(terms) <= _CHAINS:
        front = jnp.moveaxis(x, axes, range(len(axes)))
        return _total([front[index] for index in positions(terms)])
    if len(axes) == x.ndim and x.dtype == jnp.float32 and x.size > 2 * CACHED and len(x) >= 8:
        rows = len(x) // 8
        folded = _total([x[start : start + rows] for start in range(0, 8 * rows, rows)])
        return stored(jnp.sum, folded) + x[8 * rows :].sum()
    leading = x.ndim > 1 and sorted(axes) == list(range(x.ndim - 1))
    if leading and x.dtype == jnp.float32 and x.size > _TRIVIAL and x.shape[-1] > 1:
        sums = partial(column_sums, axes=len(axes))
        return stored(sums, x) if x.ndim > 2 else sums(x)  # code fused into a reshape is scalar
    return None


def column_sums(x: jax.Array, axes: int) -> jax.Array:
    """Sums over the first `axes` axes, starting with a product by a row of ones."""
    if len(x) <= _SHORT_SUM:
        x = (jnp.ones((1, len(x)), x.dtype) @ x.reshape(len(x), -1)).reshape(1, *x.shape[1:])
    return x.sum(range(axes))
