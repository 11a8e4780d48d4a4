"""The one summary of a column, by sums: of numbers and of categories, in all rows and by group.

The variables are those that a `Frame` has as `described`. For numbers, `first_pass` can share the
round of the census, and `summarise` does the rest. For categories, `find_levels` finds the names
that the policy lets be shown, and `tabulate` counts them. For whole columns, `frame_of`
and `find_groups` prepare, and `of_numbers` and `of_text` give what `covey stats` shows.
"""

from covey.frame.design import Frame
from covey.frame.summaries import categories, columns, numbers
from covey.frame.summaries.auc import auc_of_bins
from covey.frame.summaries.bloom_table import PRIME, BloomTable
from covey.frame.summaries.categories import DIGITS, RARE, Categories, tabulate
from covey.frame.summaries.columns import (
    Groups,
    NumberSummary,
    Summary,
    TextSummary,
    bin_edges,
    count_below,
    escaped,
    find_groups,
    first_passes,
    frame_of,
    look_like_ids,
    of_numbers,
    of_text,
    summarise,
    unescaped,
    withheld_numbers,
)
from covey.frame.summaries.levels import find as find_levels
from covey.frame.summaries.numbers import FirstPass, Numbers, first_pass
from covey.queries import Request

__all__ = [
    "DIGITS",
    "PRIME",
    "RARE",
    "BloomTable",
    "Categories",
    "FirstPass",
    "Groups",
    "NumberSummary",
    "Numbers",
    "Summary",
    "TextSummary",
    "auc_of_bins",
    "bin_edges",
    "count_below",
    "escaped",
    "find_groups",
    "find_levels",
    "first_pass",
    "first_passes",
    "frame_of",
    "look_like_ids",
    "of_numbers",
    "of_text",
    "requests",
    "summarise",
    "tabulate",
    "unescaped",
    "withheld_numbers",
]


def requests(frame: Frame) -> list[Request]:
    """All that the summaries may ask of a site."""
    return [*numbers.requests(frame), *categories.requests(frame), *columns.requests(frame)]
