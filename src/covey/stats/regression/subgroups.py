"""Estimates within subgroups: for each variable, the model again with its interaction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from covey import frame as frames
from covey.core.errors import InputError, option
from covey.frame import Cohort, Frame
from covey.queries import together
from covey.stats.regression.fit import Fit


def analyses(analysis: Any, frame: Frame) -> dict[str, Any]:
    """For each of its `subgroups`, the analysis in which the first term interacts with that."""
    if not analysis.subgroups:
        return {}
    effect = _first_term(frame)
    interactions = {}
    for by in analysis.subgroups:
        formula = f"{analysis.formula} + {effect} * {_as_factor(frame, by)}"
        interactions[by] = replace(analysis, formula=formula, subgroups=(), by_site=False)
    return interactions


async def with_subgroups(analysis: Any, cohort: Cohort, frame: Frame, main: Any) -> Fit:
    """Awaits the `main` fit, and adds its subgroups."""
    interactions = analyses(analysis, frame)
    fit, *others = await together(main, *(each.run(cohort) for each in interactions.values()))
    pairs = zip(interactions, others, strict=True)
    within = {by: other.within(_first_term(frame), _as_factor(frame, by)) for by, other in pairs}
    fit.subgroups = within or None
    return fit


def checked(subgroups: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(frames.as_names(subgroups)) if subgroups else ()


def _first_term(frame: Frame) -> str:
    products = [product for product in frame.design(()).products if product]
    if not products or len(products[0]) > 1:
        raise InputError(
            f"For {option('subgroups')}, the formula's first term must be the one to estimate."
        )
    return _written(products[0][0])


def _as_factor(frame: Frame, by: str) -> str:
    """As the model has it, if that is as a category."""
    design, wanted = frame.design(()), frames.cells.find_column
    for label in frame.categories:
        if wanted([label, design.factors[label].label], by):
            return _written(design.calls[label])
    for label, expression in design.factors.items():
        if wanted([expression.label], by):
            raise InputError(
                f"{label} is a number in the formula. Write C({label}) there, or give "
                f"{option('subgroups')} a condition such as '{label} > 65'."
            )
    return f"C({by})"


def _written(factor: frames.Node) -> str:
    return frames.quoted(factor.value) if factor.kind == "name" else factor.label
