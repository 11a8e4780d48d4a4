"""The options with which a table is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.data.readers.tables.missing import Codes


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

    @property
    def only(self) -> list[str] | None:
        """The only columns that need reading, or None for all."""
        return None if self.select is None else [*self.named, *self.missing.own]

    @property
    def named(self) -> list[str]:
        """The columns that the table must have."""
        client = [] if self.client is None else [self.client]
        return [*client, *(self.select or ()), *self.text, *self.numbers]
