"""Numbers as a reader sees them."""

import math

WITHHELD, NONE = "*", "-"


def count(value: float) -> str:
    return WITHHELD if math.isnan(value) else f"{value:,}"


def p_value(p: float) -> str:
    return NONE if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def interval(estimate: float, low: float, high: float) -> str:
    """With enough digits to tell the three apart, and each from 0."""
    width = min(high - estimate, estimate - low) * 2
    ends = [(x, rounded(x, width, 2)) for x in (estimate, low, high)]
    return "{} ({} to {})".format(*(text if text.strip("-0.") else f"{x:.1g}" for x, text in ends))


def rounded(value: float, spread: float, fewest: int = 0) -> str:
    """To a tenth of the spread, or finer."""
    if math.isnan(value):
        return NONE
    if not 1e-7 < spread < 1e7 or abs(value) > 1e12:
        return f"{value:.4g}"
    return f"{value:,.{max(1 - math.floor(math.log10(spread)), fewest, int(spread < 100))}f}"


def share(cases: float, known: int) -> str:
    return count(cases) if math.isnan(cases) or not known else f"{cases:,} ({cases / known:.1%})"
