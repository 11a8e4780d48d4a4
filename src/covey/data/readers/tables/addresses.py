"""A database's address, and how its password is kept out of messages."""

import contextlib
import os
import re
import traceback
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field

from covey.core.errors import InputError

_ADDRESS = re.compile(r"[A-Za-z][\w+]+://")
_PASSWORDS = (
    re.compile(r"(?:^[^:/]*:(?![/\\])|/[^:/]*:)(.+)@"),
    re.compile(r"(?i)(?:password|passwd|pwd|secret|token)\w*=([^&;]+)"),
    re.compile(r"(?i)(?:password|passwd|pwd|secret|token)\w*=([^&;#\s]+)"),
)


@dataclass(frozen=True)
class DatabaseTable:
    """A table or view in a database, or the rows that a query gives there.

    Attributes:
        address: As SQLAlchemy takes it, such as "postgresql://reader@db/ehr", or an SQLite file.
        table: The name, perhaps with that of its schema: "cdm.person".
        query: Instead of `table`, a query in the database's own SQL.
    """

    address: str | os.PathLike[str] = field(repr=False)
    table: str | None = None
    query: str | None = None

    def __post_init__(self) -> None:
        if bool(self.table) == bool(self.query):
            raise InputError("A database's table needs either its name as `table`, or a `query`.")


def is_address(given: object) -> bool:
    return isinstance(given, str) and _ADDRESS.match(given) is not None


def without_passwords(text: str, *given: object) -> str:
    """`text` without what may be a password in the addresses `given`, even in mistyped ones.

    >>> without_passwords("The password s@fe is wrong.", "postgresql://reader:s%40fe@db/ehr")
    'The password *** is wrong.'
    """
    passwords = set()
    for address in map(str, given):
        for written in (address, urllib.parse.unquote(address)):
            passwords |= {each for pattern in _PASSWORDS for each in pattern.findall(written)}
    for password in sorted(passwords, key=len, reverse=True):
        text = text.replace(password, "***")
    return text


@contextlib.contextmanager
def hiding_passwords(*given: object) -> Iterator[None]:
    """Replaces an error that would show a password of the addresses `given`."""
    try:
        yield
    except Exception as error:
        details = "".join(traceback.format_exception(error))
        hidden = without_passwords(details, *given)
        if hidden == details:
            raise
        raise InputError(f"The data could not be loaded:\n{hidden}") from None
