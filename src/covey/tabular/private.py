"""The preprocessing of a private model, and the guarantee of the whole.

Classes, levels and scales come from the schema. What that lacks takes a part of the budget.
"""

import dataclasses
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey import Dataset
from covey.core.errors import InputError, option, warn
from covey.core.types import STRING, TensorType
from covey.data import ClientData, split_within_clients
from covey.data.readers.tables.codebook import Definition
from covey.data.readers.tables.names import listed
from covey.data.remote import RemoteClients
from covey.privacy.guarantees import Guarantee
from covey.tabular import features, noisy_profile, reading, values
from covey.tabular.features import Category, Feature, Number
from covey.tabular.label import FEW, Amount, Classes, Label
from covey.tabular.options import Protection, Recipe, Target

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


def split(clients: ClientData, recipe: Recipe) -> tuple[ClientData, ClientData]:
    """No client's split depends on another's. One with a single row is held out by its id."""
    train, test = split_within_clients(clients, recipe.test_fraction, seed=recipe.seed)
    if isinstance(clients, RemoteClients):
        return train, test

    def part(usual: ClientData, other: ClientData) -> ClientData:
        def rows(name: str) -> Dataset:
            drawn = np.random.default_rng([recipe.seed, zlib.crc32(ascii(name).encode())]).random
            whole = len(clients.dataset(name)) == 1 and drawn() < recipe.test_fraction
            return (other if whole else usual).dataset(name)

        return ClientData.from_function(clients.client_ids, rows, element_type=clients.element_type)

    return part(train, test), part(test, train)


def remaining(budget: Protection, spent: dict[str, float] | None) -> Protection:
    """What is left for the rounds."""
    left: dict[str, Any] = {k: getattr(budget, k) - v for k, v in (spent or {}).items()}
    return dataclasses.replace(budget, **left)


def guarantee(of_rounds: Guarantee, spent: dict[str, float] | None) -> dict[str, Any]:
    """That of the whole model, by adding up. `covers` says whether the preprocessing is in it."""
    found = vars(of_rounds) | {k: getattr(of_rounds, k) + v for k, v in (spent or {}).items()}
    found["unprotected"] = [name for name in of_rounds.unprotected if not name.startswith(_APART)]
    return found | {"covers": "model" if spent else "weights", "preprocessing": spent}


def unprotected(spent: dict[str, float]) -> list[str]:
    """For the run's own guarantee, which is that of the rounds."""
    more = f"epsilon {spent['epsilon']:.4g} and delta {spent['delta']:.4g}"
    learned = f"{_APART}: they took a further {more}, which adds to that of the rounds"
    return [*UNPROTECTED, *[learned] * bool(spent["epsilon"])]


def prepare(
    rows: ClientData,
    name: str,
    agreed: Mapping[str, Definition],
    wanted: set[str],
    target: Target,
    budget: Protection,
) -> Prepared:
    """The label `name` and the features of the labelled training `rows`, given the `agreed`
    variables. The columns' names and types, and the number of those protected, count as public."""
    types, left_out = reading.column_types(rows), {}
    for column in (column for column in types if column != name):
        if why := features.ruled_out(column, types[column], agreed.get(column), column in wanted):
            left_out[column] = why
    inputs = sorted(types.keys() - left_out.keys() - {name})  # the first file must choose nothing
    text = {column for column, leaf in types.items() if leaf.dtype == STRING}
    levels = {c: list(map(values.category, agreed[c].levels)) for c in text & agreed.keys()}
    levels = {column: own for column, own in levels.items() if own}
    scales = {c: (0.5, 0.5) for c in inputs if types[c] == TensorType(bool)}
    for column, (low, high) in ((c, v.range) for c, v in agreed.items() if v.range):
        scales |= {} if column in text else {column: ((low + high) / 2, (high - low) / 3)}
    if classes := _public_classes(name, types[name], agreed.get(name), target):
        levels[name] = classes
    if classes or target.task == "classes":
        scales.pop(name, None)
    unknown = (column for column in (name, *inputs) if column not in levels | scales)
    kinds = {column: "classes" if column in text else "numbers" for column in unknown}
    if kinds.get(name) == "numbers":
        kinds[name] = target.task or "either"
    spent = {"epsilon": 0.0, "delta": 0.0}
    if kinds:
        found = noisy_profile.learn(rows, name, kinds, budget)
        levels, scales, spent = levels | found.levels, scales | found.scales, found.spent
    few = f"too few {budget.protect} share"
    cure = f"Give its levels or range in a {option('schema')}, which takes none of the budget"
    if name not in scales and len(levels.get(name, ())) < 2:
        raise InputError(f"The label {name!r} has values that {few} to learn them. {cure}.")
    label: Label
    if name in levels:
        numeric = name not in text and not {"true", "false"} & set(levels[name])
        label = Classes(name, levels[name], numeric, rest=target.one_vs_rest is not None)
    else:
        label = Amount(name, *scales[name])
    if name not in text and target == Target() and label.width != 2:
        taken, other = ("classes", "numbers") if label.classes else ("numbers", "classes")
        warn(f"The label {name!r} is taken as {taken}. If not, pass {option('task', other)}.")
    made: list[Feature] = []
    for column in inputs:
        if own := levels.get(column):
            made.append(Category(column, own, [1 / len(own)] * len(own)))
        elif column in scales:
            made.append(Number(column, *scales[column], 0.0))
        else:
            left_out[column] = f"values that {few}. {cure}"
    return Prepared(label, features.checked(made, left_out), left_out, spent)


def _public_classes(
    name: str, leaf: TensorType, agreed: Definition | None, target: Target
) -> list[str]:
    """The label's classes, if the options, its type or the schema show them."""
    if leaf.shape != () or (leaf.dtype == STRING and target.task == "numbers"):
        raise InputError(f"The label {name!r} holds no plain numbers. Choose another.")
    if target.task == "numbers":
        return []
    known = list(map(values.category, agreed.levels)) if agreed else []
    if target.one_vs_rest is not None:
        if (value := values.category(target.one_vs_rest)) not in (known or [value]):
            raise InputError(f"{option('one_vs_rest')} is one of {listed(known)}, not {value!r}.")
        return [value, f"not {value}"]
    if agreed and agreed.range and target.task and np.ptp(agreed.range) <= FEW:
        low, high = agreed.range
        return list(map(str, range(math.ceil(low), math.floor(high) + 1)))
    return ["false", "true"] if leaf.dtype == bool else known
