"""The options, with their defaults and limits. Each is a keyword here and a flag of the command."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

from covey.core.checks import check_choice, check_integer, check_number
from covey.core.errors import InputError, option
from covey.frame import Options

Task = Literal["classes", "numbers"]
Unit = Literal["clients", "rows"]
Kind = Literal["linear", "mlp", "trees"]
Algorithm = Literal[
    "fedavg", "fedadam", "fedyogi", "fedadagrad", "fedsgd", "fedprox", "mime-lite", "scaffold"
]
Aggregator = Literal["mean", "clipped", "median", "trimmed-mean", "krum"]

_CHOICES = {"task": Task, "model": Kind, "algorithm": Algorithm, "aggregator": Aggregator}
_CHOICES["protect"] = Unit
_MOST = {"rounds": 10**9, "clients_per_round": 10**9, "batch_size": 10**9, "epochs": 1000}
_MOST["depth"] = 10
_INTERVALS = {
    "epsilon": "(0, inf)",
    "delta": "(0, 1)",
    "learning_rate": "(0, 1000)",
    "test_fraction": "[0, 1)",
    "threshold": "(0, 1)",
}


class Group(Options):
    """Options of a table's model."""

    def checked(self, name: str, kind: Any, value: Any) -> Any:
        if name in _CHOICES:
            return check_choice(option(name), value, get_args(_CHOICES[name]))
        if name in _INTERVALS:
            return check_number(option(name), value, _INTERVALS[name])
        if name in _MOST or name == "seed":
            least = 0 if name == "seed" else 1
            return check_integer(option(name), value, least, _MOST.get(name, math.inf))
        return super().checked(name, kind, value)


@dataclass
class Budget(Group):
    """The budget of differential privacy, if there is one."""

    epsilon: float | None = None
    delta: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.epsilon is None) != (self.delta is None):
            raise InputError(f"Give both, such as {option('epsilon', 3)} {option('delta', 1e-6)}.")


@dataclass
class Protection(Group):
    """The budget of private training, if there is one, and whom it protects."""

    epsilon: float | None = None
    delta: float | None = None
    protect: Unit = "clients"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.protect == "rows":
            if self.epsilon is None:
                raise InputError(f"{option('protect', 'rows')} needs an {option('epsilon')}.")
            self.delta = self.delta or 1e-6
        Budget(self.epsilon, self.delta)


@dataclass
class Target(Group):
    """Whether the label holds classes or numbers."""

    task: Task | None = None
    one_vs_rest: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.one_vs_rest is not None and self.task == "numbers":
            raise InputError(
                f"{option('one_vs_rest')} makes two classes. Leave out {option('task', 'numbers')}."
            )


@dataclass
class Recipe(Group):
    """What to learn, and how. What is None is chosen from the table."""

    label: str
    model: Kind = "linear"
    rounds: int = 100
    clients_per_round: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    algorithm: Algorithm = "fedavg"
    aggregator: Aggregator = "mean"
    test_fraction: float = 0.2
    seed: int = 0
    depth: int | None = None


@dataclass
class Decision(Group):
    """Which of two classes sensitivity is about, and from what chance on a row is called that."""

    positive: str | None = None
    threshold: float = 0.5
