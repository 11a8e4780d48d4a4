"""The options that all analyses share. Each is a keyword here, and a flag of the command."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from covey.core.checks import check_instance, check_integer
from covey.core.errors import InputTypeError, option

Returned = TypeVar("Returned")


class Options:
    """The base of dataclasses of options that belong together. They are made plain enough to store
    as JSON."""

    def __post_init__(self: Any) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                setattr(self, field.name, self.checked(field.name, field.type, value))

    def checked(self, name: str, kind: Any, value: Any) -> Any:
        if kind == list[str] | None:
            return as_names(value) or None
        return value if name == "schema" else str(value)


@dataclass
class FileOptions(Options):
    """How a file is written."""

    columns: list[str] | None = None
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    separator: str | None = None
    quote: str | None = None
    sheet: str | None = None
    schema: Path | None = None  # in the library, also its content as a dict

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {
            name: value for name, value in vars(self).items() if value != getattr(FileOptions, name)
        }


@dataclass
class Columns(Options):
    """Which columns to use, and what they hold."""

    select: list[str] | None = None
    ignore: list[str] | None = None
    categorical: list[str] | None = None
    numeric: list[str] | None = None
    missing: list[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.missing, Mapping):
            from covey.data.readers.tables.missing import spelled_out  # `--help` loads no reader

            self.missing = spelled_out(self.missing)
        super().__post_init__()


@dataclass
class People(Options):
    """Which rows to use, and the column that says whose they are."""

    where: list[str] | None = None
    person: str | None = None


@dataclass
class Rules(Options):
    """The policy of a study, for a simulation that is to answer as its sites would."""

    min_rows: int | None = None
    by_site: bool = False

    def checked(self, name: str, kind: Any, value: Any) -> Any:
        if name == "min_rows":
            return check_integer(option(name), value, 1)
        return check_instance(option(name), value, bool, "True or False")


def as_names(given: object) -> list[str]:
    """One value or several, as a list of text."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(map(str, given))
    return [str(given)]


def keywords(options: type) -> list[inspect.Parameter]:
    parameters = inspect.signature(options).parameters.values()
    return [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]


def bound(name: str, signature: inspect.Signature, *args: Any, **given: Any) -> dict[str, Any]:
    """The arguments of a call by name, or an error that lists what the function takes."""
    try:
        return dict(signature.bind(*args, **given).arguments)
    except TypeError as error:
        takes = ", ".join(parameter for parameter in signature.parameters if parameter != "self")
        raise InputTypeError(f"{name}: {error}. It takes {takes}.") from None


def taken(options: type[Returned], arguments: Mapping[str, Any]) -> Returned:
    """The dataclass `options`, from those of the arguments that are its fields."""
    names = inspect.signature(options).parameters
    return options(**{name: arguments[name] for name in names if name in arguments})


def with_keywords(function: Callable[..., Returned]) -> Callable[..., Returned]:
    """Lets callers give, in place of each parameter that is `Options`, its fields as keywords."""
    signature = inspect.signature(function)
    groups, flat = {}, []
    for name, parameter in signature.parameters.items():
        kind = parameter.annotation
        if isinstance(kind, type) and issubclass(kind, Options):
            groups[name] = kind
            flat += keywords(kind)
        else:
            flat.append(parameter)
    public = vars(function)["__signature__"] = signature.replace(parameters=flat)
    plain = signature.parameters.keys() - groups.keys()

    @functools.wraps(function)
    def regroup(*args: Any, **given: Any) -> Returned:
        arguments = bound(function.__name__, public, *args, **given)
        grouped = {name: taken(options, arguments) for name, options in groups.items()}
        return function(**{name: arguments[name] for name in plain & arguments.keys()}, **grouped)

    return regroup
