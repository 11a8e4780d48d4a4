"""Pytrees of arrays, such as a model's weights: their types, and arithmetic on them."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.datasets.from_pytorch import to_numpy
from covey.core.representation import structs

Array: TypeAlias = jax.Array | np.ndarray | np.number
Tree: TypeAlias = Any  # arrays in containers of the user's choice, which no annotation can list
Weights: TypeAlias = Tree  # shaped like a model's weights, or like its trainable ones
Batch: TypeAlias = Tree  # of the type `input_spec`, with the rows along each first axis


def leaves(tree: Tree) -> list[Any]:
    """The arrays in the order written, where JAX would sort a dict's keys."""
    return structs.leaves_of(tree, structs.outline(tree))


def widened(tree: Tree) -> Tree:
    """Floats of at least 32 bits, in which sums and running averages do not stall."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32)), tree)


def zeros(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, widened(tree))


def all_finite(tree: Tree) -> jax.Array:
    """Whether no element is NaN or infinite. Only those leave something of `x - x`. One sum for
    each shape compiles faster than a test of each element."""
    left: dict[tuple[int, ...], Array] = {}
    for leaf in map(jnp.asarray, jax.tree.leaves(tree)):
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            rest = leaf - leaf
            left[leaf.shape] = left[leaf.shape] + rest if leaf.shape in left else rest
    return jnp.isfinite(sum(map(jnp.sum, left.values())))


def select(condition: jax.typing.ArrayLike, new: Tree, old: Tree) -> Tree:
    """`new` if the condition holds, or else `old`; in the dtypes of `old`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, jnp.asarray(a, b.dtype), b), new, old)


def arrays(tree: Tree) -> Tree:
    """NumPy copies in place of PyTorch's tensors. A tree without any stays as it is."""
    outline = structs.outline(tree)
    given = structs.leaves_of(tree, outline)
    if not any(hasattr(leaf, "detach") for leaf in given):
        return tree
    copies = (to_numpy(x).copy() if hasattr(x, "detach") else x for x in given)
    return structs.build(copies, outline)
