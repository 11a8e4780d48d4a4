"""The options with which a table is read."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from covey.core.checks import check_choice, check_instance
from covey.core.errors import InputError, InputTypeError, option
from covey.data.readers.tables.missing import Codes, spelled_out
from covey.data.readers.tables.names import key, may_be_record_number

_SPELLED = {"tab": "\t", "space": " ", "\\s+": " "}  # a shell makes these hard to type


@dataclass(frozen=True)
class Options:
    """The arguments of `read_table`, checked."""

    client: str | None
    select: Sequence[str] | None
    ignore: Sequence[str]
    text: Sequence[str]
    numbers: Sequence[str]
    missing: Codes
    decimal: str | None
    columns: Sequence[str] | None
    encoding: str
    separator: str | None
    quote: str | None  # "" if cells are never quoted
    sheet: str | None
    ids: bool = False
    declared: Sequence[str] = ()  # the columns that a schema has as text
    schema_ids: Sequence[str] = ()  # and as ids
    needed: Sequence[str] | None = None  # the columns that a schema or SQL reads, if it has them

    @classmethod
    def checked(
        cls,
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
        ids: bool = False,
    ) -> Self:
        if client is not None:
            check_instance(option("client"), client, str, "the name of a column")
        if sheet is not None:
            check_instance(option("sheet"), sheet, str, "the name of a sheet")
        if not isinstance(missing, Codes):
            written = spelled_out(missing) if isinstance(missing, Mapping) else missing
            missing = Codes.parse(_strings("missing", written))
        return cls(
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
            bool(ids),
        )

    @property
    def only(self) -> list[str] | None:
        """The only columns that need reading, or None for all."""
        if self.needed is not None:
            return list(self.needed)
        return None if self.select is None else [*self.named, *self.missing.own]

    def unread(self, header: Sequence[str]) -> set[str]:
        """Those of a file's columns that are left out, and so may hold anything."""
        keys = {name: key(name) for name in header if name.strip()}
        if self.ids and self.needed is None:
            keys = {name: keys[name] for name in keys if not may_be_record_number(name)}
        if (only := self.only) is not None:
            # The column `address.city` is a field of `address`.
            paths = (itertools.accumulate(key(n).split("."), "{}.{}".format) for n in only)
            wanted = set(itertools.chain(*paths))
            return {name for name in keys if keys[name] not in wanted}
        ignored = set(map(key, self.ignore)) - {key(self.client or "")}
        uses = Counter(keys.values())  # to ignore `t` is not to ignore `T`
        return {name for name in keys if keys[name] in ignored and uses[keys[name]] == 1}

    @property
    def named(self) -> list[str]:
        """The columns that the table must have."""
        client = [] if self.client is None else [self.client]
        return [*client, *(self.select or ()), *self.text, *self.numbers]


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
