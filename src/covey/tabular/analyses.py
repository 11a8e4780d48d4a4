"""The analyses of `covey.tabular` that a plan can name."""

from typing import Any

from covey.frame import Analysis
from covey.tabular.describing import Inspect, Stats, TopWords
from covey.tabular.training.fitting import Train

ANALYSES: dict[str, type[Analysis[Any]]] = {
    analysis.method: analysis for analysis in (Inspect, Stats, TopWords, Train)
}
