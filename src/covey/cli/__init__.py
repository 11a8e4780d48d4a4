"""The `covey` command. Its flags are public; the Python in this package is not."""

import sys
import warnings
from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command and exits with its code."""
    from covey.cli import failures, terminal
    from covey.cli.commands import app

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: terminal.remark("Warning", message)
        try:
            app(arguments, prog_name="covey")
        except Exception as error:
            if (code := failures.exit_code(error)) is None:
                raise
            terminal.remark("Error", failures.describe(error))
            sys.exit(code)
