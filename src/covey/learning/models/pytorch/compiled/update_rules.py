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
from jax.typing import ArrayLike

from covey.core.errors import InputError
from covey.learning.models.pytorch import optimizers, private
from covey.learning.models.pytorch.compiled.graph import NotCompiled
from covey.learning.models.pytorch.replicas import Replica
from covey.learning.optimizers import Optax, Optimizer
from covey.learning.trees import Tree, Weights

_HOW = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "name"}
_ROUNDS = (1, 2, 5, 10, 30, 100, 300, 1000, 10_000)

# A rule takes a group's settings, a gradient, the step's number from 1, and three running values.
# It gives the direction, which the learning rate multiplies, and the new values.
Running = tuple[Array, Array, Array]


def _sgd(s: Any, gradient: Array, step: Array, held: Running) -> tuple[Array, Running]:
    if not s.momentum:
        return gradient, held
    trace = jnp.where(step == 1, gradient, s.momentum * held[0] + (1 - s.dampening) * gradient)
    return gradient + s.momentum * trace if s.nesterov else trace, (trace, *held[1:])


def _adam(s: Any, gradient: Array, step: Array, held: Running) -> tuple[Array, Running]:
    mean = held[0] + (1 - s.betas[0]) * (gradient - held[0])
    square = s.betas[1] * held[1] + (1 - s.betas[1]) * gradient**2
    most = jnp.maximum(held[2], square) if s.amsgrad else held[2]
    first, second = (-jnp.expm1(step * math.log(beta)) if beta else 1 for beta in s.betas)
    size = jnp.sqrt(most if s.amsgrad else square) / jnp.sqrt(second) + s.eps
    return mean / size / first, (mean, square, most)


def _rmsprop(s: Any, gradient: Array, _: Array, held: Running) -> tuple[Array, Running]:
    square = s.alpha * held[0] + (1 - s.alpha) * gradient**2
    mean = held[1] + (1 - s.alpha) * (gradient - held[1]) if s.centered else held[1]
    direction = gradient / (jnp.sqrt(square - mean**2) + s.eps) + s.momentum * held[2]
    return direction, (square, mean, direction if s.momentum else held[2])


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


def as_optax(
    builder: Optimizer, replica: Replica, round_number: ArrayLike, skipped: Collection[str]
) -> Optax:
    """The optimiser that `builder` gives in a round. It leaves the `skipped` weights alone, as
    PyTorch does those without a gradient."""
    form, rates = _read(builder, replica, 0)
    kind, groups, clip_norm, clip_value = form
    try:
        later = [_read(builder, replica, n) for n in _ROUNDS if optimizers.takes_round(builder)]
    except LookupError as error:
        raise NotCompiled(f"the optimiser cannot be built for round {_ROUNDS[-1]:,}") from error
    if any(other != form for other, _ in later):
        raise NotCompiled("more than the optimiser's learning rate changes with the round")
    if later:
        ask = functools.partial(_rates, builder, replica, form)
        shape = jax.ShapeDtypeStruct((len(rates),), np.float32)
        rates = jax.pure_callback(ask, shape, round_number, vmap_method="sequential")
    chosen = [
        (i, name) for i, (_, names) in enumerate(groups) for name in names if name not in skipped
    ]

    def direction(group: int, gradient: Array, weight: Array, step: Array, held: Running) -> Tree:
        s = SimpleNamespace(**groups[group][0])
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
        for group, name in chosen:
            found, held[name] = direction(
                group, gradient[name], weights[name], step, state[1][name]
            )
            change[name] = -rates[group] * found
        return change, (step, held)

    return optax.GradientTransformation(init, update)


def _read(builder: Optimizer, replica: Replica, round_number: int) -> tuple[Any, Any]:
    """The optimiser's form, and apart from that its learning rates."""
    recipe = optimizers.make(builder, replica, round_number)
    made, kind = recipe.optimizer, type(recipe.optimizer)
    if recipe.scheduler:
        raise NotCompiled("the optimiser has a scheduler")
    if kind not in _RULES or "step" in vars(made):
        raise NotCompiled(f"covey has no JAX form of the optimiser {kind.__name__}")
    if private.may_have_step_hooks(made):
        raise NotCompiled("the optimiser has a hook")
    if any(own.get("step", 1) for own in made.state.values()):
        raise NotCompiled("the optimiser comes with a state")
    names, groups = {id(p): name for name, p in replica.parameters.items()}, []
    known = {"lr", "weight_decay", "maximize", *_HOW, *_RULES[kind][1].split()}
    for group in made.param_groups:
        if unknown := [key for key, value in group.items() if key not in known and value]:
            raise NotCompiled(f"covey has no JAX form of the optimiser's setting {unknown[0]}")
        settings = {key: group[key] for key in sorted(group.keys() - _HOW - {"lr"})}
        groups.append((settings, [names[id(p)] for p in group["params"] if id(p) in names]))
    rates = [float(group["lr"]) for group in made.param_groups]
    return (kind, groups, recipe.clip_norm, recipe.clip_value), rates


def _rates(builder: Optimizer, replica: Replica, form: Any, round_number: Array) -> np.ndarray:
    """The builder is Python that takes a plain number, so the compiled round calls back to it."""
    found, rates = _read(builder, replica, int(round_number))
    if found != form:
        raise InputError(
            f"In round {round_number}, more than the optimiser's learning rate differs from round "
            '0. Pass engine="native" to from_torch.'
        )
    return np.asarray(rates, np.float32)
