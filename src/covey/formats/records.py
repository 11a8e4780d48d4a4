"""Metrics as plain Python values, and as strict JSON."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from covey.core.representation.containers import split
from covey.core.representation.tensors import kind_of

Record = dict[str, Any]

_LARGEST_ARRAY = 10_000
_NOT_FINITE = {None: math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def plain(value: Any) -> Any:
    """Dicts, lists, numbers and text: what reading the value back from a log would give."""
    if value is None or isinstance(value, float):
        return math.nan if value is None or math.isnan(value) else float(value)
    if type(value) in (bool, int, str):
        return value
    if parts := split(value):
        children = list(map(plain, parts[1]))
        keys = parts[0].keys
        return children if keys is None else dict(zip(map(str, keys), children, strict=True))
    if not hasattr(value, "__array__"):
        return str(value)
    array = np.asarray(value)
    if array.size > _LARGEST_ARRAY:
        return f"{array.dtype}{list(array.shape)}"
    return plain((array.astype(float) if kind_of(array.dtype) == "f" else array).tolist())


def to_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they are written as null and as text."""
    return json.dumps(strict(value), allow_nan=False)


def from_json(text: str | bytes) -> Any:
    return lenient(json.loads(text))


def flat(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no dict, with a name such as `train/loss`."""
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def numbers(record: Mapping[str, Any]) -> dict[str, float]:
    """The part of `flat` that can be plotted."""
    return {name: value for name, value in flat(record) if isinstance(value, int | float)}


def strict(value: Any) -> Any:
    """`value` as JSON allows it: NaN becomes None, and an infinity text."""
    if isinstance(value, dict):
        return {key: strict(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value


def lenient(value: Any) -> Any:
    """The inverse of `strict`."""
    if isinstance(value, dict):
        return {key: lenient(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(lenient, value))
    return _NOT_FINITE.get(value, value)
