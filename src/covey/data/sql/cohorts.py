"""The public calls. They load DuckDB when they are first used."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.core.checks import check_instance
from covey.core.errors import CoveyError, InputError, InputTypeError, add_context, option, warn
from covey.data.client_data import ClientData
from covey.data.readers.tables.codebook import SchemaLike
from covey.data.readers.tables.names import key, listed
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.read import read_table

if TYPE_CHECKING:
    import pyarrow as pa

Tables = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]

_OPTIONS = [
    *("text", "numbers", "missing", "date_format"),
    *("encoding", "decimal", "separator", "quote", "sheet", "columns"),
]


def check_sql(sql: str) -> list[str]:
    """Refuses SQL that no site would run, and gives the names of the tables that it reads.

    >>> check_sql("WITH old AS (FROM patients WHERE age > 80) FROM old JOIN visits USING (id)")
    ['patients', 'visits']
    """
    from covey.data.sql.statement import Statement

    return Statement.parse(sql).tables


def cohort_from_sql(sql: str, tables: Tables, **options: Any) -> pa.Table:
    """The rows that one query makes of a site's tables, as a table that `read_table` takes.

    DuckDB runs the query, and can reach nothing but these tables. The same tables always give the
    same rows in the same order: that of the query's ORDER BY, or else sorted by all columns.

    Args:
        sql: One SELECT, which may start with WITH.
        tables: A dict from names to files, data frames or `DatabaseTable`s. Or what `covey site
            --data` takes: a folder of files named for the tables, a database's address, an SQLite
            file, a TOML file that lists the tables, or a list of "NAME=PATH".
        options: How the tables are written. `text`, `numbers`, `missing`, `encoding`, `decimal`,
            `separator`, `quote`, `sheet` and `columns` are those of `read_table`. `date_format` is
            one like "%d/%m/%Y", or a list of them.

    >>> visits = {"id": [2, 1, 1], "day": ["2024-05-02", "2024-03-01", "2024-02-27"]}
    >>> sql = "SELECT id, max(day) - min(day) AS days FROM visits GROUP BY id"
    >>> cohort_from_sql(sql, {"visits": visits}).to_pydict()
    {'id': [1, 2], 'days': [3, 0]}
    """
    from covey.data.readers.tables.locations import find_tables
    from covey.data.sql.engine import engine
    from covey.data.sql.statement import Statement

    with engine(Statement.parse(sql), find_tables(tables), _checked(options)) as opened:
        return opened.run()


def read_cohorts(
    sql: str,
    data: Tables,
    client: str | None = None,
    *,
    schema: SchemaLike | None = None,
    **options: Any,
) -> ClientData:
    """Clients whose rows are the cohorts that one query makes, of each site's tables by themselves.

    Args:
        sql: As for `cohort_from_sql`, whose `options` this takes too.
        data: A folder with a folder, an SQLite file or a TOML file for each site, or a dict from
            the sites' names to their tables. With `client`, the pooled tables.
        client: The column that has a row's site. Every site sees all of a table without it.
        schema: The agreed variables, which the cohorts are read by.
    """
    cohorts = cohort_tables(sql, data, client, **options)
    empty = [site for site, cohort in cohorts.items() if not len(cohort)]
    if len(empty) == len(cohorts):
        raise InputError("The SQL gives no rows. Check its conditions, and the codes in them.")
    if empty:
        warn(f"The SQL gives no rows at {listed(empty, 10)}, and so they are no clients.")
    filled = {site: cohort for site, cohort in cohorts.items() if len(cohort)}
    # Or `read_table` would ask again whether these codes are numbers.
    named = set() if schema else set(map(key, _checked(options)["text"]))
    fields = next(iter(filled.values())).schema
    text = [field.name for field in fields if key(field.name) in named and field.type == "string"]
    return read_table(filled, text=text, schema=schema)


def cohort_tables(
    sql: str, data: Tables, client: str | None = None, **options: Any
) -> dict[str, pa.Table]:
    """Each site's cohort as a table, which may have no rows."""
    if client is not None:
        check_instance(option("client"), client, str, "the name of a column")
        return _from_pooled(sql, data, client, _checked(options))
    check_sql(sql)
    cohorts = {}
    for site, tables in _sites(data).items():
        try:
            cohorts[site] = cohort_from_sql(sql, tables, **options)
        except CoveyError as error:
            add_context(error, f"  at the site {site!r}")
            raise
    return cohorts


def _from_pooled(
    sql: str, tables: Tables, client: str, options: Mapping[str, Any]
) -> dict[str, pa.Table]:
    from covey.data.readers.tables.locations import find_tables
    from covey.data.sql.engine import engine
    from covey.data.sql.statement import Statement

    with engine(Statement.parse(sql), find_tables(tables), options, client) as opened:
        common = [name for name, copy in opened.copies.items() if copy.site is None]
        if len(common) == len(opened.copies):
            raise InputError(f"None of the tables {listed(common)} has the column {client!r}.")
        if common and len(opened.run(site=None)):
            raise InputError(
                f"The SQL makes rows of {listed(common)} alone, which every site would count. Add "
                f"the column {client!r} there, or start from a table that has it."
            )
        return {site: opened.run(site) for site in opened.sites()}


def _sites(data: Tables) -> Mapping[str, Tables]:
    from covey.data.readers.tables.locations import sites_in

    if isinstance(data, Mapping):
        sites: Mapping[str, Tables] = {str(site): tables for site, tables in data.items()}
    else:
        sites = sites_in(Path(data).expanduser()) if isinstance(data, str | os.PathLike) else {}
    if not sites:
        raise InputError(
            "The data must be a folder with a folder, an SQLite file or a TOML file for each site. "
            f"If its tables are pooled, name the column that has the site with {option('client')}."
        )
    return sites


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with lists where a table's own add to them."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InputTypeError(f"There is no option {listed(unknown)}. There are {listed(_OPTIONS)}.")
    checked = Options.checked(**{name: options[name] for name in options.keys() - {"date_format"}})
    lists = {"text": checked.text, "numbers": checked.numbers, "missing": checked.missing.written}
    return options | lists
