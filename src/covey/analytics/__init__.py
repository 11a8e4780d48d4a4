"""Questions about the clients' data, each answered by a federated computation.

Each takes a `ClientData`, a cohort or a list of datasets, and returns plain Python values. Given
`{T*}@CLIENTS` inside a `federated_computation`, it returns its answer at the server instead.
"""

from covey.analytics.histograms import Histogram, count, histogram
from covey.analytics.hitters import (
    HeavyHitters,
    PrivateHeavyHitters,
    heavy_hitters,
    private_heavy_hitters,
)
from covey.analytics.hyperloglog import count_distinct
from covey.analytics.noise import Privacy
from covey.analytics.ranks import quantiles
from covey.analytics.spread import Moments, moments
from covey.analytics.summary import NumberSummary, Summary, TextSummary, summarize
from covey.analytics.text import tokenize
from covey.analytics.top_words import top_k_words

__all__ = [
    "HeavyHitters",
    "Histogram",
    "Moments",
    "NumberSummary",
    "Privacy",
    "PrivateHeavyHitters",
    "Summary",
    "TextSummary",
    "count",
    "count_distinct",
    "heavy_hitters",
    "histogram",
    "moments",
    "private_heavy_hitters",
    "quantiles",
    "summarize",
    "tokenize",
    "top_k_words",
]
