"""Compares the settings of a stored run with those of the call that would continue it.

A setting that is absent is the same as one that is null. So a release can add a setting and still
resume older runs: it is null wherever the behaviour is the old one, and any other value is a change
that the user made. What is only to be shown goes under `process/readable`, which is never compared.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from covey.core.errors import InputTypeError

# Some of a process's settings are measured from its optimisers, and vary a little by machine.
_MEASURED, _TOLERANCE = "process", 1e-4
_READABLE = "readable"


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


def readable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to show to a person: the process's own words replace what was measured."""
    process, words = _split(settings.get(_MEASURED))
    return {**settings, _MEASURED: process | words}


class Difference(NamedTuple):
    """A setting by its `path` of keys, with its two values in words."""

    path: tuple[str, ...]
    was: str
    now: str

    def __str__(self) -> str:
        return f"{'/'.join(self.path)} was {self.was} and is now {self.now}"


def differences(stored: Any, given: Any, path: tuple[str, ...] = ()) -> Iterator[Difference]:
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        if not _same(stored, given, _TOLERANCE if path[:1] == (_MEASURED,) else 0.0):
            yield Difference(path, _shown(stored), _shown(given))
        return
    was = now = dict[str, str]()
    if path == (_MEASURED,):
        (stored, was), (given, now) = _split(stored), _split(given)
    for key in {**stored, **given}:
        found = list(differences(stored.get(key), given.get(key), (*path, key)))
        if found and key in was and key in now and was[key] != now[key]:
            found = [Difference((_MEASURED, key), was[key], now[key])]
        yield from found


def _split(process: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """A process's settings to compare, and the texts that say some of them in words."""
    compared = dict(process or {})
    words = compared.pop(_READABLE) if isinstance(compared.get(_READABLE), dict) else {}
    return compared, {key: text for key, text in words.items() if text is not None}


def _same(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_same(one.get(key), other.get(key), tolerance) for key in one | other)
    if isinstance(one, list) and isinstance(other, list):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(_same(a, b, tolerance) for a, b in pairs)
    if isinstance(one, float) and isinstance(other, float):
        both_nan = math.isnan(one) and math.isnan(other)
        return both_nan or math.isclose(one, other, rel_tol=tolerance)
    return one == other


def _shown(value: Any) -> str:
    text = "not set" if value is None else repr(value)
    return text if len(text) <= 200 else text[:200] + "..."
