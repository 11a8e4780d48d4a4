"""Convolutions in the forms that XLA's CPU backend runs well.

XLA has a fast kernel for one layout only, channels last, and converts other layouts to it only
outside loops. Gradients always come in other layouts, so in a training loop they run as naive
code, some 20 times slower. Grouped convolutions are slow wherever they stand.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.backends.jax.cpu_rules.products import column_sums
from covey.backends.jax.cpu_rules.slices import CACHED, MAX_UNROLLED, pad, positions, stored, take


@dataclasses.dataclass(frozen=True)
class _Window:
    """How a kernel moves over the spatial axes."""

    strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    input_dilation: Sequence[int]
    kernel_dilation: Sequence[int]

    def convolve(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Calls XLA's fast kernel: [batch, *space, in] by [*window, in, out]."""
        last = x.ndim - 1
        image = (0, last, *range(1, last))
        layout = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
        padding, dilation = self.padding, self.input_dilation
        if math.prod(x.shape[1:-1]) < math.prod(kernel.shape[:-2]):
            # XLA swaps a kernel with a smaller image, which spoils the layout. Padding averts that.
            x = lax.optimization_barrier(self.padded(x))
            padding, dilation = [(0, 0)] * len(padding), [1] * len(padding)
        return lax.conv_general_dilated(
            x, kernel, self.strides, padding, dilation, self.kernel_dilation, layout
        )

    def is_thin(self, x: jax.Array, kernel: jax.Array) -> bool:
        """Whether it has too few channels to fill a vector, and `convolve_by_blocks` applies."""
        is_plain = self.strides[-1] == self.input_dilation[-1] == self.kernel_dilation[-1] == 1
        is_wide = 1 < kernel.shape[-3] <= 9 and x.shape[-2] >= 8
        inputs, outputs = kernel.shape[-2:]
        is_narrow = min(inputs, outputs) < 8 or max(inputs, outputs) < 32
        return is_plain and is_wide and is_narrow and x.size > CACHED

    def convolve_by_blocks(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Takes neighbours along the last spatial axis as further channels, in and out. That is
        more arithmetic, on matrices that suit the kernel."""
        (*outer, size, _, channels_out), (low, high) = kernel.shape, self.padding[-1]
        width, block = x.shape[-2] + low + high - size + 1, 2 if size <= 3 else 4
        blocks, before = -(-width // block), [(0, 0)] * len(outer)
        more = -(-(size - 1) // block)  # the further blocks that a window reaches
        x = pad(x, [(0, 0), *before, (low, (blocks + more) * block - x.shape[-2] - low), (0, 0)])
        shifted = [
            pad(kernel, [*before, (shift, (1 + more) * block - size - shift), (0, 0), (0, 0)])
            for shift in range(block)
        ]
        wide = jnp.concatenate(shifted, -1).reshape(*outer, 1 + more, -1, block * channels_out)
        window = dataclasses.replace(self, padding=[*self.padding[:-1], (0, 0)])
        y = window.convolve(x.reshape(*x.shape[:-2], blocks + more, -1), wide)
        return y.reshape(*y.shape[:-2], -1, channels_out)[..., :width, :]

    def padded(self, x: jax.Array) -> jax.Array:
        """Dilates and pads the spatial axes, which follow the batch axis."""
        rest = x.ndim - 1 - len(self.padding)
        padding = [(0, 0), *self.padding, *[(0, 0)] * rest]
        return pad(x, padding, 0, [1, *self.input_dilation, *[1] * rest])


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
    preferred_element_type: Any,
    **_: Any,
) -> jax.Array | None:
    """The rule for `conv_general_dilated`."""
    if not jnp.issubdtype(lhs.dtype, jnp.floating):
        return None
    result_type = preferred_element_type or lhs.dtype
    dtype = np.float64 if np.float64 in (lhs.dtype, result_type) else np.float32
    window = _Window(window_strides, padding, lhs_dilation, rhs_dilation)

    batch, channel, *space = dimension_numbers.lhs_spec
    move = partial(jnp.transpose, axes=(batch, *space, channel))
    # For a kernel's gradient the last axis comes first. Only an unfused transpose is fast at that.
    alone = batch == lhs.ndim - 1 and lhs.shape[-1] > 1 and lhs.size > CACHED
    x = (stored(move, lhs) if alone else move(lhs)).astype(dtype)
    out, channel, *space = dimension_numbers.rhs_spec
    kernel = rhs.transpose(*space, channel, out).astype(dtype)

    # Give the groups an axis of their own, the last but one, wherever they were folded in.
    groups = feature_group_count * batch_group_count
    if batch_group_count > 1:
        x = jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
    else:
        x = x.reshape(*x.shape[:-1], groups, -1)
    y = _grouped(x, kernel.reshape(*kernel.shape[:-1], groups, -1), window)

    batch, channel, *space = dimension_numbers.out_spec
    y = y.reshape(*y.shape[:-2], -1).astype(result_type)
    return y.transpose(np.argsort([batch, *space, channel]))


def _grouped(x: jax.Array, kernel: jax.Array, window: _Window) -> jax.Array:
    """[batch, *space, group, in] by [*window, in, group, out] gives [batch, *space, group, out]."""
    by_group = jnp.moveaxis(x, -2, 0), jnp.moveaxis(kernel, -2, 0)
    groups = x.shape[-2]

    def each_group(*operands: jax.Array) -> jax.Array:
        if groups == 1:
            pair = [operand[0] for operand in operands]
            convolve = window.convolve_by_blocks if window.is_thin(*pair) else window.convolve
            return convolve(*pair)[..., None, :]
        return jnp.moveaxis(lax.map(lambda pair: window.convolve(*pair), operands), 0, -2)

    # The fast kernel multiplies matrices. Where those would be thin, elementwise code wins.
    batch, *space, _, _ = jax.eval_shape(each_group, *by_group).shape
    if math.prod(kernel.shape[:-2]) <= MAX_UNROLLED and x.shape[-1] == 1:
        return stored(partial(_sum_over_kernel, space, window), window.padded(x), kernel)
    if math.prod(space) <= MAX_UNROLLED and batch == 1 and groups > 1:
        return stored(partial(_sum_for_each_output, space, window), window.padded(x), kernel)
    return each_group(*by_group)


def _sum_over_kernel(
    space: Sequence[int], window: _Window, x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """For one input channel a group: depthwise layers, and first layers on grey images."""
    size = kernel.shape[:-3]
    shape, steps = (len(x), *space, *x.shape[-2:]), (1, *window.strides, 1, 1)
    first, *others = (
        take(x, (0, *start, 0, 0), shape, steps) * jnp.expand_dims(kernel[index], range(len(size)))
        for index, start in zip(
            positions(size), positions(size, window.kernel_dilation), strict=True
        )
    )
    return sum(others, first)


def _sum_for_each_output(
    space: Sequence[int], window: _Window, x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """For few outputs under a large kernel: the gradient of a depthwise layer's weights."""
    kernel = jnp.moveaxis(kernel, -3, 0)
    x = jnp.swapaxes(x, 0, -1)
    shape, steps = (*kernel.shape[:-1], 1), (1, *window.kernel_dilation, 1, 1)
    sums = [
        column_sums(take(x, (0, *start, 0, 0), shape, steps) * kernel, kernel.ndim - 2)
        for start in positions(space, window.strides)
    ]
    return jnp.stack(sums).reshape(1, *space, *kernel.shape[-2:])
