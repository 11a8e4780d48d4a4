"""`read_table`, and the checks of its arguments."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from covey.core.checks import check_choice, check_instance
from covey.core.errors import InputError, InputTypeError, option
from covey.data.client_data import ClientData
from covey.data.readers.tables.codebook import Codebook, SchemaLike
from covey.data.readers.tables.missing import Codes, spelled_out
from covey.data.readers.tables.options import Options


class ArrowStream(Protocol):
    """A table in memory that Arrow can read, such as its own or pandas'."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


_SPELLED = {"tab": "\t", "space": " ", "\\s+": " "}  # a shell makes these hard to type

TableLike = str | os.PathLike[str] | Mapping[str, Any] | ArrowStream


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
) -> ClientData:
    """Clients from a table. An element is a row: a dict from column names to values.

    Numbers from text are int64 or float64, and `true` and `false` are bool. A column of those
    with a missing value is float64, with NaN for it. Missing text is "", and all other text
    stays as written, even `?`. Names are matched whatever their case, spaces and underscores,
    and come back as the caller spelled them. Rows keep their order.

    Args:
        table: A CSV, TSV, Excel, Parquet, JSON Lines, SPSS, Stata or SAS file, or a folder of
            them. Or a pandas or Arrow table, a dict of columns, or a dict of such tables by id.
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

    >>> clients = read_table({"site": ["007", "7", "007"], "age": [61, 45, 50]}, client="site")
    >>> clients.client_ids, clients.dataset("007").columns()
    (['007', '7'], {'age': array([61, 50])})
    """
    from covey.data.readers.tables.loading import load

    if client is not None:
        check_instance(option("client"), client, str, "the name of a column")
    if sheet is not None:
        check_instance(option("sheet"), sheet, str, "the name of a sheet")
    if not isinstance(missing, Codes):
        written = spelled_out(missing) if isinstance(missing, Mapping) else missing
        missing = Codes.parse(_strings("missing", written))
    options = Options(
        client,
        None if select is None else _names("select", select),
        _strings("ignore", ignore),
        _strings("text", text),
        _strings("numbers", numbers),
        missing,
        check_choice(option("decimal"), decimal, (".", ",", None)),
        None if columns is None else _names("columns", columns),
        encoding,
        *_dialect(separator, quote),
        sheet,
    )
    book = None if schema is None else Codebook.of(schema)
    clients = load(table, options, in_memory, book)
    clients._read_with = {"client": client, "columns": options.columns, "missing": missing.written}
    clients._read_with |= {"schema": book.stored} if book else {}  # type: ignore[operator]
    return clients


def _dialect(separator: str | None, quote: str | None) -> tuple[str | None, str | None]:
    if quote is not None:
        check_instance(option("quote"), quote, str, "one character, or 'none'")
        quote = "" if quote.lower() == "none" else quote
        if len(quote) > 1 or quote.isspace() or quote.isalnum() or not quote.isascii():
            raise InputError(f'{option("quote")} is one mark such as ", or none, not {quote!r}.')
    if separator is not None:
        check_instance(option("separator"), separator, str, "text such as ';'")
        separator = _SPELLED.get(separator.lower(), separator.replace("\\t", "\t"))
        if not separator or set(separator) & {"\n", "\r", '"' if quote is None else quote}:
            raise InputError(
                f"{option('separator')} is what stands between cells, such as ;, tab or space, "
                f"and holds no line end and no quote. It cannot be {separator!r}."
            )
    return separator, quote


def _strings(name: str, given: Iterable[str]) -> list[str]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(value, str) for value in values):
        raise InputTypeError(f"{option(name)} is a list of strings, not {given!r}.")
    return values


def _names(name: str, given: Iterable[str]) -> list[str]:
    names = _strings(name, given)
    if not names or len(set(names)) < len(names):
        raise InputError(f"{option(name)} needs at least one name, and none twice: {names}.")
    return names
