"""Metrics whose names are unknown until a client has run, as sums of a fixed shape.

Each client adds the bytes of its metrics' names. Where all report the same names, the total divided
by the number of clients spells them again. So real sites can mask all of it.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from covey.core.errors import InputError, InputTypeError
from covey.core.representation.containers import split

_MOST_METRICS, _NAME_BYTES, _CHECK_BYTES = 64, 1024, 4


class NamedSums(NamedTuple):
    """`totals` are values times examples, and `not_finite` counts the values left out of them."""

    names: np.ndarray
    totals: np.ndarray
    not_finite: np.ndarray
    clients: Any
    num_examples: Any


def sums_of(metrics: Mapping[str, Any], examples: int) -> NamedSums:
    """One client's part."""
    if "num_examples" in metrics:
        raise InputError("'num_examples' is always reported. Give the metric another name.")
    names = sorted(metrics, key=str)
    text = json.dumps(list(map(str, names)), separators=(",", ":")).encode()
    if len(names) > _MOST_METRICS or len(text) > _NAME_BYTES:
        raise InputError(
            f"A client reports at most {_MOST_METRICS} metrics, whose names take {_NAME_BYTES} "
            f"bytes in all, but there are {len(names)} in {len(text)} bytes. Report fewer."
        )
    values = np.zeros(_MOST_METRICS, np.float32)
    values[: len(names)] = [_number(name, metrics[name]) * examples for name in names]
    finite = np.isfinite(values)
    clients = np.int32(examples > 0)  # one without examples adds nothing
    return NamedSums(
        names=_spelled(text) * clients,
        totals=np.where(finite, values, 0) * np.float32(clients),
        not_finite=~finite * clients,
        clients=clients,
        num_examples=np.int32(examples),
    )


def means_of(sums: NamedSums) -> dict[str, Any]:
    if not sums.clients:
        return {"num_examples": sums.num_examples}
    text = bytes((np.asarray(sums.names)[:_NAME_BYTES] // sums.clients).tolist()).rstrip()
    if not np.array_equal(_spelled(text) * sums.clients, sums.names):
        raise InputError(
            "The clients reported metrics of different names, so those have no common mean. "
            "Return the same names at every client."
        )
    means = np.where(sums.not_finite, math.nan, sums.totals / np.float32(sums.num_examples))
    return dict(zip(json.loads(text), means, strict=False)) | {"num_examples": sums.num_examples}


def with_means(result: Any) -> Any:
    """A computation's result, with a dict in place of each `NamedSums`."""
    if isinstance(result, NamedSums):
        return means_of(result)
    parts = split(result)
    return result if parts is None else parts[0].build(map(with_means, parts[1]))


def _spelled(text: bytes) -> np.ndarray:
    sealed = text.ljust(_NAME_BYTES) + zlib.crc32(text).to_bytes(_CHECK_BYTES)
    return np.frombuffer(sealed, np.uint8).astype(np.int32)


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputTypeError(f"The metric {name!r} must be one number, not a {type(value).__name__}.")
