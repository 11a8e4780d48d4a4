"""Flattens nested values to their leaves, and rebuilds them, guided by a struct type.

Inside covey a struct is a plain tuple in the order of its type (`flatten`, `unflatten`). The type
remembers the user's container, which is rebuilt only for the user's code (`leaves_of`, `build`).
"""

import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from covey.core.errors import FederatedTypeError
from covey.core.representation.containers import split
from covey.core.types import StructType, TensorType, Type

_ANY_LEAF = TensorType(bool)


def children(value: Any, type_: StructType) -> list[Any]:
    """A container's children in the order of `type_`: by key where both have keys."""
    parts = split(value)
    if parts is None:
        raise FederatedTypeError(
            f"Expected {type_} but got {reprlib.repr(value)}. Pass a tuple or a dict."
        )
    container, found = parts
    if container.keys is None or container.keys == type_.names:
        if len(found) != len(type_):
            raise FederatedTypeError(
                f"Expected the {len(type_)} elements of {type_} but got {len(found)}."
            )
        return found
    by_name = dict(zip(container.names(len(found)), found, strict=True))
    if by_name.keys() != set(type_.names):
        cure = "Use the type's names as keys."
        if None in type_.names:
            cure = "Pass a tuple, or give the declared type (a model's input_spec) these names."
        raise FederatedTypeError(f"Expected {type_} but got the keys {list(by_name)}. {cure}")
    return [by_name[name] for name in type_.names]


def leaves_of(value: Any, type_: Type) -> list[Any]:
    """The leaves of a user's value, one for each of `type_.leaves`."""
    if not isinstance(type_, StructType):
        return [value]
    pairs = zip(children(value, type_), type_, strict=True)
    return [leaf for child, member in pairs for leaf in leaves_of(child, member)]


def build(leaves: Iterable[Any], type_: Type) -> Any:
    """The inverse of `leaves_of`: puts leaves into the user's containers."""
    rest = iter(leaves)
    if isinstance(type_, StructType):
        return type_.container.build([build(rest, member) for member in type_.members])
    return next(rest)


def outline(value: Any) -> Type:
    """A type with the containers of `value`, for `leaves_of` and `build`. Leaves are dummies."""
    parts = split(value)
    return StructType.of(parts[0], map(outline, parts[1])) if parts else _ANY_LEAF


def flatten(value: Any, type_: Type | None = None) -> list[Any]:
    """The leaves of nested tuples. A struct with a placement is one leaf, which takes `type_`
    to see."""
    if type_ is None and type(value) is tuple:
        return [leaf for child in value for leaf in flatten(child)]
    if isinstance(type_, StructType):
        return [leaf for pair in zip(value, type_, strict=True) for leaf in flatten(*pair)]
    return [value]


def unflatten(leaves: Iterable[Any], type_: Type) -> Any:
    """The inverse of `flatten`."""
    rest: Iterator[Any] = iter(leaves)
    if isinstance(type_, StructType):
        return tuple([unflatten(rest, member) for member in type_.members])
    return next(rest)


def apply(function: Callable[[Any], Any], value: Any) -> Any:
    """Nested tuples like `value`, with `function` applied to each leaf."""
    if type(value) is not tuple:
        return function(value)
    return tuple([apply(function, x) if type(x) is tuple else function(x) for x in value])


def paths(type_: Type, prefix: str = "") -> list[str]:
    """A readable name for each leaf, such as `x` or `layers.0`."""
    if not isinstance(type_, StructType):
        return [prefix]
    names = [str(index) if name is None else name for index, name in enumerate(type_.names)]
    named = zip(names, type_, strict=True)
    return [p for name, m in named for p in paths(m, f"{prefix}.{name}" if prefix else name)]
