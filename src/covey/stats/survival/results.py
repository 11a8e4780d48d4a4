"""What the results of survival curves and of cumulative incidence share."""

from dataclasses import dataclass

from covey.stats.base import Stored


@dataclass(kw_only=True)
class OverTime(Stored):
    """The variables of some curves, as the call named them. They come first in the JSON."""

    time: str
    outcome: str
    by: str | None = None
    entry: str | None = None
    weights: str | None = None

    def of_groups(self, what: str) -> str:
        return f"{what} by {self.label(self.by)}" if self.by else what
