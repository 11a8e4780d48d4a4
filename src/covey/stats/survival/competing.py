"""Splits a column of causes into the event of interest, competing events, and censoring."""

from collections.abc import Sequence
from typing import Any

from covey import frame as frames
from covey.core.errors import InputError, option
from covey.frame import Cohort, ModelFrame, cells
from covey.stats import outcomes

Code = str | float
Codes = Code | Sequence[Code] | None

_CENSORED = ("0", "censored", "censor", "alive", "none", "no")  # what needs no saying


def as_levels(codes: Codes) -> tuple[str, ...]:
    return () if codes is None else tuple(map(cells.level_name, frames.as_names(codes)))


def checked_cause(cause: Code, column: str) -> str:
    levels = as_levels(cause)
    if len(levels) != 1:
        raise InputError(f"{option('cause')} is one value of {column!r}.")
    return levels[0]


def roles(
    cohort: Cohort | None, column: str, cause: str, censored: Sequence[str]
) -> dict[str, str]:
    """The `outcome` and the `competing` event of a frame."""
    if cohort is None:
        return {"outcome": column}
    name = cells.spelled(cohort.variables, column)
    variable = cohort.variables[name]
    is_text = frames.column_types(cohort.clients)[name].dtype.kind not in "biuf"
    if not censored:
        usual = [spelled for word in _CENSORED for spelled in (word, word.title(), word.upper())]
        listed = [level for level in variable.levels if level in usual]
        censored = listed or (
            list(dict.fromkeys(usual)) if is_text and not variable.levels else ["0"]
        )
    if cause in censored:
        raise InputError(
            f"{cause!r} cannot be both the {option('cause')} and {option('censored')}."
        )
    written = [_written(code, is_text) for code in (cause, *censored)]
    name = frames.quoted(name)
    return {
        "outcome": f"{name} == {written[0]}",
        "competing": f"{name} not in [{', '.join(written)}]",
    }


def _written(code: str, is_text: bool) -> str:
    if not is_text and code.replace(".", "", 1).lstrip("-").isdigit():
        return code
    return f'"{code}"' if "'" in code else f"'{code}'"


async def label(
    model: ModelFrame, codes: dict[str, Any], censored: Sequence[str], competing: int
) -> str:
    """The event in words. Which value stands for censoring is never guessed from a column that has
    none of the usual ones."""
    outcome = await outcomes.settle(model, codes, binary=True)
    if not censored and model.sums["outcome"] + competing == model.flow.analysed:
        raise InputError(
            f"Which value stands for censoring? None of {outcome.label} is a usual one, such as 0. "
            f"Give it as {option('censored')}, even if no row has it."
        )
    return outcome.label
