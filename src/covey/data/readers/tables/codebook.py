"""A schema: the variables that sites have agreed on, and how each site writes them.

docs/variables.md has the format.
"""

import dataclasses
import datetime
import difflib
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from covey.core.errors import InputError, InputTypeError, MissingFileError, option
from covey.data.readers.tables.names import category, key, listed
from covey.data.variables import Variable, VariableType
from covey.formats import Format

_FORMAT = Format("covey schema", 1, dict, cure="Write version = 1, or leave it out.", named=False)
_DAY = 86_400.0
SECONDS_IN = {
    "days": _DAY,
    "weeks": 7 * _DAY,
    "months": 365.25 / 12 * _DAY,
    "years": 365.25 * _DAY,
    "hours": 3600.0,
    "minutes": 60.0,
    "seconds": 1.0,
}
_MOST_BYTES = 4 << 20
_AGREED = {  # by type, the keys that hold for all sites, and those that a site may have its own of
    "number": ("range", "outside", "unit", "between"),
    "category": ("levels",),
    **dict.fromkeys(("date", "id", "text"), ()),
}
_OWN = {"number": ("scale", "offset"), "category": ("codes",), "date": ("format",)}

SchemaLike = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Definition:
    """A variable as the schema defines it, and how some table writes it."""

    type: VariableType
    column: str
    description: str = ""
    missing: Sequence[str] = ()
    levels: Sequence[str] = ()
    codes: Mapping[str, str] = field(default_factory=dict)
    range: Sequence[float] = ()
    outside: str = "stop"
    unit: str = ""
    scale: float = 1.0
    offset: float = 0.0
    between: Sequence[str] = ()
    format: str = ""

    @property
    def variable(self) -> Variable:
        unit = self.unit or ("days" if self.between else "")
        return Variable(self.type, tuple(self.levels), {}, self.description, unit, from_schema=True)


@dataclass(frozen=True)
class Codebook:
    """`stored` is the file's content, as JSON. `client` is the column that names a row's site, and
    `site` the one that all rows are from."""

    stored: dict[str, Any]
    variables: dict[str, Definition]
    sites: dict[str, dict[str, Definition]]
    client: str | None
    site: str | None

    @classmethod
    def of(cls, schema: SchemaLike, title: str = "The schema") -> Self:
        """`title` is what a message calls a schema that is no file."""
        stored, source = content(schema), title if isinstance(schema, Mapping) else schema
        try:
            _only(stored, ("version", "client", "site", "variables", "sites"), "the file")
            entries = _table(stored.get("variables"), "[variables]")
            if len(set(map(key, entries))) < len(entries) or not all(map(key, entries)):
                raise InputError("each variable needs a name of its own, whatever the letter case")
            variables = {name: _variable(name, entry) for name, entry in entries.items()}
            for name, variable in variables.items():
                if any(entries.get(end, {}).get("type") != "date" for end in variable.between):
                    raise InputError(f"[variables.{name}] is `between` two variables of type date")
            given = _table(stored.get("sites", {}), "[sites]", empty=True)
            sites = {site: _mapped(variables, site, own) for site, own in given.items()}
            client, site = (
                _text(stored[k], k) if k in stored else None for k in ("client", "site")
            )
        except InputError as error:
            raise InputError(f"{source}: {error}.") from None
        return cls(stored, variables, sites, client, site)

    @classmethod
    def completed(
        cls, schema: SchemaLike, agreed: Mapping[str, Any] | None, unused: Collection[str] = ()
    ) -> Self:
        """Like `of`. A site's own file, which has only its entries, adds to the `agreed` schema.
        Its entries for `unused` variables are passed over."""
        given = content(schema)
        sites = given.get("sites")
        if not agreed or "variables" in given or not isinstance(sites, dict) or len(sites) != 1:
            return cls.of(schema)
        ((site, entries),) = sites.items()
        if isinstance(entries, dict):
            entries = {name: entries[name] for name in entries if name not in unused}
        return cls.of(at_site(agreed, given | {"sites": {site: entries}}, site))


def content(schema: SchemaLike) -> dict[str, Any]:
    """What a schema's file holds. Only its version is checked."""
    if isinstance(schema, Mapping):
        return _of_this_version(dict(schema), "The schema")
    if not isinstance(schema, str | os.PathLike):
        raise InputTypeError(f"{option('schema')} is the path of a TOML file, not {schema!r}.")
    if not (path := Path(schema).expanduser()).is_file():
        raise MissingFileError(f"There is no schema {path}. `covey inspect --draft` writes one.")
    with path.open("rb") as file:
        return parsed(file.read(_MOST_BYTES + 1), path)


def parsed(text: bytes, path: Path) -> dict[str, Any]:
    if len(text) > _MOST_BYTES:
        raise InputError(f"{path} is larger than a schema can be, {_MOST_BYTES >> 20} MB.")
    try:
        return _of_this_version(tomllib.loads(text.decode("utf-8-sig")), path)
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None


def at_site(agreed: Mapping[str, Any] | None, own: SchemaLike | None, site: str) -> Any:
    """The schema by which a site reads its table: the study's, with the site's `own` entries."""
    if own is None and agreed is None:
        return None
    mine, agreed = {} if own is None else content(own), agreed or {}
    if agreed and mine.get("variables", agreed["variables"]) != agreed["variables"]:
        raise InputError(
            f"{own} has other [variables] than the study's schema. Keep only [sites.{site}] in it."
        )
    if (given := _table(mine.get("sites", {}), f"[sites] in {own}", True)) and site not in given:
        raise InputError(f"{own} has entries for {listed(given)}, but this site is {site!r}.")
    entries = agreed.get("sites", {}).get(site, {}) | _table(given.get(site, {}), site, True)
    whole = {k: v for k, v in {**agreed, **mine}.items() if k != "client"}
    return Codebook.of(whole | {"site": site, "sites": {site: entries}}).stored


def _of_this_version(stored: dict[str, Any], source: object) -> dict[str, Any]:
    _FORMAT.check_version(stored.get("version", _FORMAT.version), source)
    return stored


def _mapped(variables: dict[str, Definition], site: str, entries: Any) -> dict[str, Definition]:
    _only(_table(entries, f"[sites.{site}]", empty=True), variables, f"[sites.{site}]")
    found = dict(variables)
    for name, entry in entries.items():
        agreed, place = variables[name], f"[sites.{site}.{name}]"
        allowed = () if agreed.between else ("column", "missing", *_OWN.get(agreed.type, ()))
        _only(_table(entry, place, empty=True), allowed, place)
        own = _fields(entry, place)
        own["missing"] = [*agreed.missing, *own.get("missing", ())]
        own["codes"] = {**agreed.codes, **own.get("codes", {})}
        found[name] = _checked(dataclasses.replace(agreed, **own), place)
    return found


def _variable(name: str, entry: Any) -> Definition:
    kind = _table(entry, place := f"[variables.{name}]").get("type")
    if not isinstance(kind, str) or kind not in _AGREED:
        raise InputError(f"{place} needs a type, which is one of {listed(_AGREED)}")
    own = () if "between" in entry else ("column", "missing", *_OWN.get(kind, ()))
    _only(entry, ("type", "description", *_AGREED[kind], *own), place)
    return _checked(Definition(**_fields({"column": name} | entry, place)), place)


def _fields(entry: Mapping[str, Any], place: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in entry.items():
        at = f"`{name}` in {place}"
        if name in ("missing", "levels", "between", "range"):
            if not isinstance(value, list | tuple):
                raise InputError(f"{at} is a list, in square brackets")
            found[name] = [(_number if name == "range" else _text)(each, at) for each in value]
        elif name == "codes":
            found[name] = {str(code): _text(to, at) for code, to in _table(value, at).items()}
        else:
            found[name] = (_number if name in ("scale", "offset") else _text)(value, at)
    return found


def _checked(variable: Definition, place: str) -> Definition:
    levels, limits = list(map(category, variable.levels)), variable.range
    odd = [to for to in variable.codes.values() if category(to) not in levels]
    absent = {category(code).casefold() for code in variable.missing}
    # NA and its like are all one category, and so count as they are written.
    coded = {(category(code) or code, category(to)) for code, to in variable.codes.items()}
    twice = len(dict(coded)) < len(coded) or absent & {code.casefold() for code, _ in coded}
    for wrong, rule in (
        (variable.type == "category" and not levels, "needs its levels"),
        (len(set(levels)) < len(levels), "has a level twice"),
        ("" in levels, "has a level that stands for a missing value, such as NA. Rename it"),
        (absent & {n.casefold() for n in levels}, "has a value both as a level and as missing"),
        (odd, f"has a code for {listed(odd)}, which is none of its levels"),
        (twice, "has a code with two meanings"),
        (
            variable.format and not is_date_format(variable.format),
            'needs a `format` with the year, month and day, such as "%d/%m/%Y"',
        ),
        (limits and (len(limits) != 2 or limits[0] >= limits[1]), "needs a range of [low, high]"),
        (variable.outside not in ("stop", "missing"), "has an `outside` of 'stop' or 'missing'"),
        (not variable.scale, "cannot have a scale of 0"),
        (len(variable.between) not in (0, 2), "is `between` two dates, the earlier first"),
        (
            variable.between and (variable.unit or "days") not in SECONDS_IN,
            f"is in {listed(SECONDS_IN)}",
        ),
    ):
        if wrong:
            raise InputError(f"{place} {rule}")
    return variable


def is_date_format(format: str) -> bool:
    day = datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC)
    try:
        return datetime.datetime.strptime(day.strftime(format), format).date() == day.date()
    except (ValueError, re.error):
        return False


def _only(table: Mapping[str, Any], allowed: Collection[str], place: str) -> None:
    for name in table:
        if name not in allowed:
            close = difflib.get_close_matches(str(name), list(allowed), 1)
            hint = f"Write {close[0]!r}" if close else f"It takes {listed(allowed) or 'nothing'}"
            raise InputError(f"{place} cannot have {name!r}. {hint}")


def _table(value: Any, place: str, empty: bool = False) -> dict[str, Any]:
    if not isinstance(value, dict) or not (value or empty):
        raise InputError(f"{place} must be a table with entries such as name = value")
    return value


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str | int | float):
        raise InputError(f"{place} holds {value!r}. Write text in quotes, or a number")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _number(value: Any, place: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e150:
        raise InputError(f"{place} holds {value!r}, which is no finite number")
    return float(value)
