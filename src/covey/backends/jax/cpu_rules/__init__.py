"""Faster forms of JAX's operations for XLA's CPU backend: products, pooling and convolutions.

A rule is called like its primitive: with the operands, then the parameters by keyword. It returns
the same result computed another way, or None to decline.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from jax import lax
from jax.extend import core

from covey.backends.jax.cpu_rules.convolutions import convolution
from covey.backends.jax.cpu_rules.pooling import reduce_window, select_and_scatter_add
from covey.backends.jax.cpu_rules.products import dot_general, reduce_sum
from covey.backends.jax.cpu_rules.slices import barrier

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
