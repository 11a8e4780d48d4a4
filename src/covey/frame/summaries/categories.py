"""The summary of columns of categories, for all rows and for each group in the same passes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.frame import cells
from covey.frame.design import Frame, Learned
from covey.frame.models.model import ModelFrame
from covey.frame.summaries import levels as level_search
from covey.queries import Count, Policy, Query, Request, Rows, check_size, sum_by

RARE = "(rare values)"
DIGITS = list("0123456789")


@dataclass(frozen=True)
class Categories:
    """`counts` and their `weights` have a row for each of the `levels`, and a column for each cell:
    first all rows, and then the groups. NaN is withheld. The levels that may not be named are one,
    `RARE`, which comes last."""

    levels: list[str]
    counts: np.ndarray
    weights: np.ndarray
    missing: np.ndarray
    known: np.ndarray  # the weight of the rows that have a value
    holders: Count  # those rows
    repeated: int  # those whose level is named and has other rows too. It is not for showing


@dataclass(frozen=True)
class Tally(Query):
    sends = "Counts of each category in each group"
    most_asks = 8
    frame: Frame

    def measure(
        self, rows: Rows, learned: Learned, variables: np.ndarray, levels: tuple[np.ndarray, ...]
    ) -> tuple[Any, ...]:
        """By level and cell. After the levels come other values, and then missing ones."""
        cases, answers = self.frame.cases(rows, learned), []
        check_size(sum(len(listed) + 2 for listed in levels), len(cases.design.groups), 8)
        for variable, listed in zip(variables, levels, strict=True):
            expression = cases.design.described[self.frame.described[variable]]
            names, codes = expression.categories(cases.rows.columns)
            level = cells.positions(names, codes, [*listed, None, ""])
            level[level < 0], size = len(listed), len(listed) + 2
            counts, weights, holders = [], [], []
            for by, groups in cases.partitions():
                cell = np.where(by < 0, -1, level * groups + by)
                counts.append(cases.rows.count(cell, size * groups).reshape(size, groups))
                holders.append(cases.rows.count(np.where(level < size - 1, by, -1), groups))
                if cases.weights is not None:
                    weights.append(sum_by(cell, cases.weight, size * groups).reshape(size, groups))
            count = Count.joined(counts, np.hstack)
            answer = {"count": count, "holders": Count.joined(holders, np.hstack)}
            answers.append(answer | {"weights": np.hstack(weights) if weights else ()})
        return tuple(answers)


def requests(frame: Frame) -> list[Request]:
    return [Tally(frame), *level_search.requests(frame)]


async def tabulate(
    model: ModelFrame, candidates: Mapping[str, Sequence[str]]
) -> dict[str, Categories]:
    """The summaries of some described variables, given the levels that each may have."""
    if not candidates:
        return {}
    answers = await tally(model, candidates)
    return {
        name: _categories(candidates[name], answer, model.policy)
        for name, answer in zip(candidates, answers, strict=True)
    }


async def tally(model: ModelFrame, candidates: Mapping[str, Sequence[str]]) -> tuple[Any, ...]:
    """The answers of `Tally`, of which nothing has been withheld yet."""
    if not candidates:
        return ()
    variables = np.array([model.frame.described.index(name) for name in candidates])
    levels = tuple(np.array(listed, object) for listed in candidates.values())
    return await model.ask(Tally(model.frame), variables=variables, levels=levels)


def _categories(names: Sequence[str], answer: dict[str, Any], policy: Policy) -> Categories:
    tally, weights = answer["count"], answer["weights"]
    weights = weights[:-1] if len(weights) else tally.rows[:-1]
    missing, tally = tally.rows[-1], tally[:-1]
    rare = policy.withholds(tally[:, 0])
    rare[-1] = True
    named = ~rare & (tally.rows[:, 0] > 0)
    levels = list(itertools.compress(names, named))
    table, weight = tally[named], weights[named]
    if tally.rows[rare].any():
        levels.append(RARE)
        table = Count.joined([table, _merged(tally[rare])], np.vstack)
        weight = np.vstack([weight, weights[rare].sum(axis=0)])
    hidden = policy.withholds_cells(table if table.rows.shape[1] > 1 else table[:, 0])
    hidden = hidden.reshape(table.rows.shape)
    counts, weight = (np.where(hidden, np.nan, numbers) for numbers in (table.rows, weight))
    repeated = int(tally.rows[named & (tally.rows[:, 0] > 1), 0].sum())
    known = weights.sum(axis=0)
    return Categories(levels, counts, weight, missing, known, answer["holders"], repeated)


def _merged(count: Count) -> Count:
    """Of all these levels together. One person or site may have several, so it takes the fewest
    that there can be."""
    are_all_different = (count.people == count.rows).all()
    people = count.people.sum(axis=0) if are_all_different else count.people.max(axis=0)
    return Count(count.rows.sum(axis=0), people, count.sites.max(axis=0))
