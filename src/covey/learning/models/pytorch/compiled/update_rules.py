"""PyTorch's usual optimisers in JAX, read from the groups and settings of the user's own."""

import functools
import math
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import Array

from covey.core.errors import InputError
from covey.learning.models.pytorch.compiled.graph import NotCompiled
from covey.learning.models.pytorch.compiled.schedules import Schedule, with_momentum
from covey.learning.optimizers import Optax
from covey.learning.trees import Tree, Weights

_ROUNDS = (1, 2, 5, 10, 30, 100, 300, 1000, 10_000)

# A rule takes a group's settings, a gradient, the step's number from 1, and three running values.
# It gives the direction, which the learning rate multiplies, and the new values.
Running = tuple[Array, Array, Array]


def _is_off(momentum: Any) -> bool:
    return not isinstance(momentum, Array) and not momentum


def _log(x: Any) -> Any:
    return jnp.log(x) if isinstance(x, Array) else math.log(x)


def _sgd(s: Any, gradient: Array, step: Array, held: Running) -> tuple[Array, Running]:
    if _is_off(s.momentum):
        return gradient, held
    trace = jnp.where(step == 1, gradient, s.momentum * held[0] + (1 - s.dampening) * gradient)
    return gradient + s.momentum * trace if s.nesterov else trace, (trace, *held[1:])


def _adam(s: Any, gradient: Array, step: Array, held: Running) -> tuple[Array, Running]:
    mean = held[0] + (1 - s.betas[0]) * (gradient - held[0])
    square = s.betas[1] * held[1] + (1 - s.betas[1]) * gradient**2
    most = jnp.maximum(held[2], square) if s.amsgrad else held[2]
    first, second = (1 if _is_off(beta) else -jnp.expm1(step * _log(beta)) for beta in s.betas)
    size = jnp.sqrt(most if s.amsgrad else square) / jnp.sqrt(second) + s.eps
    return mean / size / first, (mean, square, most)


def _rmsprop(s: Any, gradient: Array, _: Array, held: Running) -> tuple[Array, Running]:
    square = s.alpha * held[0] + (1 - s.alpha) * gradient**2
    mean = held[1] + (1 - s.alpha) * (gradient - held[1]) if s.centered else held[1]
    direction = gradient / (jnp.sqrt(square - mean**2) + s.eps) + s.momentum * held[2]
    return direction, (square, mean, held[2] if _is_off(s.momentum) else direction)


def _adagrad(s: Any, gradient: Array, step: Array, held: Running) -> tuple[Array, Running]:
    total = held[0] + gradient**2
    size = jnp.sqrt(total + s.initial_accumulator_value) + s.eps
    return gradient / size / (1 + (step - 1) * s.lr_decay), (total, *held[1:])


# For each class: its rule, and the settings that the rule follows.
_RULES: dict[type, tuple[Callable[..., tuple[Array, Running]], str]] = {
    torch.optim.SGD: (_sgd, "momentum dampening nesterov"),
    torch.optim.Adam: (_adam, "betas eps amsgrad decoupled_weight_decay"),
    torch.optim.AdamW: (_adam, "betas eps amsgrad decoupled_weight_decay"),
    torch.optim.RMSprop: (_rmsprop, "alpha eps momentum centered"),
    torch.optim.Adagrad: (_adagrad, "lr_decay eps initial_accumulator_value"),
}


def table_for(schedule: Schedule, round_number: Any, steps: Any, strict: bool = False) -> Any:
    """The schedule's table. With `strict`, a round that it does not cover is an error."""
    kind, groups = schedule.form[:2]
    if kind not in _RULES:
        raise NotCompiled(f"covey has no JAX form of the optimiser {kind.__name__}")
    known = {"weight_decay", "maximize", *_RULES[kind][1].split()}
    for settings, _ in groups:
        if unknown := [key for key, value in settings.items() if key not in known and value]:
            raise NotCompiled(f"covey has no JAX form of the optimiser's setting {unknown[0]}")
    if not schedule.follows_round:
        return schedule.table(0)
    try:
        later = [schedule.form_in(number) for number in _ROUNDS]
    except LookupError as error:
        raise NotCompiled(f"the optimiser cannot be built for round {_ROUNDS[-1]:,}") from error
    if any(form != schedule.form for form in later):
        raise NotCompiled("more than the optimiser's learning rate changes with the round")
    # The builder is Python that takes a plain number, so the compiled round calls back to it.
    ask = functools.partial(_whole_table if strict else Schedule.table, schedule)
    shape = jax.ShapeDtypeStruct(schedule.table(0, 1).shape, np.float32)
    return jax.pure_callback(ask, shape, round_number, steps, vmap_method="sequential")


def _whole_table(schedule: Schedule, round_number: Any, steps: Any) -> np.ndarray:
    if np.isnan(table := schedule.table(round_number, steps)).any():
        raise InputError(
            f"In round {round_number} the optimiser cannot be built, or more than its learning "
            "rate differs from round 0. For private steps, use an Optax optimiser."
        )
    return table


def as_optax(
    schedule: Schedule, table: Any, skipped: Collection[str] = (), period: Any = 1
) -> Optax:
    """The optimiser that goes down the `table`, a row for each `period` steps. It leaves the
    `skipped` weights alone, as PyTorch does those without a gradient."""
    kind, groups, clip_norm, clip_value, interval, cycles_momentum = schedule.form
    chosen = [
        (i, name) for i, (_, names) in enumerate(groups) for name in names if name not in skipped
    ]

    def row_of(step: Array) -> Any:
        if interval is None:
            return table[0]
        return jnp.asarray(table).at[(step.astype(np.int32) - 1) // period].get(mode="clip")

    def direction(group: int, gradient: Array, weight: Array, step: Array, held: Running) -> Tree:
        settings = groups[group][0]
        if cycles_momentum:
            settings = with_momentum(settings, row_of(step)[group, 1].astype(weight.dtype))
        s = SimpleNamespace(**settings)
        gradient, decay = -gradient if s.maximize else gradient, s.weight_decay * weight
        apart = kind is torch.optim.AdamW or getattr(s, "decoupled_weight_decay", False)
        gradient = gradient + decay if s.weight_decay and not apart else gradient
        found, held = _RULES[kind][0](s, gradient, step.astype(weight.dtype), held)
        return found + decay if s.weight_decay and apart else found, held

    def init(weights: Weights) -> Tree:
        def first(group: int, weight: Array) -> Running:
            """A value that the rule never changes stays a scalar."""
            zeros = (jnp.zeros((), weight.dtype),) * 3
            after = jax.eval_shape(lambda: direction(group, weight, weight, zeros[0], zeros)[1])
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), after)

        return jnp.int32(0), {name: first(group, weights[name]) for group, name in chosen}

    def update(gradient: Weights, state: Tree, weights: Weights) -> tuple[Weights, Tree]:
        step, held, change = state[0] + 1, {}, jax.tree.map(jnp.zeros_like, weights)
        if clip_norm is not None:
            size = jnp.sqrt(sum(jnp.square(each).sum() for each in gradient.values()))
            gradient = jax.tree.map(
                lambda g: g * jnp.minimum(clip_norm / (size + 1e-6), 1), gradient
            )
        if clip_value is not None:
            gradient = jax.tree.map(lambda g: g.clip(-clip_value, clip_value), gradient)
        rates = schedule.rates if schedule.is_constant else row_of(step)[:, 0]
        for group, name in chosen:
            found, held[name] = direction(
                group, gradient[name], weights[name], step, state[1][name]
            )
            change[name] = -rates[group] * found
        return change, (step, held)

    return optax.GradientTransformation(init, update)
