"""The table of a cohort's characteristics, with which a paper begins."""

import contextlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from covey import Dataset
from covey.core.errors import InputError, Refusal, option
from covey.core.types import STRING
from covey.data import ClientData
from covey.data.built_ins import Measure, check_size, view
from covey.data.remote import MIN_ROWS
from covey.formats import PathLike
from covey.stats.cohort import DIGITS, SITE, Cohort, in_order
from covey.stats.design import Design
from covey.stats.questions import total
from covey.stats.results import TableOne
from covey.stats.syntax import COMPARISONS, parse
from covey.tabular import features, profile, reading, values
from covey.tabular.options import Columns, Format, with_keywords

_MOST_LEVELS = 30
_NOT_BY_SITE = "At real sites the table is not by site. `covey inspect` compares the sites."


@with_keywords
def table_one(
    data: reading.Data,
    *,
    by: str | None = None,
    client: str | None = None,
    out: PathLike | None = None,
    form: Format,
    columns: Columns,
) -> TableOne:
    """Each column's counts, or its mean and quartiles: in all rows, and for each value of `by`.

    A column of whole numbers from 0 to 9 holds categories, unless it is named in `numeric`. Groups
    are compared by a test and a standardised difference. `out` is a folder in which to store the
    result for a report.
    """
    needed = [name for name in _read_for(by) if name != client] if by and columns.select else []
    try:
        clients = reading.read(data, client, form, columns, needed=needed)
    except InputError:
        if by not in SITE or not needed:
            raise
        clients = reading.read(data, client, form, columns)
    cohort = Cohort(clients, client, "1", {"by": by}, source=data)
    if cohort.sites and cohort.design.by_site:
        raise Refusal(_NOT_BY_SITE)
    cohort.settle()
    types, groups = cohort.design.types, cohort.design.levels.get("`by", [])
    grouping = cohort.design.roles["by"].column if by else None
    names = [name for name, leaf in types.items() if leaf.shape == () and name != grouping]
    rows = _grouped(clients, design=cohort.spec, names=names)
    cohort.sent["Sums, and counts below thresholds, for means and quartiles"] = True
    short = [f"v{at}" for at in range(len(names))]
    profiles = zip(names, profile.of_columns(rows, short, exact=True), strict=True)
    overall = {name: replace(found, name=name) for name, found in profiles}
    wanted, levels = reading.asked_for(clients, columns), {}
    numeric = {reading.spelled(types, name) for name in columns.numeric or ()} | {*cohort.agreed}
    uses = features.uses(clients, list(overall.values()), cohort.agreed, wanted)
    for name, found in list(overall.items()):
        reason, order = uses[name], cohort.order(name)
        if found.distinct > _MOST_LEVELS and name not in wanted and not isinstance(reason, str):
            reason = f"it has {found.distinct:,} different values. See {option('select')}"
        if isinstance(reason, str) and not (found.constant or (order and found.count)):
            cohort.notes.append(f"The table leaves out {name!r}: {reason}.")
            del overall[name]
        elif order or types[name].dtype == STRING:
            levels[name] = order or in_order(set(found.categories))
        elif name not in numeric:
            levels[name] = ["false", "true"] if types[name].dtype == np.dtype(bool) else DIGITS
    sizes, *tallies = cohort.ask(_levels, columns=list(map(list, levels.items())))
    counts = {
        n: c
        for n, c in zip(levels, tallies, strict=True)
        if types[n].dtype == STRING or not c[-2].any()
    }
    numbers = {name: short[names.index(name)] for name in overall if name not in counts}
    each = (
        profile.of_groups(rows, list(numbers.values()), "group", True) if groups and numbers else {}
    )
    variables = {}
    for name, found in overall.items():
        if name in counts:
            variables[name] = _categories(levels[name], counts[name], bool(groups), cohort.least)
        else:
            at = list(numbers).index(name)
            own = [
                each[key][2][at] if key in each else None for key in map(str, range(len(groups)))
            ]
            variables[name] = _numbers([found, *own])
    result = {"groups": groups, "sizes": [cohort.design.rows, *sizes.tolist()[: len(groups)]]}
    asked = {"kind": "table-one"} | ({"by": by} if by else {})
    return TableOne.of(
        asked, result | {"variables": variables} | cohort.record(), out, list(variables)
    )


def _read_for(by: str) -> list[str]:
    """`by` is a column's name, however odd, or a comparison."""
    with contextlib.suppress(InputError):
        if (tree := parse(by).bare).kind in (*COMPARISONS, "name"):
            return list(tree.columns())
    return [by]


def _numbers(profiles: list[profile.Profile | None]) -> dict[str, Any]:
    """Each list is for all rows, and then for each group."""
    summaries = [each and each.numbers for each in profiles]
    count, mean, variance = (
        np.array([getattr(each, field, math.nan) for each in summaries], float)
        for field in ("count", "mean", "variance")
    )
    quartiles = [list(each.quartiles) if each else [math.nan] * 3 for each in summaries]
    if np.count_nonzero(hidden := np.isnan(mean) & (count != 0)) == 1 and len(mean) > 2:
        # Else it would be the whole less the other groups.
        mean[0], variance[0] = (mean[0], variance[0]) if hidden[0] else (math.nan, math.nan)
    with np.errstate(all="ignore"):
        variance = variance * count / (count - 1)
        found = {
            "mean": mean.tolist(),
            "sd": np.sqrt(variance).tolist(),
            "quartiles": quartiles,
            "missing": [each.missing if each else math.nan for each in summaries],
        }
        if (k := len(mean) - 1) < 2:
            return found
        count, mean, variance = count[1:], mean[1:], variance[1:]
        weights = count / variance  # Welch's analysis of variance, which for two is his t-test
        between = weights @ (mean - weights @ mean / weights.sum()) ** 2 / (k - 1)
        uneven = np.sum((1 - weights / weights.sum()) ** 2 / (count - 1)) / (k**2 - 1)
        p = special.fdtrc(k - 1, 1 / (3 * uneven), between / (1 + 2 * (k - 2) * uneven))
        pairs = map(list, itertools.combinations(range(k), 2))
        smd = np.mean([np.ptp(mean[two]) / np.sqrt(variance[two].mean()) for two in pairs])
    return found | {"p": float(p), "smd": float(smd)}


def _categories(names: list[str], tally: np.ndarray, grouped: bool, least: int) -> dict[str, Any]:
    """`tally` has a row for each name, one for other values and one for missing ones."""
    tally = np.column_stack([tally.sum(axis=1), *(tally.T if grouped else ())])
    counts, missing = tally[:-1], tally[-1]
    rare = counts[:, 0] < least
    rare[-1] = True  # a rare value's name is withheld too
    counts = np.vstack([counts[~rare], counts[rare].sum(axis=0)])
    labels = np.array([*itertools.compress(names, ~rare), "(rare values)"], object)
    labels, counts = labels[counts[:, 0] > 0].tolist(), counts[counts[:, 0] > 0]
    hidden = _withheld(counts, least)
    shown = [
        [math.nan if h else n for n, h in zip(*row, strict=True)]
        for row in zip(counts.tolist(), hidden, strict=True)
    ]
    found = {"counts": dict(zip(labels, shown, strict=True)), "missing": missing.tolist()}
    cells = counts[:, 1:]
    if min(cells.shape) < 2 or hidden.any() or not cells.any(axis=0).all():
        return found  # a statistic could be solved for a withheld count
    expected = np.outer(cells.sum(axis=1), cells.sum(axis=0)) / cells.sum()
    df = (cells.shape[0] - 1) * (cells.shape[1] - 1)
    p = special.chdtrc(df, np.sum((cells - expected) ** 2 / expected))
    shares = (cells / cells.sum(axis=0)).T[:, 1:]
    smd = np.mean([_distance(a, b) for a, b in itertools.combinations(shares, 2)])
    return found | {"p": float(p), "smd": float(smd), "sparse": bool(expected.min() < 5)}


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """The standardised difference of two groups' shares (Yang and Dalton, 2012)."""
    spread = (np.diag(a + b) - np.outer(a, a) - np.outer(b, b)) / 2
    solved = np.linalg.pinv(spread) @ (a - b)
    return math.sqrt(max(solved @ (a - b), 0)) if np.allclose(spread @ solved, a - b) else math.inf


def _withheld(counts: np.ndarray, least: int) -> np.ndarray:
    """The small counts, and the next smallest wherever subtraction would give one away."""
    hidden, before = (counts > 0) & (counts < least), -1
    while before < (before := int(hidden.sum())):
        for line, marks in (
            *zip(counts, hidden, strict=True),
            *zip(counts.T, hidden.T, strict=True),
        ):
            if marks.sum() == 1 and len(others := np.flatnonzero(~marks & (line > 0))):
                marks[others[line[others].argmin()]] = True
    return hidden


@view("stats.grouped")
def _grouped(clients: ClientData, *, design: Mapping[str, Any], names: list[str]) -> ClientData:
    """The rows that are in a group: these columns, named by position, and the group's place."""
    made = Design(clients.element_type, **design)
    if made.by_site and MIN_ROWS.get():
        raise Refusal(_NOT_BY_SITE)

    def of_client(rows: Dataset) -> Dataset:
        cases, columns = made.cases(rows), rows.columns()
        found = {"group": cases.values.get("`by", np.zeros(cases.size, np.intp))}
        for at, name in enumerate(names):
            own = columns[name]
            found[f"v{at}"] = (
                own[cases.kept] if isinstance(own, np.ndarray) else own.filter(pa.array(cases.kept))
            )
        return Dataset.from_tensor_slices(found)

    return clients.preprocess(of_client)


@total("levels", "Counts of each category in each group")
def _levels(design: Design, *, columns: list[tuple[str, list[str]]]) -> Measure:
    groups = len(design.levels.get("`by", [None]))
    check_size(groups, sum(len(names) + 2 for _, names in columns))

    def measure(dataset: Dataset) -> tuple[np.ndarray, ...]:
        cases, cells = design.cases(dataset), dataset.columns()
        group = cases.values.get("`by", np.zeros(cases.size, np.intp))
        found = [np.bincount(group, minlength=groups)]
        for name, names in columns:
            places = dict(zip(names, itertools.count())) | {"": len(names) + 1}
            column = cells[name]
            if names == DIGITS and design.types[name].dtype != STRING:  # spare naming each number
                column = np.where(np.isin(column, range(10)) | ~np.isfinite(column), column, 10)
            own, codes = values.categories(column)
            at = np.array([places.get(each, len(names)) for each in own], np.intp)[codes]
            sums = np.bincount(at[cases.kept] * groups + group, minlength=(len(names) + 2) * groups)
            found.append(sums.reshape(-1, groups))
        return tuple(each.astype(np.int64) for each in found)

    return measure
