"""The preprocessing of a private model, and the guarantee of the whole.

Classes, levels and scales come from the schema. What that lacks takes a part of the budget.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey import TensorType, frame
from covey.core.errors import InputError, option, warn
from covey.data import Definition
from covey.frame import Cohort, cells
from covey.frame.cells import listed
from covey.privacy import Guarantee
from covey.queries import Request
from covey.tabular.inputs import features, noisy_profile, profile
from covey.tabular.inputs.features import Category, Feature, Number
from covey.tabular.inputs.label import FEW, Amount, Classes, Label
from covey.tabular.options import Protection, Target

USUAL_ROWS = 32  # a client is taken to have so many, since the true number must choose nothing
UNPROTECTED = (
    "the test results, the counts of rows and cells, each client's size and label counts, and "
    "the warnings, here and in the report. `covey export` writes the model without them",
    "the columns' names and types, and any schema, which are taken to be public",
)
_APART = "the classes, levels and scales"


@dataclass(frozen=True)
class Prepared:
    """`spent` has the `epsilon` and `delta` that finding the rest has taken, if that is private."""

    label: Label
    features: list[Feature]
    left_out: dict[str, str]
    spent: dict[str, float] | None


def remaining(budget: Protection, spent: dict[str, float] | None) -> Protection:
    """What is left for the rounds."""
    left: dict[str, Any] = {k: getattr(budget, k) - v for k, v in (spent or {}).items()}
    return dataclasses.replace(budget, **left)


def guarantee(of_rounds: Guarantee, spent: dict[str, float] | None) -> dict[str, Any]:
    """That of the whole model, by adding up. `covers` says whether the preprocessing is in it."""
    whole = vars(of_rounds) | {k: getattr(of_rounds, k) + v for k, v in (spent or {}).items()}
    now_covered = unprotected(spent)[len(UNPROTECTED) :] if spent else []
    whole["unprotected"] = [name for name in of_rounds.unprotected if name not in now_covered]
    return whole | {"covers": "model" if spent else "weights", "preprocessing": spent}


def unprotected(spent: dict[str, float]) -> list[str]:
    """For the run's own guarantee, which is that of the rounds."""
    more = f"epsilon {spent['epsilon']:.4g} and delta {spent['delta']:.4g}"
    learned = f"{_APART}: they took a further {more}, which adds to that of the rounds"
    return [*UNPROTECTED, learned] if spent["epsilon"] else [*UNPROTECTED]


class _Public(NamedTuple):
    """What is known without any rows, and the `kinds` of the columns that remain to be learned."""

    inputs: list[str]
    left_out: dict[str, str]
    levels: dict[str, list[str]]
    scales: dict[str, tuple[float, float]]
    kinds: noisy_profile.Kinds


def _public(cohort: Cohort, name: str, target: Target) -> _Public:
    types, agreed = frame.column_types(cohort.clients), profile.definitions(cohort.clients)
    others = profile.columns_in(cohort, but=name)
    left_out = {column: why.reason for column, why in features.ruled_out(cohort, others).items()}
    inputs = sorted(set(others) - left_out.keys())  # the first file must choose nothing
    text = {column for column, leaf in types.items() if leaf.dtype.kind == "U"}
    levels = {c: list(map(cells.level_name, agreed[c].levels)) for c in text & agreed.keys()}
    levels = {column: names for column, names in levels.items() if names}
    scales = {c: (0.5, 0.5) for c in inputs if types[c] == TensorType(bool)}
    for column, (low, high) in ((c, v.range) for c, v in agreed.items() if v.range):
        if column not in text:
            scales[column] = (low + high) / 2, (high - low) / 3
    classes = _public_classes(name, types[name], agreed.get(name), target)
    if classes:
        levels[name] = classes
    if classes or target.task == "classes":
        scales.pop(name, None)
    unknown = (column for column in (name, *inputs) if column not in levels | scales)
    kinds = {column: "classes" if column in text else "numbers" for column in unknown}
    if kinds.get(name) == "numbers":
        kinds[name] = target.task or "either"
    return _Public(inputs, left_out, levels, scales, kinds)


def requests(cohort: Cohort, name: str, target: Target, budget: Protection) -> list[Request]:
    """All that `prepare` may ask of a site."""
    kinds = _public(cohort, name, target).kinds
    return noisy_profile.requests(kinds, budget) if kinds else []


async def prepare(rows: Cohort, name: str, target: Target, budget: Protection) -> Prepared:
    """The label `name` and the features of the labelled training `rows`. The columns' names and
    types, the schema, and the number of those protected, count as public."""
    inputs, left_out, levels, scales, kinds = _public(rows, name, target)
    spent, is_text = {"epsilon": 0.0, "delta": 0.0}, profile.is_text(rows.clients, name)
    if kinds:
        learned = await noisy_profile.learn(rows.clients, name, kinds, budget)
        levels, scales, spent = levels | learned.levels, scales | learned.scales, learned.spent
    few = f"too few {budget.protect} share"
    cure = f"Give its levels or range in a {option('schema')}, which takes none of the budget"
    if name not in scales and len(levels.get(name, ())) < 2:
        raise InputError(f"The label {name!r} has values that {few} to learn them. {cure}.")
    label: Label
    if name in levels:
        numeric = not is_text and not {"true", "false"} & set(levels[name])
        label = Classes(name, levels[name], numeric, rest=target.one_vs_rest is not None)
    else:
        label = Amount(name, *scales[name])
    if not is_text and target == Target() and label.width != 2:
        taken, other = ("classes", "numbers") if label.classes else ("numbers", "classes")
        warn(f"The label {name!r} is taken as {taken}. If not, pass {option('task', other)}.")
    made: list[Feature] = []
    for column in inputs:
        names = levels.get(column)
        if names:
            made.append(Category(column, names, [1 / len(names)] * len(names)))
        elif column in scales:
            made.append(Number(column, *scales[column], 0.0))
        else:
            left_out[column] = f"values that {few}. {cure}"
    return Prepared(label, features.checked(made, left_out), left_out, spent)


def _public_classes(
    name: str, leaf: TensorType, agreed: Definition | None, target: Target
) -> list[str]:
    """The label's classes, if the options, its type or the schema show them."""
    if leaf.shape != () or (leaf.dtype.kind == "U" and target.task == "numbers"):
        raise InputError(f"The label {name!r} holds no plain numbers. Choose another.")
    if target.task == "numbers":
        return []
    known = list(map(cells.level_name, agreed.levels)) if agreed else []
    if target.one_vs_rest is not None:
        value = cells.level_name(target.one_vs_rest)
        if known and value not in known:
            raise InputError(f"{option('one_vs_rest')} is one of {listed(known)}, not {value!r}.")
        return [value, f"not {value}"]
    if agreed and agreed.range and target.task and np.ptp(agreed.range) <= FEW:
        low, high = agreed.range
        return list(map(str, range(math.ceil(low), math.floor(high) + 1)))
    return ["false", "true"] if leaf.dtype == bool else known
