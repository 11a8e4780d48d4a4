"""The options with which a table is read."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import key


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
    declared: Sequence[str] = ()  # the columns that a schema has as text
    schema_columns: Sequence[str] | None = None  # if there is a schema, those that it reads

    @property
    def only(self) -> list[str] | None:
        """The only columns that need reading, or None for all."""
        if self.schema_columns is not None:
            return list(self.schema_columns)
        return None if self.select is None else [*self.named, *self.missing.own]

    def unread(self, header: Sequence[str]) -> set[str]:
        """Those of a file's columns that are left out, and so may hold anything."""
        keys = {name: key(name) for name in header if name.strip()}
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
