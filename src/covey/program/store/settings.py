"""Compares the settings of a stored run with those of the call that would continue it."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from covey.core.errors import InputTypeError

# Some of a process's settings are measured from its optimisers, and vary a little by machine.
_MEASURED, _TOLERANCE = "process", 1e-4
_ABSENT = object()


def as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as they will be read back."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        raise InputTypeError(
            f"Settings are stored as JSON, which cannot hold {value!r}. Convert it."
        )

    return json.loads(json.dumps(settings, default=convert))


def differences(stored: Any, given: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """A sentence for each setting that differs."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in {**stored, **given}:
            yield from differences(stored.get(key, _ABSENT), given.get(key, _ABSENT), (*path, key))
    elif not _same(stored, given, _TOLERANCE if path[:1] == (_MEASURED,) else 0.0):
        yield f"{'/'.join(path)} was {_shown(stored)} and is now {_shown(given)}"


def _same(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[k], other[k], tolerance) for k in one)
    if isinstance(one, list) and isinstance(other, list):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(_same(a, b, tolerance) for a, b in pairs)
    if isinstance(one, float) and isinstance(other, float):
        both_nan = math.isnan(one) and math.isnan(other)
        return both_nan or math.isclose(one, other, rel_tol=tolerance)
    return one == other


def _shown(value: Any) -> str:
    text = "not set" if value is _ABSENT or value is None else repr(value)
    return text if len(text) <= 200 else text[:200] + "..."
