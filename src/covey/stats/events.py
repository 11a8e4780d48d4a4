"""Which values of an outcome are events. A coding is understood or refused, never guessed."""

import itertools

import numpy as np

from covey import Dataset
from covey.core.errors import InputError
from covey.data.built_ins import Measure, check_size
from covey.data.readers.tables.names import listed
from covey.stats.cohort import Cohort
from covey.stats.design import Design
from covey.stats.questions import total
from covey.stats.syntax import Node
from covey.stats.variables import Variable

# The values that are events, and those that are not.
_CODINGS = [
    (["1", "true", "yes", "y"], ["0", "false", "no", "n"]),
    (["2"], ["1"]),
    (["dead", "died", "death", "deceased", "event"], ["alive", "living", "censored"]),
    (["positive", "pos"], ["negative", "neg"]),
    (["present"], ["absent"]),
    (["case"], ["control"]),
]
_MOST_CODES = 10
_KNOWN = list(dict.fromkeys(itertools.chain(*itertools.chain(*_CODINGS))))


def settle(cohort: Cohort, shares: bool = False) -> str:
    """Tells the cohort which values are events, and says so in words. With `shares`, an outcome of
    other numbers is left as it is."""
    outcome = cohort.design.roles["outcome"]
    if outcome.node.kind != "name" and outcome.truth:
        return outcome.title + _others(cohort, outcome)
    *counts, others = cohort.ask(_codes, codes=_KNOWN, fold=True).sum(axis=0).tolist()
    found = {code for code, count in zip(_KNOWN, counts, strict=True) if count}
    if others and shares and not outcome.text:
        return outcome.title
    name = outcome.title if outcome.title.replace(".", "_").isidentifier() else f"`{outcome.title}`"
    if "cens" in outcome.title.casefold() or "cnsr" in outcome.title.casefold():
        raise InputError(
            f"{outcome.title!r} may mark the events or the censored rows. Say which value is the "
            f'event, as in "{name} == 0".'
        )
    for events, rest in _CODINGS:
        if not others and found <= {*events, *rest}:
            cohort.change(events=events)
            if events == ["2"]:
                cohort.warn(
                    f"{outcome.title!r} is coded 1 and 2, and 2 is taken as the event, as in R. To "
                    f'choose, write "{name} == 2" or "{name} == 1".'
                )
            elif found == {"1"}:
                cohort.warn(f"{outcome.title!r} is always 1, and all rows are taken as events.")
            return f"{outcome.title} = {' or '.join(sorted(found & {*events}) or events[:1])}"
    seen = list(_values(cohort, outcome, None))
    example = seen[-1] if seen and not outcome.text else repr(seen[-1] if seen else "dead")
    raise InputError(
        f"Which value of {outcome.title!r} is the event? It has {listed(seen, 10) or 'rare values'}"
        f'. Say so, as in "{name} == {example}". If the sites code it differently, have them agree.'
    )


def _values(cohort: Cohort, variable: Variable, event: str | None) -> dict[str, list[int]]:
    """How often each value occurs at the clients that lack the `event`, and at the others."""
    (codes,) = cohort.candidates([variable])
    codes = list(dict.fromkeys([*codes, *filter(None, [event])]))
    counts = cohort.ask(_codes, codes=codes, event=event).T.tolist()
    least = max(cohort.least, 1)
    return {code: own for code, own in zip(codes, counts, strict=False) if sum(own) >= least}


def _others(cohort: Cohort, outcome: Variable) -> str:
    """Checks `status == 'dead'` against clients that write it otherwise, and lists the rest."""
    if not outcome.match:
        return ""
    column, event = outcome.match
    found = _values(cohort, _column(cohort.design, column), event)
    if event not in found:
        raise InputError(
            f"Too few rows, or none, have {event!r} in {column!r}. It has {listed(found, 10)}."
        )
    if len(found) > _MOST_CODES:  # a measurement, and no coding
        return ""
    stray = [code for code, (_, elsewhere) in found.items() if not elsewhere]
    message = (
        f"In {column!r}, only clients that never have {event!r} have {listed(stray, 10)}. If "
        "they code it differently, their events would be lost: have all code it alike."
    )
    if len(stray) > 1:
        raise InputError(message)
    if stray:
        cohort.warn(message)
    return f" (other values: {listed([code for code in found if code != event], 10) or 'none'})"


def _column(design: Design, name: str) -> Variable:
    return Variable(Node("name", name, name), design.types, [])


@total("codes", "Counts of the outcome's values", additive=False)
def _codes(
    design: Design, *, codes: list[str], fold: bool = False, event: str | None = None
) -> Measure:
    """In all rows that have one. The last count is of other values."""
    check_size(len(codes))
    outcome, places = design.roles["outcome"], dict(zip(codes, itertools.count()))
    outcome = _column(design, outcome.match[0]) if outcome.match else outcome

    def measure(dataset: Dataset) -> np.ndarray:
        names, rows = outcome.categories(dataset.columns())
        own = [places.get(n.casefold() if fold else n, len(codes)) if n else -1 for n in names]
        found = np.zeros((2, len(codes) + 1), np.int64)
        at = np.array(own, np.intp)[rows]
        found[int(event in names)] = np.bincount(at[at >= 0], minlength=len(codes) + 1)
        return found

    return measure
