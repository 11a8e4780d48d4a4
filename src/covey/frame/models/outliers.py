"""A regression's estimates give the outcome's mean at each level. Its errors give the variance
within all levels together, and robust errors that of each. Where a few outliers hold such a
variance, the two give their values. A number that has only two values counts as a category."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import Refusal
from covey.frame.design import Cases, Design, Frame, Learned
from covey.frame.models.census import number_sums
from covey.frame.models.effects import IF_SKEWED, categorical, cells_by_sides, with_numbers
from covey.frame.models.model import ModelFrame
from covey.queries import Count, Policy, Query, Request, Rows, Spread, sum_by


@dataclass(frozen=True)
class LevelMeans(Query):
    sends = "The sum of the outcome at each level of the model, to check its errors"
    frame: Frame

    def measure(self, rows: Rows, learned: Learned, means: Any) -> dict[str, Any]:
        return _sums(self.frame.cases(rows, learned), means)


@dataclass(frozen=True)
class LevelSpreads(Query):
    sends = "Sums of the outcome's distances from each level's mean, to check the errors"
    frame: Frame

    def measure(self, rows: Rows, learned: Learned, means: Any, sums: Any) -> tuple[Spread, ...]:
        return _spreads(self.frame.cases(rows, learned), means, sums)


def outlier_requests(frame: Frame) -> list[Request]:
    """All that `columns_with_outliers` may ask of a site."""
    return [LevelMeans(frame), LevelSpreads(frame)]


async def columns_with_outliers(model: ModelFrame) -> np.ndarray:
    """Which of the model's columns must have no robust error. It refuses a model whose own errors,
    or estimates alone, would give a few people's outcomes."""
    design, frame = model.design, model.frame
    labels: set[str] = set()
    if not model.policy.is_open and _products(design):
        means = model.sums["numbers"] / model.census["cases"].rows
        first = await model.ask(LevelMeans(frame), means=means)
        spreads = await model.ask(LevelSpreads(frame), means=means, sums=first["sums"])
        labels = _with_outliers(design, model.policy, first["numbers"], spreads)
    # The intercept's variance is that of the reference levels.
    factors = (set(dict(column.factors)) or labels for column in design.columns)
    return np.array([bool(each & labels) for each in factors], bool)


def has_outliers(cases: Cases, robust: bool) -> bool:
    """At a client: whether a fit to its rows alone would give a few people's outcomes."""
    if cases.rows.policy.is_open:
        return False
    means = number_sums(cases) / len(cases)
    first = _sums(cases, means)
    spreads = _spreads(cases, means, first["sums"])
    try:
        labels = _with_outliers(cases.design, cases.rows.policy, first["numbers"], spreads)
    except Refusal:
        return True
    return robust and bool(labels)


def _products(design: Design) -> list[tuple[str, ...]]:
    return [*design.crossings, *with_numbers(design)]


def _cells(cases: Cases, means: Any) -> Iterator[tuple[np.ndarray, int]]:
    by_label = dict(zip(cases.design.numbers, means, strict=True))
    return (cells_by_sides(cases, labels, by_label) for labels in _products(cases.design))


def _sums(cases: Cases, means: Any) -> dict[str, Any]:
    """How the numbers lie around their `means`, and each cell's rows and sum of the outcome."""
    numbers = zip(cases.design.numbers, means, strict=True)
    summands = np.column_stack([np.ones(len(cases)), cases.outcome])
    return {
        "numbers": tuple(cases.rows.spread(cases.factors[label] - mean) for label, mean in numbers),
        "sums": tuple(sum_by(cell, summands, size) for cell, size in _cells(cases, means)),
    }


def _spreads(cases: Cases, means: Any, sums: Any) -> tuple[Spread, ...]:
    spreads = []
    for (cell, size), by_cell in zip(_cells(cases, means), sums, strict=True):
        rows, totals = by_cell.T
        deviations = cases.outcome - (totals / np.maximum(rows, 1))[cell]
        spreads.append(cases.rows.spread(deviations, cell, size))
    return tuple(spreads)


def _with_outliers(design: Design, policy: Policy, numbers: Any, spreads: Any) -> set[str]:
    """The factors of the products that have a cell whose variance a few outliers hold."""
    categories = categorical(design, zip(design.numbers, numbers or (), strict=True))
    labels: set[str] = set()
    for product, spread in zip(_products(design), spreads, strict=True):
        if not (spread.varies.any() and categories.issuperset(product)):
            continue
        if policy.sets_apart(spread).any() or policy.dominate(_of_all_cells(spread)):
            raise Refusal(
                f"Within the levels of {':'.join(product)}, the outcome rests on fewer than "
                f"{policy.min_rows} people in effect. Merge levels, or {IF_SKEWED}"
            )
        if (spread.varies & policy.dominate(spread)).any():
            labels.update(product)
    return labels


def _of_all_cells(spread: Spread) -> Spread:
    """How all rows lie around their own cells' means."""
    count = Count(*(field.sum(axis=0) for field in vars(spread.count).values()))
    sums = {name: field.sum(axis=0) for name, field in vars(spread).items() if name != "count"}
    return Spread(count, **sums)
