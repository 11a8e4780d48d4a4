"""Who is in an analysis: the clients' rows that meet its conditions, and how many did not."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from covey.core.errors import InputError, Refusal, option, warn
from covey.data import ClientData, Variable
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import key
from covey.frame import cells, codings
from covey.frame.design import SITE
from covey.frame.formulas.expressions import Expression
from covey.frame.formulas.syntax import parse
from covey.frame.options import Columns, FileOptions, People, Rules, with_keywords
from covey.frame.tables import ids, missing_codes, reading
from covey.frame.tables.views import Where, variables_of
from covey.queries import (
    Count,
    Policy,
    Query,
    Request,
    Rows,
    policy_of,
    together,
    with_policy,
)

MISSING, WEIGHTLESS = "a missing value", "a weight of 0"


@dataclass(frozen=True)
class Exclusion:
    """Of the rows `before` a condition, so many were `left_out`. NaN is withheld."""

    condition: str
    before: float
    left_out: float


@dataclass(frozen=True)
class Flow:
    """Of the `rows` that meet the conditions in `steps`, those `left_out` by reason, and those
    `analysed`. `missing` counts cells by column. `people` is there if some have several rows.
    Of the `clients` that answered, so many were `contributing` rows. The `absent` did not."""

    rows: int
    left_out: dict[str, int]
    missing: dict[str, int]
    analysed: int
    clients: int
    contributing: int
    people: int | None = None
    steps: list[Exclusion] | None = None
    absent: list[str] | None = None


@dataclass(frozen=True)
class Selection(Query):
    """Counts who fails each of the `conditions`, among those who meet the ones before it."""

    sends = "Counts of the rows that each condition leaves out"
    conditions: tuple[str, ...]

    def measure(self, rows: Rows) -> dict[str, Any]:
        left_out, sides, near_misses, coded = [], [], [], []
        for text in self.conditions:
            condition = Expression.of(text, rows.columns)
            near_misses.append(rows.count_where(condition.near_misses(rows.columns)))
            for part in condition.steps():
                values = part.numbers(rows.columns)
                if part.is_condition and part != condition:
                    sides += [rows.count_where(values == 0), rows.count_where(values == 1)]
            sides.append(rows.count_where(condition.undefined(rows.columns)))
            meets = condition.numbers(rows.columns)
            left_out.append(rows.count_where(meets != 1))
            shifted = codings.zeros_and_twos(rows.columns, condition.reads(rows.columns))
            coded.append({"shifted": shifted, "sides": codings.sides(meets)})
            if any(condition.steps()) or condition.name:
                sides.append(rows.count_where(meets == 0))
            rows = rows.take(meets == 1)
        return {
            "left_out": Count.joined(left_out),
            "sides": Count.joined([*sides, rows.count()]),
            "near_misses": Count.joined(near_misses),
            "coded": tuple(coded),
        }


@dataclass(frozen=True)
class Filter:
    """Conditions on the clients `before` them. If it is `shared` by all analyses of a plan, none
    can be compared with one of the other rows."""

    before: ClientData
    conditions: tuple[str, ...]
    shared: bool


@dataclass(frozen=True)
class Cohort:
    """The `clients` that an analysis asks, and how they came about. `absent` names the sites that
    did not answer. `client` is the column of their ids, and `columns` are the user's options."""

    clients: ClientData
    filters: tuple[Filter, ...] = ()
    absent: tuple[str, ...] = ()
    client: str | None = None
    columns: Columns = field(default_factory=Columns)

    @property
    def policy(self) -> Policy:
        return policy_of(self.clients)

    @property
    def variables(self) -> dict[str, Variable]:
        return variables_of(self.clients)

    @property
    def labels(self) -> dict[str, str]:
        """What to call each variable that has a description or a unit, or is a schema's."""
        labels = {}
        for name, variable in self.variables.items():
            if variable.description or variable.unit or variable.from_schema:
                unit = f" ({variable.unit})" if variable.unit else ""
                labels[name] = (variable.description or name) + unit
        return labels

    def names(self, column: str) -> bool:
        """Whether the user has named this column, and so does not want it left out."""
        options = self.columns
        named = [*(options.select or ()), *(options.numeric or ()), *(options.categorical or ())]
        return cells.find_column(named, column) is not None

    def where(self, conditions: Iterable[str], shared: bool = False) -> "Cohort":
        """Those who also meet these conditions. A row for which one is missing does not."""
        conditions = tuple(conditions)
        if not conditions:
            return self
        view = Where(conditions)
        view.expressions(self.clients)
        filters = (*self.filters, Filter(self.clients, conditions, shared))
        return replace(self, clients=view.of(self.clients), filters=filters)

    def requests(self) -> list[Request]:
        """What its conditions ask of a site."""
        return [kind(each.conditions) for each in self.filters for kind in (Where, Selection)]

    async def steps(self) -> list[Exclusion]:
        """How many rows each condition left out, as far as the policy shows it. It refuses
        conditions that set a few people apart."""
        selections = [Selection(each.conditions).ask(each.before) for each in self.filters]
        answers = await together(*selections)
        for each, answer in zip(self.filters, answers, strict=True):
            self._check(each, answer)
        if not answers:
            return []
        conditions = [text for each in self.filters for text in each.conditions]
        left_out = Count.joined([answer["left_out"] for answer in answers], np.concatenate)
        return _steps(conditions, left_out, int(answers[-1]["sides"].rows[-1]), self.policy)

    def _check(self, checked: Filter, answer: dict[str, Any]) -> None:
        for text, rows in zip(checked.conditions, answer["near_misses"].rows, strict=True):
            if rows:
                raise near_miss(text)
        if not checked.shared:
            what = option("where", list(checked.conditions))
            cure = "Change the condition, or leave it out."
            self.policy.require_unnoticed(answer["sides"].people, what, cure)
        variables = variables_of(checked.before)
        for text, coded in zip(checked.conditions, answer["coded"], strict=True):
            condition = Expression.of(text, variables)
            names = condition.reads(variables)
            codings.refuse_shifted(names, coded["shifted"], variables, self.policy)
            if condition.tests_one_code and not variables[names[0]].from_schema:
                codings.warn_of_one_sided(text, coded["sides"], self.policy)


def near_miss(text: str) -> InputError:
    return InputError(
        f"Some rows have the value in {text!r} with other letter case, and would not match. Have "
        "all spell it alike, or give a schema with `codes` for the spellings."
    )


def _steps(
    conditions: Sequence[str], left_out: Count, remaining: int, policy: Policy
) -> list[Exclusion]:
    """From the end backwards, a total is shown once enough people lie between it and the next."""
    steps: list[Exclusion] = []
    since_shown = Count(*np.zeros(3, int))
    for position in reversed(range(len(conditions))):
        count = left_out[position]
        is_alone = not since_shown.rows
        since_shown = Count(
            since_shown.rows + count.rows,
            np.maximum(since_shown.people, count.people),
            np.maximum(since_shown.sites, count.sites),
        )
        remaining += int(count.rows)
        if policy.withholds(since_shown):
            steps.append(Exclusion(conditions[position], math.nan, math.nan))
        else:
            steps.append(
                Exclusion(
                    conditions[position], remaining, int(count.rows) if is_alone else math.nan
                )
            )
            since_shown = Count(*np.zeros(3, int))
    return steps[::-1]


@with_keywords
def read(
    data: reading.Data,
    *,
    client: str | None = None,
    uses: Sequence[str] | None = None,
    needs: Sequence[str] = (),
    codes: Codes | None = None,
    features: Sequence[str] = (),
    form: FileOptions,
    columns: Columns,
    people: People,
    rules: Rules,
) -> Cohort:
    """The cohort in a file, a folder, a data frame, some clients or real sites.

    `uses` are all the formulas and expressions that will be asked about, so that only their columns
    are read. The columns of `needs` are read whatever is selected. With `min_rows`, a simulation
    answers as sites with that limit would, and `by_site` lets them give results by site. A model
    gives the `codes` for missing values that it was trained with, and its `features`, which are no
    ids whatever their values.
    """
    conditions = [*(people.where or ()), *([people.person] if people.person else [])]
    needed = _columns_in([*(uses or ()), *needs, *conditions], client)
    codes = codes or Codes.parse(columns.missing or ())
    read_by = functools.partial(_read, data, client, form, columns, needed, uses is not None)
    clients = read_by(codes)
    if rules.min_rows is not None:
        held = policy_of(clients)
        by_site = rules.by_site or (held.by_site and not held.is_open)
        clients = with_policy(clients, Policy(rules.min_rows, by_site, held.clear))
    missing_codes.check(clients, policy_of(clients), read_by, codes, people.person)
    asked_for = [name for name in clients.variables if _is_asked_for(name, columns, needed, uses)]
    declared = [*(columns.numeric or ()), *(columns.categorical or ()), *features]
    identified = ids.put_ids_away(clients, people.person, declared, asked_for)
    invited = data.client_ids if reading.is_remote(data) else ()  # type: ignore[union-attr]
    absent = tuple(name for name in invited if name not in clients.client_ids)
    client = client or clients._read_with.get("client")
    cohort = Cohort(identified, absent=absent, client=client, columns=columns)
    if absent:
        warn(f"The results are without {cells.listed(absent)}, which did not answer.")
    return cohort.where(people.where or ())


def _columns_in(texts: Iterable[str], client: str | None) -> list[list[str]]:
    """For each text the columns that it reads, if it is no column's odd name itself."""
    columns = []
    for text in texts:
        try:
            names = list(parse(text).columns())
        except Refusal:
            names = [text]
        columns.append([name for name in names if client is None or key(name) != key(client)])
    return columns


def _read(
    data: reading.Data,
    client: str | None,
    form: FileOptions,
    columns: Columns,
    needed: list[list[str]],
    only_needed: bool,
    codes: Codes,
) -> ClientData:
    """A name may stand for the site, or an expression be an odd name. Then all columns are read."""
    names = list({key(name): name for each in needed for name in each}.values())
    without_site = [name for name in names if key(name) not in SITE]
    for wanted in [names] if names == without_site else [names, without_site]:
        if columns.select or (only_needed and wanted):
            selected = replace(columns, select=columns.select or wanted)
            with contextlib.suppress(InputError):
                return reading.read_columns(
                    data, client, form, selected, wanted, codes=codes, ids=True
                )
    return reading.read_columns(data, client, form, columns, codes=codes, ids=True)


def _is_asked_for(
    name: str, columns: Columns, needed: list[list[str]], uses: Sequence[str] | None
) -> bool:
    """Whether a column of ids was read for more than to tell people apart."""
    named = [*(columns.select or ()), *(column for each in needed for column in each)]
    if key(name) in map(key, named):
        return True
    return uses is None and not columns.select and key(name) not in map(key, columns.ignore or ())
