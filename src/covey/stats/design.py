"""An analysis as every client builds it from the same JSON: its complete cases and its columns."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from covey import Dataset, Type
from covey.analytics.columns import row_type
from covey.core.errors import InputError, Refusal
from covey.data.readers.tables.names import key
from covey.data.remote import MIN_ROWS, columns_of
from covey.stats import terms
from covey.stats.syntax import parse
from covey.stats.variables import Variable
from covey.tabular import values

GROUPS = ("by", "strata")  # the roles whose variables are categories, whatever they hold
_POSITIVE = ("weights", "freq_weights")


class Column(NamedTuple):
    """A column of the model: the product of `factors`, each a label and perhaps a level's place.
    `name` is that of statsmodels, and `title` is for readers."""

    name: str
    title: str
    factors: tuple[tuple[str, int | None], ...]


class Cases(NamedTuple):
    """A client's complete cases, which are the rows `kept`. `values` has numbers, or the places of
    levels, by role and by label. The others count the rows that are left out, and say why."""

    size: int
    kept: np.ndarray
    values: dict[str, np.ndarray]
    missing: list[int]  # for each column that is read
    invalid: list[int]  # for each variable: not finite, or a weight or a time below 0
    left_out: list[int]  # incomplete, of weight 0, with an unlisted level, at a small site

    def part(self, rows: Any) -> "Cases":
        found = {name: own[rows] for name, own in self.values.items()}
        return self._replace(size=len(next(iter(found.values()))), values=found)


class Design:
    """`formula` is the right side, and `roles` has the text of the outcome, the time and so on.

    The coordinator fills in the rest as it learns it: the `levels` of each category, the values of
    the outcome that are `events`, and the number of `rows` at all clients. `sites` are the names
    that stand for the client. The columns `categorical` are so even if they hold numbers, and
    `titles` are columns' names for readers. With `baseline`, a hazard replaces the intercept.
    """

    def __init__(
        self,
        element: Type,
        *,
        formula: str,
        roles: Mapping[str, str],
        sites: list[str],
        titles: Mapping[str, str],
        categorical: list[str],
        baseline: bool,
        levels: Mapping[str, list[str]],
        events: list[str] | None,
        rows: int,
    ) -> None:
        self.types, self._titles = columns_of(row_type(element)), titles
        self.levels, self.events, self.rows, self.baseline = levels, events, rows, baseline
        self.terms = terms.expand(parse(formula))
        if baseline and () not in self.terms:
            self.terms.insert(0, ())
        factors = {f.label: Variable(f, self.types, sites) for term in self.terms for f in term}
        for each in factors.values():
            each.category |= key(each.column or "") in categorical
        # A role's key starts with a backtick, which no label does.
        self.roles = {role: Variable.of(text, self.types, sites) for role, text in roles.items()}
        self.variables = factors | {f"`{role}": each for role, each in self.roles.items()}
        self.categories = {name: each for name, each in factors.items() if each.category}
        self.categories |= {f"`{role}": self.roles[role] for role in GROUPS if role in roles}
        self.reads = list(dict.fromkeys(c for v in self.variables.values() for c in v.reads))
        self.by_site = any(each.site for each in self.variables.values())
        self.intercept = () in self.terms and not baseline
        # Until the rows are counted, the levels are guesses, and perhaps too many for a model.
        self.columns = self._columns() if rows else []
        self.names = [column.name for column in self.columns]

    def check_rows(self, count: int, what: str) -> None:
        """At a site: refuses masked totals that would say too much of the rows behind them."""
        if (least := MIN_ROWS.get()) > 1 and count * least > self.rows:
            raise Refusal(too_many(count, what, least, self.rows))

    def cases(self, dataset: Dataset) -> Cases:
        columns, size = dataset.columns(), dataset.num_examples
        kept, missing, left_out = np.ones(size, bool), list[int](), list[int]()

        def keep(these: Any) -> None:
            before = np.count_nonzero(kept)
            np.logical_and(kept, these, out=kept)
            left_out.append(int(before - np.count_nonzero(kept)))

        complete = np.ones(size, bool)
        for name in self.reads:
            complete &= (known := _known(columns[name]))
            missing.append(size - int(np.count_nonzero(known)))
        keep(complete)
        found = {name: self._values(name, dataset, columns) for name in self.variables}
        invalid = [int(np.sum(kept & self._invalid(n, found[n], columns))) for n in found]
        keep(np.all([found[f"`{role}"] != 0 for role in _POSITIVE if role in self.roles], axis=0))
        sites = [name for name, each in self.categories.items() if each.site]
        keep(np.all([found[name] >= 0 for name in self.categories if name not in sites], axis=0))
        if sites:  # the totals then show this site's own sums, one for each other term
            others = [c for c in self.columns if c.factors and not dict(c.factors).keys() & sites]
            enough = np.count_nonzero(kept) >= MIN_ROWS.get() * max(len(others), 1)
            keep(np.all([found[name] >= 0 for name in sites], axis=0) & enough)
        else:
            left_out.append(0)
        if any(left_out):
            found = {name: own[kept] for name, own in found.items()}
        return Cases(size - sum(left_out), kept, found, missing, invalid, left_out)

    def matrix(self, cases: Cases, centre: Any = 0.0, scale: Any = 1.0) -> np.ndarray:
        """A row for each of the model's columns."""
        x = np.empty((len(self.columns), cases.size))
        centres, scales = np.broadcast_to(centre, len(x)), np.broadcast_to(scale, len(x))
        for row, column, middle, unit in zip(x, self.columns, centres, scales, strict=True):
            product: Any = None
            for label, level in column.factors:
                own = cases.values[label] if level is None else cases.values[label] == level
                product = own if product is None else product * own
            np.subtract(1.0 if product is None else product, middle, out=row)
            row *= 1 / unit
        return x

    def weights(self, cases: Cases) -> np.ndarray:
        given = [cases.values[f"`{role}"] for role in _POSITIVE if role in self.roles]
        return math.prod(given, start=np.ones(cases.size))

    def _values(self, name: str, dataset: Dataset, columns: Mapping[str, Any]) -> np.ndarray:
        variable = self.variables[name]
        coded = name == "`outcome" and self.events is not None
        if name not in self.categories and not coded:
            return variable.numbers(columns)
        if variable.site:
            names, codes = [str(dataset._owner)], np.zeros(dataset.num_examples, np.intp)
        else:
            names, codes = variable.categories(columns)
        if coded:
            return np.array([n.casefold() in (self.events or ()) for n in names], float)[codes]
        places = dict(zip(self.levels[name], itertools.count()))
        return np.array([places.get(each, -1) for each in names], np.intp)[codes]

    def _invalid(self, name: str, found: np.ndarray, columns: Mapping[str, Any]) -> Any:
        variable = self.variables[name]
        if name in (f"`{role}" for role in (*_POSITIVE, "time")):
            return ~((found >= 0) & (found < np.inf))
        if variable.column or variable.site:
            return np.False_
        return ~np.isfinite(variable.numbers(columns) if variable.category else found)

    def _columns(self) -> list[Column]:
        found: list[Column] = []
        for block in terms.blocks(self.terms, lambda factor: factor.label in self.categories):
            choices = [self._choices(factor.label, full) for factor, full in block.items()]
            if len(found) + math.prod(map(len, choices)) > terms.MOST_TERMS:
                raise InputError(
                    f"A model has at most {terms.MOST_TERMS} columns. Merge some levels of "
                    f"{':'.join(factor.label for factor in block)}, or leave it out."
                )
            for backwards in itertools.product(*reversed(choices)):  # the first varies fastest
                names, titles, factors = zip(*backwards[::-1], strict=True) if block else [()] * 3
                name, title = ":".join(names), " \N{MULTIPLICATION SIGN} ".join(titles)
                found.append(Column(name or "Intercept", title or "Intercept", sum(factors, ())))
        return [column for column in found if column.factors or not self.baseline]

    def _choices(self, label: str, full: bool) -> list[Column]:
        variable = self.variables[label]
        title = self._titles.get(variable.title, variable.title)
        if label not in self.categories:
            return [Column(label, title, ((label, None),))]
        levels = self.levels[label]
        base = variable.reference if variable.reference in levels else next(iter(levels), None)
        return [
            Column(
                f"{label}[{'' if full else 'T.'}{variable.written(level)}]",
                f"{title}: {level}" + ("" if full else f" vs {base}"),
                ((label, place),),
            )
            for place, level in enumerate(levels)
            if full or level != base
        ]


def too_many(count: int, what: str, least: int, rows: int) -> str:
    return (
        f"Too many {what}: {count:,} need {count * least:,} rows at all sites together, {least} "
        f"for each, and there are {rows:,}. Use fewer {what}, or a study with a lower --min-rows."
    )


def _known(column: Any) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return np.isfinite(column)
    names, codes = values.categories(column)
    return np.array(list(map(bool, names)), bool)[codes]
