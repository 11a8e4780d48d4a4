"""The words for an event and for its absence that covey understands."""

import numpy as np

from covey.core.datasets.table import Column
from covey.frame import cells

# An outcome's words must all be of one line. The first list has those for an event.
EVENT_CODINGS = [
    (["1", "true", "yes", "y"], ["0", "false", "no", "n"]),
    (["dead", "died", "death", "deceased", "event"], ["alive", "living", "censored"]),
    (["positive", "pos"], ["negative", "neg"]),
    (["present"], ["absent"]),
    (["case"], ["control"]),
]
_EVENTS = {word for words, _ in EVENT_CODINGS for word in words}


def from_words(column: Column) -> np.ndarray:
    """1 for an event, NaN for a missing value, and 0 for any other word."""
    names, codes = cells.categories(column)
    by_name = [name.casefold() in _EVENTS if name else np.nan for name in names]
    return np.array(by_name, float)[codes]
