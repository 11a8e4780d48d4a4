"""DuckDB with a copy of the tables that one query reads, and locked to them."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.errors import InputError, option
from covey.data.conversions import SECONDS_A_DAY
from covey.data.readers.tables.addresses import DatabaseTable
from covey.data.readers.tables.locations import Location, merged, spelled
from covey.data.readers.tables.names import key, listed
from covey.data.readers.tables.sources.delimited import connect
from covey.data.sql.batches import Batches
from covey.data.sql.statement import Statement

MEMORY_LIMIT = "1GB"  # what exceeds it goes to temporary files
_MOST_TRIALS = 300

# With several threads, ties and the rounding of sums would depend on which is faster.
_SETTINGS = """
    SET threads = 1;
    SET TimeZone = 'UTC';
    SET Calendar = 'gregorian';
    SET enable_progress_bar = false;
    SET python_enable_replacements = false;
"""
_LOCK = "SET enable_external_access = false; SET lock_configuration = true"

# So that the cohorts of all sites have the same few types.
_INTEGERS = ("tinyint", "smallint", "integer", "hugeint", "utinyint", "usmallint", "uinteger")
_IN_COHORT = {
    **dict.fromkeys(_INTEGERS, "{}::BIGINT"),
    "decimal": "{}::DOUBLE",
    "interval": f"epoch({{}}) / {SECONDS_A_DAY}",
    "timestamp with time zone": "{}::TIMESTAMP",
}


@dataclass
class Copy:
    """A table in DuckDB, which the query sees through a view.

    Attributes:
        stored: Its name there.
        header: All columns of the original.
        columns: The view's, each with its expression, or with None if it has no value.
        site: The expression for a row's site, if it has one.
    """

    stored: str
    header: list[str]
    columns: dict[str, str | None]
    site: str | None = None


@contextlib.contextmanager
def engine(
    statement: Statement,
    tables: Mapping[str, Location],
    options: Mapping[str, Any],
    client: str | None = None,
) -> Iterator["Engine"]:
    """`client` is the column that says which site a row is from, if the tables are pooled."""
    locations = {name: tables[spelled(tables, name)] for name in statement.tables}
    with (
        tempfile.TemporaryDirectory(prefix="covey-") as folder,
        connect(str(Path(folder, "overflow"))) as connection,
    ):
        connection.execute(f"SET memory_limit = '{MEMORY_LIMIT}'; {_SETTINGS}")
        opened = Engine(connection, statement, client)
        try:
            for name, location in locations.items():
                opened.copy(name, location.table, merged(options, location.options), folder)
            connection.execute(_LOCK)
            yield opened
        except duckdb.Error as error:
            raise InputError(f"The SQL failed. {opened.explained(error)}") from None


class Engine:
    def __init__(
        self, connection: duckdb.DuckDBPyConnection, statement: Statement, client: str | None
    ) -> None:
        self._connection, self._statement, self._client = connection, statement, client
        self.copies: dict[str, Copy] = {}
        self._levels: dict[str, tuple[str, ...]] = {}  # by a column's key

    def copy(self, name: str, table: Any, options: Mapping[str, Any], folder: str) -> None:
        statement, client = self._statement, [self._client] if self._client else []
        needed = None if name in statement.whole else [*statement.names, *client]
        options = merged(options, {"text": client})
        stored = _quoted(f"copy {len(self.copies)}")
        with tempfile.TemporaryDirectory(dir=folder) as spool:
            batches = Batches(table, options, needed, statement.texts, Path(spool))
            expressions = self._insert(batches, stored, isinstance(table, DatabaseTable))
        copy = self.copies[name] = Copy(stored, batches.header, {})
        for column, expression in expressions.items():
            if key(column) in map(key, client):
                copy.site = expression or "NULL::VARCHAR"
                if key(column) not in map(key, statement.names):
                    continue
            copy.columns[self._spelling(column, batches.header)] = expression
        for column, variable in batches.variables.items():
            if variable.levels:
                self._levels.setdefault(key(column), variable.levels)

    def sites(self) -> list[str]:
        """The values of the client column, in the order in which they appear."""
        sites: dict[str, None] = {}
        for name, copy in self.copies.items():
            if copy.site is None:
                continue
            query = f"SELECT {copy.site} FROM {copy.stored} GROUP BY 1 ORDER BY min(rowid)"
            for (site,) in self._connection.execute(query).fetchall():
                if site is None:
                    raise InputError(
                        f"In the table {name!r}, a row lacks its {self._client!r}. Fill it in, or "
                        "drop the row."
                    )
                sites[site] = None
        return list(sites)

    def run(self, site: str | None = None) -> pa.Table:
        """The cohort. Of a table with a client column, the query sees only the rows of `site`."""
        rows = self._bound(site)
        keys = list(map(key, rows.columns))
        if twice := [name for name in rows.columns if keys.count(key(name)) > 1]:
            raise InputError(
                f"The SQL gives several columns the name {twice[0]!r}. Rename one with AS."
            )
        converted = [
            f"{_IN_COHORT.get(type_.id, '{}').format(_quoted(name))} AS {_quoted(name)}"
            for name, type_ in zip(rows.columns, rows.types, strict=True)
        ]
        if not self._statement.is_ordered:
            rows = rows.order("ALL")
        cohort = rows.project(", ".join(converted)).to_arrow_table()
        return pa.table({name: self._finished(name, cohort[name]) for name in cohort.column_names})

    def explained(self, error: duckdb.Error) -> str:
        if not isinstance(error, duckdb.BinderException):
            return str(error)
        tables = (f"{name!r} has {listed(copy.header, 60)}." for name, copy in self.copies.items())
        cure = f"To change a column's type, name it in {option('text')} or {option('numbers')}."
        return "\n".join([str(error).strip(), *tables, cure])

    def _insert(self, batches: Batches, stored: str, sort: bool) -> dict[str, str | None]:
        """Stores the rows, and gives an expression for each column that has a value."""
        connection, names = self._connection, batches.columns
        if not batches.variables:
            connection.execute(f"CREATE TABLE {stored} AS FROM range({batches.length})")
            return dict.fromkeys(names)
        filled, dates, with_times = set(), set(), set()
        for number, batch in enumerate(batches):
            for name, column in zip(names, batch.columns, strict=True):
                if column.null_count < len(column):
                    filled.add(name)
                if pa.types.is_timestamp(column.type):
                    dates.add(name)
                    if pc.not_equal(pc.floor_temporal(column, unit="day"), column).true_count:
                        with_times.add(name)
            numbered = pa.table(batch.columns, [f"c{index}" for index in range(len(names))])
            rows = connection.from_arrow(numbered)
            (rows.insert_into if number else rows.create)(stored)
        if sort:  # a database gives its rows in any order, which would decide ties
            order = ", ".join(f"c{names.index(name)}" for name in sorted(names, key=key))
            connection.execute(
                f"CREATE OR REPLACE TABLE {stored} AS FROM {stored} ORDER BY {order}"
            )
        expressions: dict[str, str | None] = dict.fromkeys(names)
        for name in filled:
            cast = "::DATE" if name in dates - with_times else ""
            expressions[name] = f"c{names.index(name)}{cast}"
        return expressions

    def _spelling(self, column: str, header: list[str]) -> str:
        """The query's name for a column, which may differ in case, spaces and underscores."""
        names = [name for name in self._statement.names if key(name) == key(column)]
        is_unique = sum(key(name) == key(column) for name in header) == 1
        same = [name for name in names if name.lower() == column.lower()]
        return next(iter(same or names), column) if is_unique else column

    def _bound(self, site: str | None) -> duckdb.DuckDBPyRelation:
        """The query, not yet run. A column without a value has no type. That suits nearly every
        use but some of dates, so if the query does not bind, such columns are tried as dates."""
        blank = [
            (table, column)
            for table, copy in self.copies.items()
            for column, expression in copy.columns.items()
            if expression is None and key(column) in map(key, self._statement.names)
        ]
        choices = (itertools.combinations(blank, count) for count in range(len(blank) + 1))
        errors = []
        for dates in itertools.islice(itertools.chain(*choices), _MOST_TRIALS):
            for table in self.copies:
                self._show(table, site, [column for of, column in dates if of == table])
            try:
                return self._connection.sql(self._statement.sql)
            except duckdb.BinderException as error:
                errors.append(error)
        raise errors[0]

    def _show(self, table: str, site: str | None, blank_dates: list[str]) -> None:
        """Makes the view by which the query sees a table."""
        copy, columns = self.copies[table], []
        for name, expression in copy.columns.items():
            blank = "NULL::DATE" if name in blank_dates else "NULL"
            columns.append(f"{expression or blank} AS {_quoted(name)}")
        where = f"WHERE {copy.site} = {duckdb.ConstantExpression(site)}" if copy.site else ""
        self._connection.execute(
            f"CREATE OR REPLACE VIEW {_quoted(table)} AS "
            f"SELECT {', '.join(columns) or 'NULL'} FROM {copy.stored} {where}"
        )

    def _finished(self, name: str, column: pa.ChunkedArray) -> pa.Array:
        """A category that has kept its name and values gets the order of its levels back."""
        if column.null_count == len(column):
            return pa.nulls(len(column))
        if key(name) in self._levels and column.type in (pa.string(), pa.large_string()):
            levels = pa.array(self._levels[key(name)], column.type)
            positions = pc.index_in(column, levels).combine_chunks()
            if positions.null_count == column.null_count:
                return pa.DictionaryArray.from_arrays(positions, levels)
        return column


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
