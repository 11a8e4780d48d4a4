"""The exceptions for a user's mistake, and how they point at their cause.

Each is a `CoveyError`, and also the built-in exception that a caller would expect.
"""

import contextlib
import itertools
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1])
_SPELLING: ContextVar[tuple[bool, Mapping[str, str]]] = ContextVar("spelling", default=(False, {}))


class CoveyError(Exception):
    """Something that the user can put right. Any other exception is a bug, or the system's."""


class InputError(CoveyError, ValueError):
    """An argument, or the data, has a value that cannot be used."""


class InputTypeError(CoveyError, TypeError):
    """An argument is of the wrong kind."""


class NoNumberError(InputTypeError, InputError):
    """An argument is no number, and so is not in its range either."""


class FederatedTypeError(InputTypeError):
    """A value does not have the type that its use requires."""


class PlacementError(FederatedTypeError):
    """A value is not in the place where it is used."""


class EmptyTableError(InputError):
    """A table has no rows."""


class EncodingError(InputError):
    """A file's text is not in the encoding that it is read with."""


class SchemaError(InputError):
    """A table does not fit its schema."""


class RunError(InputError):
    """The folder is no run, is in use, is damaged, or holds a run with other settings or data."""


class UntrainedError(InputError):
    """A run ended, and no client counted in any of its rounds."""


class Refusal(InputError):
    """A study's rules forbid it, or it cannot be done at sites. A site passes this message on to
    the coordinator, so it must never depend on the site's rows."""


class SiteError(CoveyError, RuntimeError):
    """Too few sites answered: some were absent, failed or refused."""


class RangeError(CoveyError, OverflowError):
    """A sum does not fit its type."""


class UnknownKeyError(CoveyError, KeyError):
    """There is no client, or no field, of that name."""


class UnknownIndexError(CoveyError, IndexError):
    """A struct has no element at that position."""


class MissingFileError(CoveyError, FileNotFoundError):
    """A path leads nowhere."""


class ExistingFileError(CoveyError, FileExistsError):
    """Writing would destroy a file."""


class MissingExtraError(CoveyError, ModuleNotFoundError):
    """An optional package is not installed."""


def option(name: str, value: object = None) -> str:
    """How a message names an option, perhaps with a value: as its reader would write it.

    The spelling is chosen while the message is made, so finished text, which may quote the user's
    data, is never searched or rewritten.

    >>> option("missing"), option("one_vs_rest", "no")
    ('missing=', "one_vs_rest='no'")
    >>> with spelling_options(as_flags=True):
    ...     option("missing"), option("one_vs_rest", "no")
    ('--missing', '--one-vs-rest no')
    """
    as_flags, renamed = _SPELLING.get()
    name = renamed.get(name, name)
    if not as_flags:
        return f"{name}={'' if value is None else repr(value)}"
    flag = "--" + name.replace("_", "-")
    text = ",".join(value) if isinstance(value, list) else str(value)
    return flag if value is None else f"{flag} {shlex.quote(text)}"


@contextlib.contextmanager
def spelling_options(*, as_flags: bool = False, **renamed: str) -> Iterator[None]:
    """Within it `option` writes a command's flags, or a caller's own names for some options."""
    outer_flags, outer_renamed = _SPELLING.get()
    token = _SPELLING.set((as_flags or outer_flags, {**outer_renamed, **renamed}))
    try:
        yield
    finally:
        _SPELLING.reset(token)


@contextlib.contextmanager
def spelling_keywords() -> Iterator[None]:
    """Within it `option` writes keywords again, for a user's code that a command has called."""
    token = _SPELLING.set((False, {}))
    try:
        yield
    finally:
        _SPELLING.reset(token)


def warn(message: str) -> None:
    """Warns at the line that called covey."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(lambda file: file.startswith(_PACKAGE), files)
    warnings.warn(message, stacklevel=1 + len(list(inside)))


def add_context(error: BaseException, text: str) -> None:
    """Adds a line to an error's message. Its class and traceback stay as they are."""
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error}\n{text}",)
    else:
        error.add_note(text)


def add_user_line(error: FederatedTypeError) -> None:
    """Names, once, the innermost line of the user's code that led to `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [
        frame
        for frame in frames
        if not frame.filename.startswith(_PACKAGE) and "site-packages" not in frame.filename
    ]
    if outside and not hasattr(error, "frame"):
        frame = vars(error)["frame"] = outside[-1]
        add_context(error, f"  at {frame.filename}:{frame.lineno}: {frame.line}".rstrip(": "))
