"""The user's codes for a missing value: `-999` counts in all columns, and `chol=0` in one."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from covey.core.errors import InputError, option, warn
from covey.data.readers.tables.names import key, listed


@dataclass(frozen=True)
class Codes:
    """`written` count everywhere, for a table may well write `a=b` for a missing value.

    `own` are by a column's name as the user spelled it. `unchecked` are those of `written` that
    may have been meant for a column, and name none.
    """

    written: Sequence[str] = ()
    own: Mapping[str, Sequence[str]] = field(default_factory=dict)
    unchecked: Sequence[str] = ()

    @classmethod
    def parse(cls, written: Sequence[str]) -> Self:
        own: dict[str, list[str]] = {}
        for text in written:
            for name, code in _readings(text):
                own.setdefault(name, []).append(code)
        return cls(written, own, [text for text in written if any(_readings(text))])

    def joined(self, other: Self) -> Self:
        own = {n: [*self.own.get(n, ()), *other.own.get(n, ())] for n in {**self.own, **other.own}}
        return type(self)([*self.written, *other.written], own, [*self.unchecked, *other.unchecked])

    def of(self, column: str, header: Collection[str]) -> list[str]:
        return [*self.written, *self.only_in(column, header)]

    def only_in(self, column: str, header: Collection[str]) -> list[str]:
        """The codes of this column alone. Those of `t` are not those of `T`, if there are both."""
        return [
            code
            for name, codes in self.own.items()
            if name == column or (name not in header and key(name) == key(column))
            for code in codes
        ]

    def check(self, header: Collection[str], found: Collection[str] = ()) -> None:
        """Points out a code that names no column, unless it was `found` in a cell."""
        keys = {key(name): name for name in header}
        for text in self.unchecked:
            names = [key(name) for name, _ in _readings(text)]
            if text in found or any(name in keys for name in names):
                continue
            problem = f"{text!r} in {option('missing')} names no column"
            if close := difflib.get_close_matches(names[0], keys, 1, 0.7):
                raise InputError(f"{problem}. Did you mean {keys[close[0]]!r}?")
            warn(f"{problem}, so only cells with just that text match. There are {listed(header)}.")


def spelled_out(by_column: Mapping[str, object]) -> list[str]:
    """A code or several for each column, as the command takes them.

    >>> spelled_out({"chol": 0, "sex": ["9", "unknown"]})
    ['chol=0', 'sex=9', 'sex=unknown']
    """
    written = []
    for name, given in by_column.items():
        codes = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        written += [f"{name}={code}" for code in codes]
    return written


def _readings(text: str) -> Iterator[tuple[str, str]]:
    """Each way to cut `name=code`, since both may hold the sign."""
    for at, sign in enumerate(text):
        if sign == "=" and (name := text[:at].strip()):
            yield name, text[at + 1 :].strip()
