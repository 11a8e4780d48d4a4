"""The summary of columns of numbers, for all rows and for each group in the same passes.

Each array has an entry for each cell: first all rows, and then the groups. NaN is withheld.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.data import ClientData
from covey.frame.design import Cases, Frame, Learned
from covey.frame.models.model import ModelFrame
from covey.frame.summaries import ranks
from covey.queries import Count, Policy, Query, Request, Rows, Spread, check_size, sum_by, together


@dataclass(frozen=True)
class Numbers:
    """Of the values that are not `missing`, the `count` and the weighted `mean` and `variance`,
    whose divisor is the weight. `quantiles` has a column for each share that was asked for."""

    count: np.ndarray
    missing: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    quantiles: np.ndarray


@dataclass(frozen=True)
class Sums(Query):
    sends = "For each column, its sum and its counts of values and of missing ones"
    most_asks = 4
    frame: Frame

    def measure(self, rows: Rows, learned: Learned, variables: np.ndarray) -> tuple[Any, ...]:
        cases = self.frame.cases(rows, learned)
        check_size(len(variables), len(cases.design.groups), 8)
        return tuple(_sums(cases, self.frame.described[variable]) for variable in variables)


def _sums(cases: Cases, variable: str) -> dict[str, Any]:
    values, weight = cases.described(variable), cases.weight
    known = ~np.isnan(values)
    counts, sums, missing = [], [], []
    for by, size in cases.partitions():
        counted = np.where(known, by, -1)
        counts.append(cases.rows.count(counted, size))
        sums.append(sum_by(counted, np.array([weight, weight * values]).T, size))
        missing.append(np.bincount(by[~known] + 1, minlength=size + 1)[1:])
    return {
        "count": Count.joined(counts, np.concatenate),
        "sums": np.concatenate(sums),
        "missing": np.concatenate(missing),
        "beyond_digits": np.count_nonzero((values != np.trunc(values.clip(0, 9))) & known),
        "fractions": np.count_nonzero((values != np.trunc(values)) & known),
        **_marks_of_ids(values[known]),
    }


def _marks_of_ids(values: np.ndarray) -> dict[str, Any]:
    if _is_unlike_ids(values):
        return {"unlike_ids": True, "repeats": False, "round": 0}
    repeats = len(np.unique(values)) < len(values)
    return {"unlike_ids": False, "repeats": repeats, "round": np.count_nonzero(values % 10 == 0)}


def _is_unlike_ids(values: np.ndarray) -> bool:
    """Whether they are anything but whole numbers of one length."""
    if not len(values):
        return False
    if values.min() < 1e4 or (values != np.trunc(values)).any():
        return True
    lengths = {len(f"{end:.0f}") for end in (values.min(), values.max())}
    return len(lengths) > 1


@dataclass(frozen=True)
class Deviations(Query):
    sends = "For each column, sums of its distances from the mean"
    most_asks = 4
    frame: Frame

    def is_additive(self, clients: ClientData) -> bool:
        return not self.frame.uses_site(clients)

    def measure(
        self, rows: Rows, learned: Learned, variables: np.ndarray, means: np.ndarray
    ) -> tuple[Any, ...]:
        cases, answers = self.frame.cases(rows, learned), []
        for variable, by_cell in zip(variables, means, strict=True):
            values, start = cases.described(self.frame.described[variable]), 0
            powers, spreads = [], []
            for by, size in cases.partitions():
                deviations = values - by_cell[start : start + size][by]
                counted, weighted = np.where(np.isnan(values), -1, by), cases.weight * deviations
                powers.append(sum_by(counted, np.array([weighted, weighted * deviations]).T, size))
                if not rows.policy.is_open:
                    spreads.append(cases.rows.spread(deviations, counted, size))
                start += size
            answers.append({"powers": np.concatenate(powers), "spreads": tuple(spreads)})
        return tuple(answers)


@dataclass(frozen=True)
class FirstPass:
    """What one round has found of a variable, by cell: see `Sums` and `ranks.Counts`."""

    count: Count
    sums: np.ndarray
    missing: np.ndarray
    below: list[ranks.Counts]
    are_digits: bool
    looks_like_ids: bool
    has_fractions: bool

    def of_cells(self, cells: np.ndarray) -> "FirstPass":
        by_cell = self.count[cells], self.sums[cells], self.missing[cells]
        below = [self.below[cell] for cell in cells]
        return FirstPass(*by_cell, below, self.are_digits, self.looks_like_ids, self.has_fractions)


def requests(frame: Frame) -> list[Request]:
    return [Sums(frame), Deviations(frame), ranks.Below(frame)]


async def first_pass(model: ModelFrame, names: Sequence[str]) -> dict[str, FirstPass]:
    """The first round of `summarise`, for some described variables. It can go with the census."""
    if not names:
        return {}
    variables = np.array([model.frame.described.index(name) for name in names])
    cells = np.arange(model.cells)
    searches = {"variables": np.repeat(variables, len(cells)), "cells": np.tile(cells, len(names))}
    sums, below = await together(
        model.ask(Sums(model.frame), variables=variables),
        model.ask(ranks.Below(model.frame), marks=ranks.FIRST_MARKS, **searches),
    )
    passes = {}
    for position, (name, answer) in enumerate(zip(names, sums, strict=True)):
        counts = [
            ranks.Counts.of(below, search, ranks.FIRST_MARKS, below["below"][search, -1])
            for search in (position * len(cells) + cells).tolist()
        ]
        flags = not answer["beyond_digits"], looks_like_ids(answer), bool(answer["fractions"])
        passes[name] = FirstPass(answer["count"], answer["sums"], answer["missing"], counts, *flags)
    return passes


def looks_like_ids(sums: dict[str, Any]) -> bool:
    """Whether a variable with these `Sums` has long whole numbers of one length. Ids repeat where
    people have several rows, but unlike large measurements they are seldom round. From nine digits
    on, a few rows are enough to tell."""
    (weight, total), rows = sums["sums"][0], sums["count"].rows[0]
    is_round = 2 * sums["round"] >= rows
    if sums["unlike_ids"] or (sums["repeats"] and is_round):
        return False
    if rows < 50:
        return bool(rows >= 5 and total >= 1e8 * weight and not is_round)
    return bool(total >= 1e5 * weight)


async def moments_and_quantiles(
    model: ModelFrame,
    first: dict[str, FirstPass],
    shares: Sequence[float],
    interpolated: bool,
) -> dict[str, Numbers]:
    """What `summarise` gives, before it looks at the counts of digits."""
    moments, ranked = await together(
        _moments(model, first), quantiles(model, first, shares, interpolated)
    )
    return {
        name: Numbers(
            np.where(model.policy.withholds(each.count), np.nan, each.count.rows),
            each.missing,
            moments[name].mean,
            moments[name].variance,
            np.where(moments[name].of_few_sites[:, None], np.nan, ranked[name]),
        )
        for name, each in first.items()
    }


async def outermost(model: ModelFrame, name: str, first: FirstPass) -> list[float]:
    """The least and the greatest value of all rows that the policy lets be shown."""
    counts, variable = first.below[0], model.frame.described.index(name)
    rows_of_a_person = math.ceil(first.count.rows[0] / max(first.count.people[0], 1))
    inside = min((model.policy.least - 1) * rows_of_a_person, counts.total // 2)
    searches = [
        ranks.Search(variable, 0, r, counts.total) for r in (inside, counts.total - 1 - inside)
    ]
    for search in searches:
        search.narrow(counts, model.policy)
    await ranks.finish(model.clients, model.frame, model.learned, searches)
    return [float(search.value or 0) for search in searches]


@dataclass(frozen=True)
class _Moments:
    """By cell. In those `of_few_sites`, the variable varies at only one or two."""

    mean: np.ndarray
    variance: np.ndarray
    of_few_sites: np.ndarray


async def _moments(model: ModelFrame, first: dict[str, FirstPass]) -> dict[str, _Moments]:
    if not first:
        return {}
    variables = np.array([model.frame.described.index(name) for name in first])
    weights, totals = np.array([each.sums.T for each in first.values()]).swapaxes(0, 1)
    with np.errstate(all="ignore"):
        means = totals / weights
    asked = {"variables": variables, "means": np.nan_to_num(means, posinf=0, neginf=0)}
    answers = await model.ask(Deviations(model.frame), **asked)
    moments = {}
    for name, answer, weight, mean in zip(first, answers, weights, means, strict=True):
        with np.errstate(all="ignore"):
            error, square = answer["powers"].T / weight
            variance = np.where(square - error**2 < 1e-9 * square, 0, square - error**2)
            mean = np.where(np.isfinite(error) & (variance == 0), mean + error, mean)
        hidden = _withheld(first[name].count, answer["spreads"], model.policy)
        of_few_sites = _of_few_sites(len(mean), answer["spreads"], model.policy)
        mean, variance = np.where(hidden, np.nan, [mean, variance])
        moments[name] = _Moments(mean, variance, of_few_sites)
    return moments


def _of_few_sites(cells: int, spreads: Sequence[Spread], policy: Policy) -> np.ndarray:
    """The cells whose quantiles would be those of one or two sites. The rule for ranks sees to
    those in which only a few people differ."""
    if not spreads:
        return np.zeros(cells, bool)
    sides = [policy.stands_for_sites(each) for each in spreads]
    by_cell = np.asarray(np.concatenate(sides).any(axis=-1))
    return by_cell | by_cell[0]


def _withheld(count: Count, spreads: Sequence[Spread], policy: Policy) -> np.ndarray:
    """The cells whose moments rest on too little, or would give away those of one that does."""
    if not spreads:
        return np.zeros(len(count.rows), bool)
    overall = policy.withholds(count[:1]) | policy.withholds_spread(spreads[0])
    if len(spreads) == 1:
        return overall
    by_group = policy.withholds_cells(count[1:], also=policy.withholds_spread(spreads[1]))
    if overall[0] and not by_group.any():  # the groups' sums would add up to it
        by_group = count.rows[1:] > 0
    only_group = np.count_nonzero(count.rows[1:]) == 1 and by_group.any()
    return np.concatenate([overall | only_group, by_group])


async def quantiles(
    model: ModelFrame,
    first: dict[str, FirstPass],
    shares: Sequence[float],
    interpolated: bool = True,
) -> dict[str, np.ndarray]:
    searches: dict[tuple[str, int, int], ranks.Search] = {}
    positions: dict[tuple[str, int, int], float] = {}
    for name, each in first.items():
        variable = model.frame.described.index(name)
        shown = (each.count.rows > 0) & ~model.policy.withholds(each.count)
        for cell in np.flatnonzero(shown).tolist():
            counts = each.below[cell]
            for column, share in enumerate(shares):
                position = share * (counts.total - 1)
                if model.frame.weights is not None or not interpolated:
                    position = max(math.ceil(share * counts.total) - 1, 0)
                positions[name, cell, column] = position
                for rank in (math.floor(position), math.ceil(position)):
                    searches[name, cell, rank] = ranks.Search(variable, cell, rank, counts.total)
                    searches[name, cell, rank].narrow(counts, model.policy)
    await ranks.finish(model.clients, model.frame, model.learned, list(searches.values()))
    quantiles = {name: np.full((model.cells, len(shares)), np.nan) for name in first}
    for (name, cell, column), position in positions.items():
        ends = (searches[name, cell, round_(position)].value for round_ in (math.floor, math.ceil))
        low, high = np.array(list(ends), float)
        quantiles[name][cell, column] = low + (high - low) * (position % 1)
    return quantiles
