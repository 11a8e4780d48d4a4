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
# With this many columns on its right, a product is as fast as with more.
_MANY_COLUMNS = 256
# Fewer operations than this are not worth more code to compile.
_TRIVIAL = 2**13
# A product adds its terms one after another. Longer sums need XLA's tree to stay accurate.
_SHORT_SUM = 256
# Each addition waits for the one before it, so a processor is kept busy by several sums at once.
_CHAINS = 4


def dot_general(
    a: jax.Array, b: jax.Array, *, dimension_numbers: Any, precision: Any, **params: Any
) -> jax.Array | None:
    """The rule for `dot_general`: products with an operand that is read by columns."""
    dtypes = a.dtype, b.dtype, params["preferred_element_type"] or a.dtype
    if any(dtype != jnp.float32 for dtype in dtypes):
        return None
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None
    (left, right), (left_batch, right_batch) = dimension_numbers
    leading = tuple(range(a.ndim - 1))
    if left_batch:
        is_stack = left_batch == right_batch == leading[:-1] and left == leading[-1:]
        return _of_stacks(a, b, dimension_numbers) if is_stack else None
    if left == right == (1,) and a.ndim == b.ndim == 2:
        return _by_transpose(a, b)
    if left == right == leading and a.ndim == b.ndim >= 2:
        return _weights_gradient(a, b)
    return None


def _of_stacks(a: jax.Array, b: jax.Array, dimension_numbers: Any) -> jax.Array | None:
    """As in the gradient of attention. The faster library takes no transposed left operand."""
    (_, right), batch = dimension_numbers
    if a.size <= _TRIVIAL:
        return None
    return lax.dot_general(stored(jnp.matrix_transpose, a), b, (((a.ndim - 1,), right), batch))


def _by_transpose(a: jax.Array, b: jax.Array) -> jax.Array | None:
    """The right operand is repacked, so the few rows go there."""
    if len(a) > _FEW_ROWS or len(b) <= _FEW_ROWS or b.size <= CACHED:
        return None
    return stored(jnp.transpose, lax.dot_general(b, a, (((1,), (1,)), ((), ()))))


def _weights_gradient(a: jax.Array, b: jax.Array) -> jax.Array | None:
    """That of a dense layer. As a sum of outer products it fuses with the optimiser's update, so
    it is never stored, but those reread their operands. Where the layer ran over sequences, XLA
    would transpose an operand while computing it, slowly."""
    if a.ndim > 2 or len(a) > _FEW_ROWS:
        return stored(_over_rows, a, b) if max(a.size, b.size) > _TRIVIAL else None
    if max(a.size, b.size) > CACHED or a.size * b.shape[1] < _TRIVIAL:
        return None
    terms = [a[row : row + 1].T * b[row : row + 1] for row in range(len(a))]
    return _total([_total(terms[first::_CHAINS]) for first in range(min(_CHAINS, len(a)))])


def _over_rows(*operands: jax.Array) -> jax.Array:
    """The library fills its vectors along the right operand's columns, so many go there."""
    a, b = (x.reshape(-1, x.shape[-1]) for x in operands)
    if b.shape[1] < min(a.shape[1], _MANY_COLUMNS):
        return stored(jnp.transpose, _over_rows(b, a))
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())))


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])


def reduce_sum(x: jax.Array, *, axes: Sequence[int], **_: Any) -> jax.Array | None:
    """The rule for `reduce_sum`: a bias's gradient, which XLA would sum a column at a time, and
    the total of a large array, which it would first store.

    A sum of slices fuses with the code that makes the array, and leaves an eighth to store. A few
    terms, as in the gradient of upsampling, are added that way too.
    """
    if x.dtype != jnp.float32:
        return None
    terms = [x.shape[axis] for axis in axes]
    if x.size > CACHED and math.prod(terms) <= _CHAINS:
        front = jnp.moveaxis(x, axes, range(len(axes)))
        return _total([front[index] for index in positions(terms)])
    if len(axes) == x.ndim and x.size > 2 * CACHED and len(x) >= 8:
        rows = len(x) // 8
        folded = _total([x[start : start + rows] for start in range(0, 8 * rows, rows)])
        return stored(jnp.sum, folded) + x[8 * rows :].sum()
    leading = x.ndim > 1 and sorted(axes) == list(range(x.ndim - 1))
    if leading and x.size > _TRIVIAL and x.shape[-1] > 1:
        sums = partial(column_sums, axes=len(axes))
        return stored(sums, x) if x.ndim > 2 else sums(x)  # code fused into a reshape is scalar
    over_tokens = tuple(axes) == (1,) and x.ndim == 3 and x.shape[1] <= _SHORT_SUM
    if over_tokens and x.size > _TRIVIAL and x.shape[2] > 1:
        return (jnp.ones((len(x), 1, x.shape[1]), x.dtype) @ x)[:, 0]
    return None


def column_sums(x: jax.Array, axes: int) -> jax.Array:
    """Sums over the first `axes` axes, starting with a product by a row of ones."""
    if len(x) <= _SHORT_SUM:
        x = (jnp.ones((1, len(x)), x.dtype) @ x.reshape(len(x), -1)).reshape(1, *x.shape[1:])
    return x.sum(range(axes))
