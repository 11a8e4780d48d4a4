"""Tensors as integers modulo a power of two, in which masks cancel exactly.

Integers, and floats in small tensors, are exact: a float32 takes 288 bits and a float64 2,112,
which cover all their values. Floats in large tensors take 64 or 128 bits, in a unit that follows
from a first masked sum, of each tensor's largest magnitude. They are exact to 2**-61 or 2**-125 of
that sum. There is room for the values of 1,000 sites.

A number of 64 bits is one word. A longer one is digits of 32 bits, the lowest first.
"""

import enum
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from covey.core.errors import Refusal, SiteError
from covey.core.folds import overflow, widened
from covey.core.types import TensorType

MOST_SITES = 1000
_EXACT_BYTES = 1 << 19  # the smallest tensors of floats are exact, as far as they fit in this
_BLOCK = 1 << 18  # bytes that are encoded and masked at a time, within the processor's cache
_LOW = (1 << 32) - 1
_EXACT = {4: (9, -149), 8: (66, -1074)}  # by a float's size: digits, and the unit as a power of 2

Mask = Callable[[np.ndarray], None]  # adds the next masks to words or to digits, in place


class Fault(enum.Enum):
    """Why a site's values cannot go into a sum. To refuse would tell which site has such values. So
    it sends this number in its first word, masked, and noise in place of the values."""

    NOT_FINITE = 1
    OUT_OF_BOUND = 1 << 16

    def __str__(self) -> str:
        if self is Fault.NOT_FINITE:
            return "An upload is not finite."
        return "An input to a secure sum is outside its bound. Clip the values, or raise the bound."


class _Run(NamedTuple):
    """Tensors that are encoded alike. A unit of None is agreed for each sum."""

    tensors: list[int]
    size: int
    digits: int
    unit: int | None
    dtype: np.dtype


class Layout:
    """How the tensors of these types lie in an upload: first all words, then all digits. The very
    first word is zero or a `Fault`, so that its total shows whether the masks have cancelled."""

    def __init__(self, types: Sequence[TensorType], exact_bytes: float = _EXACT_BYTES) -> None:
        self.types = types
        groups: dict[tuple[int, int | None, np.dtype, int], list[int]] = {}
        for index in sorted(range(len(types)), key=self._size):
            dtype = _real(types[index].dtype)
            if dtype.kind in "iu":
                wide = dtype.itemsize == 8
                groups.setdefault((2 + wide, 0, dtype if wide else _INT, 0), []).append(index)
                continue
            digits, unit = _EXACT[dtype.itemsize]
            exact_bytes -= 4 * digits * self._size(index)
            key = (
                (digits, unit, dtype, 0)
                if exact_bytes >= 0
                else (dtype.itemsize // 2, None, dtype, index)
            )
            groups.setdefault(key, []).append(index)
        runs = (_Run(own, sum(map(self._size, own)), *key[:3]) for key, own in groups.items())
        self._runs = sorted(runs, key=lambda run: run.digits)
        self.scaled = [run.tensors[0] for run in self._runs if run.unit is None]
        self.words = 1 + sum(run.size for run in self._runs if run.digits == 2)
        self.digits = sum(run.size * run.digits for run in self._runs if run.digits > 2)
        self.nbytes = 8 * self.words + 4 * self.digits

    def _size(self, index: int) -> int:
        return math.prod(self.types[index].dims) * (1 + (self.types[index].dtype.kind == "c"))

    def of_magnitudes(self) -> "Layout":
        return Layout([TensorType("float64", [len(self.scaled)])], math.inf)

    def magnitudes(self, tensors: Sequence[np.ndarray]) -> np.ndarray:
        """The largest in each scaled tensor, over 1,024, so that the sites' sum is finite."""
        return np.array([largest(tensors[index]) / 1024 for index in self.scaled], np.float64)

    def encode(
        self,
        tensors: Sequence[np.ndarray],
        magnitudes: Sequence[float],
        mask: Mask,
        fault: Fault | None = None,
    ) -> Iterator[np.ndarray]:
        """Yields the masked bytes of finite tensors. `magnitudes` is the sites' sum of theirs.

        If one is too small, the values wrap around, as the total would. To refuse it would tell
        the coordinator something of this site's own values.
        """
        if len(magnitudes) != len(self.scaled) or not all(0 <= x < math.inf for x in magnitudes):
            raise Refusal("The scale that the coordinator chose does not fit the sums.")
        first_word = np.array([fault.value if fault else 0], np.uint64)
        mask(first_word)
        yield first_word.view(np.uint8)
        if fault:
            yield np.frombuffer(secrets.token_bytes(self.nbytes - first_word.nbytes), np.uint8)
            return
        pairs = zip(self.scaled, self.magnitudes(tensors), magnitudes, strict=True)
        too_large = {index for index, own, agreed in pairs if own > agreed}
        for run, unit in self._with_units(magnitudes):
            parts = [_flat(tensors[index]) for index in run.tensors]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=run.dtype)
            if run.tensors[0] in too_large:
                values = _wrapped(values, unit + 32 * run.digits)
            for block in _blocks(run):
                numbers = _to_numbers(values[block], run.digits, unit)
                mask(numbers)
                if run.digits > 2:
                    numbers = _carried(numbers).astype(np.uint32)
                yield numbers.reshape(-1).view(np.uint8)

    def _with_units(self, magnitudes: Sequence[float]) -> Iterator[tuple[_Run, int]]:
        exponents = (math.frexp(magnitude)[1] + 10 for magnitude in magnitudes)
        for run in self._runs:
            yield run, next(exponents) + 2 - 32 * run.digits if run.unit is None else run.unit


class Total:
    """The sum of masked uploads, which come in chunks and in any order."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._words = np.zeros(layout.words, np.uint64)
        self._digits = np.zeros(layout.digits, np.int64)

    def add(self, offset: int, chunk: np.ndarray) -> None:
        words = self._words[offset // 8 :][: len(chunk) // 8]
        words += chunk[: words.nbytes].view(np.uint64)
        digits = chunk[words.nbytes :].view(np.uint32)
        start = max(offset - self._words.nbytes, 0) // 4
        self._digits[start : start + len(digits)] += digits

    @property
    def is_unmasked(self) -> bool:
        return int(self._words[0]) <= MOST_SITES * Fault.OUT_OF_BOUND.value

    def decode(self, magnitudes: Sequence[float]) -> list[np.ndarray]:
        """The sum of each tensor. Floats of 16 bits come as float32."""
        if self._words[0]:
            is_out_of_bound = self._words[0] >= Fault.OUT_OF_BOUND.value
            fault = Fault.OUT_OF_BOUND if is_out_of_bound else Fault.NOT_FINITE
            raise SiteError(
                f"{fault} So there is no total. Which site it is stays masked: its own audit log "
                "says so."
            )
        found: dict[int, np.ndarray] = {}
        words, digits = self._words[1:].view(np.int64), self._digits
        for run, unit in self.layout._with_units(magnitudes):
            if run.digits == 2:
                numbers, words = np.split(words, [run.size])
            else:
                numbers, digits = np.split(digits, [run.size * run.digits])
                numbers = numbers.reshape(-1, run.digits)
            values = np.empty(run.size, run.dtype)
            with np.errstate(over="ignore"):
                for block in _blocks(run):
                    values[block] = _from_numbers(numbers[block], run.dtype, unit)
            for index in run.tensors:
                own, values = np.split(values, [self.layout._size(index)])
                found[index] = _shaped(own, self.layout.types[index])
        return [found[index] for index in sorted(found)]


def largest(tensor: np.ndarray) -> float:
    """The largest magnitude. It is not finite if an entry is not."""
    values = _flat(tensor)
    return float(np.maximum(values.max(initial=0), -float(values.min(initial=0))))


_INT = np.dtype(np.int64)


def _real(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "c":
        return np.finfo(dtype).dtype
    return dtype if dtype.kind in "iub" else widened(dtype)


def _flat(tensor: np.ndarray) -> np.ndarray:
    values = np.asarray(tensor, order="C").reshape(-1)
    real = _real(values.dtype)
    return values.view(real) if values.dtype.kind == "c" else values.astype(real, copy=False)


def _shaped(values: np.ndarray, type_: TensorType) -> np.ndarray:
    if type_.dtype.kind in "iu":
        values, exact = values.astype(type_.dtype), values
        if (values != exact).any():
            raise overflow(type_.dtype)
    return (values.view(type_.dtype) if type_.dtype.kind == "c" else values).reshape(type_.dims)


def _blocks(run: _Run) -> Iterator[slice]:
    step = _BLOCK // (4 * run.digits)
    return (slice(start, start + step) for start in range(0, run.size, step))


def _wrapped(values: np.ndarray, exponent: int) -> np.ndarray:
    """The values modulo 2**exponent, around zero. This is exact."""
    if exponent > 1023:
        return values
    modulus = math.ldexp(1, exponent)
    rest = np.fmod(values.astype(np.float64), modulus)
    return rest - modulus * (rest >= modulus / 2) + modulus * (rest < -modulus / 2)


def _to_numbers(values: np.ndarray, digits: int, unit: int) -> np.ndarray:
    """Words, or a row of digits for each value. Digits are not yet within 32 bits."""
    if digits == 2:
        scaled = (
            values if values.dtype.kind in "iu" else np.multiply(values, 2.0**-unit, dtype="f8")
        )
        return scaled.astype(np.int64).view(np.uint64)
    numbers = np.zeros((len(values), digits), np.int64)
    if values.dtype.kind in "iu":
        numbers[:, 0], numbers[:, 1] = values & _LOW, values >> 32
        return numbers
    rest = values.astype(np.float64)
    for place in reversed(range(digits)):
        numbers[:, place] = digit = np.trunc(np.ldexp(rest, -unit - 32 * place))
        rest -= np.ldexp(digit, unit + 32 * place)
    return numbers


def _carried(numbers: np.ndarray) -> np.ndarray:
    """The same numbers, modulo their range, with each digit within 32 bits."""
    for place in range(1, numbers.shape[1]):
        numbers[:, place] += numbers[:, place - 1] >> 32
    return numbers & _LOW


def _from_numbers(numbers: np.ndarray, dtype: np.dtype, unit: int) -> np.ndarray:
    if numbers.ndim == 1:
        return numbers if dtype.kind == "i" else numbers * 2.0**unit
    numbers = _carried(numbers)
    if dtype.kind in "iu":
        values = (numbers[:, 1] << 32 | numbers[:, 0]).view(dtype)
        if (numbers[:, 2] != np.where(values < 0, _LOW, 0)).any():
            raise overflow(dtype)
        return values
    signs = 1 - 2 * (numbers[:, -1:] >> 31)
    terms = np.ldexp(_carried(numbers * signs), unit + 32 * np.arange(numbers.shape[1]))
    return terms.cumsum(axis=1)[:, -1] * signs[:, 0]  # from the smallest up
