"""Axes: where their ticks are, what they say, and where a value lies between their ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_LARGEST = 1e300  # beyond it, the arithmetic of an axis would overflow
_FARTHEST_RATIO = 1000


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    def share(self, value: Any) -> Any:
        """0 at `low` and 1 at `high`. A value beyond an end is at that end."""
        warp: Any = np.log if self.logarithmic else np.asarray
        inside = np.clip(value, self.low, self.high)
        return (warp(inside) - warp(self.low)) / (warp(self.high) - warp(self.low))

    def label(self, tick: float) -> str:
        """Short, but with the digits that tell it from its neighbours."""
        reach = abs(tick) if self.logarithmic else max(abs(self.low), abs(self.high))
        if tick and not 1e-3 <= reach < 1e12:
            return f"{tick:.6g}"
        for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if tick and reach >= unit * (1 if self.logarithmic else 10):
                return f"{tick / unit:.8g}{suffix}"
        return f"{tick:,.8g}"

    def between(self, low: float | None, high: float | None) -> "Scale":
        """The same, cut to the ends that are given."""
        low = self.low if low is None else low
        high = self.high if high is None else high
        if not low < high:
            return self
        slack = 0 if self.logarithmic else (high - low) * 1e-9
        ticks = [tick for tick in self.ticks if low - slack <= tick <= high + slack]
        return Scale(low, high, ticks, self.logarithmic)


def drawable(values: np.ndarray) -> np.ndarray:
    """Whether each value can lie on an axis."""
    return abs(values) < _LARGEST


def linear(low: float, high: float, *, whole: bool = False) -> Scale:
    """It ends on ticks. With `whole`, those are whole numbers."""
    if high - low <= 1e-7 * max(abs(low), abs(high), 1e-200):
        margin = max(abs(low) / 10, 1.0 if whole else 1e-3)
        low, high = (low - margin if low else 0), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * m for m in (1, 2, 5, 10) if power * m >= (high - low) / 6)
    step = max(step, 1.0) if whole else step
    first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
    ticks = [place * step for place in range(first, last + 1)]
    return Scale(ticks[0], ticks[-1], ticks)


def logarithmic(low: float, high: float) -> Scale:
    """Ticks at powers of ten, or at 1, 2 and 5 times them where the range is narrow."""
    if high <= 100 * low:
        decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
        every = [m * 10.0**power for power in decades for m in (1, 2, 5)]
        start = max(tick for tick in every if tick <= low)
        stop = min(tick for tick in every if tick >= high and tick > start)
        return Scale(start, stop, [tick for tick in every if start <= tick <= stop], True)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 6))
    return Scale(10.0**first, 10.0**last, [10.0**power for power in powers], True)


def fitting(low: float, high: float, *, whole: bool = False) -> Scale:
    """Logarithmic where positive values span more than two orders of magnitude."""
    return logarithmic(low, high) if 0 < 100 * low < high else linear(low, high, whole=whole)


def ratios(low: float, high: float) -> Scale:
    """A logarithmic axis with a few round ticks, of which 1 is one. It ends by 1,000 either way."""
    low, high = min(max(low, 1 / _FARTHEST_RATIO), 1), max(min(high, _FARTHEST_RATIO), 1)
    if high < 3 * low:
        even = linear(low, high).ticks
        step = (even[1] - even[0]) * (2 if len(even) > 5 else 1)
        every = [1 + step * n for n in range(-7, 8)]
        ticks = [tick for tick in every if max(low - step, low / 2) < tick < high + step]
    else:
        multiples = (1,) if high > 40 * low else (1, 2, 5)
        powers = range(-2, 3, 2) if high > 2e4 * low else range(-3, 4)
        every = [m * 10.0**power for power in powers for m in multiples]
        ticks = [tick for tick in every if low / 1.5 <= tick <= high * 1.5]
    return Scale(min(low, ticks[0]) / 1.001, max(high, ticks[-1]) * 1.001, ticks, True)
