"""The options, with their defaults and limits. Each is a keyword here and a flag of the command."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from covey.core.checks import check_choice, check_integer, check_number
from covey.core.errors import InputError, InputTypeError, option

Returned = TypeVar("Returned")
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


class Group:
    """Options that belong together. They are checked, and made plain enough to store as JSON."""

    def __post_init__(self: Any) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if name in _CHOICES:
                check_choice(option(name), value, get_args(_CHOICES[name]))
            if field.type == list[str] | None:
                value = as_names(value) or None
            elif name in _INTERVALS:
                value = check_number(option(name), value, _INTERVALS[name])
            elif name in _MOST or name == "seed":
                least = 0 if name == "seed" else 1
                value = check_integer(option(name), value, least, _MOST.get(name, math.inf))
            elif name != "schema":
                value = str(value)
            setattr(self, name, value)


@dataclass
class Format(Group):
    """How a file is written."""

    columns: list[str] | None = None
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    separator: str | None = None
    quote: str | None = None
    sheet: str | None = None
    schema: Path | None = None  # in the library, also its content as a dict


@dataclass
class Columns(Group):
    """Which columns to use, and what they hold."""

    select: list[str] | None = None
    ignore: list[str] | None = None
    categorical: list[str] | None = None
    numeric: list[str] | None = None
    missing: list[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.missing, Mapping):
            from covey.data.readers.tables.missing import spelled_out  # `--help` loads no JAX

            self.missing = spelled_out(self.missing)
        super().__post_init__()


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


def as_names(given: object) -> list[str]:
    """One value or several, as a list of text."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(map(str, given if several else [given]))  # type: ignore[call-overload]


def keywords(group: type) -> list[inspect.Parameter]:
    return [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(group).parameters.values()]


def with_keywords(function: Callable[..., Returned]) -> Callable[..., Returned]:
    """Lets callers give, in place of each parameter that is a group, its options as keywords."""
    signature = inspect.signature(function)
    own = signature.parameters.values()
    groups = {p.name: p.annotation for p in own if p.annotation in Group.__subclasses__()}
    flat = [each for p in own for each in (keywords(groups[p.name]) if p.name in groups else [p])]
    public = vars(function)["__signature__"] = signature.replace(parameters=flat)

    @functools.wraps(function)
    def regroup(*args: Any, **options: Any) -> Returned:
        try:
            given = public.bind(*args, **options).arguments
        except TypeError as error:
            takes = ", ".join(name for name in public.parameters if name != "self")
            raise InputTypeError(f"{function.__name__}: {error}. It takes {takes}.") from None
        for name, group in groups.items():
            own = {f.name: given.pop(f.name) for f in fields(group) if f.name in given}
            given[name] = group(**own)
        return function(**given)

    return regroup
