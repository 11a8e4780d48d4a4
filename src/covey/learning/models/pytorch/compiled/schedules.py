"""Reads a client's optimiser: its fixed settings, and the rates that change by round or by step."""

import itertools
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from covey.learning.models.pytorch import optimizers, private
from covey.learning.models.pytorch.compiled.graph import NotCompiled
from covey.learning.models.pytorch.replicas import Replica
from covey.learning.optimizers import Optimizer

MOST_STEPS = 2048  # of a scheduler in one round. PyTorch takes a client that needs more.

_HOW = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "name"}
_SCHEDULERS_OWN = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


class Form(NamedTuple):
    """What compiled code holds as constants. `groups` have settings, and names of weights."""

    kind: type
    groups: list[tuple[dict[str, Any], list[str]]]
    clip_norm: float | None
    clip_value: float | None
    interval: str | None  # None without a scheduler
    cycles_momentum: bool


class Schedule:
    """A table has a row for each step of the scheduler, with each group's rate and momentum.

    It is NaN where compiled code would not follow PyTorch: the builder or the scheduler fails, or
    changes more than those two.
    """

    def __init__(self, builder: Optimizer, replica: Replica) -> None:
        self._builder, self._replica = builder, replica
        recipe = optimizers.make(builder, replica, 0)
        self.form, self.first = self._form(recipe), _row(recipe)
        self.rates = [rate for rate, _ in self.first]
        self.follows_round = optimizers.takes_round(builder)
        self.is_constant = not self.follows_round and self.form.interval is None
        self._lock = threading.Lock()
        self._round, self._rows = -1, list[Any]()
        self._coming: Iterator[Any] = iter(())

    def untraced_code(self) -> list[Any]:
        """What a resumed run compares."""
        return [self._builder]

    def form_in(self, round_number: int) -> Form:
        return self._form(optimizers.make(self._builder, self._replica, round_number))

    def table(self, round_number: Any, steps: Any = MOST_STEPS) -> np.ndarray:
        """The first `steps` rows are filled in. Without a scheduler there is only one."""
        length = 1 if self.form.interval is None else MOST_STEPS
        table = np.full((length, *np.shape(self.first)), np.nan, np.float32)
        with self._lock, warnings.catch_warnings(action="ignore"):  # of steps without gradients
            if self._round != int(round_number):
                self._round, self._rows = int(round_number), []
                self._coming = self._stepped(self._round)
            missing = min(int(steps), length) - len(self._rows)
            self._rows += itertools.islice(self._coming, max(missing, 0))
            if self._rows:
                table[: len(self._rows)] = self._rows
        return table

    def _stepped(self, round_number: int) -> Iterator[Any]:
        try:
            recipe = optimizers.make(self._builder, self._replica, round_number)
            while self._form(recipe) == self.form:
                yield _row(recipe)
                recipe.scheduler.step()
        except Exception:  # the native engine meets it too, if a client gets that far
            return

    def _form(self, recipe: optimizers.Recipe) -> Form:
        made = recipe.optimizer
        if private.may_have_step_hooks(made):
            raise NotCompiled("the optimiser has a hook")
        if "step" in vars(made) and not (recipe.scheduler and private.only_counts(made.step)):
            raise NotCompiled("the optimiser's step has been replaced")
        if any(state.get("step", 1) for state in made.state.values()):
            raise NotCompiled("the optimiser comes with a state")
        cycles = recipe.scheduler is not None and "max_momentum" in made.param_groups[0]
        names = {id(parameter): name for name, parameter in self._replica.parameters.items()}
        groups = []
        for group in made.param_groups:
            keys = sorted(group.keys() - _HOW - _SCHEDULERS_OWN - {"lr"})
            settings = {key: group[key] for key in keys}
            if cycles:
                settings = with_momentum(settings, None)
            if "initial_accumulator_value" in settings and group["params"]:
                # Adagrad fills its sums as it is made, perhaps without asking the group.
                start = made.state[group["params"][0]]["sum"]
                settings["initial_accumulator_value"] = start.flatten()[0].item()
            groups.append((settings, [names[id(p)] for p in group["params"] if id(p) in names]))
        interval = recipe.interval if recipe.scheduler else None
        return Form(type(made), groups, recipe.clip_norm, recipe.clip_value, interval, cycles)


def with_momentum(settings: dict[str, Any], momentum: Any) -> dict[str, Any]:
    if "betas" in settings:
        return settings | {"betas": (momentum, settings["betas"][1])}
    return settings | {"momentum": momentum}


def _row(recipe: optimizers.Recipe) -> list[tuple[float, float]]:
    return [
        (float(group["lr"]), float(group.get("betas", [group.get("momentum", 0)])[0]))
        for group in recipe.optimizer.param_groups
    ]
