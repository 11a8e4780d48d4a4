"""What the rules share: windows as slices, which XLA fuses into the code that reads them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Code is emitted for each position of a window. Past 7x7, compiling it costs more than it saves.
MAX_UNROLLED = 49
CACHED = 2**14  # the elements that stay in a near cache, of 64 KB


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
