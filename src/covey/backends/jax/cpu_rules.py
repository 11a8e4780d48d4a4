"""Faster forms of JAX's operations for XLA's CPU backend: products, pooling and convolutions.

`RULES`, at the end, lists them. A rule is called like its primitive: with the operands, then the
parameters by keyword. It returns the same result computed another way, or None to decline.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

# Sliding windows as slices, which XLA fuses into the code that reads them.

# Code is emitted for each position of a window. Past 7x7, compiling it costs more than it saves.
MAX_UNROLLED = 49


def positions(shape: Sequence[int], steps: Sequence[int] | None = None) -> list[tuple[int, ...]]:
    """Returns the indices of a grid whose points are `steps` apart, in row-major order."""
    steps = steps or [1] * len(shape)
    return list(itertools.product(*(range(0, n * s, s) for n, s in zip(shape, steps, strict=True))))


def take(
    x: jax.Array, start: Sequence[int], shape: Sequence[int], steps: Sequence[int] | None = None
) -> jax.Array:
    """Returns a grid of elements of `x` that are `steps` apart."""
    steps = steps or [1] * x.ndim
    limit = [i + (n - 1) * s + 1 for i, n, s in zip(start, shape, steps, strict=True)]
    return lax.slice(x, start, limit, steps)


def pad(
    x: jax.Array,
    padding: Sequence[tuple[int, int]],
    value: float = 0,
    dilation: Sequence[int] | None = None,
) -> jax.Array:
    """Spreads the elements `dilation` apart, then pads. Negative padding crops."""
    dilation = dilation or [1] * x.ndim
    config = [(low, high, d - 1) for (low, high), d in zip(padding, dilation, strict=True)]
    return lax.pad(x, np.array(value, x.dtype), config)


def stored(fn: Callable[..., Any], *args: jax.Array) -> Any:
    """Returns `fn(*args)`, computed once into memory.

    Left alone, XLA recomputes elementwise code in each of its readers, which for stacked windows
    multiplies the work. It fuses across `optimization_barrier`, but not across a conditional.
    """

    fn = jax.jit(fn, inline=True)  # so that it is traced once

    def never(*args: jax.Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *args))

    return lax.cond(lax.optimization_barrier(True), fn, never, *args)


def barrier(*operands: jax.Array) -> list[jax.Array] | None:
    """The rule for `optimization_barrier` on scalars, which makes it hold against fusion too."""
    return None if any(x.ndim for x in operands) else stored(lambda *xs: list(xs), *operands)


# The matrix products and sums in a small batch's gradient, in forms that suit a CPU.

# With no more rows than this, a matrix library spends longer repacking than multiplying.
_FEW_ROWS = 32
# Outer products reread their operands, so those must stay in a near cache (64 KB).
_CACHED = 2**14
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
        if len(a) > _FEW_ROWS or len(b) <= _FEW_ROWS or b.size <= _CACHED:
            return None
        return stored(jnp.transpose, lax.dot_general(b, a, dimension_numbers))
    leading = tuple(range(a.ndim - 1))
    if dimension_numbers != ((leading, leading), ((), ())) or not a.ndim == b.ndim >= 2:
        return None
    if a.ndim > 2:
        return stored(_over_rows, a, b) if a.size > _TRIVIAL else None
    if len(a) > _FEW_ROWS or max(a.size, b.size) > _CACHED or a.size * b.shape[1] < _TRIVIAL:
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
    if x.dtype == jnp.float32 and x.size > _CACHED and math.prod(terms) <= _CHAINS:
        front = jnp.moveaxis(x, axes, range(len(axes)))
        return _total([front[index] for index in positions(terms)])
    if len(axes) == x.ndim and x.dtype == jnp.float32 and x.size > 2 * _CACHED and len(x) >= 8:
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


# Pooling and its gradient as elementwise code, which XLA's CPU backend vectorises.
#
# Its own versions visit one element at a time, and take 2 to 20 times as long.


def reduce_window(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    neutral: float,
    x: jax.Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> jax.Array | None:
    """The rule for pooling: combines one slice for each position in the window."""
    if not _unrolls(x, window_dimensions):
        return None
    x = pad(x, padding, neutral, base_dilation)
    starts = positions(window_dimensions, window_dilation)
    shape = (np.subtract(x.shape, starts[-1]) - 1) // window_strides + 1

    def pool(x: jax.Array) -> jax.Array:
        return reduce(combine, (take(x, at, shape.tolist(), window_strides) for at in starts))

    return stored(pool, x)


def select_and_scatter_add(
    source: jax.Array,
    operand: jax.Array,
    *,
    select_prim: core.Primitive,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> jax.Array | None:
    """The rule for max and min pooling's gradient, which goes to each window's first extreme."""
    if not _unrolls(operand, window_dimensions):
        return None

    def find_winners(x: jax.Array) -> jax.Array:
        best, *others = (
            take(x, at, source.shape, window_strides) for at in positions(window_dimensions)
        )
        winner = jnp.zeros(source.shape, jnp.int32)
        for number, value in enumerate(others, 1):
            stays = select_prim.bind(best, value)
            best, winner = jnp.where(stays, best, value), jnp.where(stays, winner, number)
        return winner

    padded = pad(operand, padding, -math.inf if select_prim is lax.ge_p else math.inf)
    spread = _spread(source, stored(find_winners, padded), window_dimensions, window_strides)
    sizes = zip(padding, operand.shape, spread.shape, strict=True)
    return pad(spread, [(-low, wanted - size + low) for (low, _), wanted, size in sizes])


def _spread(
    source: jax.Array, winner: jax.Array, window: Sequence[int], strides: Sequence[int]
) -> jax.Array:
    """Adds each element of `source` at the position in its window that `winner` numbers.

    A window is cut into blocks of the strides' size. The same block of all the windows tiles the
    result without overlap, so a broadcast fills it and no scatter is needed.
    """
    blocks = [math.ceil(n / s) for n, s in zip(window, strides, strict=True)]
    tiles = [n + b - 1 for n, b in zip(source.shape, blocks, strict=True)]
    numbers = np.full(np.multiply(blocks, strides), -1, np.int32)
    numbers[tuple(map(slice, window))] = np.arange(math.prod(window)).reshape(window)
    tile_axes, stride_axes = (tuple(range(i, 2 * source.ndim, 2)) for i in (0, 1))

    def add_blocks(*padded: jax.Array) -> jax.Array:
        total = jnp.zeros((), source.dtype)
        for block in positions(blocks):
            start = [n - 1 - i for n, i in zip(blocks, block, strict=True)]
            value, won = (jnp.expand_dims(take(x, start, tiles), stride_axes) for x in padded)
            here = tuple(slice(i * s, (i + 1) * s) for i, s in zip(block, strides, strict=True))
            total += jnp.where(won == np.expand_dims(numbers[here], tile_axes), value, 0)
        return total

    margins = [(n - 1, n - 1) for n in blocks]
    total = stored(add_blocks, pad(source, margins), pad(winner, margins))
    return total.reshape(np.multiply(tiles, strides))


def _unrolls(x: jax.Array, window: Sequence[int]) -> bool:
    return x.dtype in (np.float32, np.float64) and math.prod(window) <= MAX_UNROLLED


# Convolutions in the forms that XLA's CPU backend runs well.
#
# XLA has a fast kernel for one layout only, channels last, and converts other layouts to it only
# outside loops. Gradients always come in other layouts, so in a training loop they run as naive
# code, some 20 times slower. Grouped convolutions are slow wherever they stand.


_BLOCK = 4  # neighbours that a thin convolution takes as one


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
        is_wide = 1 < kernel.shape[-3] <= 2 * _BLOCK + 1 and x.shape[-2] >= 2 * _BLOCK
        inputs, outputs = kernel.shape[-2:]
        is_narrow = outputs < 8 or (inputs < 16 and inputs % 8 > 0)
        return is_plain and is_wide and is_narrow and x.size > _CACHED

    def convolve_by_blocks(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Takes neighbours along the last spatial axis as further channels, in and out. That is
        more arithmetic, on matrices that suit the kernel."""
        (*outer, size, _, channels_out), (low, high) = kernel.shape, self.padding[-1]
        width = x.shape[-2] + low + high - size + 1
        blocks, before = -(-width // _BLOCK), [(0, 0)] * len(outer)
        more = -(-(size - 1) // _BLOCK)  # the further blocks that a window reaches
        x = pad(x, [(0, 0), *before, (low, (blocks + more) * _BLOCK - x.shape[-2] - low), (0, 0)])
        shifted = [
            pad(kernel, [*before, (shift, (1 + more) * _BLOCK - size - shift), (0, 0), (0, 0)])
            for shift in range(_BLOCK)
        ]
        wide = jnp.concatenate(shifted, -1).reshape(*outer, 1 + more, -1, _BLOCK * channels_out)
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
    alone = batch == lhs.ndim - 1 and lhs.shape[-1] > 1 and lhs.size > _CACHED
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


RULES: dict[core.Primitive, Callable[..., Any]] = {
    lax.optimization_barrier_p: barrier,
    lax.conv_general_dilated_p: convolution,
    lax.dot_general_p: dot_general,
    lax.reduce_sum_p: reduce_sum,
    lax.reduce_window_max_p: partial(reduce_window, lax.max, -math.inf),
    lax.reduce_window_min_p: partial(reduce_window, lax.min, math.inf),
    lax.reduce_window_sum_p: partial(reduce_window, lax.add, 0),
    lax.select_and_scatter_add_p: select_and_scatter_add,
}
