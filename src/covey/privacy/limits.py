"""Refuses impossible settings, and names the limit."""

import math
import numbers
from typing import Any


def number(name: str, value: Any, interval: str = "(0, inf)") -> float:
    """`value` as a float, if it lies in an interval written like `[0, 1)`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number in {interval}, not {value!r}.")
    low, high = map(float, interval[1:-1].split(","))
    closed = [end for end, mark in ((low, interval[0]), (high, interval[-1])) if mark in "[]"]
    if not (low < float(value) < high or value in closed):
        raise ValueError(f"{name} must lie in {interval}, but is {value}.")
    return float(value)


def whole(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    """`value` as an int, if it lies in `[least, most]`."""
    limit = f"at least {least}" if most == math.inf else f"from {least} to {most}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, {limit}, not {value!r}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be {limit}, but is {value}.")
    return int(value)
