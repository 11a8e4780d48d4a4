"""Distinct counts by HyperLogLog.

The sketch is from Flajolet, Fusy, Gandouet and Meunier (2007). The estimator is Ertl's (2017,
"New cardinality estimation algorithms for HyperLogLog sketches"), which needs no table of biases.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from covey import Dataset, Value, federated_max
from covey.analytics.columns import Column
from covey.analytics.query import Clients, apply, ask
from covey.analytics.tokenizer import words_in
from covey.core.checks import check_integer
from covey.queries import keyed as sparse


def count_distinct(
    clients: Clients, *, column: str | None = None, words: bool = False, precision: int = 14
) -> Any:
    """About how many different values a column has, or with `words`, different words.

    Each client sends `2**precision` bytes. The relative standard error is
    `1.04 / sqrt(2**precision)`: 0.8% by default. Missing values, NaN and "", do not count.

    >>> count_distinct([["a", "b"], ["b", "c"]])
    3
    """
    precision = check_integer("precision", precision, least=7, most=20)

    def distinct(data: Value) -> Value:
        source = Column.find(data, column, "text" if words else None)

        def sketch(dataset: Dataset) -> np.ndarray:
            if words:
                hashes = _of_text(sparse.unpack(words_in(source, dataset)[0]))
            elif source.kind == "text":
                hashes = _of_text(filter(None, source.read(dataset).unique().to_pylist()))
            else:
                hashes = _of_numbers(source.read(dataset))
            # The low bits choose a register. It keeps the place of the lowest 1 among the others.
            rest = (hashes >> precision) | (1 << (64 - precision))
            places = np.bitwise_count(rest ^ (rest - 1))
            chosen = (hashes % 2**precision).astype(np.intp)
            return sparse.scatter(np.maximum, 0, chosen, 2**precision, places)

        registers = federated_max(apply("sketch", sketch, f"uint8[{2**precision}]", data))
        return apply("estimate", _estimate, "int64", registers)

    return ask(clients, distinct, int)


def _of_text(texts: Iterable[str]) -> np.ndarray:
    digests = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), "<u8")


def _of_numbers(values: np.ndarray) -> np.ndarray:
    """SplitMix64, with each value as the position in its stream."""
    if values.dtype.kind in "biu":
        bits = values.astype(np.uint64)
    else:
        bits = (values[~np.isnan(values)].astype(np.float64) + 0.0).view(np.uint64)  # -0.0 is 0.0
    bits = (bits + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _estimate(registers: np.ndarray) -> int:
    """Leaves out Ertl's correction for full registers, which matters only near 2**64 values."""
    size, empty = len(registers), float(np.mean(registers == 0))
    if empty == 1:
        return 0
    sigma = empty + sum(empty**2**k * 2 ** (k - 1) for k in range(1, 40))
    harmonic = size * sigma + np.sum(0.5 ** registers[registers > 0].astype(np.float64))
    return round(size**2 / (2 * math.log(2) * harmonic))
