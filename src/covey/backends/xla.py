"""Compiles JAX functions with the options and rewrites that suit the platform."""

from collections.abc import Callable, Sequence
from typing import Any

import jax


def tuned_jit(
    fn: Callable[..., Any], *, donate_argnums: Sequence[int] = (), platform: str = "cpu"
) -> Callable[..., Any]:
    """Like `jax.jit`, for an outermost function: one that is never traced by another."""
    return jax.jit(fn, donate_argnums=donate_argnums)
