"""Optax optimisers as the algorithms take them: as they are, or as a function of the round."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey.backends.jax.sharing import is_sharing, shared
from covey.core.errors import InputError, InputTypeError
from covey.learning.trees import Array, Tree, Weights, widened


class Optax(Protocol):
    def init(self, weights: Weights, /) -> Tree: ...
    def update(
        self, gradient: Weights, state: Tree, weights: Weights, /
    ) -> tuple[Weights, Tree]: ...


# A function takes the round and gives an Optax optimiser, or takes parameters and gives PyTorch's.
Optimizer: TypeAlias = Optax | Callable[..., Any]


def for_round(optimizer: Optimizer | None, round_number: Array | int) -> Optax:
    """The optimiser of one round. The round is a traced value, so nothing is compiled again."""
    chosen: Any = optimizer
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


def applied(change: Weights, weights: Weights) -> Weights:
    """The weights after an optimiser's step. A step of another shape would be broadcast."""
    if (got := jax.tree.map(jnp.shape, change)) != (want := jax.tree.map(jnp.shape, weights)):
        raise InputError(
            f"The optimiser's step has the shapes {got}, but the weights have {want}. It seems to "
            "expect a gradient for each example, as optax.contrib.dpsgd does, and would add its "
            "noise wrongly to a batch's. For privacy, use aggregators.private_mean."
        )
    return optax.apply_updates(weights, change)


class KeyData(NamedTuple):
    """A random key in an optimiser's state, as words that can be sent and saved."""

    words: jax.Array


def optimizer_for_round(optimizer: Optimizer, round_number: Array | int = 0) -> Optax:
    """The Optax optimiser of one round, for a state that lasts to the next. That state can be sent
    and saved: it is plain arrays, with floats of at least 32 bits."""
    try:
        chosen = for_round(optimizer, jnp.asarray(round_number, jnp.int32))
    except TypeError as error:
        error.add_note("A state that lasts between rounds is Optax's, for PyTorch models too.")
        raise

    def init(weights: Weights) -> Tree:
        state = chosen.init(widened(weights))
        if callable(optimizer) and optax.tree_utils.tree_get_all_with_path(state, "hyperparams"):
            raise InputError(
                "optax.inject_hyperparams keeps the first round's values in its state, so the "
                "function of the round would have no effect. Use one or the other."
            )
        return jax.tree.map(_stored, state)

    def update(gradient: Weights, state: Tree, weights: Weights) -> tuple[Weights, Tree]:
        state = jax.tree.map(_restored, state, is_leaf=lambda node: isinstance(node, KeyData))
        change, state = chosen.update(gradient, state, weights)
        return change, jax.tree.map(_stored, state)

    return optax.GradientTransformation(init, update)


def _stored(leaf: Array) -> Array | KeyData:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return KeyData(jax.random.key_data(leaf)) if is_key else leaf


def _restored(node: Array | KeyData) -> Array:
    return jax.random.wrap_key_data(node.words) if isinstance(node, KeyData) else node


def probe_optimizer(optimizer: Optimizer, trainable: Weights) -> list[float]:
    """Some steps that the optimiser takes on a fixed problem, which a resumed run compares. An
    optimiser is a pair of closures, so only its behaviour identifies it in any version of Optax."""
    start = jax.tree.map(lambda leaf: np.full((2,) * np.ndim(leaf), 0.5, np.float32), trainable)
    gradients = np.resize(np.array([1.0, 1e-3, 300.0, -0.1], np.float32), 1000)

    def steps(round_number: jax.Array) -> jax.Array:
        chosen = for_round(optimizer, round_number)

        def step(state: Tree, size: Array) -> tuple[Tree, Any]:
            update, state = chosen.update(jax.tree.map(lambda w: w * size, start), state, start)
            return state, sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(update))

        sizes = jax.lax.scan(step, chosen.init(start), gradients)[1]
        return jnp.stack([sizes[0], sizes[1], sizes[:10].sum(), sizes.sum()])

    rounds = np.array([0, 1, 10, 100, 1000] if callable(optimizer) else [0], np.int32)
    run = functools.partial(jax.lax.map, steps)
    return np.nan_to_num((shared(run, jax.jit) if is_sharing() else run)(rounds)).ravel().tolist()


def readable(optimizer: Optimizer) -> str:
    """The optimiser for people, such as "sgd(momentum=0.9, learning_rate=0.1)". Optax records no
    settings, so they are read from its closures, and may be incomplete."""

    def text(round_number: int) -> str:
        parts = list(_parts(for_round(optimizer, np.int32(round_number)).update))
        names = [name.removeprefix("scale_by_") for name, _ in parts if name not in _UNNAMED]
        settings = ", ".join(sorted(setting for _, own in parts for setting in own))
        return f"{' + '.join(dict.fromkeys(names)) or 'sgd'}({settings})"

    return by_round(text(0), text(10))


def by_round(first: str, eleventh: str) -> str:
    return first if first == eleventh else f"{first} in round 0, {eleventh} in round 10"


_UNNAMED = ("_adaptive", "trace", "scale", "scale_by_schedule", "scale_by_learning_rate")


def _parts(function: Any) -> Iterator[tuple[str, list[str]]]:
    """The name and the numbers of each transformation or schedule that `function` closes over."""
    if not inspect.isfunction(function):
        yield type(getattr(function, "__self__", function)).__name__, []
        return
    name, held = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    numbers = {
        key: float(value)
        for key, value in held.items()
        if isinstance(value, int | float | Array) and not np.ndim(value) and value and key != "m"
    }
    if name == "scale" and numbers.get("step_size", 0) < 0:
        numbers = {"learning_rate": -numbers["step_size"]}
    if name == "trace" and "decay" in numbers:
        numbers["momentum"] = numbers.pop("decay")
    if numbers or name.startswith(("scale_by_", "fed_")):
        yield name, [f"{key}={value:g}" for key, value in numbers.items()]
    for value in held.values():
        inner = (
            [value.update] if hasattr(value, "init") else value if type(value) is tuple else [value]
        )
        for each in filter(callable, inner):
            yield from _parts(each) if each is not function else ()
