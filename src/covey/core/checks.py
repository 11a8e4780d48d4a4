"""Checks of arguments, which return the value in its plain form or name the limit, and imports on
first use."""

import importlib
import math
import operator
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from covey.core.errors import InputError, InputTypeError, MissingExtraError, NoNumberError

T = TypeVar("T")


def check_integer(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    """`value` as an int, if it lies in `[least, most]`."""
    if not hasattr(value, "__index__") or isinstance(value, bool):
        raise InputTypeError(f"{name} must be an integer, not {value!r}. Give a whole number.")
    if not least <= value <= most:
        limit = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {limit}, not {value}.")
    return operator.index(value)


def check_number(name: str, value: Any, interval: str = "(0, inf)") -> float:
    """`value` as a float, if it lies in an interval written like `[0, 1)`."""
    if isinstance(value, bool) or not hasattr(value, "__float__") or np.ndim(value):
        raise NoNumberError(f"{name} must be a number in {interval}, not {value!r}.")
    low, high = map(float, interval[1:-1].split(","))
    closed = [end for end, mark in ((low, interval[0]), (high, interval[-1])) if mark in "[]"]
    if not (low < float(value) < high or value in closed):
        raise InputError(f"{name} must lie in {interval}, but is {value}.")
    return float(value)


def check_choice(name: str, value: T, choices: Collection[object]) -> T:
    """`value`, if it is one of `choices`."""
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_instance(name: str, value: object, kind: Callable[..., T], wanted: str) -> T:
    """`value`, if it is a `kind`. `wanted` describes one to the user."""
    if not isinstance(value, cast(type, kind)):  # `type[T]` would rule out abstract classes
        raise InputTypeError(f"{name} must be {wanted}, not {value!r}.")
    return cast(T, value)


def require(module: str, *, extra: str) -> ModuleType:
    """Imports an optional package, or names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs {package}, which is not installed: pip install 'covey[{extra}]'."
        ) from error


def lazy_names(
    package: str, public: Collection[str], names_by_module: Mapping[str, Collection[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package that imports its `public` names on first use.
    A module may be relative to the package. A name that no module has is a module itself."""
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def load(name: str) -> Any:
        if name in modules:
            return getattr(importlib.import_module(modules[name], package), name)
        if name in public:
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load, lambda: list(public)
