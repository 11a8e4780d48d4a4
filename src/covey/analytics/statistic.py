"""The federated computation behind counts, moments, histograms and quantiles."""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from covey import Dataset, SequenceType, Type, Value, from_leaves, leaves_of, to_type
from covey.analytics.columns import Column, Groups
from covey.analytics.masked.discovery import group_keys
from covey.analytics.noise import Privacy, check_privacy, gaussian
from covey.analytics.query import Clients, apply, ask, sites_of
from covey.core.checks import check_number
from covey.core.errors import InputError, InputTypeError
from covey.data.built_ins import Measure, check_size, summed
from covey.data.site_tables import alike
from covey.queries import keyed as sparse

# From a group's answer, its row, the study's `min_rows` and the keywords to what may be shown.
Withhold = Callable[..., Any]

_BUILT_IN: dict[str, Callable[..., "Statistic"]] = {}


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

        def plain(answer: Any) -> Any:
            return from_leaves((np.asarray(x).tolist() for x in leaves_of(answer, result)), result)

        def present(answer: Any) -> Any:
            return plain(answer) if by is None else {grouping.label(g): plain(a) for g, a in answer}

        if (sites := sites_of(clients)) and hasattr(self, "_recipe"):
            name, keywords, withhold = self._recipe
            sites = alike(sites)
            grouping = Groups(sites.element_type, by, groups)
            if self.reads_values:
                column = Column.find(sites.element_type, column, "numbers", but=by).name
            keys = group_keys(sites, grouping)
            about = {"column": column, "by": by, "keys": keys, "most": most}
            rows = _totals(sites, name=name, keywords=keywords, **about).astype(np.float64)
            least = 0 if privacy else sites._link.rules.min_rows
            answers = {
                grouping.label(json.loads(key)): withhold(
                    plain(self.finish(noise(row))), row, least
                )
                for key, row in zip(keys, rows, strict=True)
            }
            return answers[None] if by is None else answers
        question.__name__ = self.name
        return ask(clients, question, present)


def built_in(withhold: Withhold) -> Callable[[Callable[..., Statistic]], Callable[..., Statistic]]:
    """Lets sites rebuild a statistic from its keywords. Its rows are sums, and counts unless it
    is private."""

    def register(make: Callable[..., Statistic]) -> Callable[..., Statistic]:
        @functools.wraps(make)
        def made(**keywords: Any) -> Statistic:
            statistic = make(**keywords)
            vars(statistic)["_recipe"] = (
                make.__name__,
                keywords,
                functools.partial(withhold, **keywords),
            )
            return statistic

        _BUILT_IN[make.__name__] = make
        return made

    return register


@summed("analytics.statistic")
def _totals(
    element: Type,
    *,
    name: str,
    keywords: dict[str, Any],
    column: str | None,
    by: str | None,
    keys: list[str],
    most: int | None,
) -> Measure:
    statistic, groups = _BUILT_IN[name](**keywords), Groups(element, by)
    numbers = Column.find(element, column, "numbers") if statistic.reads_values else None
    check_size(len(keys), statistic.measure(np.zeros(0, np.intp), 1, np.zeros(0), 1.0).size)

    def measure(dataset: Dataset) -> np.ndarray:
        rows = _rows(statistic, dataset, numbers, groups.places(dataset, keys), len(keys), most)
        return rows.astype(np.float64 if most else np.int64)

    return measure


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
