"""Who is in an analysis: reads the table, agrees on the levels, and counts who is left out."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from covey import Dataset, analytics
from covey.analytics.masked.discovery import discover
from covey.analytics.query import apply
from covey.core.errors import InputError, Refusal, option, warn
from covey.data import ClientData
from covey.data.built_ins import Measure, check_size
from covey.data.readers.tables.names import key, listed
from covey.data.remote import RemoteClients
from covey.stats.design import Design, too_many
from covey.stats.questions import Total, total
from covey.stats.syntax import parse
from covey.stats.variables import Variable
from covey.tabular import reading, values
from covey.tabular.options import Columns, Format

MOST_LEVELS = 1000
DIGITS = list("0123456789")
SITE = ("site", "client")  # these names stand for the client, unless a column has one
_FEWEST_SITES = 3
_REASONS = (
    "a missing value",
    "a weight of 0",
    "a level too rare to be named",
    "a site too small for results of its own",
)


class Cohort:
    """The coordinator's side of a `Design`. `least` is the study's `min_rows`, or 0 in simulation.
    `notes` are remarks for the result, and `sent` says what was asked."""

    def __init__(
        self,
        clients: ClientData,
        client: str | None,
        formula: str,
        roles: Mapping[str, str | None],
        baseline: bool = False,
        source: object = None,
    ) -> None:
        """`source` is what the `clients` were read from."""
        self.clients, self.agreed = clients, reading.variables(clients)
        orders = _orders_in_pandas(source) | reading.levels(clients)
        self._orders = {key(n): [values.category(str(x)) for x in xs] for n, xs in orders.items()}
        self.labels = {
            name: (own.description or name) + f" ({own.unit})" * bool(own.unit)
            for name, own in self.agreed.items()
        }
        self.sites = clients if isinstance(clients, RemoteClients) else None
        self.least = self.sites._link.rules.min_rows if self.sites else 0
        self.notes: list[str] = []
        self.sent: dict[str, bool] = {}  # and whether sites mask it
        ids = client or clients._read_with.get("client")
        self.spec: dict[str, Any] = {
            "formula": formula,
            "roles": {role: text for role, text in roles.items() if text is not None},
            "sites": [*SITE, *[ids] * isinstance(ids, str)],
            "titles": self.labels,
            "categorical": list(self._orders),
        }
        self.change(baseline=baseline, levels={}, events=None, rows=0)
        for variable in self.design.variables.values():
            own = self.agreed.get(variable.column or "")
            if own and own.type == "date":
                raise InputError(
                    f"{variable.title!r} is a date. Add the time `between` two dates to the schema "
                    "as a number, and use that."
                )
            if own and own.type == "id":
                raise InputError(f"{variable.title!r} is a record number. Leave it out.")
        if self.design.by_site:
            self.allow_by_site("The site as a variable")
        for role, variable in self.design.roles.items():
            free = role == "outcome" and not variable.site
            if variable.text and f"`{role}" not in self.design.categories and not free:
                raise InputError(f"{option(role)} needs numbers, but {variable.title!r} is text.")

    @classmethod
    def read(
        cls,
        data: reading.Data,
        client: str | None,
        form: Format,
        columns: Columns,
        formula: str,
        roles: Mapping[str, str | None],
        baseline: bool = False,
    ) -> "Cohort":
        """Reads only the columns in use, where their names can be told without the table."""
        clients, texts = None, [formula, *filter(None, roles.values())]
        if not columns.select and (reading.is_path(data) or isinstance(data, RemoteClients)):
            with contextlib.suppress(InputError):
                names = [*{n: 0 for t in texts for n in parse(t).columns() if n != client}]
                clients = reading.read(data, client, form, replace(columns, select=names), names)
        if clients is None:
            clients = reading.read(data, client, form, columns)
        return cls(clients, client, formula, roles, baseline, data)

    def change(self, **learned: Any) -> None:
        self.spec = self.spec | learned
        self.design = Design(self.clients.element_type, **self.spec)

    def ask(self, question: Total, **keywords: Any) -> Any:
        self.sent[question.what] = True
        return question.ask(self.clients, self.spec, **keywords)

    def warn(self, message: str) -> None:
        self.notes.append(message)
        warn(message)

    def allow_by_site(self, what: str) -> None:
        if not reading.by_client_allowed(self.clients):
            raise Refusal(f"{what} gives results by site. Make the study with --by-site.")

    def check_rows(self, count: int, what: str) -> None:
        """Says early what `Design.check_rows` would say at each site."""
        if self.least > 1 and count * self.least > self.design.rows:
            raise Refusal(too_many(count, what, self.least, self.design.rows))

    def settle(self) -> None:
        """Finds the levels that the complete cases have, and counts those cases."""
        categories = self.design.categories
        found = dict(zip(categories, self.candidates(list(categories.values())), strict=True))
        least, settled = max(self.least, 1), False
        while not settled:
            sizes, missing, invalid, *counts = (own.tolist() for own in self._count(found))
            each = zip(found.items(), counts, strict=True)
            kept = {
                n: [x for x, c in zip(xs, cs, strict=True) if c >= least] for (n, xs), cs in each
            }
            # Without a rare level's rows, or a small site's, another level may be rare.
            settled = not any(0 < count < least for own in counts for count in own)
            if self.least and self.design.by_site:
                settled = kept == found and sizes[0] == self.design.rows
            rows, self.contributing, *left_out = sizes
            self.change(levels=(found := kept), rows=rows)
            settled |= not rows
        self.flow = {
            "rows": rows + sum(left_out),
            "left_out": {why: n for why, n in zip(_REASONS, left_out, strict=True) if n},
            "missing": {name: n for name, n in zip(self.design.reads, missing, strict=True) if n},
            "analysed": rows,
            "clients": len(self.clients),
            "contributing": self.contributing,
        }
        self._check(invalid)
        for why, count in zip(_REASONS[2:], left_out[2:], strict=True):
            if count:
                self.warn(f"Rows left out for {why} (the study's min_rows): {count:,}.")

    def candidates(self, variables: list[Variable]) -> list[list[str]]:
        """For each, the levels that it may have, in order. Sites name only their commoner values,
        so small whole numbers are tried as well."""
        unknown = [v for v in variables if not (v.site or v.truth or self.order(v.column))]
        found = iter(self._distinct(unknown) if unknown else ())
        levels = []
        for each in variables:
            if order := self.order(each.column):
                own = set(order)
            elif each.site or each.truth:
                own = set(self.clients.client_ids) if each.site else {"false", "true"}
            else:
                own = set(next(found)) - {""} | set(DIGITS if self.sites else ())
            if len(own) > MOST_LEVELS:
                raise InputError(f"{each.title!r} has over {MOST_LEVELS:,} levels. Merge them.")
            levels.append(order or in_order(own))
        return levels

    def order(self, column: str | None) -> list[str]:
        """The levels that the schema or pandas lists for it, if any."""
        return list(filter(None, dict.fromkeys(self._orders.get(key(column or ""), ()))))

    def record(self) -> dict[str, Any]:
        """What every result says of its rows, and of what left the clients."""
        found = {"flow": self.flow, "notes": self.notes, "sent": self.sent, "labels": self.labels}
        if self.sites:
            rules = self.sites._link.rules
            found["study"] = {"min_rows": rules.min_rows, "by_site": rules.by_site}
        return found

    def _count(self, levels: dict[str, list[str]]) -> Any:
        self.change(levels=levels)
        return self.ask(census)

    def _distinct(self, variables: list[Variable]) -> Iterator[list[str]]:
        self.sent["The names of categories that enough of a site's rows have"] = True
        if self.sites:
            places = [list(self.design.types).index(v.column) for v in variables if v.column]
            named = dict(zip(dict.fromkeys(places), discover(self.sites, places), strict=True))
            own = (named[place] for place in places)
            for each in variables:
                raw = next(own) if each.column else []
                finite = [x for x in raw if isinstance(x, str) or math.isfinite(x)]
                yield [values.category(str(x if isinstance(x, str) else x + 0.0)) for x in finite]
            return

        def names(dataset: Dataset) -> str:
            columns = dataset.columns()
            return json.dumps([v.categories(columns)[0][: 2 * MOST_LEVELS] for v in variables])

        each = analytics.ask(self.clients, lambda data: apply("levels", names, "str", data), list)
        for lists in zip(*map(json.loads, each), strict=True):
            yield list(itertools.chain(*lists))

    def _check(self, invalid: list[int]) -> None:
        design = self.design
        for variable, count in zip(design.variables.values(), invalid, strict=True):
            if count:
                raise InputError(
                    f"{variable.label!r} is not finite, or is a time or a weight below 0, in "
                    f"{count:,} rows. Change it, or name its codes in {option('missing')}."
                )
        if design.rows < max(self.least, 1):
            gaps = ", ".join(f"{name!r} in {n:,}" for name, n in self.flow["missing"].items())
            why = ", ".join(f"{n:,} for {why}" for why, n in self.flow["left_out"].items())
            raise InputError(
                f"Too few rows remain of {self.flow['rows']:,}. Left out: {why or 'none'}."
                + f" Missing: {gaps}." * bool(gaps)
            )
        if self.sites and self.contributing < _FEWEST_SITES:
            self.allow_by_site(f"With complete rows at fewer than {_FEWEST_SITES} sites, a total")
        for name, variable in design.categories.items():
            levels = design.levels[name]
            if variable.reference not in (None, *levels):
                raise InputError(
                    f"{variable.label} has no such level. Its levels are {listed(levels)}."
                )
            if len(levels) < 2 and name[0] != "`":
                raise InputError(
                    f"{variable.label} is {listed(levels)} in all complete rows. Leave it out."
                )
            if alike := [
                x for x in levels if [y.casefold() for y in levels].count(x.casefold()) > 1
            ]:
                self.warn(f"In {variable.title!r}, {listed(alike)} count as different levels.")


def _orders_in_pandas(source: Any) -> dict[str, list[Any]]:
    kinds = source.dtypes.items() if hasattr(source, "select_dtypes") else ()
    return {str(name): list(kind.categories) for name, kind in kinds if kind == "category"}


def in_order(levels: set[str]) -> list[str]:
    """As numbers if all are."""
    try:
        return sorted(levels, key=lambda level: (float(level), level))
    except ValueError:
        return sorted(levels)


@total("census", "Counts of rows, of missing values and of each level", additive=False)
def census(design: Design) -> Measure:
    check_size(sum(map(len, design.levels.values())))

    def measure(dataset: Dataset) -> tuple[np.ndarray, ...]:
        cases = design.cases(dataset)
        levels = (
            np.bincount(cases.values[name], minlength=len(design.levels[name]))
            for name in design.categories
        )
        sizes = [cases.size, cases.size > 0, *cases.left_out]
        return tuple(np.array(n, np.int64) for n in (sizes, cases.missing, cases.invalid, *levels))

    return measure
