"""How much a client trains in a round, and in which order."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.checks import check_integer
from covey.core.errors import InputError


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
        if self.steps is None:
            epochs = 1 if self.epochs is None else self.epochs
            object.__setattr__(
                self, "epochs", check_integer("The number of epochs", epochs, least=1)
            )
        else:
            object.__setattr__(
                self, "steps", check_integer("The number of steps", self.steps, least=1)
            )
        object.__setattr__(self, "seed", check_integer("The seed", self.seed))

    def seeds(self, round_number: Any, data: Any, xp: Any = jnp) -> Any:
        """Four uint32 words that differ by seed, round and client."""
        high, low = divmod(self.seed % 2**64, 2**32)
        words = (high, low, round_number, data.client_seed)
        return xp.stack([xp.asarray(word, "uint32") for word in words])

    def key(self, round_number: Any, data: Any) -> Any:
        words = self.seeds(round_number, data)
        key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
        return jax.random.fold_in(jax.random.fold_in(key, words[2]), words[3])

    def batches(self, round_number: Any, data: Any, xp: Any = jnp) -> tuple[Any, Any]:
        """The batches to train on, and the number of different rows in them."""
        reshuffle = self.seeds(round_number, data, xp) if self.shuffle else None
        if self.steps is None:
            return data.repeat(self.epochs, reshuffle=reshuffle), data.num_examples
        passes = -(-self.steps // xp.maximum(data.size, 1))
        batches = data.repeat(passes, reshuffle=reshuffle).take(self.steps)
        return batches, data.take(self.steps).num_examples
