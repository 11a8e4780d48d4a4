"""A table or a query in a database, which SQLAlchemy reaches. Nothing is ever committed there."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from covey.core.checks import require
from covey.core.errors import InputError, MissingExtraError, MissingFileError
from covey.data.readers.tables.addresses import DatabaseTable, is_address, without_passwords
from covey.data.readers.tables.columns import arrays
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Chunk, Source
from covey.data.readers.tables.sources.typed_columns import to_chunk

Address = str | os.PathLike[str]

CELLS_A_FETCH = 250_000  # as Python's objects, each takes about 100 bytes
_PLAIN = {type(None), bool, int, float, str, datetime.date, datetime.datetime, datetime.timedelta}


class Database(Source):
    """The rows come in the database's order, which may differ each time."""

    def __init__(self, table: DatabaseTable, options: Options) -> None:
        what = f"The table {table.table!r}" if table.table else "The query"
        super().__init__(f"{what} in {shown(table.address)}")
        self._table, self._options = table, options

    def chunks(self) -> Iterator[Chunk]:
        return self._fetch(self._options)

    def _fetch(self, options: Options) -> Iterator[Chunk]:
        """At least one chunk, so that a table without rows has its columns."""
        with _connection(self._table.address, self.name) as connection:
            result = self._execute(connection, options)
            names = list(result.keys())
            size = max(CELLS_A_FETCH // len(names), 1)
            rows = result.fetchmany(size)
            while True:
                cells = zip(*rows, strict=True) if rows else [()] * len(names)
                columns = list(zip(names, map(_plain, cells), strict=True))
                yield to_chunk(columns, self, options)
                if not (rows := result.fetchmany(size)):
                    break

    def _execute(self, connection: Any, options: Options) -> Any:
        import sqlalchemy as sa

        streaming = {"stream_results": True, "max_row_buffer": 10_000}
        if self._table.table is None:  # a % or a : in the query is no parameter
            as_written = streaming | {"no_parameters": True}
            return connection.exec_driver_sql(self._table.query, execution_options=as_written)
        schema, _, name = self._table.table.rpartition(".")
        table = sa.table(name, schema=schema or None)
        no_rows = sa.select(sa.text("*")).select_from(table).where(sa.false())
        with connection.execute(no_rows) as result:
            names = list(result.keys())
        unread = options.unread(names)
        columns = [sa.null().label(n) if n in unread else sa.column(n) for n in names]
        query = sa.select(*columns).select_from(table)
        return connection.execute(query, execution_options=streaming)


class SortedDatabase(Database):
    """The rows sorted by all columns from left to right, so that their order is always the same,
    whichever columns are used."""

    def chunks(self) -> Iterator[Chunk]:
        parts = list(self._fetch(Options.checked()))
        columns = [_joined(parts, index) for index in range(len(parts[0].names))]
        keys = {str(i): array for i, (array, _) in enumerate(columns) if array.type != pa.null()}
        if keys:
            order = pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys])
            columns = [(array.take(order), untyped) for array, untyped in columns]
        yield Chunk(
            parts[0].names,
            [array for array, _ in columns],
            [untyped for _, untyped in columns],
            sum(part.length for part in parts),
            {name: variable for part in parts for name, variable in part.variables.items()},
        )


def table_names(address: Address) -> list[str]:
    """The tables and views that the address's user sees without naming a schema."""
    with _connection(address, shown(address)) as connection:
        inspector = require("sqlalchemy", extra="databases").inspect(connection)
        names = inspector.get_table_names() + inspector.get_view_names()
        with contextlib.suppress(NotImplementedError):
            names += inspector.get_materialized_view_names()
    return sorted(names)


def shown(address: Address) -> str:
    """For messages: without the user, the password and the parameters."""
    url = _url(address)
    if url.get_backend_name() == "sqlite":
        return url.database or "SQLite"
    port = f":{url.port}" if url.port else ""
    place = f"{url.get_backend_name()}://{url.host or ''}{port}/{url.database or ''}"
    # Parameters that lack their ? pass for part of the name.
    return without_passwords(place, place)


def _url(address: Address) -> Any:
    sa = require("sqlalchemy", extra="databases")
    if not is_address(address):
        return sa.URL.create("sqlite", database=str(Path(address).expanduser()))
    # SQLAlchemy would take the rest of such a password for the host, which errors name.
    after_user = str(address).partition("://")[2].partition(":")[2]
    if after_user.count("@") < 2:
        with contextlib.suppress(sa.exc.ArgumentError, ValueError):
            return sa.make_url(address)
    raise InputError(
        "The database's address cannot be read. Write it like "
        "postgresql://USER:PASSWORD@HOST:5432/DATABASE, with %40 for an @ in the password."
    )


@contextlib.contextmanager
def _connection(address: Address, name: str) -> Iterator[Any]:
    """A connection that only reads, where the database has such. Its errors name `name`."""
    sa, url = require("sqlalchemy", extra="databases"), _url(address)
    backend = url.get_backend_name()
    if backend == "sqlite" and "uri" not in url.query and not Path(url.database or "").is_file():
        missing = without_passwords(shown(address), address)
        raise MissingFileError(f"There is no database {missing}.")  # SQLite would create it
    try:
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
            if backend == "sqlite":
                connection.exec_driver_sql("PRAGMA query_only = ON")
            elif backend == "postgresql":
                connection.exec_driver_sql("SET TRANSACTION READ ONLY")
            yield connection
    except InputError:
        raise
    except sa.exc.NoSuchModuleError:
        raise InputError(
            f"SQLAlchemy knows no database of the kind {url.drivername!r}. Give the path of a "
            "file, or an address such as postgresql://USER@HOST/DATABASE."
        ) from None
    except ImportError as error:
        raise MissingExtraError(
            f"{name} needs the driver {error.name}. Install it. For PostgreSQL: "
            "pip install 'covey[databases]'."
        ) from None
    except Exception as error:  # drivers raise all kinds, and may quote the address
        reason = " ".join(str(getattr(error, "orig", None) or error).split())
        raise InputError(f"{name} cannot be read: {without_passwords(reason, address)}") from None


def _plain(values: Sequence[Any]) -> list[Any]:
    """Values that Arrow holds. Text loses the spaces with which CHAR(n) pads it."""
    types = set(map(type, values))
    if not types <= _PLAIN:
        values = [value if type(value) in _PLAIN else _converted(value) for value in values]
    if str in types:
        return [value.rstrip(" ") if type(value) is str else value for value in values]
    return list(values)


def _converted(value: Any) -> int | float | str:
    if isinstance(value, Decimal):
        is_whole = value.is_finite() and value == value.to_integral_value()
        return int(value) if is_whole else float(value)
    return value.hex() if isinstance(value, bytes | bytearray | memoryview) else str(value)


def _joined(parts: list[Chunk], index: int) -> tuple[pa.Array, bool]:
    """A column of all chunks, and whether it is untyped: text for values of several types."""
    pieces = [part.arrays[index] for part in parts]
    types = {piece.type for piece in pieces} - {pa.null()}
    untyped = any(part.untyped[index] for part in parts)
    if len(types) > 1:
        return pa.concat_arrays(list(map(arrays.as_text, pieces))), True
    common = types.pop() if types else pa.null()
    return pa.concat_arrays([piece.cast(common) for piece in pieces]), untyped
