"""Dataclasses as plain values and back, for results that hold NaN, arrays and exact counts.

msgspec cannot do this: it has no NaN in JSON, it turns a count into a float where NaN is allowed,
and it crashes on a dataclass that is also a dict.
"""

import contextlib
import dataclasses
import functools
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from covey.formats import records

_type_hints = functools.cache(typing.get_type_hints)


def is_stored(field: dataclasses.Field, value: Any) -> bool:
    if field.name.startswith("_"):
        return False
    return value is not None or field.metadata.get("keep_none", False)


def to_dict(instance: Any, known: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The fields of a dataclass that are stored. `known` has some in their plain form already."""
    content, known = {}, known or {}
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name, None)
        if is_stored(field, value):
            content[field.name] = known[field.name] if field.name in known else to_plain(value)
    return content


def to_plain(value: Any) -> Any:
    """Dicts with text for keys, lists, numbers, text and None."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_plain(child) for key, child in value.items()}
    if dataclasses.is_dataclass(value):
        return to_dict(value)
    if isinstance(value, list | tuple):
        return list(map(to_plain, value))
    if hasattr(value, "__array__"):
        return to_plain(np.asarray(value).tolist())
    return float(value) if isinstance(value, float) else msgspec.to_builtins(value)


def from_plain(value: Any, kind: Any) -> Any:
    """The inverse of `to_plain`, also after `records.strict`, for a value of the type `kind`."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind in (Any, object):
        return records.lenient(value)
    if kind is float:
        return _number(value)
    if origin is np.ndarray:
        return np.array(records.lenient(_expected(value, list)))
    if origin in (typing.Union, types.UnionType):
        return _one_of(value, arguments)
    if dataclasses.is_dataclass(origin):
        return _instance(_expected(value, Mapping), origin)
    if origin in (dict, Mapping):
        key_kind, child_kind = arguments or (str, Any)
        return {
            _key(key, key_kind): from_plain(child, child_kind)
            for key, child in _expected(value, Mapping).items()
        }
    if origin is tuple and arguments and arguments[-1] is not ...:
        pairs = zip(_expected(value, list), arguments, strict=True)
        return tuple(from_plain(child, child_kind) for child, child_kind in pairs)
    if origin in (list, tuple, Sequence):
        child_kind = arguments[0] if arguments else Any
        children = [from_plain(child, child_kind) for child in _expected(value, list)]
        return tuple(children) if origin is tuple else children
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _expected(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"expected a {kind.__name__.lower()}, got {value!r:.40}")
    return value


def _number(value: Any) -> float:
    number = records.lenient(value)
    if type(number) not in (int, float):
        raise ValueError(f"expected a number, got {value!r:.40}")
    return number


def _key(key: str, kind: Any) -> Any:
    return key if kind in (str, Any) else msgspec.convert(key, kind, strict=False)


def _one_of(value: Any, kinds: Sequence[Any]) -> Any:
    for kind in kinds[:-1]:
        with contextlib.suppress(ValueError):
            return from_plain(value, kind)
    return from_plain(value, kinds[-1])


def _instance(stored: Mapping[str, Any], kind: Any) -> Any:
    arguments: dict[str, Any] = {}
    hints = _type_hints(kind)
    for field in dataclasses.fields(kind):
        name, value = field.name, stored.get(field.name)
        if not field.init or name.startswith("_"):
            continue
        optional = type(None) in typing.get_args(hints[name])
        if value is None and optional and (name not in stored or is_stored(field, None)):
            arguments[name] = None
        elif name in stored:
            try:
                arguments[name] = from_plain(value, hints[name])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"it lacks {name!r}")
    return kind(**arguments)
