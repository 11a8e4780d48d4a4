"""The flags, in groups. A command that takes a group gets all its fields as flags."""

import csv
import enum
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from covey.core.errors import InputError


def flag(help: str, metavar: str | None = None, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel, **more)


def _split(given: Sequence[str] | None) -> list[str]:
    """Lists are written with commas, as a row of CSV is, or by repeating the flag."""
    rows = csv.reader((" ".join(row.splitlines()) for row in given or ()), skipinitialspace=True)
    return [name.strip() for row in rows for name in row]


def _between(low: float, high: float = math.inf) -> Callable[[float | None], float | None]:
    def check(value: float | None) -> float | None:
        if value is not None and not low < value < high:
            below = f" and below {high}" if high < math.inf else ""
            raise typer.BadParameter(f"{value} is not a number above {low}{below}.")
        return value

    return check


def _at_most(limit: int) -> Callable[[int | None], int | None]:
    def check(value: int | None) -> int | None:
        if value is not None and value > limit:
            raise typer.BadParameter(f"The limit is {limit:,}.")
        return value

    return check


def names(help: str, panel: str | None = None, metavar: str = "A,B,...") -> Any:
    return flag(help, metavar, panel, callback=_split)


class Decimal(enum.StrEnum):
    POINT = "."
    COMMA = ","


class Task(enum.StrEnum):
    CLASSES = enum.auto()
    NUMBERS = enum.auto()


class Model(enum.StrEnum):
    LINEAR = enum.auto()
    MLP = enum.auto()


class Algorithm(enum.StrEnum):
    FEDAVG = enum.auto()
    FEDADAM = enum.auto()
    FEDYOGI = enum.auto()
    FEDADAGRAD = enum.auto()
    FEDSGD = enum.auto()
    FEDPROX = enum.auto()
    MIME_LITE = "mime-lite"
    SCAFFOLD = enum.auto()


class Aggregator(enum.StrEnum):
    MEAN = enum.auto()
    CLIPPED = enum.auto()
    MEDIAN = enum.auto()
    TRIMMED_MEAN = "trimmed-mean"
    KRUM = enum.auto()


READING, CHOOSING, TRAINING, PRIVACY = "Reading the table", "Columns", "Training", "Privacy"

Json = Annotated[
    bool, typer.Option("--json", metavar="", help="Print the result as JSON, and nothing else.")
]
Client = Annotated[
    str | None, flag("The column of client ids. Without it, each file is a client.", "COLUMN")
]


@dataclass(frozen=True)
class Format:
    """How a file is written."""

    columns: Annotated[
        list[str] | None, names("The names of all columns, for files without a header.", READING)
    ] = None
    encoding: Annotated[str, flag("The encoding of text files.", "NAME", READING)] = "utf-8"
    decimal: Annotated[
        Decimal | None, flag("The decimal mark, where the numbers do not show it.", panel=READING)
    ] = None


@dataclass(frozen=True)
class Columns:
    """Which columns to use, and what they hold."""

    select: Annotated[list[str] | None, names("Use only these columns.", CHOOSING)] = None
    ignore: Annotated[list[str] | None, names("Leave these columns out.", CHOOSING)] = None
    categorical: Annotated[
        list[str] | None, names("Columns of categories, even if written as numbers.", CHOOSING)
    ] = None
    numeric: Annotated[list[str] | None, names("Columns that must hold numbers.", CHOOSING)] = None
    missing: Annotated[
        list[str] | None, names("More ways to write a missing value, such as -999.", CHOOSING)
    ] = None


@dataclass(frozen=True)
class Budget:
    epsilon: Annotated[
        float | None,
        flag("Protect each client with this budget.", "NUMBER", PRIVACY, callback=_between(0)),
    ] = None
    delta: Annotated[
        float | None,
        flag(
            "Goes with --epsilon: far below 1/clients.", "NUMBER", PRIVACY, callback=_between(0, 1)
        ),
    ] = None

    def __post_init__(self) -> None:
        if (self.epsilon is None) != (self.delta is None):
            raise InputError("Give both --epsilon and --delta, such as --epsilon 3 --delta 1e-6.")


@dataclass(frozen=True)
class Target:
    """How to take the label."""

    task: Annotated[
        Task | None, flag("What the label holds. Without it, the label's values decide.")
    ] = None
    one_vs_rest: Annotated[
        str | None, flag("Make two classes: this value of the label, and all others.", "VALUE")
    ] = None

    def __post_init__(self) -> None:
        if self.one_vs_rest is not None and self.task is Task.NUMBERS:
            raise InputError("--one-vs-rest makes two classes. Leave out --task numbers.")


def _count(help: str, default: str | bool = True, limit: int = 10**9) -> Any:
    return flag(help, "N", TRAINING, min=1, show_default=default, callback=_at_most(limit))


@dataclass(frozen=True)
class Recipe:
    """What to learn, and how. What is None is chosen from the table."""

    label: Annotated[str, flag("The column to predict.", "COLUMN")]
    model: Annotated[Model, flag("Linear or logistic regression, or a neural net.")] = Model.LINEAR
    rounds: Annotated[int, _count("Rounds in all. Raise it to go on with a finished run.")] = 100
    clients_per_round: Annotated[int | None, _count("Clients in a round.", "all, up to 100")] = None
    epochs: Annotated[int | None, _count("A client's passes over its rows.", "by size", 1000)] = (
        None
    )
    batch_size: Annotated[int | None, _count("Rows in a client's step.", "by size")] = None
    learning_rate: Annotated[
        float | None,
        flag(
            "The first round's rate.",
            "NUMBER",
            TRAINING,
            callback=_between(0, 1000),
            show_default="0.1 for classes, up to 0.05 for numbers",
        ),
    ] = None
    algorithm: Annotated[Algorithm, flag(f"One of: {', '.join(Algorithm)}.", "NAME", TRAINING)] = (
        Algorithm.FEDAVG
    )
    aggregator: Annotated[
        Aggregator, flag(f"Combines the updates: {', '.join(Aggregator)}.", "NAME", TRAINING)
    ] = Aggregator.MEAN
    test_fraction: Annotated[
        float, flag("The share of rows to hold out.", "NUMBER", TRAINING, callback=_between(0, 1))
    ] = 0.2
    seed: Annotated[
        int,
        flag("Decides the split, the start and the order.", "N", TRAINING, min=0),
    ] = 0


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter that is a dataclass by its fields, which Typer makes flags of."""
    parameters = inspect.signature(command).parameters.values()
    groups = {p.name: p.annotation for p in parameters if isinstance(p.annotation, type)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def regroup(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field: flags.pop(field) for field in fields[name]})
        command(**flags)

    spread = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for p in parameters
        for each in (fields[p.name].values() if p.name in groups else [p])
    ]
    regroup.__annotations__ = {p.name: p.annotation for p in spread}
    vars(regroup)["__signature__"] = inspect.Signature(spread)
    return regroup
