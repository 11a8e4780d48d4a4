"""The table of a cohort's characteristics, with which a paper begins."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy import special

from covey import frame as frames
from covey.core.errors import option
from covey.frame import Cohort, Frame, ModelFrame, cells, roles, summaries
from covey.queries import Policy, Request, together
from covey.report import Block, Note, Table
from covey.report.wording import NONE, WITHHELD, count, p_value, rounded, share
from covey.stats.base import Statistic, Stored, Weights, name_for
from covey.stats.regression.predictor import WEIGHT

_MOST_LEVELS = 30
_QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True, kw_only=True)
class Characteristic:
    """Each list is for all rows, and then for each group. It has `counts` by level, with their
    weighted `shares` if there are weights, or else a `mean`, an `sd` and `quartiles`."""

    counts: dict[str, list[float]] | None = None
    shares: dict[str, list[float]] | None = None
    mean: list[float] | None = None
    sd: list[float] | None = None
    quartiles: list[list[float]] | None = None
    missing: list[float]
    p: float | None = None
    smd: float | None = None
    sparse: bool | None = None


@dataclass(kw_only=True)
class Baseline(Stored):
    """`variables` has each column's numbers. In pandas, the table as it is printed."""

    by: str | None = None
    weights: str | None = None
    groups: list[str]
    sizes: list[int]
    variables: dict[str, Characteristic]

    def subject(self) -> str:
        cohort = "The weighted cohort" if self.weights else "The cohort"
        return f"{cohort}, by {self.label(self.by)}" if self.by else cohort

    def blocks(self) -> list[Block | None]:
        """A terminal shows its notes too, since none is a warning."""
        return [*super().blocks(), *(Note(note, only="terminal") for note in self.notes)]

    def body(self) -> list[Block | None]:
        names = ["all", *(f"{self.label(str(self.by))}: {group}" for group in self.groups)]
        header = ["variable", *names, *self._comparisons]
        rows = [["rows", *map(count, self.sizes)]]
        for column, variable in self.variables.items():
            rows += self._rows(self.label(column), variable)
        rows = [row + [""] * (len(header) - len(row)) for row in rows]
        return [Table(header, rows), *map(Note, self._remarks())]

    def methods(self) -> list[str]:
        sentence = "The cohort is described by means, quartiles and counts"
        sentence += f", weighted by {self.weights}" if self.weights else ""
        if "p" in self._comparisons:
            sentence += (
                ", and groups were compared by Welch's test, Pearson's chi-squared test without "
                "continuity correction, and standardised mean differences"
            )
        elif self._comparisons:
            sentence += ", and groups were compared by standardised mean differences"
        return [f"{sentence}.", *super().methods()]

    @property
    def _comparisons(self) -> list[str]:
        if len(self.groups) < 2:
            return []
        return ["SMD"] if self.weights or self.flow.people else ["SMD", "p"]

    def _rows(self, name: str, variable: Characteristic) -> list[list[str]]:
        smd = NONE if variable.smd is None or math.isnan(variable.smd) else f"{variable.smd:.2f}"
        p = p_value(math.nan if variable.p is None else variable.p) + (
            "†" if variable.sparse else ""
        )
        tests = [smd, p][: len(self._comparisons)]
        if variable.counts is not None:
            rows = [[f"{name}, n (%)", *[""] * len(self.sizes), *tests]]
            known = np.subtract(self.sizes, variable.missing).tolist()
            for level, counts in variable.counts.items():
                shown = map(share, counts, known)
                if variable.shares is not None:
                    shown = map(_with_share, counts, variable.shares[level])
                rows.append([f"  {level}", *shown])
        else:
            assert variable.mean and variable.sd and variable.quartiles
            spread = next((sd for sd in variable.sd if not math.isnan(sd)), math.nan)
            pairs = zip(variable.mean, variable.sd, strict=True)
            means = [f"{rounded(mean, spread)} ({rounded(sd, spread)})" for mean, sd in pairs]
            ranks = ([rounded(value, spread) for value in three] for three in variable.quartiles)
            medians = [f"{median} ({low} to {high})" for low, median, high in ranks]
            rows = [[f"{name}, mean (SD)", *means, *tests], ["  median (quartiles)", *medians]]
        return (
            [*rows, ["  missing", *map(count, variable.missing)]] if variable.missing[0] else rows
        )

    def _remarks(self) -> list[str]:
        remarks = ["Percentages are of the rows that have a value."]
        if self.weights:
            remarks.append(
                f"Weights: {self.weights}. Counts are of rows, and all else is weighted."
            )
        if "p" in self._comparisons:
            remarks.append(
                "SMD is the standardised mean difference. p is from Welch's test of means, or "
                "Pearson's chi-squared test of counts."
            )
        elif self._comparisons:
            why = "the rows are weighted" if self.weights else "people have several rows"
            remarks.append(
                f"SMD is the standardised mean difference. There are no tests, since {why}."
            )
        if any(variable.sparse for variable in self.variables.values()):
            remarks.append("† An expected count is below 5, so this p is rough.")
        if self.min_rows > 1:
            remarks.append(
                f"{WITHHELD} is withheld: it rests on fewer than {self.min_rows} people or on too "
                f"few sites, or subtraction would give such a count. {NONE} cannot be given, or "
                "rests on too little."
            )
        return remarks


def _with_share(rows: float, weighted: float) -> str:
    return count(rows) if math.isnan(weighted) else f"{count(rows)} ({weighted:.1%})"


@dataclass(frozen=True)
class TableOne(Statistic[Baseline]):
    """Each column's counts, or its mean and quartiles: in all rows, and for each value of `by`.

    A column of whole numbers from 0 to 9 holds categories, unless it is named in `numeric`. Groups
    are compared by a standardised difference, and by a test unless there are `weights` or people
    have several rows.
    """

    method, text = "table_one", ("by",)
    _: KW_ONLY
    by: str | None = None
    weights: Weights = None

    def needs(self) -> list[str]:
        return self.reading(self.by)

    def in_words(self) -> str:
        by = f", by {self.by}" if self.by else ""
        weighted = f", weighted by {self.weights_in_words}" if self.weights else ""
        return f"A table of the cohort: counts, means and quartiles of its variables{by}{weighted}."

    def requests(self, cohort: Cohort) -> list[Request]:
        cohort = self.weighted(cohort)
        frame = self._frame(cohort)[0]
        return [
            *self.weight_requests(),
            *frames.frame_requests(cohort, frame),
            *summaries.requests(frame),
        ]

    async def run(self, cohort: Cohort) -> Baseline:
        cohort = self.weighted(cohort)
        frame, left_out = self._frame(cohort)
        variables = cohort.variables
        numbers = [
            n for n in frame.described if variables[n].type == "number" and not _is_code(cohort, n)
        ]
        unlisted = [
            n for n in frame.described if n not in numbers and not _has_all_levels(variables[n])
        ]

        async def table(model: ModelFrame, first: dict[str, summaries.FirstPass]) -> Baseline:
            return await self._table(model, first, unlisted, left_out)

        return await frames.analyse(
            cohort, frame, table, lambda draft: summaries.first_pass(draft, numbers)
        )

    def _frame(self, cohort: Cohort) -> tuple[Frame, dict[str, str]]:
        """Also the reason for each column that it leaves out."""
        variables, options = cohort.variables, cohort.columns
        frame = Frame(groups=self.by, weights=self.weight_column)
        design = frame.design(frames.column_types(cohort.clients))
        used = [x.name for x in design.expressions if x.name] + [WEIGHT, *(options.ignore or ())]
        chosen = [cells.spelled(variables, name) for name in options.select or variables]
        chosen = [name for name in chosen if not cells.find_column(used, name)]
        reasons = {name: roles.ruled_out(cohort, name) for name in chosen}
        described = tuple(name for name in chosen if not reasons[name])
        frame = Frame(groups=self.by, weights=self.weight_column, described=described)
        left_out = {name: why for name, why in reasons.items() if why}
        return frame.resolved(variables, cohort.client), left_out

    async def _table(
        self,
        model: ModelFrame,
        first: dict[str, summaries.FirstPass],
        unlisted: list[str],
        left_out: dict[str, str],
    ) -> Baseline:
        cohort, left_out = model.cohort, dict(left_out)
        digits, numbers = [], {}
        for name, opening in first.items():
            is_declared = _is_declared(cohort, name)
            if not opening.count.rows[0]:
                left_out[name] = "empty"
            elif opening.looks_like_ids and not is_declared and not cohort.names(name):
                left_out[name] = (
                    f"{roles.IDS}, by the look of the numbers; {option('numeric')} overrules that"
                )
            elif opening.are_digits and not is_declared:
                digits.append(name)
            else:
                numbers[name] = opening
        others = [name for name in model.frame.described if name not in first]
        of_numbers, of_categories = await together(
            summaries.summarise(model, numbers, _QUARTILES),
            _tabulate(model, digits, others, unlisted, left_out),
        )
        has_tests = not (self.weights or model.has_repeats)
        variables = {name: _of_numbers(summary, has_tests) for name, summary in of_numbers.items()}
        variables |= {
            n: _of_categories(table, has_tests, bool(self.weights))
            for n, table in of_categories.items()
        }
        variables = {name: variables[name] for name in model.frame.described if name in variables}
        groups = model.groups if self.by else []
        in_order = [name for name in cohort.variables if name in left_out]
        asked: dict[str, Any] = {
            "kind": "table-one",
            "by": self.by,
            "weights": self.weights_in_words,
        }
        return Baseline(
            name=name_for(cohort, asked, None, list(variables)),
            **asked,
            groups=groups,
            sizes=[model.flow.analysed, *model.census["groups"].rows.tolist()[: len(groups)]],
            variables=variables,
            flow=model.flow,
            notes=[
                *model.notes,
                *(f"The table leaves out {name!r}: {left_out[name]}." for name in in_order),
            ],
        )


def _is_declared(cohort: Cohort, name: str) -> bool:
    """Whether a schema or the user has said that the column holds numbers."""
    is_named = cells.find_column(cohort.columns.numeric or (), name) is not None
    return cohort.variables[name].from_schema or is_named


def _is_code(cohort: Cohort, name: str) -> bool:
    return roles.is_code(name) and not _is_declared(cohort, name)


def _has_all_levels(variable: Any) -> bool:
    return variable.type == "boolean" or bool(variable.levels and variable.from_schema)


async def _tabulate(
    model: ModelFrame,
    digits: list[str],
    others: list[str],
    unlisted: list[str],
    left_out: dict[str, str],
) -> dict[str, summaries.Categories]:
    """It adds to `left_out` the columns whose values are no categories."""
    cohort = model.cohort
    searched = await summaries.find_levels(model.clients, model.frame, unlisted)
    candidates: dict[str, Sequence[str]] = dict.fromkeys(digits, summaries.DIGITS)
    for name in others:
        variable, levels = cohort.variables[name], searched.get(name, [])
        listed = (
            frames.BOOLEAN_LEVELS
            if variable.type == "boolean"
            else map(cells.level_name, variable.levels)
        )
        if cohort.names(name) or variable.levels or not roles.are_dates(levels):
            candidates[name] = list(dict.fromkeys([*listed, *levels]))
        else:
            left_out[name] = roles.DATES
        if name in candidates and len(levels) > _MOST_LEVELS and not cohort.names(name):
            is_free = 2 * len(levels) > model.flow.analysed
            too_many = f"it has {len(levels):,} different values. See {option('select')}"
            left_out[name] = _free_text() if is_free else too_many
            del candidates[name]
    tables = await summaries.tabulate(model, candidates)
    for name, table in list(tables.items()):
        known = model.flow.analysed - table.missing[0]
        if not known:
            left_out[name] = "empty"
        elif model.policy.withholds(table.holders[0]):
            left_out[name] = f"it rests on {model.policy.limits}"
        elif 2 * table.repeated < known and name in unlisted and not cohort.names(name):
            left_out[name] = _unnamed(model.policy)
        elif (
            len({level.casefold() for level in table.levels}) < len(table.levels)
            and name in unlisted
        ):
            model.warn(
                f"In {name!r}, levels that differ only in letter case count as different ones."
            )
    return {name: table for name, table in tables.items() if name not in left_out}


def _unnamed(policy: Policy) -> str:
    """Why most of a column's values have no level."""
    if policy.min_sites > 1:
        return f"values that fewer than {policy.min_sites} sites share, or {_free_text()}"
    return _free_text()


def _free_text() -> str:
    return f"{roles.FREE_TEXT}; {option('categorical')} overrules that"


@np.errstate(all="ignore")
def _of_numbers(summary: summaries.Numbers, has_tests: bool) -> Characteristic:
    variance = summary.variance * summary.count / (summary.count - 1)
    has_count = not math.isnan(summary.count[0])  # else it would follow from the missing cells
    tests: dict[str, Any] = {}
    if len(variance) > 2:
        counts, means, variances = summary.count[1:], summary.mean[1:], variance[1:]
        pairs = map(list, itertools.combinations(range(len(means)), 2))
        tests["smd"] = float(
            np.mean([np.ptp(means[two]) / np.sqrt(variances[two].mean()) for two in pairs])
        )
        tests["p"] = _welch(counts, means, variances) if has_tests else None
    return Characteristic(
        mean=summary.mean.tolist(),
        sd=np.sqrt(variance).tolist(),
        quartiles=summary.quantiles.tolist(),
        missing=summary.missing.tolist() if has_count else [math.nan] * len(variance),
        **tests,
    )


def _welch(counts: np.ndarray, means: np.ndarray, variances: np.ndarray) -> float:
    """The p of Welch's analysis of variance, or for two groups of his t-test."""
    groups, errors = len(means), variances / counts
    if groups == 2:
        df = errors.sum() ** 2 / np.sum(errors**2 / (counts - 1))
        return float(special.fdtrc(1, df, np.ptp(means) ** 2 / errors.sum()))
    weights = 1 / errors
    between = weights @ (means - weights @ means / weights.sum()) ** 2 / (groups - 1)
    uneven = np.sum((1 - weights / weights.sum()) ** 2 / (counts - 1)) / (groups**2 - 1)
    return float(
        special.fdtrc(groups - 1, 1 / (3 * uneven), between / (1 + 2 * (groups - 2) * uneven))
    )


@np.errstate(all="ignore")
def _of_categories(
    table: summaries.Categories, has_tests: bool, is_weighted: bool
) -> Characteristic:
    whole = (
        [math.nan if math.isnan(rows) else int(rows) for rows in row]
        for row in table.counts.tolist()
    )
    shares, by_group = table.weights / table.known, table.counts[:, 1:]
    fields: dict[str, Any] = {"counts": dict(zip(table.levels, whole, strict=True))}
    if is_weighted:
        fields["shares"] = dict(zip(table.levels, shares.tolist(), strict=True))
    # A statistic could be solved for a withheld count.
    if min(by_group.shape) > 1 and not np.isnan(table.counts).any() and by_group.any(axis=0).all():
        pairs = itertools.combinations(shares[1:, 1:].T, 2)
        fields["smd"] = float(np.mean([_distance(*pair) for pair in pairs]))
        if has_tests:
            expected = np.outer(by_group.sum(axis=1), by_group.sum(axis=0)) / by_group.sum()
            df = (by_group.shape[0] - 1) * (by_group.shape[1] - 1)
            fields["p"] = float(special.chdtrc(df, np.sum((by_group - expected) ** 2 / expected)))
            fields["sparse"] = bool(expected.min() < 5)
    return Characteristic(missing=table.missing.tolist(), **fields)


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """The standardised difference of two groups' shares (Yang and Dalton, 2012)."""
    spread = (np.diag(first + second) - np.outer(first, first) - np.outer(second, second)) / 2
    solved = np.linalg.pinv(spread) @ (first - second)
    if not np.allclose(spread @ solved, first - second):
        return math.inf
    return math.sqrt(max(solved @ (first - second), 0))


table_one = TableOne.function()
