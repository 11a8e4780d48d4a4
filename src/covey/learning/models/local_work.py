"""How a client trains in a round: how much, in which order, and with what added to its gradient."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from covey.backends.jax.traced_dataset import TracedDataset
from covey.backends.jax.xla import equations
from covey.core.checks import check_integer
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.lazy import LazyDataset
from covey.core.errors import InputError
from covey.core.kernel import Untraceable
from covey.learning.models.batches import count_rows
from covey.learning.optimizers import KeyData, Optimizer, applied, for_round, optimizer_for_round
from covey.learning.trees import Array, Tree, Weights

# A number of epochs or steps, or a Python function that gives it for a client's id and the round.
Amount = int | Callable[[str, int], int]


@dataclass(frozen=True)
class LocalWork:
    """`epochs` passes over a client's batches, or else `steps` batches, going round as needed."""

    epochs: int | None = None
    steps: int | None = None
    shuffle: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InputError("Set the local work in epochs or in steps, not in both.")
        unit = "epochs" if self.steps is None else "steps"
        count = 1 if getattr(self, unit) is None else getattr(self, unit)
        if not isinstance(count, jax.core.Tracer):
            count = check_integer(f"The number of {unit}", count, least=1)
        object.__setattr__(self, unit, count)
        object.__setattr__(self, "seed", check_integer("The seed", self.seed))

    def but(self, given: Mapping[str, Any]) -> "LocalWork":
        """With the `epochs` or `steps` that one client was given, if any."""
        return replace(self, **{unit: given[unit] for unit in ("epochs", "steps") if unit in given})


class Session(NamedTuple):
    """One use of a client's data. `number` counts the earlier uses in the same round, so that each
    has random numbers of its own."""

    work: LocalWork
    data: Dataset
    round: Array
    number: int = 0

    def seeds(self, xp: ModuleType = jnp) -> Any:
        """uint32 words that differ by seed, round, client and session."""
        high, low = divmod(self.work.seed % 2**64, 2**32)
        words = [high, low, self.round, self.data.client_seed] + [self.number] * (self.number > 0)
        return xp.stack([xp.asarray(word, "uint32") for word in words])

    def key(self) -> jax.Array:
        words = jnp.asarray(self.seeds())
        key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, words[2]), words[3])
        # Steps fold in their numbers from 0 up, so sessions count down from the top.
        return jax.random.fold_in(key, 2**32 - self.number) if self.number else key

    def batches(self, xp: ModuleType = jnp) -> tuple[Dataset, int]:
        """The batches to train on, and the number of different rows in them."""
        data, epochs, steps = self.data, self.work.epochs, self.work.steps
        if isinstance(data, LazyDataset):
            data = data.seeded(self.seeds(xp))
        reshuffle = self.seeds(xp) if self.work.shuffle else None
        if steps is None:
            return data.repeat(cast(int, epochs), reshuffle=reshuffle), count_rows(data)
        passes = -(-steps // xp.maximum(data.size, 1))
        return data.repeat(passes, reshuffle=reshuffle).take(steps), count_rows(data.take(steps))


def id_of(data: Dataset) -> str:
    """The client's id, or else its position in the cohort. In a trial it is "0"."""
    if isinstance(data, TracedDataset):
        raise Untraceable("it reads the client's id")
    return str(data._owner or 0)


class Correction(NamedTuple):
    """What an algorithm changes in each local step. The gradient at `w` gains
    `pull * (w - toward) + offset`, and an `optimizer_state` is used for every step unchanged."""

    pull: float | Array | None = None
    toward: Weights = None
    offset: Weights = None
    optimizer_state: Tree = None


def optax_start(optimizer: Optimizer, round_number: Array, seeds: Array, weights: Weights) -> Tree:
    """The first state of a client's optimiser. Any random key in it is mixed with `seeds`, since
    every client would otherwise add the same noise in every round."""
    chosen = for_round(optimizer, round_number)
    state = chosen.init(weights)

    def reseeded(leaf: Array) -> Array:
        return (
            functools.reduce(jax.random.fold_in, jnp.asarray(seeds), leaf)
            if _is_key(leaf)
            else leaf
        )

    if any(map(_is_key, jax.tree.leaves(state))):
        return jax.tree.map(reseeded, state)
    step = jax.make_jaxpr(chosen.update)(weights, state, weights).jaxpr
    if any(equation.primitive.name == "random_bits" for equation in equations(step)):
        raise InputError(
            "The client optimiser draws random numbers but keeps no key in its state, so its noise "
            "would repeat at every client. Keep the key in the state, as optax.add_noise does."
        )
    return state


def _is_key(leaf: Array) -> bool:
    dtype = jnp.result_type(leaf)
    is_raw = dtype == jnp.uint32 and jnp.shape(leaf) == (2,)
    return is_raw or jnp.issubdtype(dtype, jax.dtypes.prng_key)


def optax_step(
    optimizer: Optimizer,
    round_number: Array,
    correction: Correction,
    gradient: Weights,
    state: Tree,
    weights: Weights,
) -> tuple[Weights, Tree]:
    """The weights and the optimiser's state after one corrected step."""
    pull, toward, offset, held = correction
    if pull is not None:
        gradient = jax.tree.map(lambda g, w, x: g + pull * (w - x), gradient, weights, toward)
    if offset is not None:
        gradient = jax.tree.map(jnp.add, gradient, offset)
    if held is None:
        change, state = for_round(optimizer, round_number).update(gradient, state, weights)
    elif any(
        isinstance(node, KeyData)
        for node in jax.tree.leaves(held, lambda n: isinstance(n, KeyData))
    ):
        raise InputError(
            "A noisy optimiser would repeat its noise from a fixed state. Use another."
        )
    else:
        change, _ = optimizer_for_round(optimizer, round_number).update(gradient, held, weights)
    return applied(change, weights), state
