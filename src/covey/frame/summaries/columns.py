"""Whole columns at once, by sums and as far as the policy shows them: their moments, quantiles,
histograms and counts of values, in all rows or in each group."""

import itertools
import math
import urllib.parse
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.core.errors import InputError, warn
from covey.data import ClientData
from covey.frame import cells
from covey.frame.cohort import Cohort
from covey.frame.design import Frame, Learned
from covey.frame.models.model import ModelFrame
from covey.frame.summaries import categories, levels, numbers, ranks
from covey.queries import Count, Query, Request, Rows, check_size, policy_of, together

BINS, MOST_GROUPS = 10, 1000
_QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class NumberSummary:
    """The fields of `Moments`, the quartiles, and the counts in ten bins between `edges`. What is
    withheld is NaN, or None if it is a count."""

    count: int
    missing: int
    sum: float
    mean: float
    variance: float
    min: float
    max: float
    quartiles: list[float]
    histogram: list[int]
    edges: list[float]


@dataclass(frozen=True)
class TextSummary:
    """`counts` has every value but the missing one, "": commonest first, then alphabetically.

    A policy leaves rare values out of it, and `withheld` counts those. If they are few, so that
    subtraction would show them, it also takes in the values that are `uncounted`.
    """

    count: int
    missing: int
    counts: dict[str, int]
    withheld: int = 0
    uncounted: list[str] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Summary:
    """How many clients have rows, how many rows they have, and what is in each column."""

    clients: int
    rows: int
    columns: dict[str, NumberSummary | TextSummary]


@dataclass(frozen=True)
class GroupSizes(Query):
    """The last count is of the rows in no listed group."""

    sends = "Counts of the rows in each group"
    most_asks = 4
    frame: Frame

    def measure(self, rows: Rows, learned: Learned) -> Count:
        cases = self.frame.cases(rows, learned)
        size = len(cases.design.groups)
        return cases.rows.count(np.where(cases.group < 0, size, cases.group), size + 1)


@dataclass(frozen=True)
class Present(Query):
    sends = "For each column, the count of its values"
    most_asks = 4
    frame: Frame

    def measure(self, rows: Rows, learned: Learned, variables: np.ndarray) -> Count:
        cases = self.frame.cases(rows, learned)
        columns = (cases.described(self.frame.described[variable]) for variable in variables)
        in_a_group = cases.in_cell(0)
        return Count.joined([cases.rows.count_where(~np.isnan(x) & in_a_group) for x in columns])


@dataclass(frozen=True)
class Histograms(Query):
    """Each variable has `edges` for each group."""

    sends = "For each column, counts of its values in ten bins"
    frame: Frame

    def measure(
        self, rows: Rows, learned: Learned, variables: np.ndarray, edges: np.ndarray
    ) -> tuple[Count, ...]:
        cases, size, counts = self.frame.cases(rows, learned), edges.shape[1], []
        check_size(*edges.shape, 3)
        for variable, by_group in zip(variables, edges, strict=True):
            values = cases.described(self.frame.described[variable])
            bins = (values[:, None] >= by_group[cases.group, 1:-1]).sum(axis=1)
            cell = np.where(np.isnan(values) | (cases.group < 0), -1, cases.group * BINS + bins)
            counts.append(cases.rows.count(cell, size * BINS).reshape(size, BINS))
        return tuple(counts)


@dataclass(frozen=True)
class Groups:
    """The groups of a `frame` of some `clients`. `sizes` has the count of each that may be shown,
    by its name, and `withheld` names the others. A frame without groups has the one group None."""

    clients: ClientData
    frame: Frame
    sizes: dict[Any, Count]
    withheld: list[Any]

    @property
    def model(self) -> ModelFrame:
        return _model(self.clients, self.frame, list(self.sizes))

    @property
    def cells(self) -> range:
        """The groups' positions in the arrays of `Numbers` and `Categories`."""
        return range(1, len(self.sizes) + 1) if self.frame.groups else range(1)


def frame_of(columns: Sequence[str], by: str | None = None) -> Frame:
    """The frame that describes these columns. Rows that lack `by` are the group ""."""
    return Frame(described=tuple(columns), groups=by, missing_group=by is not None)


def requests(frame: Frame) -> list[Request]:
    return [GroupSizes(frame), Present(frame), Histograms(frame)]


async def find_groups(
    clients: ClientData, frame: Frame, listed: Sequence[str] | None = None
) -> Groups:
    """The groups that the policy shows, of all or of those `listed`. A warning tells of others."""
    policy = policy_of(clients)
    if frame.groups is None:
        count = (await _model(clients, frame, [None]).ask(GroupSizes(frame)))[0]
        is_shown = not policy.withholds(count)
        return Groups(clients, frame, {None: count} if is_shown else {}, [] if is_shown else [None])
    if listed is None:
        named = (await levels.find(clients, frame, [frame.groups]))[frame.groups]
        if len(named) > MOST_GROUPS:
            raise InputError(f"Sites report {MOST_GROUPS:,} groups at most, not {len(named):,}.")
    names = ["", *named] if listed is None else list(listed)
    count = await _model(clients, frame, names).ask(GroupSizes(frame))
    # How many rows lack the value is no secret, so no other group need cover for them.
    has_value = np.array([name != "" for name in (*names, None)])
    hidden = policy.withholds(count)
    hidden[has_value] = policy.withholds_cells(count[has_value])
    if listed is None and count.rows[hidden | (np.arange(len(hidden)) == len(names))].any():
        warn(
            f"Groups that rest on {policy.limits} are left out, and so are others from "
            "which their sizes would follow by subtraction."
        )
    sizes = {
        name: count[position]
        for position, name in enumerate(names)
        if not hidden[position] and (listed is not None or count.rows[position])
    }
    withheld = [name for position, name in enumerate(names) if hidden[position]]
    return Groups(clients, frame, sizes, withheld if listed is not None else [])


async def first_passes(groups: Groups, names: Sequence[str]) -> dict[str, numbers.FirstPass]:
    """The `first_pass` of those of these variables that rest on enough. Of the others, not even
    the coordinator's process learns a sum."""
    if not names:
        return {}
    model, variables = groups.model, np.array([groups.frame.described.index(n) for n in names])
    hidden = model.policy.withholds(await model.ask(Present(groups.frame), variables=variables))
    return await numbers.first_pass(model, list(itertools.compress(names, ~hidden)))


async def summarise(
    model: ModelFrame,
    first: dict[str, numbers.FirstPass],
    shares: Sequence[float] = (),
    interpolated: bool = True,
) -> dict[str, numbers.Numbers]:
    """The summaries of the variables that have had their `first` pass.

    The quantiles are those of R and NumPy by default. With weights, or unless `interpolated`, each
    is the least value up to which that share of the weight lies. The shares 0 and 1 give the
    extremes.
    """
    first = {name: each.of_cells(model.kept_cells(len(each.below))) for name, each in first.items()}
    digits = [name for name in first if first[name].are_digits and not model.policy.is_open]
    summaries, tallies = await together(
        numbers.moments_and_quantiles(model, first, shares, interpolated),
        categories.tally(model, dict.fromkeys(digits, categories.DIGITS)),
    )
    for name, answer in zip(digits, tallies, strict=True):
        hidden = model.policy.withholds_moments(answer["count"][:-1])
        if model.frame.groups:
            hidden[1:] = model.policy.withholds_cells(first[name].count[1:], also=hidden[1:])
        summaries[name].mean[hidden] = summaries[name].variance[hidden] = math.nan
    return summaries


async def of_numbers(
    groups: Groups,
    first: dict[str, numbers.FirstPass],
    *,
    ranked: bool = True,
    interpolated: bool = True,
) -> dict[str, list[NumberSummary]]:
    """For each variable that has had its `first` pass, the summary in each group. Unless `ranked`,
    it takes one more round, and has neither quartiles nor extremes."""
    shares = (0, *_QUARTILES, 1) if ranked else ()
    found = await summarise(groups.model, first, shares, interpolated)
    histograms = await _histograms(groups, found, first) if ranked else {}
    return {
        name: [_in_cell(summary, cell, histograms.get((name, cell))) for cell in groups.cells]
        for name, summary in found.items()
    }


async def of_text(
    groups: Groups, names: Sequence[str], known: Mapping[str, Sequence[str]] | None = None
) -> dict[str, list[TextSummary]]:
    """For each of these variables, the summary in each group. The levels of some may be `known`."""
    known, model = known or {}, groups.model
    searched = await levels.find(groups.clients, groups.frame, [n for n in names if n not in known])
    candidates = {name: searched[name] if name in searched else known[name] for name in names}
    tables = await categories.tabulate(model, candidates)
    sizes = list(zip(groups.cells, groups.sizes.values(), strict=True))
    return {
        name: [_text_in_cell(table, cell, size, groups) for cell, size in sizes]
        for name, table in tables.items()
    }


async def look_like_ids(clients: ClientData, frame: Frame, names: Collection[str]) -> list[str]:
    """Those of these variables whose numbers look like ids, in a frame without groups."""
    if not names:
        return []
    variables = np.array([frame.described.index(name) for name in names])
    sums = await _model(clients, frame, [None]).ask(numbers.Sums(frame), variables=variables)
    return [name for name, each in zip(names, sums, strict=True) if numbers.looks_like_ids(each)]


async def count_below(
    clients: ClientData, frame: Frame, names: Sequence[str], marks: np.ndarray
) -> np.ndarray:
    """For each of these variables and its row of `marks`, how many values lie below each mark."""
    variables = np.array([frame.described.index(name) for name in names])
    searches = {"variables": variables, "cells": np.zeros(len(names), int), "marks": marks}
    return (await _model(clients, frame, [None]).ask(ranks.Below(frame), **searches))["below"]


def withheld_numbers() -> NumberSummary:
    """The summary of a column that rests on too little."""
    counts: Any = None, None
    return NumberSummary(*counts, *[math.nan] * 5, [math.nan] * 3, [], [])  # type: ignore[call-arg]


def bin_edges(low: float, high: float) -> list[float]:
    """The edges of ten equal bins, or none if the range is not finite."""
    if not math.isfinite(high - low):
        return []
    return [*(low + (high - low) * index / BINS for index in range(BINS)), high]


def escaped(text: str) -> str:
    """A level that stands for just this text. Else `1.0` is the level `1`, and `NA` is missing."""
    is_plain = cells.level_name(text) == text and text not in ("true", "false")
    return text if is_plain and not text.startswith("%") else "%" + urllib.parse.quote(text)


def unescaped(level: str) -> str:
    return urllib.parse.unquote(level[1:]) if level.startswith("%") else level


def _model(clients: ClientData, frame: Frame, groups: Sequence[Any]) -> ModelFrame:
    named = [(name,) for name in groups] if frame.groups else [()]
    return ModelFrame(Cohort(clients), frame, {}, {}, named)


async def _histograms(
    groups: Groups, found: dict[str, numbers.Numbers], first: dict[str, numbers.FirstPass]
) -> dict[tuple[str, int], list[Any]]:
    """By variable and cell, where both extremes are shown. Among whole numbers, the mean would
    give a withheld count away, so they have all counts or none."""
    model, histograms = groups.model, dict[tuple[str, int], list[Any]]()
    edges = {
        name: [bin_edges(*summary.quantiles[cell, [0, -1]].tolist()) for cell in groups.cells]
        for name, summary in found.items()
    }
    edges = {name: by_group for name, by_group in edges.items() if any(by_group)}
    if not edges:
        return {}
    padded = [[each or [0.0] * (BINS + 1) for each in by_group] for by_group in edges.values()]
    variables = np.array([groups.frame.described.index(name) for name in edges])
    counts = await model.ask(Histograms(groups.frame), variables=variables, edges=np.array(padded))
    for name, by_group in zip(edges, counts, strict=True):
        for position, cell in enumerate(groups.cells):
            hidden = model.policy.withholds_cells(by_group[position].of_people)
            if edges[name][position] and (first[name].has_fractions or not hidden.any()):
                counted = zip(by_group.rows[position].tolist(), hidden, strict=True)
                histograms[name, cell] = [None if hide else rows for rows, hide in counted]

    return histograms


def _in_cell(summary: numbers.Numbers, cell: int, histogram: list[int] | None) -> NumberSummary:
    if math.isnan(summary.count[cell]):
        return withheld_numbers()
    count, mean = int(summary.count[cell]), float(summary.mean[cell])
    variance = float(summary.variance[cell])
    least, *quartiles, greatest = summary.quantiles[cell].tolist() or [math.nan] * 5
    if variance == 0:
        least = greatest = mean
    edges = bin_edges(least, greatest) if histogram else []
    moments = count * mean if count else 0.0, mean, variance, least, greatest
    return NumberSummary(
        count, int(summary.missing[cell]), *moments, quartiles, histogram or [], edges
    )


def _text_in_cell(
    table: categories.Categories, cell: int, size: Count, groups: Groups
) -> TextSummary:
    policy, missing = policy_of(groups.clients), int(table.missing[cell])
    count = int(size.rows) - missing
    if policy.withholds(table.holders[cell]):
        withheld: Any = None
        return TextSummary(withheld, withheld, {}, withheld)
    named = dict(zip(table.levels, table.counts[:, cell].tolist(), strict=True))
    named.pop(categories.RARE, None)
    ordered = sorted((-int(rows), level) for level, rows in named.items() if rows > 0)
    counts = {level: -rows for rows, level in ordered}
    uncounted = [level for level, rows in named.items() if math.isnan(rows)]
    return TextSummary(count, missing, counts, count - sum(counts.values()), uncounted)
