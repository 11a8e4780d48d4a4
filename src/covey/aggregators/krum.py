"""Krum and Multi-Krum.

Blanchard, El Mhamdi, Guerraoui and Stainer, "Machine learning with adversaries: Byzantine
tolerant gradient descent", 2017.
"""

import numpy as np

from covey.aggregators.base import Aggregator
from covey.aggregators.gathering import gathering
from covey.aggregators.trimming import trim
from covey.core.checks import check_integer

_COLUMNS = 4096  # widened to float64 at a time


def krum(corrupt: int, *, keep: int = 1) -> Aggregator:
    """The mean of the `keep` values that lie closest to their `voters - corrupt - 2` nearest
    neighbours. Ties go to the earlier client. Clients vote as in `median`.

    It withstands `corrupt` clients among `2 * corrupt + 3` voters or more. A smaller round
    withstands as many as it can, and never keeps more values than it takes to be honest.
    """
    corrupt, keep = check_integer("corrupt", corrupt), check_integer("keep", keep, 1)

    def select(rows: np.ndarray) -> np.ndarray:
        honest = len(rows) - min(corrupt, max(0, (len(rows) - 3) // 2))
        nearest = np.sort(_squared_distances(rows), axis=1)[:, : max(1, honest - 2)]
        best = np.argsort(nearest.sum(axis=1), kind="stable")[: min(keep, honest)]
        return rows[best].mean(axis=0, dtype=np.float64)

    return gathering(f"krum({corrupt}, keep={keep})", select)


@np.errstate(over="ignore", invalid="ignore")
def _squared_distances(rows: np.ndarray) -> np.ndarray:
    """Between all rows, and infinite from a row to itself. The rows are centred on their median,
    which no minority can move, so that the inner products do not cancel."""
    products = np.zeros((len(rows), len(rows)))
    for start in range(0, rows.shape[1], _COLUMNS):
        part = rows[:, start : start + _COLUMNS]
        centred = part - trim(part.copy(), (len(rows) - 1) // 2)
        products += centred @ centred.T
    lengths = products.diagonal()
    distances = lengths[:, None] + lengths - 2 * products
    return np.where(np.isnan(distances) | np.eye(len(rows), dtype=bool), np.inf, distances)
