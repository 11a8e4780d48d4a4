"""`read_table`, and the checks of its arguments."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from covey.core.errors import InputError
from covey.data.client_data import ClientData
from covey.data.readers.tables.addresses import DatabaseTable
from covey.data.readers.tables.codebook import Codebook, SchemaLike
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.options import Options
from covey.formats import PathLike


class ArrowStream(Protocol):
    """A table in memory that Arrow can read, such as its own or pandas'."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


TableLike = PathLike | Mapping[str, Any] | ArrowStream | DatabaseTable | Sequence[PathLike]


def read_table(
    table: TableLike,
    client: str | None = None,
    *,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] = (),
    text: Iterable[str] = (),
    numbers: Iterable[str] = (),
    missing: Iterable[str] | Mapping[str, Any] | Codes = (),
    columns: Iterable[str] | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    separator: str | None = None,
    quote: str | None = None,
    sheet: str | None = None,
    in_memory: bool | None = None,
    schema: SchemaLike | None = None,
    ids: bool = False,
) -> ClientData:
    """Clients from a table. An element is a row: a dict from column names to values.

    Numbers from text are int64 or float64, and `true` and `false` are bool. A column of those
    with a missing value is float64, with NaN for it. Missing text is "", and all other text
    stays as written, even `?`. Names are matched whatever their case, spaces and underscores,
    and come back as the caller spelled them. Rows keep their order.

    Args:
        table: A CSV, TSV, Excel, Parquet, JSON Lines, SPSS, Stata or SAS file, or a folder of
            them. Or a pandas, Arrow or Hugging Face table, a dict of columns, or a dict of such
            tables by id.
            Or a database's table: a `DatabaseTable`, "ADDRESS#TABLE", or a TOML file that lists it.
        client: The column of client ids, which is left out of the rows unless it is selected.
            Without it each file is one client, whose id is its name without the extension.
        select: The columns to read, in this order. By default, all.
        ignore: Columns not to read, which only some of the files need have.
        text: Columns to read as text, whatever they look like.
        numbers: Columns that must hold numbers.
        missing: Further ways in which the table writes a missing value, such as "-999", which
            also matches -999.0. They count in text columns too, except those named in `text`.
            "chol=0", or {"chol": 0}, counts in that column alone.
        columns: The names of all columns, for files without a header.
        encoding: The encoding of text files.
        decimal: "." or ",", for a file whose numbers do not show which it uses.
        separator: What stands between the cells of a text file, if its first rows do not show it.
            " " is any run of spaces and tabs.
        quote: The character around a quoted cell, or "none". By default it is the double quote.
        sheet: The name of a workbook's sheet, if several have something in them.
        in_memory: Whether to hold all rows, or read them a cohort at a time. By default a table
            is held if it takes less than 1 GB.
        schema: A TOML file of agreed variables, or its content as a dict. The table then has only
            those, with their names, levels and units, which the other options refer to.
        ids: Whether record numbers are read too, whatever is selected or ignored: the schema's
            ids, or columns with names like `patient_id` and `mrn`.

    >>> clients = read_table({"site": ["007", "7", "007"], "age": [61, 45, 50]}, client="site")
    >>> clients.client_ids, clients.dataset("007").columns()
    (['007', '7'], {'age': array([61, 50])})
    """
    from covey.data.readers.tables.loading import load
    from covey.data.readers.tables.locations import only_table

    options = Options.checked(
        client,
        select=select,
        ignore=ignore,
        text=text,
        numbers=numbers,
        missing=missing,
        columns=columns,
        encoding=encoding,
        decimal=decimal,
        separator=separator,
        quote=quote,
        sheet=sheet,
        ids=ids,
    )
    location = only_table(table)
    options = _with_own(options, location.options)
    book = None if schema is None else Codebook.of(schema)
    clients = load(location.table, options, in_memory, book)
    clients._read_with = {
        "client": client,
        "columns": options.columns,
        "missing": options.missing.written,
    }
    clients._read_with |= {"schema": book.stored} if book else {}  # type: ignore[operator]
    return clients


def _with_own(options: Options, listed: Mapping[str, Any]) -> Options:
    """Adds what the file that lists a table says of it."""
    if "date_format" in listed:
        raise InputError("`date_format` is for SQL. Give the dates a `format` in a schema.")
    own = Options.checked(**listed)
    changes = {name: getattr(own, name) for name in listed}
    changes["text"] = [*options.text, *own.text]
    changes["numbers"] = [*options.numbers, *own.numbers]
    changes["missing"] = options.missing.joined(own.missing)
    return dataclasses.replace(options, **changes)
