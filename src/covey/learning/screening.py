"""What a client does with its result before any of it leaves: a bad one gets no say."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from covey.learning.model import ClientResult
from covey.learning.trees import all_finite, select, widened


class Tally(NamedTuple):
    """What is summed over the clients, beside the aggregator. `moves` are the changes in the
    buffers, times the weight."""

    weight: Any
    moves: Any
    metrics: Any
    rejected: Any


class Screened(NamedTuple):
    update: Any
    tally: Tally
    kept: Any


def screen(result: ClientResult, buffers: Any, kept: Any, by_examples: bool) -> Screened:
    """A client without examples, or with a result that is not finite, sends zeros of weight zero
    and keeps what it had. `buffers` and `kept` are from before its work."""
    moves = jax.tree.map(jnp.subtract, widened(result.buffers), widened(buffers))
    finite, has_data = all_finite((result.update, moves, result.kept)), result.examples > 0
    usable = finite & has_data
    weight = jnp.where(usable, result.examples if by_examples else 1, 0).astype(jnp.float32)
    sent = result.update, jax.tree.map(lambda move: move * weight, moves), result.metrics
    update, moves, metrics = select(usable, sent, jax.tree.map(jnp.zeros_like, sent))
    tally = Tally(weight, moves, metrics, (has_data & ~finite).astype(jnp.int32))
    return Screened(update, tally, select(usable, result.kept, kept))


def averaged(buffers: Any, total: Tally) -> Any:
    """The buffers after the clients' mean change. An integer moves by the nearest integer."""

    def moved(old: Any, move: Any) -> Any:
        move = move / jnp.maximum(total.weight, 1)
        if old.dtype == bool:
            return old + move > 0.5
        if jnp.issubdtype(old.dtype, jnp.integer):
            return old + jnp.round(move).astype(jnp.int32).astype(old.dtype)
        return old + move

    return jax.tree.map(moved, buffers, total.moves)
