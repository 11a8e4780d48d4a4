"""Finds the values of given ranks, such as quartiles, from counts of the values below some marks.

No site sends a value. The first pass finds the order of magnitude, and each further one cuts the
bracket that holds the rank into 512. It also tries the bracket's shortest decimal, so ordinary data
takes two or three passes. Under a policy a search ends at eleven digits, and as soon as too few
people lie on one side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.data import ClientData
from covey.frame.design import Cases, Frame, Learned
from covey.queries import Policy, Query, Rows, check_size, policy_of

_PARTS = 512
_CLOSE_ENOUGH = 2**15  # floats in a bracket
_WEIGHT_UNIT = 2**28  # weights are counted in whole parts of 1, so that their sums are exact
_MAGNITUDES = np.outer(2.0 ** np.arange(-64, 64), [1, 1.5]).ravel()
FIRST_MARKS = np.concatenate([[-np.inf], -_MAGNITUDES[::-1], [0, 5e-324], _MAGNITUDES, [np.inf]])


@dataclass(frozen=True)
class Below(Query):
    """For each search: a described variable, a cell (0 is all rows, and then come the groups), and
    marks. One row of marks serves all searches."""

    sends = "Counts of the values below some thresholds, for quantiles"
    most_asks = 16
    frame: Frame

    def is_additive(self, clients: ClientData) -> bool:
        return not self.frame.uses_site(clients)

    def measure(
        self, rows: Rows, learned: Learned, variables: Any, cells: Any, marks: np.ndarray
    ) -> dict[str, np.ndarray]:
        """`below` has rows or weights. Where these are not people, `people` has those with a value
        below each mark, and those with one from it on."""
        cases = self.frame.cases(rows, learned)
        marks = np.broadcast_to(marks, (len(cells), marks.shape[-1]))
        check_size(*marks.shape, 3)
        is_weighted = cases.weights is not None
        counts_people = not rows.policy.is_open and (is_weighted or rows.person is not None)
        below = np.zeros(marks.shape, np.int64)
        people = np.zeros((2 if counts_people else 0, *marks.shape), np.int64)
        for variable in np.unique(variables):
            values = cases.described(self.frame.described[variable])
            for cell in np.unique(cells[variables == variable]):
                searches = (variables == variable) & (cells == cell)
                chosen = ~np.isnan(values) & cases.in_cell(cell)
                below[searches] = _below(cases, values, chosen, marks[searches])
                if counts_people:
                    people[:, searches] = _people(cases, values, chosen, marks[searches])
        return {"below": below, "people": people}


def _below(cases: Cases, values: np.ndarray, chosen: np.ndarray, marks: np.ndarray) -> np.ndarray:
    if cases.weights is None:
        return np.searchsorted(np.sort(values[chosen]), marks)
    order = np.argsort(values[chosen])
    weights = np.round(cases.weights[chosen][order] * _WEIGHT_UNIT).astype(np.int64)
    return np.append(0, np.cumsum(weights))[np.searchsorted(values[chosen][order], marks)]


def _people(cases: Cases, values: np.ndarray, chosen: np.ndarray, marks: np.ndarray) -> np.ndarray:
    least = greatest = values[chosen]
    if cases.rows.person is not None:
        person = np.unique(cases.rows.person[chosen], return_inverse=True)[1]
        least = np.full(person.max(initial=-1) + 1, np.inf)
        greatest = -least
        np.minimum.at(least, person, values[chosen])
        np.maximum.at(greatest, person, values[chosen])
    from_mark = len(greatest) - np.searchsorted(np.sort(greatest), marks)
    return np.array([np.searchsorted(np.sort(least), marks), from_mark])


@dataclass(frozen=True)
class Counts:
    """What `Below` found for one search: at each of the `marks`, the rows or the weight `below` it,
    and the people with a value below it and from it on."""

    marks: np.ndarray
    below: np.ndarray
    people_below: np.ndarray
    people_from: np.ndarray

    @classmethod
    def of(
        cls, answer: dict[str, np.ndarray], search: int, marks: np.ndarray, total: int
    ) -> "Counts":
        below = answer["below"][search]
        people = answer["people"][:, search] if len(answer["people"]) else (below, total - below)
        return cls(marks, below, *people)

    @property
    def total(self) -> int:
        return int(self.below[-1])


@dataclass
class Search:
    """For the value of this `rank`, from 0, in a `cell` of a `variable`, by its position among
    those described. It lies from `low` up to but not at `high`."""

    variable: int
    cell: int
    rank: int
    total: int
    low: float = -math.inf
    high: float = math.inf
    value: float | None = None

    def narrow(self, counts: Counts, policy: Policy) -> None:
        above = int(np.searchsorted(counts.below, self.rank, "right"))
        self.low, self.high = float(counts.marks[above - 1]), float(counts.marks[above])
        floats = _ordered(self.high) - _ordered(self.low)
        if policy.withholds_rank(counts.people_below[above], counts.people_from[above - 1]):
            self.value = math.nan
        elif floats <= (1 if policy.is_open else _CLOSE_ENOUGH):
            self.value = _shortest(self.low, self.high)

    def marks(self) -> np.ndarray:
        low, high = _ordered(self.low), _ordered(self.high)
        guess = _ordered(_shortest(self.low, self.high))
        even = [low + (high - low) * part // _PARTS for part in range(_PARTS + 1)]
        return _floats(sorted([*even, guess, guess + 1]))


async def finish(
    clients: ClientData, frame: Frame, learned: Learned, searches: Sequence[Search]
) -> None:
    """Narrows searches, which have had their first counts, until each has its `value`."""
    while True:
        brackets: dict[tuple[int, int, float, float], list[Search]] = {}
        for search in searches:
            if search.value is None:
                bracket = search.variable, search.cell, search.low, search.high
                brackets.setdefault(bracket, []).append(search)
        if not brackets:
            return
        firsts = [alike[0] for alike in brackets.values()]
        marks = np.array([search.marks() for search in firsts])
        variables, cells = np.array([(search.variable, search.cell) for search in firsts]).T
        answer = await Below(frame).ask(
            clients, learned=learned, variables=variables, cells=cells, marks=marks
        )
        for position, alike in enumerate(brackets.values()):
            counts = Counts.of(answer, position, marks[position], alike[0].total)
            for search in alike:
                search.narrow(counts, policy_of(clients))


def _ordered(value: float) -> int:
    """Integers in the order of the floats, in which neighbours differ by 1."""
    bits = int(np.float64(abs(value)).view(np.int64))
    return -bits if value < 0 else bits


def _floats(ordered: Sequence[int]) -> np.ndarray:
    numbers = np.array(ordered, np.int64)
    return np.copysign(np.abs(numbers).view(np.float64), numbers)


def _shortest(low: float, high: float) -> float:
    """A number with few digits from `low` up to but not at `high`."""
    middle = float(_floats([(_ordered(low) + _ordered(high)) // 2])[0])
    candidates = (float(f"{middle:.{digits}e}") for digits in range(17))
    return next((number for number in candidates if low <= number < high), low)
