"""What an attack is, and how it enters a run's data and round."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.checks import check_instance, check_number
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, InputTypeError, add_context
from covey.core.operators import federated_broadcast, federated_map, federated_sum
from covey.core.tracing import Value
from covey.core.user_code.freezing import frozen
from covey.data import digest
from covey.data.client_data import ClientData
from covey.learning.kit.screening import require_shapes
from covey.learning.trees import Array, Tree, select, widened
from covey.program.cohorts import randomness

Attackers = float | Iterable[str]


class Knowledge(NamedTuple):
    """An attacker has a JAX `key` of its own for the round. An informed one also has the `mean`
    and the `deviation` of the honest updates, and the numbers of `honest` clients and `attackers`
    in the round."""

    key: jax.Array
    mean: Tree = None
    deviation: Tree = None
    honest: Array | None = None
    attackers: Array | None = None


@dataclasses.dataclass(frozen=True)
class Attack:
    """`clients` are the attackers' ids, or their share of all clients, whom the seed then chooses.

    An attacker trains on `poison(dataset)`, and sends `forge(update, knowledge)`, which is JAX
    code. Its weight stays the honest one. `triggered(dataset)` turns a client's evaluation data
    into the cases that the attack is after, and their metrics are logged as "backdoor". `name`
    says what it does, with all its settings.
    """

    name: str
    clients: Attackers
    _: dataclasses.KW_ONLY
    poison: Callable[[Dataset], Dataset] | None = None
    forge: Callable[[Tree, Knowledge], Tree] | None = None
    informed: bool = False
    triggered: Callable[[Dataset], Dataset] | None = None

    def __post_init__(self) -> None:
        clients: Any = self.clients
        if isinstance(clients, str):
            raise InputTypeError(f"The attackers are a list of ids. Write [{clients!r}].")
        if isinstance(clients, int | np.integer) and clients:
            raise InputTypeError(
                f"The attackers are a share of the clients, such as 0.2, or ids, not {clients}."
            )
        if isinstance(clients, Iterable):
            clients = tuple(clients)
        else:
            clients = check_number("The attackers' share of the clients", clients, "[0, 1]")
        code = {name: getattr(self, name) for name in ("poison", "forge", "triggered")}
        vars(self).update(frozen(code), clients=clients)

    def _check(self, data: ClientData) -> None:
        """Refuses data that the attack does not suit."""


class Mounted:
    """An attack on one run. `key` is the seed's."""

    def __init__(self, attack: Attack, data: ClientData, key: bytes) -> None:
        self.attack = check_instance("attack", attack, Attack, "one of program.attacks")
        if isinstance(share := attack.clients, float):
            stream = randomness.stream_for(key, "attackers", 0)
            chosen = randomness.choose(stream, data._ids, round(share * len(data)))
            if share and not chosen:
                raise InputError(f"{share:g} of {len(data)} clients is no attacker. Name some.")
        else:
            chosen = list(data._ids.checked(attack.clients))  # type: ignore[arg-type]
        attack._check(data)
        self.ids, self._key = frozenset(chosen), key

    def describe(self) -> dict[str, Any]:
        ids = sorted(self.ids)
        shown = ids if len(ids) <= 100 else f"those with the hash {digest.of_json(ids)[:16]}"
        return {"name": self.attack.name, "attackers": len(ids), "clients": shown}

    def poisoned(self, data: ClientData) -> ClientData:
        if (poison := self.attack.poison) is None:
            return data
        ids = self.ids
        return data.preprocess(
            lambda dataset: poison(dataset) if dataset._owner in ids else dataset
        )

    def intercepted(self, process: Any) -> Any:
        """Only in a round of the kit's is it known which values are the updates."""
        if hasattr(process, "_intercepted"):
            intercept = functools.partial(_intercept, self.attack.forge, self.attack.informed)
            return process._intercepted({"attacker": _role(False, [0, 0])}, intercept)
        if self.attack.forge:
            raise InputTypeError(
                f"{self.attack.name} changes the clients' updates, so it needs a process from "
                "learning.kit.build_algorithm, as the built-in ones are."
            )
        return process

    def given(self, process: Any, cohort: Sequence[str], number: int) -> dict[str, list[Any]]:
        def role(client_id: str) -> dict[str, Any]:
            words = randomness.fractions(self._key, f"attack {number} {client_id!a}", 2)
            return _role(client_id in self.ids, [int(word * 2**32) for word in words])

        return {"attacker": list(map(role, cohort))} if hasattr(process, "_intercepted") else {}


def _role(attacks: bool, words: list[int]) -> dict[str, Any]:
    return {"attacks": attacks, "words": np.array(words, np.uint32)}


def _intercept(
    forge: Any, informed: bool, aggregate: Any, update: Value, weight: Value, given: Value
) -> tuple[Any, dict[str, Value]]:
    def forged(update: Tree, role: Tree, weight: Array, *known: Tree) -> Tree:
        key = jax.random.wrap_key_data(role["words"], impl="threefry2x32")
        try:
            sent = forge(update, Knowledge(key, *(known[0] if known else ())))
            require_shapes("What an attacker sends", sent, update)
        except (TypeError, ValueError) as error:
            if not informed:
                add_context(error, "Without informed=True, an attacker knows only its `key`.")
            raise
        sent = jax.tree.map(lambda new, old: new.astype(old.dtype), sent, update)
        return select(role["attacks"] & (weight > 0), sent, update)

    own = update, given["attacker"], weight
    honest, known = federated_sum(federated_map(_honest_part, own)), []
    if informed:
        moments = federated_sum(federated_map(_moments, own))
        known = [federated_broadcast(federated_map(_knowledge, moments))]
    combined = aggregate(federated_map(forged, (*own, *known)) if forge else update, weight)
    return combined, {"attack": federated_map(_shift, (combined.result, honest))}


def _honest_part(update: Tree, role: Tree, weight: Array) -> Tree:
    weight = jnp.where(role["attacks"], 0, weight)
    return jax.tree.map(lambda x: weight * x, widened(update)), weight


def _shift(result: Tree, honest: Tree) -> Tree:
    """The aggregate's distance from the honest clients' mean, over the length of that mean."""

    def length(tree: Tree) -> Array:
        return jnp.sqrt(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(tree)))

    mean = jax.tree.map(lambda total: total / honest[1], honest[0])
    return {"shift": length(jax.tree.map(jnp.subtract, result, mean)) / length(mean)}


def _moments(update: Tree, role: Tree, weight: Array) -> Tree:
    honest, attacks = (weight > 0) & ~role["attacks"], (weight > 0) & role["attacks"]
    value = jax.tree.map(lambda x: honest * x, widened(update))
    return value, jax.tree.map(jnp.square, value), honest.astype("f4"), attacks.astype("f4")


def _knowledge(sums: Tree, squares: Tree, honest: Array, attackers: Array) -> Tree:
    mean, square = jax.tree.map(lambda total: total / jnp.maximum(honest, 1), (sums, squares))
    deviation = jax.tree.map(lambda m, s: jnp.sqrt(jnp.maximum(s - m * m, 0)), mean, square)
    return mean, deviation, honest, attackers
