"""Questions about the clients' data, each answered by a federated computation.

Each takes a `ClientData`, a cohort or a list of datasets, and returns plain Python values. Given
`{T*}@CLIENTS` inside a `federated_computation`, it returns its answer at the server instead.
"""

from covey.analytics.histograms import Histogram, count, histogram, quantiles
from covey.analytics.hyperloglog import count_distinct
from covey.analytics.noise import Privacy, gaussian
from covey.analytics.query import ask
from covey.analytics.statistic import Statistic
from covey.analytics.summary import summarize
from covey.analytics.tokenizer import tokenize
from covey.analytics.top_words import (
    HeavyHitters,
    PrivateHeavyHitters,
    commonest_words,
    heavy_hitters,
    private_heavy_hitters,
    top_k_words,
    word_requests,
)
from covey.analytics.variance import Moments, moments
from covey.frame.summaries import NumberSummary, Summary, TextSummary
from covey.queries.keyed import aggregate_by_key

__all__ = [
    "HeavyHitters",
    "Histogram",
    "Moments",
    "NumberSummary",
    "Privacy",
    "PrivateHeavyHitters",
    "Statistic",
    "Summary",
    "TextSummary",
    "aggregate_by_key",
    "ask",
    "commonest_words",
    "count",
    "count_distinct",
    "gaussian",
    "heavy_hitters",
    "histogram",
    "moments",
    "private_heavy_hitters",
    "quantiles",
    "summarize",
    "tokenize",
    "top_k_words",
    "word_requests",
]
