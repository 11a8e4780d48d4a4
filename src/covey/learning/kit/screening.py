"""Checks a client's result before any of it leaves. One that is not finite gets no weight."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from covey.core.errors import InputTypeError
from covey.learning.trees import Array, Tree, all_finite, select, widened


class Upload(NamedTuple):
    """The parts of a `ClientResult` that outlast the client's step."""

    update: Tree
    buffers: Tree
    metrics: Tree
    examples: Array
    steps: Array
    kept: Tree


class ClientReport(NamedTuple):
    """What a `weighting` function is told of a client's round. `metrics` are finalised."""

    examples: Array
    steps: Array
    metrics: Tree


Weighting = str | Callable[[ClientReport], Array | float]


class Tally(NamedTuple):
    """What is summed over the clients, beside the aggregator. `moves` are the changes in the
    buffers, times the weight."""

    weight: Array
    moves: Tree
    metrics: Tree
    rejected: Array


class Screened(NamedTuple):
    update: Tree
    tally: Tally
    kept: Tree


def screen(result: Upload, weight: Array | float, buffers: Tree, kept: Tree) -> Screened:
    """A client without examples, with a result that is not finite or with a negative weight sends
    zeros of weight zero, and keeps what it had. `buffers` and `kept` are from before its work."""
    if jnp.ndim(weight):
        raise InputTypeError(f"The weighting must give one number, not {jnp.shape(weight)}.")
    require_shapes("The state that a client keeps", result.kept, kept)
    weight = jnp.asarray(weight, jnp.float32)
    moves = jax.tree.map(_move, result.buffers, buffers)
    valid = all_finite((result.update, moves, result.kept, weight)) & (weight >= 0)
    usable = valid & (result.examples > 0)
    # Or else XLA would compile the end of this check anew into the code for each array.
    usable, share = jax.lax.optimization_barrier((usable, jnp.where(usable, weight, 0)))
    sent = result.update, jax.tree.map(lambda move: move * share, moves), result.metrics
    update, moves, metrics = select(usable, sent, jax.tree.map(jnp.zeros_like, sent))
    tally = Tally(share, moves, metrics, ((result.examples > 0) & ~valid).astype(jnp.int32))
    return Screened(update, tally, select(usable, result.kept, kept))


def _move(new: Array, old: Array) -> Array:
    """Integers are subtracted as such, since float32 cannot tell large ones apart."""
    if jnp.issubdtype(old.dtype, jnp.integer) and old.dtype.itemsize >= 4:
        smaller = jnp.minimum(new, old)
        new, old = new - smaller, old - smaller
    return widened(new) - widened(old)


def require_shapes(what: str, new: Tree, old: Tree) -> None:
    """Refuses a state that would be broadcast, or rounded to integers, to fit the old one."""

    def form(leaf: Array) -> str:
        kind = "float" if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) else "int"
        return f"{kind}{list(jnp.shape(leaf))}"

    if (got := jax.tree.map(form, new)) != (want := jax.tree.map(form, old)):
        raise InputTypeError(f"{what} must keep the form {want}, but is {got}.")


def averaged(buffers: Tree, total: Tally) -> Tree:
    """The buffers after the clients' mean change. An integer moves by the nearest integer."""

    def moved(old: jax.Array, move: jax.Array) -> jax.Array:
        move = move / jnp.where(total.weight > 0, total.weight, 1)
        if old.dtype == bool:
            return old + move > 0.5
        if jnp.issubdtype(old.dtype, jnp.integer):
            return old + jnp.round(move).astype(jnp.int32).astype(old.dtype)
        return old + move

    return jax.tree.map(moved, buffers, total.moves)
