"""A plan that has been read: its cohort, its analyses, and all that they may ask of a site."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from covey.core.datasets.table import Table
from covey.core.errors import warn
from covey.core.types import STRING, StructType, TensorType
from covey.data import ClientData, with_columns
from covey.data.digest import fingerprint
from covey.data.in_memory import InMemory
from covey.data.readers.tables.codebook import Codebook
from covey.frame import (
    Analysis,
    Cohort,
    Columns,
    Derived,
    Frame,
    Identified,
    Where,
    cells,
    column_types,
)
from covey.frame.cohort import Selection
from covey.plans.checks import Checks, Usage, as_written, columns_in
from covey.plans.methods import analysis_class
from covey.queries import Policy, Request, View, with_policy
from covey.stats.methods.validate import Validated
from covey.stats.regression.predictor import Predictions

_MOST_ROUNDS = 30

Method = TypeVar("Method", bound=Callable[..., Any])


def _cached(method: Method) -> Method:
    """Keeps a method's results with its plan, which never changes. Callers must not change them."""

    @functools.wraps(method)
    def cached(plan: "Plan", *args: Any, **keywords: Any) -> Any:
        key = (method.__name__, *args, *keywords.items())
        if key not in plan._cache:
            plan._cache[key] = method(plan, *args, **keywords)
        return plan._cache[key]

    return cast(Method, cached)


@dataclass(frozen=True)
class Planned:
    """One analysis. `settings` are its method's keywords, but for those that name an earlier
    analysis, which are in `earlier`. `entry` is all of it, as the plan has it."""

    name: str
    method: str
    title: str | None
    where: tuple[str, ...]
    person: str | None
    columns: Columns
    settings: dict[str, Any]
    earlier: dict[str, str]
    entry: dict[str, Any]

    def analysis(self, results: Mapping[str, Any], **more: Any) -> Analysis[Any]:
        """With what it needs of the earlier analyses, by their names."""
        given = {keyword: results[name] for keyword, name in self.earlier.items()}
        return analysis_class(self.method)(**self.settings, **given, **more)


class AllowedRequest(NamedTuple):
    """A `request` of an analysis. It may be put to the plan's variables after these `views`, and
    then after any of the `optional` ones."""

    request: Request
    views: tuple[View, ...]
    optional: tuple[View, ...]


@dataclass(frozen=True, repr=False)
class Plan:
    """What `read_plan` gives. `content` is the file's, and `schema` the part that has the
    variables."""

    content: dict[str, Any]
    title: str
    description: str
    schema: dict[str, Any]
    sql: str | None
    sql_options: dict[str, Any]
    derived: tuple[Derived, ...]
    where: tuple[str, ...]
    analyses: dict[str, Planned]

    def __repr__(self) -> str:
        return f"Plan({self.title!r}, analyses={list(self.analyses)})"

    @functools.cached_property
    def codebook(self) -> Codebook:
        return Codebook.of(self.schema)

    @functools.cached_property
    def row_type(self) -> StructType:
        """The type of every site's rows, so that no site need tell its own."""
        variables = self.codebook.variables.items()
        return StructType(
            {n: TensorType(np.float64 if v.type == "number" else STRING) for n, v in variables}
        )

    def agreed(self, clients: ClientData) -> ClientData:
        """Clients that were read by its schema, with the `row_type`. A variable that they lack is
        missing."""
        absent = [n for n in self.codebook.variables if not cells.find_column(clients.variables, n)]
        if absent:
            warn(
                f"The table has no column {cells.listed(absent, 10)}, so those cells are missing. "
                "If it has another name there, rename it, or give that as its `column`."
            )

        def change(columns: dict[str, Any]) -> dict[str, Any]:
            size, agreed = len(next(iter(columns.values()))), {}
            for name, definition in self.codebook.variables.items():
                column = columns.get(cells.find_column(columns, name) or name)
                if definition.type == "number":
                    agreed[name] = (
                        np.full(size, np.nan) if column is None else cells.numbers(column)
                    )
                else:
                    agreed[name] = cells.as_text([""] * size) if column is None else column
            return agreed

        return with_columns(clients, change, self._variables)

    def clients_of(self, name: str, table: Table) -> ClientData:
        """One client with rows of the `row_type`."""
        clients = InMemory([name], table, [table.length])
        clients._variables, clients._read_with = self._variables, {"schema": self.schema}
        return clients

    def cohort(self, clients: ClientData, name: str) -> Cohort:
        """An analysis's cohort, from clients that are `agreed`."""
        planned = self.analyses[name]
        for view in (Identified(planned.person), *self.derived):
            clients = view.of(clients)
        cohort = Cohort(clients, client=clients._read_with.get("client"), columns=planned.columns)
        return cohort.where(self.where, shared=True).where(planned.where)

    @_cached
    def blank(self, name: str, by_site: bool = True) -> tuple[Analysis[Any], Cohort]:
        """An analysis without the estimates of earlier ones, and its cohort without any rows."""
        nobody = self.clients_of("", Table.empty(self.row_type))
        cohort = self.cohort(with_policy(nobody, Policy(by_site=by_site)), name)
        planned = self.analyses[name]
        earlier = {other: self._handed_on(other, by_site) for other in planned.earlier.values()}
        return planned.analysis(earlier), cohort

    @_cached
    def requests(self, name: str, by_site: bool = True) -> list[Request]:
        """Those of the analysis itself."""
        analysis, cohort = self.blank(name, by_site)
        return analysis.requests(cohort)

    @_cached
    def asked(self, name: str, by_site: bool = True) -> list[AllowedRequest]:
        """All that an analysis may ask. A query that could be put to other rows than its analysis's
        would show the difference."""
        cohort, requests = self.blank(name, by_site)[1], self.requests(name, by_site)
        views: tuple[View, ...] = (Identified(self.analyses[name].person), *self.derived)
        checks = [AllowedRequest(query, views, ()) for query in self.checks.queries(name)]
        before: dict[tuple[str, ...], tuple[View, ...]] = {}
        for each in cohort.filters:
            before.setdefault(each.conditions, views)
            views = (*views, Where(each.conditions))
        optional = tuple(each for each in requests if isinstance(each, View) and each not in views)
        return checks + [
            AllowedRequest(each, before[each.conditions], ())
            if isinstance(each, Selection)
            else AllowedRequest(each, views, optional)
            for each in requests
            if not isinstance(each, View)
        ]

    @functools.cached_property
    def checks(self) -> Checks:
        """It needs all analyses, so it is not for a plan that is still being read."""
        usage = {name: self._usage(name) for name in self.analyses}
        return Checks(self._names, self.derived, self.where, self.sql is not None, usage)

    def frames(self, name: str) -> Iterator[Frame]:
        """The model frames in an analysis's requests."""
        for request in self.requests(name):
            frame = getattr(getattr(request, "likelihood", request), "frame", None)
            if isinstance(frame, Frame):
                yield frame

    @functools.cached_property
    def by_site(self) -> list[str]:
        """The analyses that give results by site."""
        names = []
        for name, planned in self.analyses.items():
            clients = self.blank(name)[1].clients
            if planned.settings.get("by_site") or any(
                f.uses_site(clients) for f in self.frames(name)
            ):
                names.append(name)
        return names

    @functools.cached_property
    def most_rounds(self) -> int:
        """The most rounds that a site answers. Training adds all that it may ask to the default."""
        if "most_rounds" in self.content:
            return self.content["most_rounds"]
        trained = (name for name, each in self.analyses.items() if each.method == "train")
        asks = (sum(asked.request.most_asks for asked in self.asked(name)) for name in trained)  # type: ignore[attr-defined]
        return _MOST_ROUNDS + sum(asks)

    @property
    def rows_digest(self) -> str:
        """It changes when a site's rows would: with the variables, or the SQL."""
        return fingerprint([self.schema, self.sql, self.sql_options])

    @_cached
    def digest_of(self, name: str) -> str:
        """It changes when the analysis's result would. Its title and the others' do not count."""
        planned = self.analyses[name]
        entry = {
            key: value
            for key, value in planned.entry.items()
            if key not in ("title", *planned.earlier)
        }
        earlier = {keyword: self.digest_of(other) for keyword, other in planned.earlier.items()}
        return fingerprint(
            [
                self._definitions(name),
                self.sql,
                self.sql_options,
                self.where,
                planned.person,
                entry,
                earlier,
            ]
        )

    def _definitions(self, name: str) -> dict[str, Any]:
        """The definitions of the variables that an analysis reads, however indirectly."""
        cohort = self.blank(name)[1]
        variables, derived = self.schema["variables"], self.content.get("derived", {})
        wanted = [*self._texts(name), *self.where, *self.analyses[name].where]
        wanted += [each for each, variable in cohort.variables.items() if variable.type == "id"]
        expressions, definitions = {view.column: view.expression for view in self.derived}, {}
        while wanted:
            for column in columns_in(wanted.pop(), cohort.variables):
                if column not in definitions:
                    own = {
                        site: each.get(column)
                        for site, each in self.schema.get("sites", {}).items()
                    }
                    definitions[column] = [variables.get(column) or derived[column], own]
                    wanted += (
                        [expressions[column]]
                        if column in derived
                        else variables[column].get("between", [])
                    )
        return definitions

    def _texts(self, name: str) -> list[str]:
        """The formulas, expressions and columns that an analysis reads, but for its conditions."""
        analysis, cohort = self.blank(name)
        texts, selected = analysis.uses(), self.analyses[name].columns.select
        if texts is not None:
            return texts
        return [*analysis.needs(), *selected] if selected else list(cohort.variables)

    def _usage(self, name: str) -> Usage:
        planned, names = self.analyses[name], self._names
        ignored = [cells.find_column(names, each) for each in planned.columns.ignore or ()]
        read = (column for text in self._texts(name) for column in columns_in(text, names))
        columns = [column for column in dict.fromkeys(read) if column not in ignored]
        analysis, cohort = self.blank(name)
        types, variables = column_types(cohort.clients), []
        for design in (frame.design(types) for frame in set(self.frames(name))):
            # Others describe a column only to learn its levels or knots.
            described = design.described.values() if analysis.uses() is None else ()
            competing = design.roles.get("competing")  # few may be censored
            for expression in (x for x in (*design.expressions, *described) if x != competing):
                if all(cells.find_column(types, each) for each in expression.node.columns()):
                    variables.append(as_written(expression))
        is_private = planned.settings.get("epsilon") is not None
        return Usage(planned.where, columns, sorted(set(variables)), is_private, *self._table(name))

    def _table(self, name: str) -> tuple[frozenset[str], tuple[str, ...]]:
        """What an analysis describes without weights, and the groups that its rows must have."""
        described: set[str] = set()
        groups: set[str] = set()
        if self.analyses[name].method in ("table_one", "stats", "inspect"):
            types = column_types(self.blank(name)[1].clients)
            for frame in (frame for frame in self.frames(name) if frame.weights is None):
                design = frame.design(types)
                described.update(map(as_written, design.described.values()))
                if not frame.missing_group:
                    groups.update(as_written(x) for x in design.grouping if not design.is_site(x))
        return frozenset(described - groups), tuple(sorted(groups))

    @functools.cached_property
    def _cache(self) -> dict[tuple[Any, ...], Any]:
        return {}

    @property
    def _names(self) -> list[str]:
        return [*self.codebook.variables, *(view.column for view in self.derived)]

    @property
    def _variables(self) -> dict[str, Any]:
        return {name: definition.variable for name, definition in self.codebook.variables.items()}

    def _handed_on(self, name: str, by_site: bool) -> Any:
        analysis: Any
        analysis, cohort = self.blank(name, by_site)
        if self.analyses[name].method == "propensity":
            return analysis.blank(cohort)
        return Validated(Predictions(next(self.frames(name))), getattr(analysis, "family", None))
