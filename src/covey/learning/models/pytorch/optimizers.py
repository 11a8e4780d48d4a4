"""Steps on a PyTorch module, with an optimiser of PyTorch's or of Optax's."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from torch.optim import lr_scheduler

from covey.core.checks import check_choice
from covey.core.errors import InputError, InputTypeError
from covey.learning.models.local_work import Correction, Session, optax_start, optax_step
from covey.learning.models.pytorch.objective import Scored
from covey.learning.models.pytorch.replicas import Replica, to_numpy, to_torch
from covey.learning.optimizers import Optimizer, by_round, for_round

_optax_step = jax.jit(optax_step, static_argnums=0)
_optax_start = jax.jit(optax_start, static_argnums=0)
_FUSABLE = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW

# Takes a step, given the batch's loss and a function that scores the batch again.
StepFunction = Callable[[torch.Tensor, Callable[[], Scored]], None]


class Parameters(list[torch.nn.Parameter]):
    """The trainable parameters, as an optimiser's builder gets them. The list also answers for the
    module, as in `parameters.named_parameters()` and `parameters.head.parameters()`."""

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica.parameters.values())
        self._module = replica.module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@dataclass(frozen=True)
class Recipe:
    """What a builder gives: these as a dict, the first two as a pair, or either alone."""

    optimizer: torch.optim.Optimizer
    scheduler: Any = None
    interval: str = "step"
    clip_norm: float | None = None
    clip_value: float | None = None


def stepper(
    optimizer: Optimizer, replica: Replica, session: Session, correction: Correction
) -> StepFunction:
    """A function that finds the module's gradients, corrects them, and takes a step."""
    if is_optax(optimizer):
        return _optax_stepper(optimizer, replica, session, correction)
    recipe, parameters = make(optimizer, replica, int(session.round)), replica.parameters
    require_no_state(correction)
    pull, toward, offset, _ = correction
    toward, offset = jax.tree.map(
        lambda array: to_torch(array).to(replica.device), (None if pull is None else toward, offset)
    )
    searches = _needs_closure(type(recipe.optimizer).step)
    fusable = _fusable_groups(recipe.optimizer)
    period, steps = len(session.data) if recipe.interval == "epoch" else 1, itertools.count(1)

    def differentiate(loss: torch.Tensor) -> torch.Tensor:
        loss.backward()
        with torch.no_grad():
            for name, parameter in parameters.items() if toward or offset else ():
                gradient = parameter.grad = gradient_of(parameter)
                if pull is not None:
                    gap = parameter - toward[name]
                    gradient.add_(gap, alpha=float(pull))
                    loss = loss + float(pull) / 2 * gap.square().sum() if searches else loss
                if offset is not None:
                    gradient.add_(offset[name])
                    loss = loss + (offset[name] * parameter).sum() if searches else loss
        if recipe.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters.values(), recipe.clip_norm)
        if recipe.clip_value is not None:
            torch.nn.utils.clip_grad_value_(parameters.values(), recipe.clip_value)
        return loss

    def step(loss: torch.Tensor, again: Callable[[], Scored]) -> None:
        if searches:
            first = [loss]

            def evaluate() -> torch.Tensor:
                replica.forget_gradients()
                return differentiate(first.pop() if first else again().loss)

            recipe.optimizer.step(evaluate)
        else:
            differentiate(loss)
            for group in fusable:  # those kernels need a dense gradient for all, in every step
                if group["fused"] is not False:
                    group["fused"] = all(map(_suits_fused_step, group["params"]))
            recipe.optimizer.step()
        if recipe.scheduler and next(steps) % period == 0:
            recipe.scheduler.step()

    return step


@functools.cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    """As that of LBFGS does."""
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _fusable_groups(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """The groups that PyTorch can step in one pass, if the user has left that choice to it."""
    if type(optimizer) not in _FUSABLE or optimizer.state:
        return []
    return [
        group
        for group in optimizer.param_groups
        if group["foreach"] is None
        and group["fused"] is None
        and not (group["differentiable"] or group.get("capturable"))
        and all(
            p.dtype == torch.float32 and p.is_cpu and p.is_contiguous() for p in group["params"]
        )
    ]


def _suits_fused_step(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None:
        return not parameter.requires_grad
    return not gradient.is_sparse and gradient.is_contiguous()


def require_no_state(correction: Correction) -> None:
    if correction.optimizer_state is not None:
        raise InputTypeError("An `optimizer_state` is Optax's. Pass an Optax optimiser.")


def takes_round(builder: Any) -> bool:
    parameters = inspect.signature(builder).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1


def is_optax(optimizer: Optimizer) -> bool:
    """A function is PyTorch's unless it makes an Optax optimiser of a round number."""
    try:
        return bool(for_round(optimizer, np.int32(0)))
    except Exception:
        return False


def describe(optimizer: Optimizer, replica: Replica) -> tuple[list[str], str]:
    """Only the settings that are in use count, since PyTorch adds new ones that are off."""

    def groups(round_number: int) -> list[tuple[str, list[tuple[str, Any]]]]:
        recipe = make(optimizer, replica, round_number)
        kind, own = type(recipe.optimizer).__name__, recipe.optimizer.param_groups
        found = [(kind, [(k, v) for k, v in g.items() if k != "params" and v]) for g in own]
        if scheduler := recipe.scheduler:
            numbers = [
                (k, v)
                for k, v in vars(scheduler).items()
                if k[0] != "_" and v and isinstance(v, int | float)
            ]
            found.append((type(scheduler).__name__, [*numbers, ("interval", recipe.interval)]))
        limits = [(k, v) for k, v in vars(recipe).items() if k.startswith("clip") and v is not None]
        return [*found, ("clipping", limits)] if limits else found

    def text(round_number: int) -> str:
        return "; ".join(
            f"{kind}({', '.join(f'{key}={value}' for key, value in settings)})"
            for kind, settings in groups(round_number)
        )

    found = [f"{kind}{sorted(own)}" for n in (0, 1, 10, 100, 1000) for kind, own in groups(n)]
    return found, by_round(text(0), text(10))


def make(optimizer: Any, replica: Replica, round_number: int) -> Recipe:
    refusal = (
        "A PyTorch model trains with Optax, or with a function that builds a PyTorch optimiser, "
        "such as `lambda parameters: torch.optim.SGD(parameters, lr=0.1)`. With a second "
        "parameter it also gets the round number."
    )
    try:
        further = (round_number,) if takes_round(optimizer) else ()
        made = optimizer(Parameters(replica), *further)
        made = (made.optimizer, made) if isinstance(made, lr_scheduler.LRScheduler) else made
        parts = made if isinstance(made, tuple) else (made,)
        recipe = Recipe(**made) if isinstance(made, dict) else Recipe(*parts)
    except TypeError as error:
        raise InputTypeError(f"{refusal} Calling this one failed: {error}") from error
    if not isinstance(recipe.optimizer, torch.optim.Optimizer):
        raise InputTypeError(refusal)
    held = {id(p) for group in recipe.optimizer.param_groups for p in group["params"]}
    if not held <= set(map(id, replica.module.parameters())):
        raise InputError(
            "The optimiser holds parameters of the original module, but each client trains a copy. "
            "Build it from the `parameters` that the function is given. For groups, use "
            "`parameters.named_parameters()`, or a layer as in `parameters.head.parameters()`."
        )
    check_choice("The scheduler's interval", recipe.interval, ("step", "epoch"))
    if isinstance(recipe.scheduler, lr_scheduler.ReduceLROnPlateau):
        raise InputError(
            "ReduceLROnPlateau needs a history that a client's optimiser does not keep. Set the "
            "rate from the round: `lambda parameters, round_number: ...`."
        )
    scheduled = "initial_lr" in recipe.optimizer.param_groups[0]
    if scheduled and not recipe.scheduler and not takes_round(optimizer):
        raise InputError(
            "The optimiser has a scheduler that nothing steps. Return the two as a pair."
        )
    return recipe


def _optax_stepper(
    optimizer: Optimizer, replica: Replica, session: Session, correction: Correction
) -> StepFunction:
    def weights() -> dict[str, np.ndarray]:
        return {name: to_numpy(parameter) for name, parameter in replica.parameters.items()}

    state = _optax_start(optimizer, session.round, session.seeds(np), weights())
    correction = jax.device_put(correction)

    def step(loss: torch.Tensor, _: object) -> None:
        nonlocal state
        loss.backward()
        gradient = {name: to_numpy(gradient_of(each)) for name, each in replica.parameters.items()}
        # JAX reads the weights in place, so all of it must finish before they change.
        new, state = jax.block_until_ready(
            _optax_step(optimizer, session.round, correction, gradient, state, weights())
        )
        for name in replica.parameters:
            replica.write(name, new[name])

    return step


def gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
