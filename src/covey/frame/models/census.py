"""Counts a model's complete cases, its levels and its groups, and adds up its columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.data import ClientData
from covey.frame import cells, codings
from covey.frame.design import Cases, Design, Frame, Learned
from covey.frame.terms import Category
from covey.queries import Count, Query, Rows, check_size

MOST_CODES = 12  # more levels than these are no coding that sites could differ in


@dataclass(frozen=True)
class Census(Query):
    """The last count of the levels and of the groups is of those that are not listed."""

    sends = "Counts of rows, of missing values and of each level"
    most_asks = 2
    frame: Frame

    def measure(self, rows: Rows, learned: Learned) -> dict[str, Any]:
        design = self.frame.design(rows.columns, learned)
        cases, exclusions = design.split(rows)
        categories = {k: term for k, term in design.terms.items() if isinstance(term, Category)}
        check_size(sum(len(term.levels) for term in categories.values()) + len(design.groups), 16)
        levels = {
            label: _counted(cases.rows, cases.factors[label], len(term.levels))
            for label, term in categories.items()
        }
        groups = _counted(cases.rows, cases.group, len(design.groups))
        person, weight = cases.rows.person, cases.weight
        return {
            "rows": len(rows),
            "cases": cases.rows.count(),
            "people": len(cases) if person is None else person.max(initial=-1) + 1,
            "incomplete": np.count_nonzero(exclusions.incomplete),
            "weightless": rows.count_where(exclusions.weightless),
            "missing": np.array(
                [np.count_nonzero(~cells.is_known(rows.columns[name])) for name in design.reads],
                int,
            ),
            "invalid": np.array(list(map(len, exclusions.invalid)), int),
            "near_misses": np.array(
                [x.near_misses(rows.columns).sum() for x in design.expressions], int
            ),
            "shifted": codings.zeros_and_twos(rows.columns, coded_columns(design)),
            "fractional_weights": np.count_nonzero(weight != np.trunc(weight)),
            "weight_powers": _weight_powers(cases),
            "levels": tuple(levels.values()),
            "groups": groups,
            "together": tuple(_together(count) for count in (*levels.values(), groups)),
        }


def coded_columns(design: Design) -> list[str]:
    """Those that its terms and groups read. An outcome's codes have checks of their own."""
    variables = [x for x in (*design.factors.values(), *design.grouping) if not design.is_site(x)]
    read = (variable.reads(design.reads) for variable in variables)
    return sorted({name for names in read for name in names})


def _weight_powers(cases: Cases) -> np.ndarray:
    """The sums of the squares of the people's weights, and of their fourth powers."""
    if cases.weights is None:
        return np.zeros(2)
    if cases.freq_weights is not None and cases.rows.person is None:
        squares, copies = np.square(cases.weights), cases.freq_weights
    else:
        squares, copies = np.square(cases.rows.by_person(cases.weight)), 1
    return np.array([np.sum(copies * squares), np.sum(copies * np.square(squares))])


def _counted(rows: Rows, positions: np.ndarray, size: int) -> Count:
    return rows.count(np.where(positions < 0, size, positions), size + 1)


def _together(count: Count) -> np.ndarray:
    """Which pairs of levels this client has both of."""
    present = count.sites[:-1] if len(count.sites) <= MOST_CODES + 1 else count.sites[:0]
    return np.outer(present, present)


def number_sums(cases: Cases) -> np.ndarray:
    """The sum of each of the design's `numbers`, which need not be a column by itself."""
    return np.array([cases.factors[label].sum() for label in cases.design.numbers], np.float64)


@dataclass(frozen=True)
class ColumnSums(Query):
    sends = "The sum of each of the model's columns, and of its squares"
    most_asks = 2
    frame: Frame

    def is_additive(self, clients: ClientData) -> bool:
        return not self.frame.uses_site(clients)

    def measure(self, rows: Rows, learned: Learned) -> dict[str, Any]:
        cases = self.frame.cases(rows, learned)
        sums = np.zeros((len(cases.design.columns), 2))
        for pair, values in zip(sums, cases.values(cases.design.columns), strict=True):
            pair[0] = values.sum()
            pair[1] = pair[0] if values.dtype == bool else values @ values
        weight, nothing = cases.weight, np.zeros(len(cases))
        outcome = nothing if cases.outcome is None else cases.outcome
        return {
            "columns": sums,
            "numbers": number_sums(cases),
            "weight": weight.sum(),
            "frequency": float(
                len(cases) if cases.freq_weights is None else cases.freq_weights.sum()
            ),
            "outcome": outcome.sum(),
            "weighted_outcome": weight @ outcome,
            "weighted_offset": weight @ (nothing if cases.offset is None else cases.offset),
        }
