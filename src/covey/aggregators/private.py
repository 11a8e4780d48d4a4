"""Means with client-level differential privacy: clip, add up, add noise, divide by a constant.

McMahan, Ramage, Talwar and Zhang, "Learning differentially private recurrent language models",
2018; Andrew, Thakkar, McMahan and Ramaswamy, "Differentially private learning with adaptive
clipping", 2021; Kairouz et al., "Practical and private (deep) learning without sampling or
shuffling", 2021; McMahan, Xu and Zhang, "A hassle-free algorithm for private learning in practice",
2024.

The noise is drawn in float64, from a cryptographic generator unless there is a seed. A float32
normal from JAX has 23 random bits, and never lies more than about 5.4 deviations out.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

import covey
from covey import SERVER, Type, Value
from covey.aggregators import common
from covey.aggregators.base import Aggregator
from covey.aggregators.clipping import Quantile, check_norm, first_estimate, limit_of
from covey.aggregators.vectors import Vectors
from covey.core.checks import check_instance, check_integer, check_number
from covey.core.errors import InputError, warn
from covey.privacy import (
    Buffered,
    Gaussian,
    HandPicked,
    Tree,
    fresh_normal,
    keyed_normal,
    secret_bytes,
)
from covey.templates import MeasuredProcessOutput

Kind = TypeVar("Kind", Gaussian, Tree, Buffered)
Noise = Callable[[Any, int], tuple[np.ndarray, dict[str, Any]]]  # also gives changes to the state

_BYTES = "the measurement bytes_uploaded, which tells how many clients took part"
# Ends a tree's key. A stored run whose key lacks it must cancel noise from NumPy's generator.
_CRYPTOGRAPHIC = b"\xc0\x7e"
_TOO_MUCH = 1.25  # times the noise of a fixed clip
_KEY = "the key in the aggregator's state, and so in checkpoints, from which all the noise follows"
_BUFFERS = "the buffers in the aggregator's state, and so in checkpoints, which hold past noise"


def private_mean(
    *,
    noise_multiplier: float,
    clip_norm: float | Quantile,
    clients_per_round: float,
    seed: int | None = None,
    count_noise: float | None = None,
) -> Aggregator:
    """The sum of the clipped values, plus Gaussian noise of deviation `noise_multiplier *
    clip_norm`, over `clients_per_round`, the expected size of a cohort.

    A client counts once, or adds nothing if its weight is zero or its value is not finite. Without
    a seed each round's noise comes from the system's entropy, and nothing stored can reveal it.

    If `clip_norm` is a `Quantile`, the count of clients within it gets noise of deviation
    `count_noise` (`clients_per_round / 20` unless given), and the sum gets more, so that both
    together cost what `noise_multiplier` alone would. Over a quarter more brings a warning.
    Measures `clip_norm` and `noise_std`.
    """
    clip_norm = check_norm("clip_norm", clip_norm)
    mechanism, settings = _describe(Gaussian, noise_multiplier, clip_norm, clients_per_round, seed)
    on_sum, on_count = mechanism.noise_multiplier, 0.0
    if isinstance(clip_norm, Quantile):
        default = clients_per_round / 20 if on_sum else 0.0
        on_count = check_number(
            "count_noise", default if count_noise is None else count_noise, "[0, inf)"
        )
        on_sum = _share_of_sum(mechanism.noise_multiplier, on_count)
        settings += f", count_noise={on_count}"
    elif count_noise is not None:
        raise InputError("count_noise needs a clip_norm that adapts, such as Quantile(0.5).")

    def noise(state: Any, size: int) -> Any:
        return _independent(seed, state, size), {}

    init = common.starting({"round": 0, "estimate": first_estimate(clip_norm)})
    update = _noisy_mean(clip_norm, clients_per_round, noise, on_sum, on_count)
    return Aggregator(init, update, f"private_mean({settings})", mechanism)


def private_tree_mean(
    *, noise_multiplier: float, clip_norm: float, clients_per_round: float, seed: int | None = None
) -> Aggregator:
    """Like `private_mean`, with noise that cancels over rounds (DP-FTRL), so that it needs no
    random sampling. The sum of the first t results has one draw of noise for each 1 in binary t.

    Old noise must be drawn again to cancel it, so the state holds a key, which must stay secret.
    """
    if isinstance(clip_norm, Quantile):
        raise InputError("private_tree_mean needs a fixed clip_norm. Only private_mean can adapt.")
    norm = check_norm("clip_norm", clip_norm)
    mechanism, settings = _describe(Tree, noise_multiplier, norm, clients_per_round, seed)

    @covey.python_computation(returns="uint32[4]", pure=False)
    def new_key() -> np.ndarray:
        if seed is None:
            return np.frombuffer(secret_bytes(14) + _CRYPTOGRAPHIC, "<u4")
        return np.random.SeedSequence(seed).generate_state(4)

    def init(value_type: Type) -> Value:
        start = common.starting({"round": 0, "estimate": ()})(value_type)
        key = covey.federated_eval(new_key, SERVER)
        return covey.federated_zip(
            {"round": start["round"], "estimate": start["estimate"], "key": key}
        )

    def noise(state: Any, size: int) -> Any:
        """Round t finishes one node. It takes the place of one node at each level below it."""
        t, key = int(state["round"]) + 1, state["key"].astype("<u4")
        height = (t & -t).bit_length() - 1

        def node(*path: int) -> np.ndarray:
            if seed is None and key.tobytes().endswith(_CRYPTOGRAPHIC):
                return keyed_normal(key.tobytes() + str(path).encode(), size)
            return _seeded(key.tolist(), path, size)

        replaced = (node(level, (t >> level) - 1) for level in range(height))
        return node(height, t >> height) - sum(replaced), {}

    update = _noisy_mean(norm, clients_per_round, noise, mechanism.noise_multiplier)
    return Aggregator(init, update, f"private_tree_mean({settings})", mechanism)


def private_buffered_mean(
    *,
    noise_multiplier: float,
    clip_norm: float,
    clients_per_round: float,
    rounds: int,
    participation: HandPicked,
    seed: int | None = None,
) -> Aggregator:
    """Like `private_tree_mean`, with less noise at the same epsilon: a matrix factorisation (BLT).

    Each round draws new noise, less a part of the earlier rounds'. Those parts are tuned for so
    many `rounds` of cohorts like `participation`. A run with others is accounted as it really was.
    The state holds three buffers of past noise, each as large as a value, which must stay secret.
    """
    if isinstance(clip_norm, Quantile):
        raise InputError("private_buffered_mean needs a fixed clip_norm. Only private_mean adapts.")
    norm = check_norm("clip_norm", clip_norm)
    mechanism, settings = _describe(Buffered, noise_multiplier, norm, clients_per_round, seed)
    check_instance("participation", participation, HandPicked, "a privacy.HandPicked(...)")
    rounds = check_integer("rounds", rounds, least=1)
    decays, scales = Buffered.best(rounds, participation.participations, participation.separation)

    def init(value_type: Type) -> Value:
        buffers = np.zeros((len(decays), Vectors(value_type).size + 1), np.float32)
        return common.starting({"round": 0, "estimate": (), "buffers": buffers})(value_type)

    def noise(state: Any, size: int) -> Any:
        drawn = _independent(seed, state, size) - np.array(scales) @ state["buffers"]
        buffers = np.array(decays)[:, None] * state["buffers"] + drawn
        return drawn, {"buffers": buffers.astype(np.float32)}

    update = _noisy_mean(norm, clients_per_round, noise, mechanism.noise_multiplier)
    name = f"private_buffered_mean({settings}, decays={decays}, scales={scales})"
    return Aggregator(init, update, name, replace(mechanism, decays=decays, scales=scales))


def _noisy_mean(
    clip_norm: float | Quantile,
    cohort: float,
    noise: Noise,
    on_sum: float,
    on_count: float = 0.0,
) -> Callable[[Value, Value, Value], MeasuredProcessOutput]:
    """An aggregator's `update`. `on_sum` and `on_count` scale the standard normal `noise`."""

    def update(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        vectors = common.vectors_of(value)

        def clip(value: Any, weight: Any, estimate: Any) -> Any:
            tensors, norm = vectors.clip(vectors.tensors(value), limit_of(clip_norm, estimate))
            upload = {
                "value": [common.if_counts(weight, x) for x in tensors],
                "clients": common.ONE,
            }
            if isinstance(clip_norm, Quantile):  # centred, so that one client moves it by a half
                within = common.ONE * (norm <= estimate) - 0.5
                upload["within"] = jnp.where((weight != 0) & ~jnp.isnan(norm), within, 0)
            return upload

        def add_noise(state: Any, total: Any) -> Any:
            limit, estimate = float(limit_of(clip_norm, state["estimate"])), state["estimate"]
            drawn, changes = noise(state, vectors.size + 1)  # the last is for the count
            exact = np.concatenate([np.zeros(0), *(x.reshape(-1) for x in total["value"])])
            result = vectors.from_vector((exact + on_sum * limit * drawn[:-1]) / cohort)
            if isinstance(clip_norm, Quantile):
                share = (total["within"] + on_count * drawn[-1]) / cohort + 0.5
                estimate = clip_norm.moved(estimate, share)
            found = {"clip_norm": limit, "noise_std": on_sum * limit / cohort}
            changes |= {"round": state["round"] + 1, "estimate": estimate}
            return {**state, **changes}, result, found

        upload = covey.federated_map(
            clip, (value, weight, covey.federated_broadcast(state["estimate"]))
        )
        total = covey.federated_sum(upload)
        types = {"clip_norm": "float32", "noise_std": "float32"}
        return common.conclude(
            add_noise, state, total, upload=upload, result=vectors.type, pure=False, measures=types
        )

    return update


def _independent(seed: int | None, state: Any, size: int) -> np.ndarray:
    return fresh_normal(size) if seed is None else _seeded(seed, (int(state["round"]),), size)


def _seeded(entropy: int | list[int], path: tuple[int, ...], size: int) -> np.ndarray:
    """Standard normal noise, which differs by `path`."""
    seeds = np.random.SeedSequence(entropy, spawn_key=path)
    return np.random.default_rng(seeds).standard_normal(size)


def _share_of_sum(noise_multiplier: float, count_noise: float) -> float:
    """The sum's own multiplier, by theorem 1 of Andrew et al."""
    if noise_multiplier == 0:
        return 0.0
    if noise_multiplier >= 2 * count_noise:
        raise InputError(
            f"With a clip_norm that adapts, noise_multiplier must be below 2 * count_noise = "
            f"{2 * count_noise:g}, but is {noise_multiplier:g}: the count alone would spend the "
            "whole budget. Raise count_noise or clients_per_round, or fix the clip_norm."
        )
    share = (noise_multiplier**-2 - (2 * count_noise) ** -2) ** -0.5
    if share > _TOO_MUCH * noise_multiplier:
        warn(
            f"The clip_norm that adapts makes the noise {share / noise_multiplier:.2g} times that "
            f"of a fixed one, because count_noise={count_noise:g} spends much of the budget on the "
            f"count. Raise count_noise to {2 * noise_multiplier:g} or more, take more clients in a "
            "round, or fix the clip_norm."
        )
    return share


def _describe(
    kind: type[Kind],
    noise: float,
    norm: float | Quantile,
    cohort: float,
    seed: int | None,
) -> tuple[Kind, str]:
    """Checks the settings. Gives the mechanism, and their text for the aggregator's name."""
    noise = check_number("noise_multiplier", noise, "[0, inf)")
    cohort = check_number("clients_per_round", cohort)
    seed = None if seed is None else check_integer("seed", seed)
    in_state = (_KEY,) * (kind is Tree) + (_BUFFERS,) * (kind is Buffered)
    secrets: tuple[str, ...] = (kind.SEED,) * (seed is not None) + in_state
    return (
        kind(noise, clients_per_round=cohort, unprotected=(_BYTES, *secrets)),
        f"noise_multiplier={noise}, clip_norm={norm}, clients_per_round={cohort}, seed={seed}",
    )
