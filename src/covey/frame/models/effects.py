"""Counts in effect: whether a term, an outcome, a weight or an offset rests on a few people,
however it is written. The policy decides, from the sums that are gathered here.

Each variable is looked at, and each step of its computation. So are the outcome and the weights in
each cell of the categories, where a number that has only two values counts as one. Last, a
combination of the columns may pick out a few people where no single one does. Such people have a
high leverage, which shows where to look.
"""

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import Refusal, option
from covey.frame.design import Cases, Design, Frame, Learned
from covey.frame.models.model import ModelFrame
from covey.frame.terms import Category
from covey.queries import Count, Policy, Query, Request, Rows, Spread, check_size, run, sum_by

_DIRECTIONS = 8  # the most that are looked at
_SMALLEST_SHARE = 0.005  # of a direction, from which a person counts as one of those who hold it
_MERGE = "Merge levels, or leave the term out."
IF_SKEWED = (
    "if it is very skewed, take its logarithm. If it has a code such as -999, give that as "
    "`missing` in a schema."
)


def _variables(cases: Cases) -> Iterator[tuple[str, np.ndarray]]:
    """What is to be looked at, with its name."""
    design, columns = cases.design, cases.rows.columns
    for label in design.factors.keys() - set(design.frame.categories):
        yield label, cases.factors[label]
    for role in ("outcome", "offset"):
        if role in design.roles and (role == "offset" or cases.time is None):
            yield design.roles[role].label, getattr(cases, role)
    exempt = _event_codes(design)
    for expression in design.expressions:
        for step in expression.steps() if expression not in exempt else ():
            yield step.label, step.numbers(columns)
    products = [column for column in design.columns if len(column.factors) > 1]
    for column, values in zip(products, cases.values(products), strict=True):
        yield ":".join(label for label, _ in column.factors), values.astype(np.float64)


def _event_codes(design: Design) -> list[Any]:
    """That few people are censored says nothing of their other values."""
    if "time" not in design.roles:
        return []
    roles = [design.roles[role] for role in ("outcome", "competing") if role in design.roles]
    return [role for role in roles if role.tests_one_code]


def _sorted_variables(cases: Cases) -> list[tuple[str, np.ndarray]]:
    return sorted(_variables(cases), key=lambda named: named[0])


def _cells(cases: Cases) -> Iterator[tuple[np.ndarray, int]]:
    """Each row's cell and the number of cells: in all, by group, and in each crossing."""
    design = cases.design
    yield np.zeros(len(cases), np.intp), 1
    yield cases.group, len(design.groups)
    for labels in design.crossings:
        terms = [design.terms[label] for label in labels]
        shape = [len(term.levels) for term in terms if isinstance(term, Category)]
        check_size(*shape, 16)
        positions = [cases.factors[label] for label in labels]
        yield np.ravel_multi_index(positions, shape, mode="clip"), math.prod(shape)


def with_numbers(design: Design) -> list[tuple[str, ...]]:
    """The labels of each number, and of each product of numbers or of numbers and categories."""
    numbers = design.numbers
    products = [tuple(node.label for node in product) for product in design.products]
    crossed = [
        labels
        for labels in products
        if set(labels) & set(numbers) and set(labels) <= {*numbers, *design.frame.categories}
    ]
    return list(dict.fromkeys([*((label,) for label in numbers), *crossed]))


def categorical(design: Design, numbers: Iterable[tuple[str, Spread]]) -> set[str]:
    """The labels of the categories, and of those of these `numbers` that have only two values."""
    two_valued = (label for label, spread in numbers if spread.has_two_values)
    return {*design.frame.categories, *two_valued}


def cells_by_sides(
    cases: Cases, labels: tuple[str, ...], means: Mapping[str, float]
) -> tuple[np.ndarray, int]:
    """Each row's cell of a product, in which each number is below its mean or not, and the number
    of cells."""
    shape, positions = [], []
    for label in labels:
        term, values = cases.design.terms[label], cases.factors[label]
        shape.append(len(term.levels) if isinstance(term, Category) else 2)
        positions.append(values if isinstance(term, Category) else values >= means[label])
    check_size(*shape, 32)
    return np.ravel_multi_index(positions, shape, mode="clip"), math.prod(shape)


def _by_sides(
    cases: Cases, labels: tuple[str, ...], means: Mapping[str, float], outcome_mean: float
) -> dict[str, Any]:
    """About the cells of a product. In `by_side` the outcome is below its mean or not, and in
    `by_event` it is 0 or not."""
    cell, size = cells_by_sides(cases, labels, means)
    by_side, by_event = (
        cases.rows.count(2 * cell + is_higher, 2 * size).reshape(size, 2)
        for is_higher in (_outcome(cases) >= outcome_mean, _outcome(cases) != 0)
    )
    return {
        **_sizes(cases, cell, size),
        "by_side": (by_side, _elsewhere(by_side)),
        "by_event": (by_event, _elsewhere(by_event)),
    }


def _sizes(cases: Cases, cell: np.ndarray, size: int) -> dict[str, Any]:
    """For each cell its count, and the sums of its people's weights and of their squares."""
    of_person, weights = cases.rows.sums_by_person(cases.weight, cell)
    return {
        "count": cases.rows.count(cell, size),
        "weights": sum_by(of_person, np.array([weights, weights**2]).T, size),
    }


def _durations(cases: Cases, means: Mapping[str, float]) -> tuple[Spread, ...]:
    """How the times at risk lie around 0: in all, by group, and in the cells of each product. An
    offset like `log(days)` has them too. Without any, it is empty."""
    design = cases.design
    if cases.time is not None:
        durations = cases.duration
    elif cases.offset is not None and design.roles["offset"].node.calls("log", "np.log"):
        durations = np.exp(cases.offset)
    else:
        return ()
    cells = list(_cells(cases))
    if design.frame.baseline:  # a model of hazards shows only the time of all rows
        cells = cells[:1]
    else:
        cells += [cells_by_sides(cases, labels, means) for labels in with_numbers(design)]
    return tuple(cases.rows.spread(durations, cell, size) for cell, size in cells)


def _outcome(cases: Cases) -> np.ndarray:
    return np.zeros(len(cases)) if cases.outcome is None else cases.outcome


def _elsewhere(outcomes: Count) -> np.ndarray:
    """At a client, for each of two outcomes along the last axis: its rows, if none has that one."""
    return np.where(outcomes.rows == 0, outcomes.rows[..., ::-1], 0)


def _whitened(cases: Cases, centre: Any, scale: Any, transform: np.ndarray) -> np.ndarray:
    """The weighted columns and a constant, times `transform`."""
    columns = np.column_stack([np.ones(len(cases)), cases.matrix(centre, scale)])
    return (columns * np.sqrt(cases.weight)[:, None]) @ transform


@dataclass(frozen=True)
class EffectSums(Query):
    sends = "Sums of the model's variables and of their products, to check what they rest on"
    frame: Frame

    def measure(self, rows: Rows, learned: Learned, centre: Any, scale: Any) -> dict[str, Any]:
        cases = self.frame.cases(rows, learned)
        outcome = _outcome(cases)
        by_cell = [
            {
                **_sizes(cases, cell, size),
                "events": cases.rows.count(np.where(outcome > 0, cell, -1), size),
                "outcome": sum_by(cell, outcome, size),
            }
            for cell, size in _cells(cases)
        ]
        columns = _whitened(cases, centre, scale, np.eye(len(centre) + 1))
        known = (values[np.isfinite(values)] for _, values in _sorted_variables(cases))
        return {
            "variables": np.array([(values.sum(), len(values)) for values in known]).reshape(-1, 2),
            "cells": tuple(by_cell),
            "products": columns.T @ columns,
        }


@dataclass(frozen=True)
class EffectSpreads(Query):
    sends = "Sums of the model's variables' distances from their means, to check what they rest on"
    frame: Frame

    def measure(
        self, rows: Rows, learned: Learned, means: Any, outcomes: Any, **whitening: Any
    ) -> dict[str, Any]:
        cases = self.frame.cases(rows, learned)
        variables = list(zip(_sorted_variables(cases), means, strict=True))
        mean_of = {name: mean for (name, _), mean in variables}
        cells = zip(_cells(cases), outcomes, strict=True)
        outcome = _outcome(cases)
        columns = _whitened(cases, **whitening)
        leverage = cases.rows.by_person(np.square(columns).sum(axis=1))
        if cases.rows.person is not None:
            leverage = leverage[cases.rows.person]
        by_cell = [
            cases.rows.spread(outcome - mean[cell], cell, size) for (cell, size), mean in cells
        ]
        tables = [
            _by_sides(cases, labels, mean_of, outcomes[0][0])
            for labels in with_numbers(cases.design)
        ]
        return {
            "variables": tuple(
                cases.rows.spread(np.where(np.isfinite(values), values - mean, np.nan))
                for (_, values), mean in variables
            ),
            "outcomes": tuple((spread, _elsewhere(spread.count)) for spread in by_cell),
            "by_sides": tuple(tables),
            "durations": _durations(cases, mean_of),
            "by_leverage": (columns.T * leverage) @ columns,
        }


@dataclass(frozen=True)
class EffectDirections(Query):
    sends = "Counts of the people who hold a combination of the model's columns"
    frame: Frame

    def measure(self, rows: Rows, learned: Learned, **whitening: Any) -> dict[str, Any]:
        cases = self.frame.cases(rows, learned)
        shares = cases.rows.by_person(np.square(_whitened(cases, **whitening)))
        holds = shares >= _SMALLEST_SHARE
        return {"people": holds.sum(axis=0), "share": (shares * holds).sum(axis=0)}


def requests(frame: Frame) -> list[Request]:
    return [EffectSums(frame), EffectSpreads(frame), EffectDirections(frame)]


async def check(model: ModelFrame) -> None:
    """Refuses a model of which some part rests on too few people or sites."""
    await _check(model.ask, model.no_cases, model.means, model.scale)


def passes_alone(rows: Rows, frame: Frame, learned: Learned, centre: Any, scale: Any) -> bool:
    """At a client: whether the model would pass the checks on its rows alone."""

    async def ask(query: Query, **broadcast: Any) -> Any:
        return query.measure(rows, learned, **broadcast)

    try:
        run(_check(ask, frame.cases(rows.take(slice(0)), learned), centre, scale))
    except Refusal:
        return False
    return True


async def _check(
    ask: Callable[..., Awaitable[Any]], no_cases: Cases, centre: Any, scale: Any
) -> None:
    design, policy = no_cases.design, no_cases.rows.policy
    if policy.is_open:
        return
    frame, scaling = design.frame, {"centre": centre, "scale": scale}
    sums = await ask(EffectSums(frame), **scaling)
    if not all(np.isfinite(sums[name]).all() for name in ("products", "variables")):
        raise Refusal("The model's variables hold numbers too large to add up. Rescale them.")
    _check_cells(design, policy, sums["cells"])
    sizes, axes = np.linalg.eigh(sums["products"])
    spanned = sizes > 1e-13 * sizes.max()
    whitening = axes[:, spanned] / np.sqrt(sizes[spanned])
    totals, counts = sums["variables"].T
    outcomes = tuple(cell["outcome"] / np.maximum(cell["count"].rows, 1) for cell in sums["cells"])
    means = {"means": totals / np.maximum(counts, 1), "outcomes": outcomes}
    spreads = await ask(EffectSpreads(frame), **means, transform=whitening, **scaling)
    names = [name for name, _ in _sorted_variables(no_cases)]
    variables = list(zip(names, spreads["variables"], strict=True))
    for name, spread in variables:
        _check_variable(policy, name, spread)
    _check_outcome_by_level(design, policy, spreads["outcomes"])
    _check_two_valued(design, policy, categorical(design, variables), spreads)
    if spreads["durations"]:
        _check_durations(policy, *spreads["durations"])
    sizes, axes = np.linalg.eigh(spreads["by_leverage"])
    suspects = axes[:, sizes * policy.min_rows > 1][:, -_DIRECTIONS:]
    if suspects.size:
        held = await ask(EffectDirections(frame), transform=whitening @ suspects, **scaling)
        if policy.withholds_direction(held["people"], held["share"]).any():
            raise _too_few(policy, "A combination of the terms", "Leave one of them out.")


def _check_variable(policy: Policy, name: str, spread: Spread) -> None:
    if spread.varies:
        cure = "See that all sites record it, or leave it out."
        policy.require(spread.count[policy.stands_for_sites(spread)], f"In effect, {name}", cure)
    if not np.isfinite(spread.squares).all() or policy.withholds_spread(spread):
        raise Refusal(f"In effect, {name} rests on {policy.limits}. Leave it out, or {IF_SKEWED}")


def _check_outcome_by_level(design: Design, policy: Policy, outcomes: tuple[Any, ...]) -> None:
    frame, (_everyone, _by_group, *crossed) = design.frame, outcomes
    for labels, (spread, elsewhere) in zip(design.crossings, crossed, strict=True):
        what = f"The outcome in a level of {':'.join(labels)}"
        if frame.time is None and policy.sets_apart(spread).any():
            raise _too_few(policy, what, _MERGE)
        is_local = policy.is_local(spread.count, elsewhere) & spread.others_are_equal
        if frame.time is None or frame.baseline:
            policy.require(spread.count[is_local & _shown_outcomes(frame)], what, _MERGE)


def _check_two_valued(
    design: Design, policy: Policy, categories: set[str], spreads: dict[str, Any]
) -> None:
    """A number with two values is a category in effect, alone or in a product. The estimates and
    their errors give the counts of an outcome of two values in each cell, and the events of a
    count."""
    outcome, _ = spreads["outcomes"][0]
    if outcome.has_two_values:
        counted, is_shown = "by_side", _shown_outcomes(design.frame)
    else:
        counted, is_shown = "by_event", np.array([False, True])
    for labels, cell in zip(with_numbers(design), spreads["by_sides"] or (), strict=True):
        if categories.issuperset(labels):
            name, cure = f"value of {':'.join(labels)}", "Leave the term out."
            policy.require(cell["count"], f"A {name}", cure)
            _check_weights(policy, cell, f"a {name}")
            table, elsewhere = cell[counted]
            too_little = policy.few_people(table.people) | policy.is_local(table, elsewhere)
            policy.require(table[too_little & is_shown], f"The outcome at a {name}", cure)


def _check_durations(policy: Policy, overall: Spread, *by_cell: Spread) -> None:
    """In a small group one time often outweighs the rest, so it must be an outlier among all rows
    too."""
    cure = "If it has a code such as 99999, give that as `missing` in a schema."
    if policy.withholds_sum(overall).any():
        raise _too_few(policy, "Most of the time at risk", cure)
    if policy.dominate(overall).any() and any(policy.withholds_sum(each).any() for each in by_cell):
        raise _too_few(policy, "Most of a group's time at risk", cure)


def _shown_outcomes(frame: Frame) -> np.ndarray:
    """Of the lower and the higher outcome, those whose counts follow from the model. For hazards,
    only the events' do."""
    return np.array([not frame.baseline, True])


def _check_cells(design: Design, policy: Policy, cells: tuple[dict[str, Any], ...]) -> None:
    everyone, _, *crossed = cells
    levels = [f"a level of {':'.join(labels)}" for labels in design.crossings]
    for labels, cell in zip(design.crossings, crossed, strict=True):
        policy.require(cell["count"], f"A level of {':'.join(labels)}", _MERGE)
    for name, cell in zip(["all rows", "a group", *levels], cells, strict=True):
        _check_weights(policy, cell, name)
    events = everyone["events"]
    if design.frame.baseline and policy.few_people(events.people).any():
        raise _too_few(policy, "The event in all rows", "")
    if design.frame.time is not None and not policy.few_people(events.people).any():
        policy.require(events, "The event", "See that all sites record it.")
    if design.frame.baseline:
        for name, cell in zip(levels, crossed, strict=True):
            policy.require(cell["events"].of_people, f"The event in {name}", _MERGE)


def _check_weights(policy: Policy, cell: dict[str, Any], name: str) -> None:
    total, squares = cell["weights"].T
    if policy.withholds_weights(total, squares, cell["count"].people).any():
        cure = f"Trim {option('weights')}, or leave it out."
        raise _too_few(policy, f"Most of the weight of {name}", cure)


def _too_few(policy: Policy, what: str, cure: str) -> Refusal:
    return Refusal(f"{what} rests on fewer than {policy.min_rows} people. {cure}".strip())
