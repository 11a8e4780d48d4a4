"""Steps on a PyTorch module, with an optimiser of PyTorch's or of Optax's."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from covey.core.errors import InputTypeError
from covey.learning.models.local_work import Correction, Session, optax_step
from covey.learning.models.pytorch.replicas import Replica, to_numpy, to_torch
from covey.learning.optimizers import Optimizer, by_round, for_round
from covey.learning.trees import Array, Tree, Weights

_optax_step = jax.jit(optax_step, static_argnums=0)


def stepper(
    optimizer: Optimizer, replica: Replica, session: Session, correction: Correction
) -> Callable[[], None]:
    """A function that corrects the module's gradients, and takes a step with them."""
    if is_optax(optimizer):
        return _optax_stepper(optimizer, replica, session, correction)
    made = _make(optimizer, replica, int(session.round))
    pull, toward, offset, held = correction
    if held is not None:
        raise InputTypeError("An `optimizer_state` is Optax's. Pass an Optax optimiser.")
    if pull is None and offset is None:
        return made.step
    toward, offset = jax.tree.map(to_torch, (toward, offset))

    @torch.no_grad()
    def step() -> None:
        for name, parameter in replica.parameters.items():
            gradient = parameter.grad = _gradient(parameter)
            if pull is not None:
                gradient.add_(parameter - toward[name], alpha=float(pull))
            if offset is not None:
                gradient.add_(offset[name])
        made.step()

    return step


def is_optax(optimizer: Optimizer) -> bool:
    """A function is PyTorch's unless it makes an Optax optimiser of a round number."""
    try:
        return bool(for_round(optimizer, np.int32(0)))
    except Exception:
        return False


def describe(optimizer: Optimizer, replica: Replica) -> tuple[list[str], str]:
    """Only the settings that are in use count, since PyTorch adds new ones that are off."""

    def groups(round_number: int) -> list[tuple[str, list[tuple[str, Any]]]]:
        made = _make(optimizer, replica, round_number)
        used = ([(k, v) for k, v in g.items() if k != "params" and v] for g in made.param_groups)
        return [(type(made).__name__, settings) for settings in used]

    def text(round_number: int) -> str:
        return "; ".join(
            f"{kind}({', '.join(f'{key}={value}' for key, value in settings)})"
            for kind, settings in groups(round_number)
        )

    found = [f"{kind}{sorted(own)}" for n in (0, 1, 10, 100, 1000) for kind, own in groups(n)]
    return found, by_round(text(0), text(10))


def _make(optimizer: Any, replica: Replica, round_number: int) -> torch.optim.Optimizer:
    refusal = InputTypeError(
        "A PyTorch model trains with Optax, or with a function that builds a PyTorch optimiser, "
        "such as `lambda parameters: torch.optim.SGD(parameters, lr=0.1)`. With a second "
        "parameter it also gets the round number."
    )
    try:
        parameters = inspect.signature(optimizer).parameters.values()
        wanted = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        made = optimizer(list(replica.parameters.values()), *[round_number][: wanted - 1])
    except TypeError as error:
        raise refusal from error
    if not isinstance(made, torch.optim.Optimizer):
        raise refusal
    return made


def _optax_stepper(
    optimizer: Optimizer, replica: Replica, session: Session, correction: Correction
) -> Callable[[], None]:
    weights = {name: to_numpy(parameter) for name, parameter in replica.parameters.items()}
    state, correction = _optax_init(optimizer, session.round, weights), jax.device_put(correction)

    def step() -> None:
        nonlocal state
        gradient = {name: to_numpy(_gradient(each)) for name, each in replica.parameters.items()}
        # JAX reads the weights in place, so all of it must finish before they change.
        new, state = jax.block_until_ready(
            _optax_step(optimizer, session.round, correction, gradient, state, weights)
        )
        for name, array in weights.items():
            array[...] = new[name]

    return step


@jax.jit(static_argnums=0)
def _optax_init(optimizer: Optimizer, round_number: Array, weights: Weights) -> Tree:
    return for_round(optimizer, round_number).init(weights)


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
