"""Learns the levels and scales of columns, with differential privacy for each client or each row.

Three sums get Gaussian noise, and to each a client, or a row, adds a vector of at most length 1.
The first has votes for levels and magnitudes, of which those above a threshold are kept, as in Gopi
et al., "Differentially private set union", 2020. The others give the means and the spreads.
"""

import json
import math
from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

import covey
from covey import Dataset, analytics, privacy
from covey.analytics import gaussian
from covey.core.errors import Refusal, option
from covey.data import ClientData
from covey.frame import cells
from covey.frame.cells import Column, listed
from covey.frame.summaries import BloomTable
from covey.queries import Query, Request, Rows, check_size, keyed, policy_of
from covey.tabular.inputs import features
from covey.tabular.inputs.counting import Holders
from covey.tabular.inputs.label import FEW
from covey.tabular.options import Protection

Kinds = dict[str, str]  # by column: classes, numbers, or either
Tally = dict[tuple[str, str], float]  # by column and ballot

_SUMS = (0.6, 0.2, 0.2)  # how the three sums share the budget, in 1 / variance
_VOTES, _MOST_COLUMNS = 5, 200  # a client names so many levels of a column
_LONGEST = 768  # bytes of a vote that a site sends
_LEVEL, _POWER, _MOST_POWER = "=", "^", 100  # a ballot names a level, or a bound of 4 ** power


class Learned(NamedTuple):
    """`scales` are a centre and a spread. `spent` has the `epsilon` and `delta` that it took."""

    levels: dict[str, list[str]]
    scales: dict[str, tuple[float, float]]
    spent: dict[str, float]


def requests(kinds: Kinds, budget: Protection) -> list[Request]:
    """All that `learn` may ask of a site."""
    sums = ClippedSums(tuple(kinds), budget.protect == "rows")
    return [Holders(), VoteSizes(kinds), Votes(kinds), sums]


async def learn(rows: ClientData, label: str, kinds: Kinds, budget: Protection) -> Learned:
    """The result has only the columns whose values enough clients, or rows, share."""
    by_row = budget.protect == "rows"
    if not (policy_of(rows).is_open or by_row) or len(kinds) > _MOST_COLUMNS:
        raise Refusal(
            f"With {option('epsilon')}, {listed(kinds, 5)} need levels or a range in a schema: "
            f"they can be learned only for up to {_MOST_COLUMNS} columns, from hundreds of clients "
            f"or with {option('protect', 'rows')}."
        )
    protected = int((await Holders().ask(rows))["rows"]) if by_row else len(rows)
    spent = _part_of(budget, len(kinds), protected)
    multiplier = privacy.noise_multiplier(epsilon=spent["epsilon"], delta=spent["delta"] / 2)
    first, *later = (multiplier / math.sqrt(share) for share in _SUMS)
    # The other half of delta bounds the chance that a value of one alone gets through.
    threshold = 1 - first * NormalDist().inv_cdf(spent["delta"] / 2 / (_VOTES * len(kinds)))
    # The label gets more of each vote, since without it there is no model.
    weights = {name: max(len(kinds) / 3, 1) if name == label else 1 for name in kinds}
    votes = await (_of_rows if by_row else _of_clients)(rows, kinds, weights)
    noisy = gaussian(first, None)(np.array(list(votes.values()), np.float64))
    passed: dict[str, list[str]] = {}
    for weight, (column, ballot) in sorted(zip(noisy.tolist(), votes, strict=True), reverse=True):
        if weight > threshold:
            passed.setdefault(column, []).append(ballot)
    bounds, levels = {}, {}
    for column, ballots in passed.items():
        powers = [int(ballot[1:]) for ballot in ballots if ballot[0] == _POWER]
        if powers:
            bounds[column] = 4.0 ** max(powers)
        else:
            commonest = (ballot[1:] for ballot in ballots[: features.MOST_CATEGORIES])
            levels[column] = sorted(commonest, key=_by_value)
    scales = await _scales(rows, ClippedSums(tuple(kinds), by_row), bounds, later) if bounds else {}
    return Learned(levels, scales, spent)


def _part_of(budget: Protection, columns: int, protected: int) -> dict[str, float]:
    """The share of the budget that preprocessing gets: from a tenth, up to half for few voters."""
    assert budget.epsilon and budget.delta
    noise = math.sqrt(2 * math.log(1.25 / budget.delta) * columns) / budget.epsilon
    share = min(max(round(100 * noise / max(protected, 1), 1), 0.1), 0.5)
    return {"epsilon": share * budget.epsilon, "delta": share * budget.delta}


def _by_value(level: str) -> tuple[float, str]:
    return (int(level) if level.removeprefix("-").isdecimal() else math.inf), level


def _ballots(column: Column, kind: str) -> np.ndarray:
    """What each row votes for, or ""."""
    cast = np.full(len(column), "", object)
    named = np.full(len(column), kind == "classes")
    if kind != "classes":
        sizes = abs(cells.numbers(column))
        named = (sizes % 1 == 0) & (sizes <= FEW) & (kind == "either")
        powers = np.ceil(np.log2(sizes[sizes > 0]) / 2).clip(-_MOST_POWER, _MOST_POWER).astype(int)
        cast[sizes > 0] = _POWER + powers.astype(str).astype(object)
    if named.any():
        names, codes = cells.categories(column)
        cast[named] = np.array([name and _LEVEL + name for name in names], object)[codes[named]]
    return cast


async def _of_clients(clients: ClientData, kinds: Kinds, weights: dict[str, float]) -> Tally:
    """A client votes for its commonest levels, or for the bound of all its numbers."""

    @covey.python_computation(returns="<str,float64[?]>")
    def votes(rows: Dataset) -> keyed.Keyed:
        columns, cast = rows.columns(), dict[str, float]()
        for name, kind in kinds.items():
            counts = Counter(filter(None, _ballots(columns[name], kind)))
            chosen = [ballot for ballot, _ in counts.most_common(_VOTES)]
            powers = [int(ballot[1:]) for ballot in counts if ballot[0] == _POWER]
            if powers:
                chosen = [f"{_POWER}{max(powers)}"]
            cast |= {json.dumps([name, b]): math.sqrt(weights[name] / len(chosen)) for b in chosen}
        vector = np.array(list(cast.values()), np.float64)
        return keyed.pack(cast), vector / (np.linalg.norm(vector) or 1)

    def count(data: Any) -> Any:
        return keyed.aggregate_by_key(covey.federated_map(votes, data))

    keys, totals = analytics.ask(clients, count, lambda total: total)
    return {tuple(json.loads(k)): n for k, n in zip(keyed.unpack(keys), totals, strict=True)}


async def _of_rows(clients: ClientData, kinds: Kinds, weights: dict[str, float]) -> Tally:
    if policy_of(clients).is_open:
        counts = await OpenVotes(kinds).ask(clients)
    else:
        counts = await _from_tables(clients, kinds)
    votes = {tuple(json.loads(vote)): count for vote, count in sorted(counts.items())}
    return {
        (column, ballot): count * math.sqrt(weights[column] / sum(weights.values()))
        for (column, ballot), count in votes.items()
    }


async def _from_tables(clients: ClientData, kinds: Kinds) -> dict[str, int]:
    sizes = await VoteSizes(kinds).ask(clients)
    width = 96 if sizes["long"] == 0 else _LONGEST

    def ask(capacity: int) -> Awaitable[np.ndarray]:
        return Votes(kinds).ask(clients, capacity=capacity, width=width)

    counts = await BloomTable.gather(ask, int(sizes["votes"]), width)
    return {vote.decode(): count for vote, count in counts.items()}


@dataclass(frozen=True)
class _AboutVotes(Query):
    kinds: Kinds

    def votes(self, rows: Rows) -> dict[str, int]:
        """Counts by column and ballot, as JSON. A site counts a value only from the person with
        whom it may name it. So one row can still make no more than one vote appear."""
        votes = {}
        for name, kind in self.kinds.items():
            encoded = cells.as_text(_ballots(rows.columns[name], kind)).dictionary_encode()
            ballots = encoded.dictionary.to_pylist()
            people = rows.count(encoded.indices.to_numpy(), len(ballots)).people
            for ballot, count in zip(ballots, people - (rows.policy.least - 1), strict=True):
                vote = json.dumps([name, ballot])
                if ballot and count > 0 and (rows.policy.is_open or len(vote) <= _LONGEST):
                    votes[vote] = int(count)
        return votes


@dataclass(frozen=True)
class OpenVotes(_AboutVotes):
    sends = "Its levels and magnitudes, which a real site never sends"
    release = "by_key"

    def is_additive(self, clients: ClientData) -> bool:
        return True

    def measure(self, rows: Rows) -> dict[str, int]:
        return self.votes(rows)


@dataclass(frozen=True)
class VoteSizes(_AboutVotes):
    sends = "How many levels and magnitudes enough of the site's people have"

    def measure(self, rows: Rows) -> dict[str, int]:
        votes = self.votes(rows)
        return {"votes": len(votes), "long": sum(len(vote) > 96 for vote in votes)}


@dataclass(frozen=True)
class Votes(_AboutVotes):
    sends = "The levels and magnitudes that enough of the site's people have, in one sum"
    most_asks = BloomTable.TRIES

    def measure(self, rows: Rows, capacity: int, width: int) -> np.ndarray:
        check_size(capacity, width)
        votes = {vote.encode(): n for vote, n in self.votes(rows).items() if len(vote) <= width}
        table = BloomTable(int(capacity), int(width))
        return table.encode(list(votes), np.array(list(votes.values()), np.int64))


@dataclass(frozen=True)
class ClippedSums(Query):
    """For some of the `columns`, the sum of the values over their bounds, and their number. Given
    `centres`, it is of the distances from those. Unless `by_row`, a client counts as one."""

    sends = "For each column, the sum of its clipped values, or of their distances from the mean"
    most_asks = 2
    columns: tuple[str, ...]
    by_row: bool

    def measure(
        self, rows: Rows, variables: np.ndarray, bounds: np.ndarray, centres: np.ndarray
    ) -> np.ndarray:
        sums = np.zeros((2, len(variables)))
        for position, (variable, bound) in enumerate(zip(variables, bounds, strict=True)):
            column = rows.columns[self.columns[variable]]
            values = column[np.isfinite(column)].astype(float)
            if len(values):
                values = abs(values - centres[position]) if len(centres) else values
                weight = len(values) if self.by_row else 1
                sums[:, position] = (values.clip(-bound, bound) / bound).mean() * weight, weight
        return sums


async def _scales(
    rows: ClientData, query: ClippedSums, bounds: dict[str, float], noise: Sequence[float]
) -> dict[str, tuple[float, float]]:
    """The mean of the rows or of the clients' means, and then their mean distance from that."""
    length, limits = math.sqrt(2 * len(bounds)), np.array(list(bounds.values()))
    variables = np.array([query.columns.index(name) for name in bounds])

    async def mean(centres: np.ndarray, deviation: float) -> tuple[np.ndarray, np.ndarray]:
        exact = await query.ask(rows, variables=variables, bounds=limits, centres=centres)
        total, count = gaussian(deviation * length, None)(exact)
        count = count.clip(1)
        return (total / count).clip(-1, 1) * limits, deviation * length / count * limits

    centres, _ = await mean(np.zeros(0), noise[0])
    distances, error = await mean(centres, noise[1])
    spreads = np.maximum(distances, error) * math.sqrt(math.pi / 2)  # as for a normal variable
    return dict(zip(bounds, zip(centres.tolist(), spreads.tolist(), strict=True), strict=True))
