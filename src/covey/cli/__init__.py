"""The `covey` command: flags in, text out. Its flags are public; the Python in it is not."""

import sys
import warnings
from collections.abc import Sequence

from covey.cli.process import hurry
from covey.core.errors import CoveyError, FederatedTypeError, SiteError, spelling_options

__all__ = ["main"]

_REFUSED, _SYSTEM = 2, 3
_WRONG_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command and exits with its code. Only a bug shows a traceback."""
    if arguments is None:
        hurry()
    from covey.cli.commands import app
    from covey.cli.output import remark

    with warnings.catch_warnings(), spelling_options(as_flags=True):
        warnings.showwarning = lambda message, *_: remark("Warning", str(message))
        try:
            app(arguments, prog_name="covey")
        except FederatedTypeError:
            raise  # the command's user writes no computations, so the mistake is ours
        except (CoveyError, OSError, MemoryError) as error:
            remark("Error", "\n".join([_message(error), *getattr(error, "__notes__", ())]))
            mistake = isinstance(error, (CoveyError, *_WRONG_PATH))
            sys.exit(_REFUSED if mistake and not isinstance(error, SiteError) else _SYSTEM)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, MemoryError):
        return "There is not enough memory. Read fewer columns with --select."
    return str(error)
