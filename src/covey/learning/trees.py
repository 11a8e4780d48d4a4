"""Arithmetic on pytrees of arrays."""

from typing import Any

import jax
import jax.numpy as jnp


def widened(tree: Any) -> Any:
    """Floats of at least 32 bits, in which sums and running averages do not stall."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32)), tree)


def zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, widened(tree))


def all_finite(tree: Any) -> Any:
    """Only NaN and infinity survive multiplying by zero, and a sum compiles to less than a test."""
    return jnp.isfinite(sum(jnp.sum(leaf * 0) for leaf in jax.tree.leaves(tree)))


def select(condition: Any, new: Any, old: Any) -> Any:
    """`new` if the condition holds, or else `old`; in the dtypes of `old`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, jnp.asarray(a, b.dtype), b), new, old)
