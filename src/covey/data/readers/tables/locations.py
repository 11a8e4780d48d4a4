"""Where each of a site's tables is: the ways to name them, and the site's own file that lists them.

docs/sql.md has the forms.
"""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from covey.core.errors import InputError, InputTypeError, add_context
from covey.data.readers.tables.addresses import DatabaseTable, is_address
from covey.data.readers.tables.loading import NOT_DATA, name_and_suffix, require_path, table_files
from covey.data.readers.tables.names import key, listed
from covey.data.readers.tables.sources.database import table_names
from covey.formats import Format

SQLITE = (".sqlite", ".sqlite3", ".db")
_NAMED = re.compile(r"(?i)(?!password=|pwd=)(\w[\w-]*)=(.+)")
_WITH_TABLE = re.compile(r"(.+)#([^#@/&;=]+)")
_LISTS = ("text", "numbers", "missing")


class _Reading(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """What holds for all tables in the file, or for one."""

    database: str | None = None
    text: list[str] = []
    numbers: list[str] = []
    missing: list[str | int | float] = []
    date_format: str | list[str] | None = None
    encoding: str | None = None
    decimal: str | None = None
    separator: str | None = None
    quote: str | None = None


class _Entry(_Reading):
    file: str | None = None
    table: str | None = None
    query: str | None = None
    sheet: str | None = None
    columns: list[str] | None = None


class _TablesFile(_Reading):
    tables: dict[str, _Entry]


TABLES_FILE = Format(
    "covey tables",
    1,
    _TablesFile,
    named=False,
    cure="It needs a [tables.NAME] for each table, with a `file`, a `table` or a `query`.",
)


@dataclass(frozen=True)
class Location:
    """`table` is a path, a `DatabaseTable` or a table in memory. `options` say how it is read."""

    table: Any
    options: Mapping[str, Any] = field(default_factory=dict)


def find_tables(given: Any) -> dict[str, Location]:
    """The tables by name, from a dict of them or from what `covey site --data` takes."""
    if isinstance(given, Mapping):
        return _by_name((str(name), only_table(table)) for name, table in given.items())
    items = [given] if isinstance(given, str | os.PathLike) else given
    if not _is_list_of_paths(items):
        raise InputTypeError(
            "The tables are a dict by name, a folder, a database's address, a TOML file or a list "
            f"of NAME=PATH, not a {type(given).__name__}."
        )
    return _by_name(pair for item in items for pair in _tables_at(os.fspath(item)).items())


def only_table(given: Any) -> Location:
    """The one table that `given` names. A folder's files are one table here."""
    if isinstance(given, str | os.PathLike):
        if os.path.isdir(os.path.expanduser(given)) or _is_plain_file(os.fspath(given)):
            return Location(given)
    elif not _is_list_of_paths(given):
        return Location(given)
    tables = find_tables(given)
    if len(tables) > 1:
        raise InputError(
            f"There are several tables, {listed(tables, 10)}, where one is needed. Name that "
            f"alone, as in ADDRESS#{next(iter(tables))} for a database, or make one of them by SQL."
        )
    return next(iter(tables.values()))


def sites_in(folder: Path) -> dict[str, Path]:
    """Each site's folder or SQLite file in a simulation, or else the file that lists its tables."""
    entries = sorted(folder.iterdir()) if os.path.isdir(folder) else []
    entries = [entry for entry in entries if not NOT_DATA.match(entry.name)]
    sites: dict[str, Path] = {}
    for entry in entries:
        if entry.is_dir() or entry.suffix.lower() in SQLITE:
            name = entry.name if entry.is_dir() else entry.stem
            if sites.setdefault(name, entry) != entry:
                raise InputError(f"{sites[name]} and {entry} would be one site. Rename one.")
    sites |= {entry.stem: entry for entry in entries if entry.suffix.lower() == ".toml"}
    return dict(sorted(sites.items()))


def merged(general: Mapping[str, Any], specific: Mapping[str, Any]) -> dict[str, Any]:
    """Options for one table: its lists add to the general ones, and all else replaces them."""
    lists = {name: [*general.get(name, ()), *specific.get(name, ())] for name in _LISTS}
    return {**general, **specific, **lists}


def _is_list_of_paths(given: Any) -> bool:
    is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes) and len(given) > 0
    return is_list and all(isinstance(item, str | os.PathLike) for item in given)


def _is_plain_file(given: str) -> bool:
    is_list = Path(given).suffix.lower() == ".toml"
    return not (is_list or _named(given) or _database(given))


def _named(given: str) -> re.Match[str] | None:
    """NAME=PATH, unless there is a file of just that name."""
    return None if os.path.exists(given) else _NAMED.fullmatch(given)


def _database(given: str) -> tuple[str, str | None] | None:
    """An address or an SQLite file, and the table that follows a #."""
    with_table = _WITH_TABLE.fullmatch(given)
    address, table = with_table.groups() if with_table else (given, None)
    is_database = is_address(address) or Path(address).suffix.lower() in SQLITE
    return (address, table) if is_database else None


def _tables_at(given: str) -> dict[str, Location]:
    if named := _named(given):
        return {named[1]: only_table(named[2])}
    if database := _database(given):
        address, table = database
        names = [table] if table else table_names(address)
        if not names:
            raise InputError("The database has no table or view that its user can see.")
        return {name.rpartition(".")[2]: Location(DatabaseTable(address, name)) for name in names}
    path = require_path(given)
    if path.suffix.lower() == ".toml":
        return _listed_in(path)
    return _by_name((name_and_suffix(file)[0], Location(file)) for file in table_files(path))


def _by_name(pairs: Iterable[tuple[str, Location]]) -> dict[str, Location]:
    tables: dict[str, Location] = {}
    for name, location in pairs:
        if name in tables:
            raise InputError(f"Two tables have the name {name!r}. Rename one.")
        tables[name] = location
    return tables


def _listed_in(path: Path) -> dict[str, Location]:
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None
    stored = msgspec.to_builtins(TABLES_FILE.from_json({"version": 1} | content, path))
    entries, tables = stored.pop("tables"), {}
    if not entries:
        raise TABLES_FILE.damaged(path, "it lists no table")
    for name, entry in entries.items():
        try:
            tables[name] = _location(name, merged(stored, entry), path.parent)
        except InputError as error:
            add_context(error, f"  in [tables.{name}] of {path}")
            raise
    return tables


def _location(name: str, options: dict[str, Any], folder: Path) -> Location:
    """Paths start at the `folder` of the file that lists the tables."""
    file, database = options.pop("file", None), options.pop("database", None)
    table, query = options.pop("table", None), options.pop("query", None)
    options["missing"] = list(map(str, options["missing"]))
    if file and (table or query):
        raise InputError("A table is a `file`, or a database's `table` or `query`, and not both.")
    if file:
        return Location(folder / Path(file).expanduser(), options)
    if not database:
        raise InputError("The table needs a `file`, or a `database`.")
    address = database if is_address(database) else folder / Path(database).expanduser()
    for of_text_files in ("separator", "quote"):
        options.pop(of_text_files, None)
    return Location(DatabaseTable(address, table or (None if query else name), query), options)


def spelled(tables: Mapping[str, Location], name: str) -> str:
    """The table that `name` means, whatever its case, spaces and underscores."""
    matches = [name] if name in tables else [each for each in tables if key(each) == key(name)]
    if len(matches) > 1:
        raise InputError(f"The name {name!r} fits the tables {listed(matches)}. Rename one.")
    if not matches:
        raise InputError(f"There is no table {name!r}. The tables are {listed(tables)}.")
    return matches[0]
