"""Stops a run that no longer improves."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError
from covey.formats import records


class Best(NamedTuple):
    """The best round so far, and how many measurements since have not beaten it. Its whole
    `state` is kept only where clients have weights of their own."""

    round: int = 0
    value: float | None = None
    weights: Any = None
    waited: int = 0
    state: Any = None


@dataclass(frozen=True)
class EarlyStopping:
    """Stops once `patience` measurements of `metric` in a row have not improved on the best.

    A measurement improves if it is lower (`mode="min"`) or higher (`"max"`) by more than
    `min_delta`. NaN never does. Only a loss may leave the mode unsaid.
    """

    metric: str = "eval/loss"
    _: KW_ONLY
    patience: int = 5
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        check_integer("patience", self.patience, least=1)
        if self.mode is None and self.metric.endswith("loss"):
            object.__setattr__(self, "mode", "min")
        if self.mode not in ("min", "max"):
            raise InputError(
                f'Say whether {self.metric} is better when low, mode="min", or high, mode="max".'
            )
        check_number("min_delta", self.min_delta, "[0, inf]")


def updated_best(
    rule: EarlyStopping, best: Best, record: records.Record, weights: Any, state: Any
) -> Best:
    """`best` after a round that should have measured the rule's metric."""
    measured = records.numbers(record)
    if rule.metric not in measured:
        raise InputError(
            f"Early stopping watches {rule.metric!r}, but the metrics are {', '.join(measured)}."
        )
    value, sign = measured[rule.metric], 1 if rule.mode == "max" else -1
    improves = best.value is None or sign * (value - best.value) > rule.min_delta
    if improves and math.isfinite(value):
        return Best(record["round"], value, weights, state=state)
    return best._replace(waited=best.waited + 1)
