"""Compiles JAX functions with the options and rewrites that suit the platform."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from covey.backends.jax import convolution, pooling, products
from covey.backends.jax.rewrites import Rules, rewritten

_CPU_RULES: Rules = {
    lax.conv_general_dilated_p: convolution.convolution,
    lax.dot_general_p: products.dot_general,
    lax.reduce_sum_p: products.reduce_sum,
    lax.reduce_window_max_p: functools.partial(pooling.reduce_window, lax.max, -math.inf),
    lax.reduce_window_min_p: functools.partial(pooling.reduce_window, lax.min, math.inf),
    lax.reduce_window_sum_p: functools.partial(pooling.reduce_window, lax.add, 0),
    lax.select_and_scatter_add_p: pooling.select_and_scatter_add,
}

_CPU_OPTIONS = {
    # The runtime's workers already fill the cores: more threads only add hand-overs.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Ignored on processors with narrower vectors.
    "xla_cpu_prefer_vector_width": 512,
    # YNNPACK for products and sums, but not for convolutions, where Eigen is faster.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
}


def tuned_jit(fn: Callable[..., Any], *, platform: str = "cpu") -> Callable[..., Any]:
    """Like `jax.jit`, tuned for loops of small steps that run on several threads at once.

    Results differ from `jax.jit`'s only by the order of floating-point sums. Use it on outermost
    functions: JAX refuses compiler options inside another `jit`.
    """
    if platform != "cpu":
        return jax.jit(fn)
    return jax.jit(rewritten(fn, _CPU_RULES), compiler_options=_cpu_options())


@functools.cache
def _cpu_options() -> dict[str, Any]:
    """XLA's options come and go between releases, and only compiling tells which it knows."""
    if _accepted(_CPU_OPTIONS):
        return _CPU_OPTIONS
    return {name: value for name, value in _CPU_OPTIONS.items() if _accepted({name: value})}


def _accepted(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True
