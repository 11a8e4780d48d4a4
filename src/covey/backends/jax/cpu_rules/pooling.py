"""Pooling and its gradient as elementwise code, which XLA's CPU backend vectorises.

Its own versions visit one element at a time, and take 2 to 20 times as long.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from covey.backends.jax.cpu_rules.slices import MAX_UNROLLED, pad, positions, stored, take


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
