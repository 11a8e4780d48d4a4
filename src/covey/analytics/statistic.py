"""The federated computation behind counts, moments, histograms and quantiles."""

import abc
import json
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from covey import Dataset, SequenceType, Value, from_leaves, leaves_of, queries, to_type
from covey.analytics import by_sums
from covey.analytics.columns import Column, Groups, distinct
from covey.analytics.noise import Privacy, check_privacy, gaussian
from covey.analytics.query import Clients, apply, ask
from covey.core.checks import check_number
from covey.core.errors import InputError, InputTypeError
from covey.data import ClientData
from covey.frame import summaries
from covey.queries import Count, Policy, Query, Rows, check_size, policy_of
from covey.queries import keyed as sparse


@dataclass(frozen=True)
class Statistic:
    """A summary of a column that is computed from partial results, as a mean is from sums.

    `measure(codes, size, values, weight)` runs at each client. `codes` has the group of each of its
    `values`, below `size`. It returns a matrix of floats, with a row for each group. The clients'
    rows are added up, or combined by `reduce` as in `aggregate_by_key`. At the server,
    `finish(row)` makes one group's answer, of the type `result`.

    Privacy needs rows that are sums, in which each value's term is multiplied by `weight`, and a
    `sensitivity`: the greatest L2 norm of one such term at weight 1.
    """

    name: str
    result: Any
    measure: Callable[[np.ndarray, int, np.ndarray, float], np.ndarray]
    finish: Callable[[np.ndarray], Any]
    _: KW_ONLY
    reduce: sparse.Reducer = sparse.add
    sensitivity: float | None = None
    reads_values: bool = True  # if not, it needs no column, and gets a dummy value for each row

    def __call__(
        self,
        clients: Clients,
        *,
        column: str | None = None,
        by: str | None = None,
        groups: Iterable[Any] | None = None,
        privacy: Privacy | None = None,
    ) -> Any:
        """The statistic of a column of numbers, or with `by`, a dict of it for each group."""
        noise = _noise(self, privacy, groups_are_public=by is None or groups is not None)
        empty = self.measure(np.zeros(0, np.intp), 1, np.zeros(0), 1.0)[0]
        result = to_type(self.result)
        most = privacy.per_client if privacy else None
        grouping: Groups

        def question(data: Value) -> Value:
            nonlocal grouping
            grouping = Groups(data, by, groups)
            numbers = Column.find(data, column, "numbers", but=by) if self.reads_values else None

            def measure(dataset: Dataset) -> sparse.Keyed:
                keys, codes = grouping.split(dataset)
                return sparse.pack(keys), _rows(self, dataset, numbers, codes, len(keys), most)

            def finish(total: sparse.Keyed) -> Any:
                rows = dict(zip(sparse.unpack(total[0]), total[1], strict=True))
                answers = [
                    (json.loads(key), self.finish(noise(rows.get(key, empty))))
                    for key in grouping.in_order(rows)
                ]
                return answers if grouping.column else answers[0][1]

            sent = apply(self.name, measure, f"<str,float64[?,{len(empty)}]>", data)
            total = sparse.aggregate_by_key(sent, self.reduce)
            gives = SequenceType((grouping.column.type, result)) if grouping.column else result
            return apply(f"finish_{self.name}", finish, gives, total, pure=privacy is None)

        def present(answer: Any) -> Any:
            if by is None:
                return self.plain(answer)
            return {grouping.label(group): self.plain(each) for group, each in answer}

        question.__name__ = self.name
        return ask(clients, question, present)

    def plain(self, answer: Any) -> Any:
        """One group's answer in Python's own numbers and lists."""
        result = to_type(self.result)
        return from_leaves((np.asarray(x).tolist() for x in leaves_of(answer, result)), result)


@dataclass(frozen=True, kw_only=True)
class GroupSums(Query):
    """The rows of a built-in `Statistic` in some listed groups, for clients that hold a policy.
    A client's values together weigh at `most` so much."""

    most: int | None = None

    @abc.abstractmethod
    def statistic(self) -> Statistic: ...

    def cells(self, values: np.ndarray) -> tuple[np.ndarray, int]:
        """If the statistic's row holds counts: each value's position in it, and their number."""
        return np.zeros(len(values), np.intp), 1

    async def shown(
        self, answers: list[Any], counts: Count, groups: summaries.Groups, policy: Policy
    ) -> list[Any]:
        """The groups' exact `answers` without what is withheld, given the `counts` of the cells."""
        return answers

    def withheld(self) -> Any:
        """The answer for a group that rests on too little."""
        return None

    def measure(self, rows: Rows, groups: np.ndarray) -> dict[str, Any]:
        statistic, size = self.statistic(), len(groups)
        check_size(size, statistic.measure(np.zeros(0, np.intp), 1, np.zeros(0), 1.0).size, 4)
        codes = np.zeros(len(rows), np.intp)
        if by_sums.GROUP in rows.columns:
            names, places = distinct(rows.columns[by_sums.GROUP])
            positions = {name: position for position, name in enumerate(groups.tolist())}
            codes = np.array([positions.get(name, -1) for name in names], np.intp)[places]
        values = rows.columns[by_sums.VALUE] if statistic.reads_values else codes
        cells, width = self.cells(values)
        count = rows.count(np.where(codes < 0, -1, codes * width + cells), size * width)
        sums = _weighed(statistic, values, codes, size, self.most).astype(np.float64)
        if not self.most:  # then they are counts
            sums = sums.astype(np.int64)
        return {"sums": sums, "count": count.reshape(size, width)}

    def answer(
        self,
        clients: Clients,
        column: str | None,
        by: str | None,
        groups: Iterable[Any] | None,
        privacy: Privacy | None,
        min_rows: int | None,
    ) -> Any:
        """As its statistic answers, for any clients."""
        restricted = by_sums.restricted(clients, min_rows)
        if restricted is None:
            return self.statistic()(clients, column=column, by=by, groups=groups, privacy=privacy)
        columns: tuple[str, ...] = ()
        if self.statistic().reads_values:
            columns = (Column.find(restricted.element_type, column, "numbers", but=by).name,)
        view = by_sums.Values(columns, by)
        if privacy is None:
            return queries.run(self._exact(restricted, view, groups))
        return queries.run(self._private(restricted, view, groups, privacy))

    async def _exact(
        self, clients: ClientData, view: by_sums.Values, listed: Iterable[Any] | None
    ) -> Any:
        grouping, statistic = await by_sums.Grouping.of(clients, view.by, listed), self.statistic()
        groups, answers = grouping.over(view), []
        if groups.sizes:
            total = await self.ask(groups.clients, groups=[str(name) for name in groups.sizes])
            sums = total["sums"].astype(np.float64)
            answers = [statistic.plain(statistic.finish(row)) for row in sums]
            answers = await self.shown(answers, total["count"], groups, policy_of(clients))
        return grouping.answer(answers, self.withheld())

    async def _private(
        self,
        clients: ClientData,
        view: by_sums.Values,
        listed: Iterable[Any] | None,
        privacy: Privacy,
    ) -> Any:
        """The noise protects, so nothing is withheld."""
        statistic, groups = self.statistic(), Groups(clients.element_type, view.by, listed)
        noise = _noise(statistic, privacy, groups_are_public=groups.listed is not None)
        labels, query = groups.listed or {}, replace(self, most=privacy.per_client)
        total = await query.ask(view.of(clients), groups=list(map(summaries.escaped, labels)))
        answers = [statistic.plain(statistic.finish(noise(row))) for row in total["sums"]]
        return answers[0] if view.by is None else dict(zip(labels.values(), answers, strict=True))


def _rows(
    statistic: Statistic,
    dataset: Dataset,
    numbers: Column | None,
    codes: np.ndarray,
    groups: int,
    most: int | None,
) -> np.ndarray:
    """One client's row for each group. All its values together weigh at `most` so much."""
    values = numbers.read(dataset) if numbers else codes
    codes = numbers.repeat(dataset, codes) if numbers else codes
    return _weighed(statistic, values, codes, groups, most)


def _weighed(
    statistic: Statistic, values: np.ndarray, codes: np.ndarray, groups: int, most: int | None
) -> np.ndarray:
    values, codes = values[codes >= 0], codes[codes >= 0]
    # Unlike dropping values, weighing them down favours no part of the data.
    weight = min(most / max(len(codes), 1), 1.0) if most else 1.0
    return statistic.measure(codes, groups, values, weight)


def _noise(
    statistic: Statistic, privacy: Privacy | None, groups_are_public: bool
) -> Callable[[np.ndarray], np.ndarray]:
    if privacy is None:
        return lambda row: row
    check_privacy(privacy)
    if statistic.sensitivity is None or statistic.reduce is not sparse.add:
        raise InputError(f"To be private, {statistic.name} needs a sensitivity=, and no reduce=.")
    if not groups_are_public:
        raise InputError(
            "A private answer cannot take its groups from the data, because a rare one would give "
            "its client away. List them with groups=."
        )
    sensitivity = check_number("sensitivity", statistic.sensitivity)
    return gaussian(privacy.noise_multiplier * privacy.per_client * sensitivity, privacy.seed)


def check_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    if np.shape(bounds) != (2,):
        raise InputTypeError(f"bounds= is a pair, (low, high), not {bounds!r}.")
    low, high = (check_number("A bound", bound, "(-inf, inf)") for bound in bounds)
    if not 0 < high - low < np.inf:
        raise InputError(f"bounds= is (low, high) with low below high, not {bounds!r}.")
    return low, high
