"""JAX's products and convolutions for a GPU: in full precision, and in forms that suit lanes.

The rules are called as those of `cpu_rules` are.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from covey.backends.jax.cpu_rules.slices import MAX_UNROLLED, pad, positions, take


def exact(primitive: core.Primitive) -> Callable[..., jax.Array | None]:
    """Left alone, a GPU multiplies float32 as TF32, which has three decimal digits. A precision
    that the user has named stays."""

    def rule(*operands: jax.Array, precision: Any, **params: Any) -> jax.Array | None:
        if precision is not None:
            return None
        return primitive.bind(*operands, precision=(lax.Precision.HIGHEST,) * 2, **params)

    return rule


def convolution(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
    **_: Any,
) -> jax.Array | None:
    """A convolution as one product with its input's patches. Across lanes that is a batched
    product, which a GPU runs much faster than the grouped convolution that `vmap` would make."""
    (batch, channel, *space), (out, into, *window), result = dimension_numbers

    def spatial(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        own = dict(zip(space, values, strict=True))
        return [own.get(axis, other) for axis, other in enumerate(others)]

    ones = [1] * lhs.ndim
    x = pad(lhs, spatial(padding, [(0, 0)] * lhs.ndim), 0, spatial(lhs_dilation, ones))
    size = [rhs.shape[axis] for axis in window]
    reach = np.subtract(size, 1) * rhs_dilation + 1
    shape = ((np.take(x.shape, space) - reach) // window_strides + 1).tolist()
    # A slice for each place in the kernel or, as in a kernel's gradient, in the smaller result.
    by_kernel = math.prod(size) <= math.prod(shape)
    few, many = [(size, rhs_dilation), (shape, window_strides)][:: 1 if by_kernel else -1]
    if feature_group_count * batch_group_count > 1 or math.prod(few[0]) > MAX_UNROLLED:
        return None
    grid = spatial(many[0], x.shape), spatial(many[1], ones)
    slices = [take(x, spatial(at, [0] * x.ndim), *grid) for at in positions(*few)]
    patches = jnp.stack(slices, -2).reshape(*grid[0][:-1], *few[0], -1)
    # Axes are numbered for `einsum` as the input's are, then come the kernel's.
    taps, made = [x.ndim + axis for axis in window], x.ndim + out
    stacked, sliced = (taps, space) if by_kernel else (space, taps)
    axes = spatial(sliced, range(x.ndim))
    kernel = [channel if axis == into else x.ndim + axis for axis in range(rhs.ndim)]
    wanted = [[batch, made, *space][index] for index in np.argsort(result)]
    return jnp.einsum(
        *(patches, [*axes[:-1], *stacked, axes[-1]], rhs, kernel, wanted),
        precision=precision,
        preferred_element_type=preferred_element_type or lhs.dtype,
    )


PRECISION = {each: exact(each) for each in (lax.dot_general_p, lax.conv_general_dilated_p)}
LANES = {lax.conv_general_dilated_p: convolution}  # applied to one client's work, before `vmap`
