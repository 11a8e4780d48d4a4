"""Numbers and names as a reader sees them."""

import math
import re
from collections.abc import Iterable
from typing import Any

__all__ = [
    "NONE",
    "WITHHELD",
    "Share",
    "byte_size",
    "cell",
    "count",
    "counted",
    "interval",
    "listed",
    "number",
    "p_value",
    "rounded",
    "share",
    "short",
]

WITHHELD = "*"
NONE = "-"

# Control characters, line separators, the marks that reorder text, and what XML cannot hold.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Share(float):
    """A number that is shown with three decimals, so that a column of them lines up."""


def number(value: float | None, *, padded: bool = False) -> str:
    """Four significant digits, or all of a whole or large number. `padded` keeps the last zeros."""
    if value is None or math.isnan(value):
        return NONE
    if isinstance(value, Share):
        return f"{value:z.3f}"
    if hasattr(value, "__index__") or 1000 <= abs(value) < 1e15:
        return f"{round(value):,}"
    return f"{value:#.4g}" if padded and value else f"{value:.4g}"


def count(value: float) -> str:
    """NaN is a count that is withheld."""
    return WITHHELD if math.isnan(value) else f"{value:,}"


def counted(how_many: float, noun: str) -> str:
    """Such as "1 row" and "1,200 rows"."""
    return f"{count(how_many)} {noun if how_many == 1 else noun + 's'}"


def share(cases: float, total: float) -> str:
    """Such as "12 (4.8%)"."""
    if math.isnan(cases) or math.isnan(total) or not total:
        return count(cases)
    return f"{cases:,} ({cases / total:.1%})"


def p_value(p: float) -> str:
    if math.isnan(p):
        return NONE
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def interval(estimate: float, low: float, high: float) -> str:
    """Such as "0.61 (0.43 to 0.87)", with the digits that tell the three apart, and each from 0."""
    width = min(high - estimate, estimate - low) * 2

    def shown(value: float) -> str:
        text = rounded(value, width, 2)
        looks_like_zero = text != NONE and not text.strip("-0.")
        return f"{value:.1g}" if looks_like_zero else text

    return f"{shown(estimate)} ({shown(low)} to {shown(high)})"


def rounded(value: float, spread: float, fewest: int = 0) -> str:
    """To a tenth of the spread, or finer, and with at least the `fewest` decimals."""
    if math.isnan(value):
        return NONE
    if not 1e-7 < spread < 1e7 or abs(value) > 1e12:
        return f"{value:.4g}"
    decimals = max(1 - math.floor(math.log10(spread)), fewest, 1 if spread < 100 else 0)
    return f"{value:,.{decimals}f}"


def byte_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"


def short(text: str, most: int = 30) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def listed(names: Iterable[str], most: int = 15) -> str:
    """Such as "a, b and 3 more"."""
    names = list(names)
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def cell(value: Any) -> str:
    """What a table shows for a number, for None, or for anything else."""
    is_number = value is None or (hasattr(value, "__float__") and not isinstance(value, str | bool))
    return number(value) if is_number else str(value)


def inert(text: str) -> str:
    """Text in which what a terminal, a browser or a typesetter would act on is escaped."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)
