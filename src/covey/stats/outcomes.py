"""Which values of an outcome are events. A coding is understood or refused, and never guessed."""

import itertools
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey import frame as frames
from covey.core.errors import InputError
from covey.data import ClientData
from covey.frame import (
    EVENT_CODINGS,
    Cohort,
    Expression,
    Frame,
    Learned,
    ModelFrame,
    cells,
    summaries,
)
from covey.queries import Count, Query, Request, Rows
from covey.stats.survival import timeline

_WORDS = list(
    dict.fromkeys([*itertools.chain(*itertools.chain(*EVENT_CODINGS)), *summaries.DIGITS])
)
_BUCKETS = 61  # for other codes, by their hashes
_MOST_CODES = 10  # a column with more values holds a measurement
_ENOUGH = 10  # rows of each of two codes, for it to be no chance that no site has both


@dataclass(frozen=True)
class Codes(Query):
    """About the outcome, or the column that it tests, in all rows that have it."""

    sends = "Counts of the outcome's values"
    most_asks = 2
    frame: Frame

    def is_additive(self, clients: ClientData) -> bool:
        """Which codes a client has together matters only for a test of equality."""
        outcome = self.frame.design(clients.variables).roles["outcome"]
        return outcome.equality is None and not self.frame.uses_site(clients)

    def measure(self, rows: Rows, learned: Learned) -> dict[str, Any]:
        design = self.frame.design(rows.columns, learned)
        cases, outcome = design.cases(rows), design.roles["outcome"]
        column = _coded_column(outcome)
        code = np.full(len(rows), -1)
        if column is not None:
            code = _codes(
                rows.columns[cells.spelled(rows.columns, column)], fold=bool(outcome.name)
            )
        count = rows.count(code, len(_WORDS) + _BUCKETS)
        timed = np.zeros((2, 2), np.int64)
        if "time" in design.roles:
            events, has_time = design.role("outcome", rows), np.isfinite(design.role("time", rows))
            cell = np.where(np.isnan(events), -1, 2 * (events > 0) + has_time)
            timed = np.bincount(cell + 1, minlength=5)[1:].reshape(2, 2)
        y = cases.outcome
        return {
            "count": count,
            "together": np.outer(count.sites, count.sites),
            "timed": timed,
            "censored": cases.rows.count_where(~timeline.any_event(cases)),
            "beyond": np.array([np.any(y < 0), np.any(y > 1), np.any(y != np.trunc(y))]),
        }


def _coded_column(outcome: Expression) -> str | None:
    return next(outcome.node.columns()) if outcome.name or outcome.tests_one_code else None


def _codes(column: Any, fold: bool) -> np.ndarray:
    """For each cell, its position among the known words, or after them its bucket."""
    if not cells.is_text(column) and column.dtype != bool:  # it may be a measurement
        values = cells.numbers(column)
        is_digit = values == np.trunc(values.clip(0, 9))
        digits = np.array([_WORDS.index(digit) for digit in summaries.DIGITS])
        others = len(_WORDS) + (np.nan_to_num(values) * 1009 % _BUCKETS).astype(np.intp) % _BUCKETS
        codes = np.where(is_digit, digits[np.where(is_digit, values, 0).astype(np.intp)], others)
        return np.where(np.isnan(values), -1, codes)
    names, codes = cells.categories(column)
    return np.array([_code(name.casefold() if fold else name) for name in names], np.intp)[codes]


def _code(name: str) -> int:
    if name in _WORDS:
        return _WORDS.index(name)
    return len(_WORDS) + cells.hashed(name) % _BUCKETS if name else -1


@dataclass(frozen=True)
class Outcome:
    """What an outcome is, in words, and what its complete cases hold."""

    label: str
    is_binary: bool
    is_negative: bool
    is_above_one: bool
    is_fractional: bool


def requests(cohort: Cohort, frame: Frame) -> list[Request]:
    described = _described(frame.design(frames.column_types(cohort.clients)).roles["outcome"])
    return [Codes(frame), *(summaries.requests(described) if described else ())]


def first(draft: ModelFrame) -> Awaitable[dict[str, Any]]:
    return draft.ask(Codes(draft.frame))


def seen(codes: dict[str, Any]) -> set[str]:
    """The outcome's values, with "" for any that is no usual code. They are not for showing."""
    rows = codes["count"].rows
    return {*itertools.compress(_WORDS, rows), *([""] if rows[len(_WORDS) :].any() else [])}


async def settle(
    model: ModelFrame, codes: dict[str, Any], binary: bool, shares: bool = False
) -> Outcome:
    """From the answer of `first`. An outcome that is to be `binary` must be coded so, unless it may
    hold `shares`. Text and conditions always must."""
    outcome = model.design.roles["outcome"]
    kind = outcome.kind(model.cohort.variables)
    label, (is_negative, is_above_one, is_fractional) = model.label(outcome), codes["beyond"] > 0
    binary = (binary and not (shares and is_fractional)) or kind != "number"
    if binary and outcome.name:
        label = await _of_column(model, outcome, codes)
    elif outcome.equality:
        label = outcome.label + await _other_values(model, outcome, codes)
    elif binary and codes["beyond"].any():
        raise InputError(
            f"{outcome.label!r} must be a condition, such as status == 2, or hold 0 and 1."
        )
    if "time" in model.design.roles and binary:
        _check_times(model, codes["timed"])
        if np.count_nonzero(codes["count"].rows) > _MOST_CODES:
            # Few people may be censored, but a test of a measurement must not set them apart.
            cure = "Give a column that has the event."
            model.policy.require(codes["censored"].of_people, f"Not having {outcome.label}", cure)
    return Outcome(label, binary, bool(is_negative), bool(is_above_one), bool(is_fractional))


def _described(outcome: Expression) -> Frame | None:
    column = _coded_column(outcome)
    return None if column is None else Frame(described=(frames.quoted(column),))


async def _values(model: ModelFrame, outcome: Expression, count: Count) -> list[str]:
    """The column's values that may be named."""
    described = _described(outcome)
    assert described
    if count.rows[len(_WORDS) :].any() or outcome.name:
        (values,) = (
            await summaries.find_levels(model.clients, described, described.described)
        ).values()
        return values
    shown = (count.rows > 0) & ~model.policy.withholds(count)
    return cells.in_order(itertools.compress(_WORDS, shown))


async def _of_column(model: ModelFrame, outcome: Expression, codes: dict[str, Any]) -> str:
    count = codes["count"]
    name = cells.spelled(model.cohort.variables, str(outcome.name))
    written = frames.quoted(name)
    if "cens" in name.casefold() or "cnsr" in name.casefold():
        raise InputError(
            f"{name!r} may mark the events or the censored rows. Say which value is the event, as "
            f'in "{written} == 0".'
        )
    for events, others in EVENT_CODINGS:
        if seen(codes) <= {*events, *others}:
            if seen(codes) == {"1"}:
                model.warn(f"{name!r} is always 1, and all rows are taken as events.")
            shown = set(
                itertools.compress(_WORDS, (count.rows > 0) & ~model.policy.withholds(count))
            )
            return f"{name} = {' or '.join(sorted(shown & set(events)) or events[:1])}"
    values = await _values(model, outcome, count)
    example = values[-1] if values else "dead"
    if outcome.kind(model.cohort.variables) == "text":
        example = repr(example)
    known = cells.listed(values, 10) or "rare values"
    written_values = {value.casefold() for value in values}
    if values and any(written_values <= {*events, *others} for events, others in EVENT_CODINGS):
        known += ", and some other value that is too rare to show"
    raise InputError(
        f"Which value of {name!r} is the event? It has {known}. Say so, as in "
        f'"{written} == {example}". If the sites code it differently, have them agree.'
    )


async def _other_values(model: ModelFrame, outcome: Expression, codes: dict[str, Any]) -> str:
    """Checks `status == 'dead'` against clients that write it otherwise, and lists the rest."""
    assert outcome.equality
    (column, event), count = outcome.equality, codes["count"]
    variable = model.cohort.variables[cells.spelled(model.cohort.variables, column)]
    if np.count_nonzero(count.rows) > _MOST_CODES or variable.type == "boolean":
        return ""
    values = list(variable.levels) if variable.from_schema else []
    values = values or await _values(model, outcome, count)
    tested = model.sums["outcome"]
    if tested == (0 if outcome.node.kind == "==" else model.flow.analysed) and event not in values:
        raise InputError(f"No row has {event!r} in {column!r}. It has {cells.listed(values, 10)}.")
    rows = np.where(model.policy.few_people(count.people), 0, count.rows)
    fewer = np.minimum.outer(rows, rows)[codes["together"] == 0].max(initial=0)
    if fewer and not variable.levels:
        message = (
            f"In {column!r}, some values never occur at the same client. If the clients code it "
            "differently, events would be lost: have all code it alike. If not, say so by writing "
            f'"{frames.quoted(column)} in [{event if event.isdigit() else repr(event)}]".'
        )
        if fewer >= _ENOUGH:
            raise InputError(message)
        if model.flow.analysed >= _ENOUGH**2 * np.count_nonzero(rows) and fewer > 1:
            model.warn(message)
    others = cells.listed([value for value in values if value != event], 10)
    return f" (other values: {others or 'none'})"


def _check_times(model: ModelFrame, timed: np.ndarray) -> None:
    """`timed` counts the rows without and with the event, by whether they have a time."""
    lacking = timed[:, 0] / np.maximum(timed.sum(axis=1), 1)
    worse = int(lacking.argmax())
    is_lopsided = lacking[worse] >= 2 * lacking[1 - worse] + 0.2
    if not is_lopsided or timed[worse, 0] < max(model.policy.least, 5):
        return
    who, name = ("without the event", "with the event")[worse], model.design.roles["time"].label
    raise InputError(
        f"The time, {name!r}, is missing far more often for the rows {who}, and to leave those out "
        "would bias the result. Give each row a time: until the event, or until follow-up ended."
    )
