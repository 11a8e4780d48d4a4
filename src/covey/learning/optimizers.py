"""Optax optimisers as the algorithms take them: as they are, or as a function of the round."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey.core.errors import InputError, InputTypeError
from covey.learning.trees import widened


def for_round(optimizer: Any, round_number: Any) -> Any:
    """The optimiser of one round. The round is a traced value, so nothing is compiled again."""
    chosen = optimizer
    if callable(optimizer):
        if next(iter(inspect.signature(optimizer).parameters), "") in ("learning_rate", "lr"):
            raise InputTypeError(
                f"{getattr(optimizer, '__name__', optimizer)} would take the round number for its "
                "learning rate. Call it with a rate, as in optax.sgd(0.1)."
            )
        chosen = optimizer(round_number)
    if not (hasattr(chosen, "init") and hasattr(chosen, "update")):
        got = f"a function that gives {type(chosen).__name__}" if callable(optimizer) else chosen
        raise InputTypeError(
            "Expected an Optax optimiser such as optax.sgd(0.1), or a function from the round "
            f"number to one, such as `lambda r: optax.sgd(0.1 * 0.5**r)`, but got {got}."
        )
    return chosen


def or_plain_step(server_optimizer: Any) -> Any:
    """By default the server adds the aggregated update to the weights as it is."""
    return optax.sgd(1.0) if server_optimizer is None else server_optimizer


class KeyData(NamedTuple):
    """A random key in an optimiser's state, as words that can be sent and saved."""

    words: Any


def lasting(optimizer: Any, round_number: Any = 0) -> Any:
    """The optimiser of one round, with a state that lasts to the next: plain arrays, with floats
    of at least 32 bits."""
    chosen = for_round(optimizer, jnp.asarray(round_number, jnp.int32))

    def init(weights: Any) -> Any:
        state = chosen.init(widened(weights))
        if callable(optimizer) and optax.tree_utils.tree_get_all_with_path(state, "hyperparams"):
            raise InputError(
                "optax.inject_hyperparams keeps the first round's values in its state, so the "
                "function of the round would have no effect. Use one or the other."
            )
        return jax.tree.map(_stored, state)

    def update(gradient: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        state = jax.tree.map(_restored, state, is_leaf=lambda node: isinstance(node, KeyData))
        change, state = chosen.update(gradient, state, weights)
        return change, jax.tree.map(_stored, state)

    return optax.GradientTransformation(init, update)


def _stored(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return KeyData(jax.random.key_data(leaf)) if is_key else leaf


def _restored(node: Any) -> Any:
    return jax.random.wrap_key_data(node.words) if isinstance(node, KeyData) else node


def adding(term: Callable[[Any], Any], optimizer: Any) -> Any:
    """`optimizer`, with `term(weights)` added to each gradient."""
    add = optax.stateless(lambda gradient, weights: jax.tree.map(jnp.add, gradient, term(weights)))
    return optax.chain(add, optimizer)


def check_number(what: str, value: Any, *, positive: bool = False, below: float = np.inf) -> Any:
    """Requires a number from 0 up. One computed from the round has no value yet, and passes."""
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, bool) or not hasattr(value, "__float__") or np.ndim(value):
        raise InputTypeError(f"{what} must be a number, not {value!r}.")
    if not 0 <= value < below or (positive and value == 0):
        limit = "finite" if below == np.inf else f"below {below}"
        least = "above 0" if positive else "at least 0"
        raise InputError(f"{what} must be {least} and {limit}, not {value}.")
    return float(value)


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
