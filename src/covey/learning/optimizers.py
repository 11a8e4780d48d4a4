"""Optax optimisers as the algorithms take them: as they are, or as a function of the round."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def for_round(optimizer: Any, round_number: Any) -> Any:
    """The optimiser of one round. The round is a traced value, so nothing is compiled again."""
    chosen = optimizer(round_number) if callable(optimizer) else optimizer
    if not (hasattr(chosen, "init") and hasattr(chosen, "update")):
        raise TypeError(
            "Expected an Optax optimiser such as optax.sgd(0.1), or a function from the round "
            f"number to one, but got {chosen!r}."
        )
    return chosen


def describe_optimizer(optimizer: Any, trainable: Any) -> list[float]:
    """Some steps that the optimiser takes on a fixed problem. An optimiser is a pair of closures,
    so only its behaviour tells it from another, in any version of Optax."""
    start = jax.tree.map(lambda leaf: np.full((2,) * np.ndim(leaf), 0.5, np.float32), trainable)
    gradients = np.resize(np.array([1.0, 1e-3, 300.0, -0.1], np.float32), 1000)

    def steps(round_number: Any) -> Any:
        chosen = for_round(optimizer, round_number)

        def step(state: Any, size: Any) -> Any:
            update, state = chosen.update(jax.tree.map(lambda w: w * size, start), state, start)
            return state, sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(update))

        sizes = jax.lax.scan(step, chosen.init(start), gradients)[1]
        return jnp.stack([sizes[0], sizes[1], sizes[:10].sum(), sizes.sum()])

    rounds = np.array([0, 1, 10, 100, 1000] if callable(optimizer) else [0], np.int32)
    return np.nan_to_num(jax.lax.map(steps, rounds)).ravel().tolist()
