"""Who was left out of a model, and the checks of those who remain."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.core.errors import InputError, Refusal, option
from covey.frame import cells, codings
from covey.frame.cohort import MISSING, WEIGHTLESS, Exclusion, Flow, near_miss
from covey.frame.models.census import coded_columns
from covey.frame.models.model import ModelFrame
from covey.frame.terms import Category


def has_unlisted(census: dict[str, Any]) -> bool:
    return any(count.rows[-1] for count in (*census["levels"], census["groups"]))


def check_cases(draft: ModelFrame) -> None:
    """Refuses rows that are wrong, and whatever rests on too little. No row is dropped for that."""
    census, design, policy = draft.census, draft.design, draft.policy
    for expression, rows in zip(design.expressions, census["near_misses"], strict=True):
        if rows:
            raise near_miss(expression.label)
    for label, rows in zip(design.checked_labels(), census["invalid"], strict=True):
        if rows:
            where = f"{rows:,} rows" if policy.is_open else "some rows"
            raise InputError(
                f"{label!r} is not finite in {where}, or is a time or a weight below 0, or an "
                "entry that is not before its time. Change it, or name its codes in "
                f"{option('missing')}."
            )
    if not census["cases"].rows:
        gaps = ", ".join(f"{name!r} in {rows:,}" for name, rows in _missing(draft).items())
        known = f" of {census['rows']:,}" if not policy.few_people(census["rows"]) else ""
        raise InputError(
            f"No rows remain{known}." + (f" Missing: {gaps}." if gaps and known else "")
        )
    policy.require(census["cases"], "The analysis", "Use variables and conditions that more have.")
    policy.require_unnoticed(
        census["weightless"].people, "A weight of 0", "Change the weights, or their trimming."
    )
    codings.refuse_shifted(coded_columns(design), census["shifted"], draft.cohort.variables, policy)
    counts = dict(zip(draft.frame.categories, census["levels"], strict=True))
    if design.grouping and not draft.frame.missing_group:
        counts[str(draft.frame.groups)] = census["groups"]
    for label, count in counts.items():
        cure = "Merge it with another, as in I(grade >= 3) or I(stage in [1, 2]), or leave it out."
        if label in design.factors and design.is_site(design.factors[label]):
            cure = "Write (1 | site), or stratify by site, which small sites can take part in."
        if count.rows[-1]:
            raise Refusal(
                f"A level of {label} rests on {policy.limits}. {cure} If sites spell a level "
                "differently, give a schema with each one's `codes`."
            )
        policy.require(count, f"A level of {label}", cure)


def checked(model: ModelFrame, steps: Sequence[Exclusion]) -> Flow:
    """The flow of a model that has only the levels that occur, if it can be fitted with them."""
    census, cohort = model.census, model.cohort
    _check_levels(model)
    terms = model.design.width
    if model.policy.withholds_model(terms, census["cases"].people):
        raise Refusal(
            f"Too many terms: {terms:,} need {terms * model.policy.min_rows:,} people at all sites "
            f"together, {model.policy.min_rows} for each. Use fewer terms, or a study with a lower "
            "--min-rows."
        )
    left_out = {MISSING: census["incomplete"], WEIGHTLESS: census["weightless"].rows}
    return Flow(
        rows=int(census["rows"]),
        left_out={reason: int(rows) for reason, rows in left_out.items() if rows},
        missing=_missing(model),
        analysed=int(census["cases"].rows),
        clients=len(cohort.clients),
        contributing=int(census["cases"].sites),
        people=int(census["people"]) if model.has_repeats else None,
        steps=list(steps) or None,
        absent=list(cohort.absent) or None,
    )


def _missing(model: ModelFrame) -> dict[str, int]:
    counts = zip(model.design.reads, model.census["missing"].tolist(), strict=True)
    return {name: rows for name, rows in counts if rows}


def _check_levels(model: ModelFrame) -> None:
    design, draft = model.design, model.draft
    for label, term in design.terms.items():
        if not isinstance(term, Category):
            continue
        if term.wanted_reference not in (None, *term.levels):
            raise InputError(
                f"{label} has no such level. Its levels are {cells.listed(term.levels)}."
            )
        if len(term.levels) < 2:
            raise InputError(
                f"{label} is {cells.listed(term.levels)} in all complete rows. Leave it out."
            )
    variables = [design.factors[label] for label in model.frame.categories]
    levels = [model.levels[label] for label in model.frame.categories]
    levels += [list(dict.fromkeys(names)) for names in zip(*design.groups, strict=True)]
    for expression, names in zip([*variables, *design.grouping], levels, strict=True):
        folded = [name.casefold() for name in names]
        alike = [name for name in names if folded.count(name.casefold()) > 1]
        if alike and not _is_agreed(model, expression.name):
            raise InputError(
                f"In {expression.label!r}, {cells.listed(alike)} differ only in letter case. Have "
                "all spell it alike, or give a schema: with `codes` if they are one level, and "
                "with `levels` if they are not."
            )
    named = [
        (x, draft.levels[label]) for x, label in zip(variables, model.frame.categories, strict=True)
    ]
    named += [(x, draft.groups) for x in design.grouping] if len(design.grouping) == 1 else []
    for (expression, names), together in zip(named, model.census["together"], strict=False):
        first, second = _apart(together)
        if len(first) > 1 and len(second) > 1 and not _is_agreed(model, expression.name):
            model.warn(
                f"In {expression.label!r}, no client with {cells.listed(names[n] for n in first)} "
                f"has {cells.listed(names[n] for n in second)}. If they code it differently, give "
                "a schema with each one's `codes`."
            )


def _is_agreed(model: ModelFrame, name: str | None) -> bool:
    variables = model.cohort.variables
    column = name and cells.find_column(variables, name)
    return not column or variables[column].from_schema


def _apart(together: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The levels that clients link to the first one, and the others that occur."""
    occurs = np.diag(together) > 0
    if not occurs.any():
        return np.zeros(0, int), np.zeros(0, int)
    linked = np.linalg.matrix_power(together > 0, len(together))[occurs.argmax()]
    return np.flatnonzero(linked), np.flatnonzero(occurs & ~linked)
