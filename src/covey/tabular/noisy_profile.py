"""Learns the levels and scales of columns, with differential privacy for each client or each row.

Three sums get Gaussian noise, and to each a client, or a row, adds a vector of at most length 1.
The first has votes for levels and magnitudes, of which those above a threshold are kept, as in Gopi
et al., "Differentially private set union", 2020. The others give the means and the spreads.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from covey import Dataset, Type, analytics, privacy
from covey.analytics.noise import gaussian
from covey.analytics.query import apply
from covey.core.datasets.table import Column
from covey.core.errors import Refusal, option
from covey.data import ClientData
from covey.data.built_ins import Measure, check_size, summed, view
from covey.data.readers.tables.names import listed
from covey.data.remote import MIN_ROWS, RemoteClients
from covey.queries import keyed as sparse
from covey.tabular import features, profile, values
from covey.tabular.label import FEW
from covey.tabular.options import Protection

Kinds = dict[str, str]  # by column: classes, numbers, or either
Votes = dict[tuple[str, str], float]  # by column and ballot

_SUMS = (0.6, 0.2, 0.2)  # how the three sums share the budget, in 1 / variance
_VOTES, _MOST_COLUMNS = 5, 200  # a client names so many levels of a column
_LEVEL, _POWER, _MOST_POWER = "=", "^", 100  # a ballot names a level, or a bound of 4 ** power


class Learned(NamedTuple):
    """`scales` are a centre and a spread. `spent` has the `epsilon` and `delta` that it took."""

    levels: dict[str, list[str]]
    scales: dict[str, tuple[float, float]]
    spent: dict[str, float]


def learn(rows: ClientData, label: str, kinds: Kinds, budget: Protection) -> Learned:
    """What is found has only the columns whose values enough clients, or rows, share."""
    by_row = budget.protect == "rows"
    if (isinstance(rows, RemoteClients) and not by_row) or len(kinds) > _MOST_COLUMNS:
        raise Refusal(
            f"With {option('epsilon')}, {listed(kinds, 5)} need levels or a range in a schema: "
            f"they can be learned only for up to {_MOST_COLUMNS} columns, from hundreds of clients "
            f"or with {option('protect', 'rows')}."
        )
    spent = _part_of(budget, len(kinds), int(_size(rows)) if by_row else len(rows))
    multiplier = privacy.noise_multiplier(epsilon=spent["epsilon"], delta=spent["delta"] / 2)
    first, *later = (multiplier / math.sqrt(share) for share in _SUMS)
    # The other half of delta bounds the chance that a value of one alone gets through.
    threshold = 1 - first * NormalDist().inv_cdf(spent["delta"] / 2 / (_VOTES * len(kinds)))
    # The label gets more of each vote, since without it there is no model.
    weights = {name: max(len(kinds) / 3, 1) if name == label else 1 for name in kinds}
    votes = (_of_rows if by_row else _of_clients)(rows, kinds, weights)
    noisy = gaussian(first, None)(np.array(list(votes.values()), np.float64))
    passed: dict[str, list[str]] = {}
    for weight, (column, ballot) in sorted(zip(noisy.tolist(), votes, strict=True), reverse=True):
        if weight > threshold:
            passed.setdefault(column, []).append(ballot)
    bounds, levels = {}, {}
    for column, ballots in passed.items():
        if powers := [int(ballot[1:]) for ballot in ballots if ballot[0] == _POWER]:
            bounds[column] = 4.0 ** max(powers)
        else:
            commonest = (ballot[1:] for ballot in ballots[: features.MOST_CATEGORIES])
            levels[column] = sorted(commonest, key=_by_value)
    return Learned(levels, _scales(rows, bounds, later, by_row) if bounds else {}, spent)


def _part_of(budget: Protection, columns: int, protected: int) -> dict[str, float]:
    """From a tenth to half: the fewer there are to vote, the more it takes to hear them."""
    assert budget.epsilon and budget.delta
    noise = math.sqrt(2 * math.log(1.25 / budget.delta) * columns) / budget.epsilon
    share = min(max(round(100 * noise / max(protected, 1), 1), 0.1), 0.5)
    return {"epsilon": share * budget.epsilon, "delta": share * budget.delta}


@summed("tabular.size", additive=True)
def _size(element: Type) -> Measure:
    return lambda rows: np.int64(len(rows))


def _by_value(level: str) -> tuple[float, str]:
    return (int(level) if level.removeprefix("-").isdecimal() else math.inf), level


def _ballots(column: Column, kind: str) -> np.ndarray:
    """What each row votes for, or ""."""
    found = np.full(len(column), "", object)
    named = np.full(len(column), kind == "classes")
    if kind != "classes":
        sizes = abs(values.numbers(column))
        named = (sizes % 1 == 0) & (sizes <= FEW) & (kind == "either")
        powers = np.ceil(np.log2(sizes[sizes > 0]) / 2).clip(-_MOST_POWER, _MOST_POWER).astype(int)
        found[sizes > 0] = _POWER + powers.astype(str).astype(object)
    if named.any():
        names, codes = values.categories(column)
        found[named] = np.array([name and _LEVEL + name for name in names], object)[codes[named]]
    return found


def _of_clients(clients: ClientData, kinds: Kinds, weights: dict[str, float]) -> Votes:
    """A client votes for its commonest levels, or for the bound of all its numbers."""

    def votes(rows: Dataset) -> sparse.Keyed:
        columns, found = rows.columns(), dict[str, float]()
        for name, kind in kinds.items():
            counts = Counter(filter(None, _ballots(columns[name], kind)))
            own = [ballot for ballot, _ in counts.most_common(_VOTES)]
            if powers := [int(ballot[1:]) for ballot in counts if ballot[0] == _POWER]:
                own = [f"{_POWER}{max(powers)}"]
            found |= {json.dumps([name, b]): math.sqrt(weights[name] / len(own)) for b in own}
        vector = np.array(list(found.values()), np.float64)
        return sparse.pack(found), vector / (np.linalg.norm(vector) or 1)

    def count(data: Any) -> Any:
        return sparse.aggregate_by_key(apply("votes", votes, "<str,float64[?]>", data))

    keys, totals = analytics.ask(clients, count, lambda total: total)
    return {tuple(json.loads(k)): n for k, n in zip(sparse.unpack(keys), totals, strict=True)}


def _of_rows(clients: ClientData, kinds: Kinds, weights: dict[str, float]) -> Votes:
    cast = _as_ballots(clients, kinds=kinds)
    counts = {p.name: p.categories for p in profile.of_columns(cast, list(kinds))}
    if isinstance(cast, RemoteClients):
        totals = iter(_beyond_rare(cast, ballots={c: list(own) for c, own in counts.items()}))
        counts = {
            column: {ballot: next(totals) for ballot in own} for column, own in counts.items()
        }
    return {
        (column, ballot): count * math.sqrt(weights[column] / sum(weights.values()))
        for column, own in counts.items()
        for ballot, count in own.items()
    }


@view("tabular.ballots")
def _as_ballots(clients: ClientData, *, kinds: Kinds) -> ClientData:
    def of_client(rows: Dataset) -> Dataset:
        columns = rows.columns()
        cast = {c: pa.array(_ballots(columns[c], k), pa.large_string()) for c, k in kinds.items()}
        return Dataset.from_tensor_slices(cast)

    return clients.preprocess(of_client)


@summed("tabular.votes")
def _beyond_rare(element: Type, *, ballots: dict[str, list[str]]) -> Measure:
    """A site counts a value only from the row with which it would name it. So one row can still
    make no more than one vote appear."""
    check_size(sum(map(len, ballots.values())))

    def measure(rows: Dataset) -> np.ndarray:
        columns, found = rows.columns(), []
        for name, asked in ballots.items():
            counts = Counter(columns[name].to_pylist())
            found += [counts[ballot] for ballot in asked]
        return (np.array(found, np.int64) - max(MIN_ROWS.get() - 1, 0)).clip(0)

    return measure


def _scales(
    rows: ClientData, bounds: dict[str, float], noise: Sequence[float], by_row: bool
) -> dict[str, tuple[float, float]]:
    """The mean of the rows or of the clients' means, and then their mean distance from that."""
    length, limits = math.sqrt(2 * len(bounds)), np.array(list(bounds.values()))

    def mean(centres: Any, deviation: float) -> tuple[np.ndarray, np.ndarray]:
        exact = _sums(rows, bounds=bounds, centres=centres, by_row=by_row)
        total, count = gaussian(deviation * length, None)(exact)
        count = count.clip(1)
        return (total / count).clip(-1, 1) * limits, deviation * length / count * limits

    centres = mean(None, noise[0])[0]
    distances, error = mean(centres.tolist(), noise[1])
    spreads = np.maximum(distances, error) * math.sqrt(math.pi / 2)  # as for a normal variable
    return dict(zip(bounds, zip(centres.tolist(), spreads.tolist(), strict=True), strict=True))


@summed("tabular.bounded_sums")
def _sums(
    element: Type, *, bounds: dict[str, float], centres: list[float] | None, by_row: bool
) -> Measure:
    def measure(rows: Dataset) -> np.ndarray:
        found, columns = np.zeros((2, len(bounds))), rows.columns()
        for at, (name, bound) in enumerate(bounds.items()):
            if len(own := columns[name][np.isfinite(columns[name])].astype(float)):
                own = own if centres is None else abs(own - centres[at])
                weight = len(own) if by_row else 1
                found[:, at] = (own.clip(-bound, bound) / bound).mean() * weight, weight
        return found

    return measure
