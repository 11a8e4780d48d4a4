"""What is checked of a plan's rows beside each analysis, because the analysis cannot see it: how
its derived variables come about, and how it differs from the plan's other analyses."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.core.errors import InputError, Refusal
from covey.data import ClientData
from covey.frame import EVENT_CODINGS, Derived, Expression, cells, quoted
from covey.queries import Query, Rows, policy_of, together

_FIRST_ROWS = 1000  # which mostly show already that enough people differ


@dataclass(frozen=True)
class Check(Query):
    """About the rows that meet these `conditions`."""

    conditions: tuple[str, ...]

    def among(self, rows: Rows) -> Rows:
        for text in self.conditions:
            rows = rows.take(_numbers(text, rows) == 1)
        return rows


@dataclass(frozen=True)
class Uncomputed(Check):
    """Counts for whom a derived variable or a condition, the `text`, has no value because one of
    the `expressions` behind it cannot be computed. That would else pass for a gap."""

    sends = "Counts of the rows for which a derived variable cannot be computed"
    text: str
    expressions: tuple[str, ...]

    def measure(self, rows: Rows) -> dict[str, Any]:
        rows = self.among(rows)
        columns = rows.columns
        undefined = [Expression.of(text, columns).undefined(columns) for text in self.expressions]
        lacks_value = np.isnan(_numbers(self.text, rows))
        return {"rows": np.count_nonzero(lacks_value & np.any(undefined, axis=0))}

    async def require(self, clients: ClientData) -> None:
        if (await self.ask(clients))["rows"]:
            raise InputError(
                f"{self.text!r} cannot be computed in some rows, since "
                f"{' or '.join(self.expressions)} is not finite there. Change that, or leave those "
                "rows out with an earlier condition in `where`, or name their codes as `missing` "
                "in [variables]."
            )


@dataclass(frozen=True)
class DerivedSteps(Check):
    """The `steps` in the computation of derived variables must pass as those of a formula do. It is
    asked twice: around 0 to find their means, and then around those."""

    sends = "Sums of the steps of derived variables, to check what they rest on"
    most_asks = 2
    steps: tuple[str, ...]

    def measure(self, rows: Rows, means: np.ndarray) -> tuple[Any, ...]:
        rows, answers = self.among(rows), []
        for text, mean in zip(self.steps, means, strict=True):
            deviations = cells.numbers(_numbers(text, rows)) - mean
            answers.append({"sum": np.nansum(deviations), "spread": rows.spread(deviations)})
        return tuple(answers)

    async def require(self, clients: ClientData) -> None:
        policy = policy_of(clients)
        answers = await self.ask(clients, means=np.zeros(len(self.steps)))
        means = [each["sum"] / max(each["spread"].count.rows.sum(), 1) for each in answers]
        answers = await self.ask(clients, means=np.nan_to_num(means))
        for text, mean, answer in zip(self.steps, means, answers, strict=True):
            if not np.isfinite(mean) or policy.withholds_spread(answer["spread"]):
                raise Refusal(
                    f"In effect, {text} in [derived] rests on {policy.limits}. Leave it out of the "
                    "variable, or the variable out of this analysis."
                )


@dataclass(frozen=True)
class Differences(Check):
    """Two variables that are the same for all but a few people show those people by subtraction, as
    the means of those over 60 and over 61 do. So do two conditions that are opposites for all but
    a few. Each count stops at the policy's limit."""

    sends = "Whether two of the plan's variables or conditions differ in only a few people"
    pairs: tuple[tuple[str, str], ...]

    def measure(self, rows: Rows) -> dict[str, Any]:
        rows = self.among(rows)
        values = {text: _comparable(text, rows) for text in set(itertools.chain(*self.pairs))}
        is_flag = {
            text: not np.any((x != 0) & (x != 1) & ~np.isnan(x)) for text, x in values.items()
        }
        varying = {
            text: [_people(rows, x, np.full(len(x), flag)) for flag in (0, 1)]
            for text, x in values.items()
        }
        differing = [
            [
                _people(rows, values[a], values[b]),
                _people(rows, values[a], 1 - values[b])
                if is_flag[a] and is_flag[b]
                else rows.policy.least,
            ]
            for a, b in self.pairs
        ]
        return {
            "differing": np.array(differing, np.int64),
            "varying": np.array([varying[a] + varying[b] for a, b in self.pairs], np.int64),
        }

    async def require(self, clients: ClientData, shown: Collection[str]) -> None:
        """The second of each pair counts only if it is among the variables that are `shown`."""
        answer, policy = await self.ask(clients), policy_of(clients)
        by_pair = zip(self.pairs, answer["differing"], answer["varying"], strict=True)
        for (first, second), differing, varying in by_pair:
            # A variable that only a few people have is withheld by itself.
            if second in shown and (varying >= policy.least).all():
                what = f"The difference between {first} and the plan's {second}"
                policy.require_unnoticed(differing, what, "Use one of them in both places.")


@dataclass(frozen=True)
class Ungrouped(Check):
    """The cohort's table leaves out the rows without a group. If those are a few people, another
    table that has them shows all their values by subtraction. These are the `groups` that one table
    needs, and those of `others`. Each count stops at the policy's limit."""

    sends = "Whether two of the plan's tables differ in only a few people, who have no group"
    groups: tuple[str, ...]
    others: tuple[tuple[str, ...], ...]

    def measure(self, rows: Rows) -> np.ndarray:
        rows = self.among(rows)
        included = _has_all(self.groups, rows)
        differing = [rows.count_where(included != _has_all(each, rows)) for each in self.others]
        return np.minimum([count.people for count in differing], rows.policy.least)

    async def require(self, clients: ClientData, shown: Collection[tuple[str, ...]]) -> None:
        """Of the `others`, only those count that are `shown`."""
        for other, people in zip(self.others, await self.ask(clients), strict=True):
            if other in shown:
                gaps = [
                    text
                    for text in (*self.groups, *other)
                    if text not in self.groups or text not in other
                ]
                cure = " and ".join(f"({text}) is not missing" for text in gaps)
                policy_of(clients).require_unnoticed(
                    people,
                    f"Between this table and another, the lack of {' or '.join(gaps)}",
                    f'Add "{cure}" to the `where` of the whole plan, or leave one table out.',
                )


def _has_all(texts: Iterable[str], rows: Rows) -> np.ndarray:
    known = np.ones(len(rows), bool)
    for text in texts:
        names, codes = Expression.of(text, rows.columns).categories(rows.columns)
        known &= np.array(list(map(bool, names)), bool)[codes]
    return known


def _numbers(text: str, rows: Rows) -> np.ndarray:
    return Expression.of(text, rows.columns).numbers(rows.columns)


def _comparable(text: str, rows: Rows) -> np.ndarray:
    """A variable as numbers. Words for no and yes are 0 and 1."""
    expression = Expression.of(text, rows.columns)
    column = expression.name and rows.columns[cells.spelled(rows.columns, expression.name)]
    if expression.name is None or not cells.is_text(column):
        return cells.numbers(expression.numbers(rows.columns))
    yes, no = EVENT_CODINGS[0]
    known = {"": np.nan} | dict.fromkeys(no, 0) | dict.fromkeys(yes, 1)
    names, codes = cells.categories(column)
    return np.array([known.get(n.casefold(), cells.hashed(n)) for n in names], np.float64)[codes]


def _people(rows: Rows, first: np.ndarray, second: np.ndarray) -> int:
    """For how many two variables are known and differ, up to the policy's limit."""
    for part in (slice(_FIRST_ROWS), slice(None)):
        differ = np.abs(first[part] - second[part]) > 1e-9 * np.abs(first[part])
        people = int(rows.take(part).count_where(differ).people)
        if people >= rows.policy.least:
            return rows.policy.least
    return people


class Usage(NamedTuple):
    """Of an analysis: its own conditions, the columns that it reads, and the `variables` of its
    results, which are columns or expressions. A table has `described` some of them, in the rows
    that have its `groups`."""

    where: tuple[str, ...]
    columns: list[str]
    variables: list[str]
    is_private: bool
    described: frozenset[str]
    groups: tuple[str, ...]


@dataclass(frozen=True)
class Checks:
    """For a plan with these `columns`, `derived` variables and shared conditions `where`. With
    `has_sql`, any column may be computed. `usage` is by analysis, in the plan's order."""

    columns: list[str]
    derived: tuple[Derived, ...]
    where: tuple[str, ...]
    has_sql: bool
    usage: Mapping[str, Usage]

    def queries(self, name: str) -> list[Check]:
        """All that `require` may ask for an analysis."""
        compared = [*self._differences(name), *self._ungrouped(name)]
        return [*self._uncomputed(name), *self._steps(name), *compared]

    async def require(self, clients: ClientData, name: str, finished: Collection[str]) -> None:
        """Of two analyses that differ too little, the one that is `finished` stands, or else the
        first."""
        checks = [check.require(clients) for check in self._uncomputed(name)]
        if not policy_of(clients).is_open:
            names = list(self.usage)
            standing = {*names[: names.index(name) + 1], *finished} & set(names)
            checks += [check.require(clients) for check in self._steps(name)]
            for check in self._differences(name):
                checks.append(check.require(clients, self._shown(standing, check.conditions)))
            for table in self._ungrouped(name):
                checks.append(table.require(clients, self._other_groups(name, standing)))
        await together(*checks)

    def _read(self, name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each condition and column that an analysis reads, with the conditions before it."""
        conditions = (*self.where, *self.usage[name].where)
        for position, text in enumerate(conditions):
            yield text, conditions[:position]
        for column in self.usage[name].columns:
            yield column, conditions

    def _behind(self, text: str) -> list[Expression]:
        """The expressions of the derived variables that a text reads, however indirectly."""
        wanted, expressions = set(columns_in(text, self.columns)), []
        for view in reversed(self.derived):
            if view.column in wanted:
                wanted.update(columns_in(view.expression, self.columns))
                expressions.append(Expression.of(view.expression, self.columns))
        return expressions

    def _uncomputed(self, name: str) -> Iterator[Uncomputed]:
        for text, before in self._read(name):
            fallible = tuple(each.label for each in self._behind(text) if each.can_be_undefined)
            if fallible:
                yield Uncomputed(before, text, fallible)

    def _steps(self, name: str) -> Iterator[DerivedSteps]:
        """The last step is the variable itself, which its analysis looks at. The shared conditions
        hold for all analyses, so nothing can be compared with the rows that they leave out."""
        by_conditions: dict[tuple[str, ...], list[str]] = {}
        for text, before in list(self._read(name))[len(self.where) :]:
            expressions = self._behind(text)
            steps = [step for each in expressions for step in each.steps()]
            last = expressions[:1] if Expression.of(text, self.columns).name else []
            by_conditions.setdefault(before, []).extend(s.label for s in steps if s not in last)
        for conditions, labels in by_conditions.items():
            if labels and not self.usage[name].is_private:
                yield DerivedSteps(conditions, tuple(dict.fromkeys(labels)))

    def _differences(self, name: str) -> Iterator[Differences]:
        """Two columns that the sites recorded may be alike by chance, and nobody knows that."""
        for conditions in dict.fromkeys([self.where, (*self.where, *self.usage[name].where)]):
            own = self._shown([name], conditions)
            others = [text for text in self._shown(self.usage, conditions) if text not in own]
            pairs = [*itertools.combinations(own, 2), *itertools.product(own, others)]
            computed = {text for text in (*own, *others) if self._is_computed(text)}
            pairs = [pair for pair in pairs if computed.intersection(pair)]
            if pairs:
                yield Differences(conditions, tuple(pairs))

    def _ungrouped(self, name: str) -> Iterator[Ungrouped]:
        usage, others = self.usage[name], self._other_groups(name, self.usage)
        if others:
            yield Ungrouped((*self.where, *usage.where), usage.groups, others)

    def _other_groups(self, name: str, names: Iterable[str]) -> tuple[tuple[str, ...], ...]:
        """The other groups of those tables that describe one of its variables, under the same
        conditions."""
        table = self.usage[name]
        groups = {
            other.groups
            for other in (self.usage[each] for each in names)
            if other.described & table.described and set(other.where) == set(table.where)
        }
        return tuple(sorted(groups - {table.groups}))

    def _shown(self, names: Iterable[str], conditions: tuple[str, ...]) -> list[str]:
        """The variables of which these analyses give results for the rows that meet the
        `conditions`. An analysis's own conditions are one more variable of all rows."""
        variables = []
        for usage in (self.usage[name] for name in names if not self.usage[name].is_private):
            if set(conditions) == {*self.where, *usage.where}:
                variables += usage.variables
            elif conditions == self.where:
                variables.append(self._all_of(usage.where))
        return list(dict.fromkeys(variables))

    def _all_of(self, conditions: Sequence[str]) -> str:
        written = [as_written(Expression.of(text, self.columns)) for text in conditions]
        return written[0] if len(written) == 1 else " and ".join(f"({text})" for text in written)

    def _is_computed(self, text: str) -> bool:
        return (
            self.has_sql or not Expression.of(text, self.columns).name or bool(self._behind(text))
        )


def as_written(expression: Expression) -> str:
    return quoted(expression.name) if expression.name else expression.label


def columns_in(text: str, variables: Collection[str]) -> list[str]:
    names = Expression.of(text, variables).node.columns()
    return [column for column in (cells.find_column(variables, name) for name in names) if column]
