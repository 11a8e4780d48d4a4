"""What a result says of its intervals of time."""

from collections.abc import Sequence


def intervals_in_words(grid: Sequence[float] | None, rounded: bool | None) -> list[str]:
    """Nothing, if the times were exact. A stored result may have had them `rounded`."""
    if not grid:
        return []
    if rounded:
        return [f"Times were rounded up to a grid of {len(grid):,} times, up to {grid[-1]:g}."]
    return [
        f"Events were counted in {len(grid):,} intervals of time, up to {grid[-1]:g}, with each "
        "row's real time at risk in them. The results can differ a little from those for exact "
        "times."
    ]
