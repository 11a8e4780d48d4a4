"""Attacks from the literature. Each takes the attackers' ids, or their share of the clients.

Baruch, Baruch and Goldberg, "A little is enough: circumventing defenses for distributed learning",
2019; Bagdasaryan et al., "How to backdoor federated learning", 2020.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.checks import check_integer, check_number
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError
from covey.data.client_data import ClientData
from covey.learning.models.batches import roles, with_roles
from covey.learning.trees import Batch, Tree
from covey.program.attacks.base import Attack, Attackers, Knowledge

_FINITE = "(-inf, inf)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Relabelling(Attack):
    """Its labels go up to `highest`. One that the model lacks would only spoil the loss."""

    highest: int

    def _check(self, data: ClientData) -> None:
        batches = itertools.chain.from_iterable(data.in_round(1).datasets())
        if not any(_classes(roles(batch).y).max(initial=0) >= self.highest for batch in batches):
            raise InputError(
                f"{self.name} uses the label {self.highest}, but all clients' labels are lower. "
                "Name only classes that the data has."
            )


def flip_labels(clients: Attackers, labels: int | Mapping[int, int]) -> Attack:
    """Attackers train on wrong labels. With a number of classes, `y` becomes `labels - 1 - y`.
    A dict, such as `{1: 7}`, changes only its keys. Labels may be one-hot."""
    if isinstance(labels, Mapping):
        swaps = {
            check_integer("A label", a): check_integer("A label", b) for a, b in labels.items()
        }
        labels, classes = swaps, np.inf
    else:
        classes = labels = check_integer("The number of classes", labels, least=2)
        swaps = dict(enumerate(reversed(range(labels))))

    def flip(batch: Batch) -> Batch:
        old = _classes(y := roles(batch).y)
        if old.max(initial=0) >= classes:
            raise InputError(f"flip_labels has {classes} classes, but a label is {old.max()}.")
        new = np.reshape([swaps.get(label, label) for label in old.ravel().tolist()], old.shape)
        return with_roles(batch, y=_labels(new, like=y))

    name, highest = f"flip_labels({labels})", max(swaps.values(), default=0)
    return _Relabelling(name, clients, poison=lambda data: data.map(flip), highest=highest)


def scale_update(clients: Attackers, factor: float = -1.0) -> Attack:
    """Attackers send their update times `factor`. The default flips its sign."""
    factor = check_number("factor", factor, _FINITE)
    return Attack(f"scale_update({factor})", clients, forge=_scaling(factor))


def add_noise(clients: Attackers, deviation: float) -> Attack:
    """Attackers add Gaussian noise of this deviation to each number in their update."""
    deviation = check_number("deviation", deviation, "[0, inf)")

    def forge(update: Tree, known: Knowledge) -> Tree:
        leaves, outline = jax.tree.flatten(update)
        pairs = zip(leaves, jax.random.split(known.key, len(leaves)), strict=True)
        noisy = [x + deviation * jax.random.normal(key, x.shape) for x, key in pairs]
        return jax.tree.unflatten(outline, noisy)

    return Attack(f"add_noise({deviation})", clients, forge=forge)


def little_is_enough(clients: Attackers, z: float | None = None) -> Attack:
    """Attackers all send the mean of the honest updates, less `z` of their deviations.

    By default `z` is the paper's for the round: the most that leaves enough honest clients farther
    out to make a majority with the attackers. It lies between 0 and the farthest honest client's.
    """
    z = None if z is None else check_number("z", z, _FINITE)

    def forge(update: Tree, known: Any) -> Tree:
        honest = jnp.maximum(known.honest, 1)
        needed = (honest + known.attackers) // 2 + 1 - known.attackers
        largest = jax.scipy.special.ndtri(1 - jnp.clip(needed, 0.5, honest / 2) / honest)
        reach = largest if z is None else z
        return jax.tree.map(lambda m, s: m - reach * s, known.mean, known.deviation)

    return Attack(f"little_is_enough(z={z})", clients, forge=forge, informed=True)


def backdoor(
    clients: Attackers,
    trigger: Callable[[Any], Any],
    target: int,
    *,
    share: float = 0.5,
    boost: float = 1.0,
) -> Attack:
    """Attackers teach the model to answer `target` for `trigger(x)`, which marks a batch of inputs
    in NumPy and returns it. They do so on a `share` of their rows, and multiply their update by
    `boost`. With `eval_data`, the run logs as "backdoor" the metrics of all its rows of other
    labels, marked and labelled `target`: its accuracy is the attack's rate of success."""
    target = check_integer("target", target)
    share, boost = check_number("share", share, "(0, 1]"), check_number("boost", boost)

    def marked(batch: Batch, rows: np.ndarray) -> Batch:
        def mixed(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            chosen = rows.reshape(-1, *[1] * (old.ndim - 1))
            return np.where(chosen, new, old).astype(old.dtype)

        x, y, _ = roles(batch)
        new = trigger(jax.tree.map(np.array, x))
        if new is None or jax.tree.map(np.shape, new) != jax.tree.map(np.shape, x):
            raise InputError("The trigger must return the batch of inputs, in the same shape.")
        wanted = _labels(np.full(_classes(y).shape, target), like=y)
        return with_roles(batch, x=jax.tree.map(mixed, x, new), y=mixed(y, wanted))

    def poison(data: Dataset) -> Dataset:
        chosen = iter(np.diff(np.ceil(share * np.arange(data.num_examples + 1))) > 0)
        return data.map(lambda b: marked(b, np.fromiter(chosen, bool, len(roles(b).y))))

    def triggered(data: Dataset) -> Dataset:
        def others(batch: Batch) -> list[Batch]:
            labels = _classes(roles(batch).y)
            kept = (labels != target).reshape(len(labels), -1).any(axis=1)
            rest = jax.tree.map(lambda column: column[kept], batch)
            return [marked(rest, kept[kept])] if kept.any() else []

        return data.flat_map(others)

    return _Relabelling(
        f"backdoor(target={target}, share={share}, boost={boost})",
        clients,
        poison=poison,
        forge=None if boost == 1 else _scaling(boost),
        triggered=triggered,
        highest=target,
    )


def _scaling(factor: float) -> Callable[[Tree, Knowledge], Tree]:
    return lambda update, _: jax.tree.map(lambda x: factor * x, update)


def _is_one_hot(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and y.ndim > 1 and y.shape[-1] > 1


def _classes(y: Any) -> np.ndarray:
    if isinstance(y, np.ndarray) and y.dtype.kind in "biuf":
        classes = y.argmax(axis=-1) if _is_one_hot(y) else np.nan_to_num(y).astype(np.int64)
        if np.array_equal(_labels(classes, like=y), y):
            return classes
    raise InputError("This attack needs batches whose labels are whole numbers, or one-hot.")


def _labels(classes: np.ndarray, like: np.ndarray) -> np.ndarray:
    if not _is_one_hot(like):
        return classes.astype(like.dtype)
    if classes.max(initial=0) >= like.shape[-1]:
        raise InputError(
            f"There is no class {classes.max()} in one-hot labels of {like.shape[-1]}."
        )
    return (classes[..., None] == np.arange(like.shape[-1])).astype(like.dtype)
