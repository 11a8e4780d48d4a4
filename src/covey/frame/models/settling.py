"""Settles a model frame: agrees on levels and knots, counts who is left out, and has the policy
check what remains."""

import itertools
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from covey.core.errors import InputError, option
from covey.frame import cells
from covey.frame.cohort import Cohort, Selection
from covey.frame.design import Frame
from covey.frame.formulas import syntax
from covey.frame.formulas.expressions import BOOLEAN_LEVELS
from covey.frame.models import checks, effects, outliers
from covey.frame.models.census import Census, ColumnSums
from covey.frame.models.model import Levels, ModelFrame
from covey.frame.summaries import levels as level_search
from covey.frame.summaries import numbers
from covey.frame.summaries.categories import DIGITS
from covey.frame.tables.reading import Blanked, column_types
from covey.frame.tables.views import Identified, Where
from covey.frame.terms import SplineSettings
from covey.queries import Request, together

Found = TypeVar("Found")

MOST_LEVELS = 1000
_MOST_GUESSED = 200  # columns or groups, beyond which the first round waits for the census

# The classes of all that `read` and `analyse` may ask, for a study's program to list.
MODEL_QUERIES: tuple[type[Request], ...] = (
    *(Blanked, Identified, Where, Selection, Census, ColumnSums),
    *map(type, effects.requests(Frame())),
    *map(type, outliers.outlier_requests(Frame())),
    *map(type, numbers.requests(Frame())),
    *map(type, level_search.requests(Frame())),
)


def frame_requests(cohort: Cohort, frame: Frame) -> list[Request]:
    """All that `analyse` itself may ask of a site, for a frame that is resolved."""
    asked = [*cohort.requests(), Census(frame), ColumnSums(frame), *effects.requests(frame)]
    for variable in _splines(cohort, frame).values():
        asked += numbers.requests(variable)
    return [*asked, *level_search.requests(frame)]


async def model_frame(cohort: Cohort, frame: Frame) -> ModelFrame:
    """The frame, counted and checked."""

    async def itself(model: ModelFrame, _: None) -> ModelFrame:
        return model

    return await analyse(cohort, frame, itself)


async def analyse(
    cohort: Cohort,
    frame: Frame,
    method: Callable[[ModelFrame, Any], Awaitable[Found]],
    first: Callable[[ModelFrame], Awaitable[Any]] | None = None,
) -> Found:
    """Awaits `method(model, answer)` in as few rounds as can be.

    The `answer` is that of `first(draft)`, which shares the round of the census. The draft may have
    levels and groups without rows: see `kept_columns` and `kept_cells`. The policy's checks share
    the rounds of the method, whose result is given only once they have passed.
    """
    frame = frame.resolved(cohort.variables, cohort.client)
    candidates, guessed = _candidates(cohort, frame)
    unknown = [label for label in candidates if not candidates[label]]
    searched, knots = await together(
        level_search.find(cohort.clients, frame, unknown), _knots(cohort, frame)
    )
    draft = _with_levels(cohort, frame, candidates | searched, knots)
    census, opening, steps = await together(
        draft.ask(Census(frame)), _opening(draft, first, if_small=True), cohort.steps()
    )
    if guessed and checks.has_unlisted(census):
        searched |= await level_search.find(cohort.clients, frame, guessed)
        draft = _with_levels(cohort, frame, candidates | searched, knots)
        census, opening = await together(draft.ask(Census(frame)), _opening(draft, first, True))
    model = _counted(draft, census)
    model.flow = checks.checked(model, steps)
    if opening is None:
        model.draft = model
        opening = await _opening(model, first, if_small=False)
    _set_scale(model, opening[0])
    return (await together(effects.check(model), method(model, opening[1])))[1]


async def _opening(
    draft: ModelFrame, first: Callable[[ModelFrame], Awaitable[Any]] | None, if_small: bool
) -> Any:
    sizes = [draft.design.width, len(draft.design.groups)]
    if if_small and (max(sizes) > _MOST_GUESSED or not all(draft.levels.values())):
        return None
    sums = draft.ask(ColumnSums(draft.frame))
    return await together(sums, first(draft)) if first else [await sums, None]


def _set_scale(model: ModelFrame, sums: dict[str, Any]) -> None:
    if any(np.isnan(total).any() for total in sums.values()):
        raise InputError("The model's columns hold numbers too large to add up. Rescale them.")
    model.sums = sums
    model.means, squares = sums["columns"][model.kept_columns].T / model.census["cases"].rows
    variance = np.maximum(squares - model.means**2, 1e-15 * squares)
    model.scale = np.where(variance > 0, np.sqrt(variance), 1)
    if model.design.has_intercept:
        model.scale[0] = 1


def _candidates(cohort: Cohort, frame: Frame) -> tuple[Levels, list[str]]:
    """The levels that are known without asking, or none; and the labels for which they are guesses.
    Numbers that stand for categories are mostly digits, and a right guess saves two rounds."""
    variables = cohort.variables
    design = frame.design(column_types(cohort.clients))
    categories = {label: design.factors[label] for label in frame.categories}
    categories |= {expression.label: expression for expression in design.grouping}
    candidates, guessed = {}, []
    for label, expression in categories.items():
        if design.is_site(expression):
            cohort.policy.require_by_site("The site as a variable")
            candidates[label] = cells.in_order(cohort.clients.client_ids)
            continue
        kind = expression.kind(variables)
        variable = variables[cells.spelled(variables, expression.name)] if expression.name else None
        listed = variable.levels if variable else ()
        candidates[label] = list(filter(None, dict.fromkeys(map(cells.level_name, listed))))
        if kind == "boolean":
            candidates[label] = BOOLEAN_LEVELS
        elif kind == "number" and not cohort.policy.is_open:
            candidates[label] = DIGITS
            guessed.append(label)
        elif variable and listed and not variable.from_schema:  # some files may have more
            guessed.append(label)
    return candidates, guessed


def _with_levels(
    cohort: Cohort, frame: Frame, levels: Levels, knots: Mapping[str, Sequence[float]]
) -> ModelFrame:
    design, variables = frame.design(column_types(cohort.clients)), cohort.variables
    named = design.factors | {expression.label: expression for expression in design.grouping}
    for label, names in levels.items():
        if len(names) > MOST_LEVELS:
            raise InputError(f"{label!r} has over {MOST_LEVELS:,} levels. Merge them.")
        column = cells.find_column(variables, named[label].name or "")
        order = list(map(cells.level_name, variables[column].levels if column else ()))
        levels[label] = sorted(names, key=lambda name: [*order, name].index(name))
    gap = [""] if frame.missing_group else []
    by_variable = [[*levels[expression.label], *gap] or [""] for expression in design.grouping]
    if math.prod(map(len, by_variable)) > 10 * MOST_LEVELS:
        raise InputError(f"{frame.groups!r} makes too many groups. Merge some of its levels.")
    return ModelFrame(cohort, frame, levels, knots, list(itertools.product(*by_variable)))


def _counted(draft: ModelFrame, census: dict[str, Any]) -> ModelFrame:
    """Without the levels and groups that have no rows."""
    draft.census = census
    checks.check_cases(draft)
    counts = dict(zip(draft.frame.categories, census["levels"], strict=True))
    levels = {
        label: list(itertools.compress(draft.levels[label], count.rows))
        for label, count in counts.items()
    }
    has_rows = census["groups"].rows[:-1] > 0
    groups = list(itertools.compress(draft.design.groups, has_rows))
    model = ModelFrame(draft.cohort, draft.frame, levels, draft.knots, groups)
    model.draft, model.census = draft, census | {"groups": census["groups"][:-1][has_rows]}
    return model


def _splines(cohort: Cohort, frame: Frame) -> dict[str, Frame]:
    """For each spline, the frame that describes its variable."""
    design, frames = frame.design(column_types(cohort.clients)), {}
    for label, call in design.calls.items():
        if call.calls("ns"):
            variable = design.factors[label]
            text = syntax.quoted(variable.name) if variable.name else variable.label
            frames[label] = Frame(described=(text,))
    return frames


async def _knots(cohort: Cohort, frame: Frame) -> dict[str, list[float]]:
    """As in R, they come from all rows that have the variable, complete or not."""
    calls = frame.design(column_types(cohort.clients)).calls

    async def of_spline(label: str, described: Frame) -> list[float]:
        settings = SplineSettings.of(calls[label])
        inner, ends = list(settings.knots or ()), list(settings.boundary or ())
        if not ends or (not inner and settings.df > 1):
            model, (name,) = ModelFrame(cohort, described, {}, {}, [()]), described.described
            first = await numbers.first_pass(model, [name])
            if not first[name].count.rows[0]:
                raise InputError(f"{name} is missing in all rows.")
            shares = [] if inner else [knot / settings.df for knot in range(1, settings.df)]
            quantiles, outermost = await together(
                numbers.quantiles(model, first, shares),
                numbers.outermost(model, name, first[name]),
            )
            inner, ends = inner or quantiles[name][0].tolist(), ends or outermost
        knots = [ends[0], *inner, ends[1]]
        if not (np.diff(knots) > 0).all():
            raise InputError(
                f"The knots of {label} are not all different and within its boundary, or rest on "
                f"too few people. Lower its df, or give {option('knots')} and {option('boundary')} "
                "in it."
            )
        return knots

    splines = _splines(cohort, frame)
    knots = await together(*(of_spline(label, described) for label, described in splines.items()))
    return dict(zip(splines, knots, strict=True))
