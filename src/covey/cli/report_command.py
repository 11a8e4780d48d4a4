"""The command that writes reports."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli import output
from covey.cli.flags import Json, flag
from covey.tabular.display import Page


def report(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="The folder that `covey train` wrote.")
    ],
    out: Annotated[
        Path | None, flag("The file to write.", "FILE", show_default="RUN/report.html")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a run's curves, results by client and settings as one HTML file.

    Example: `covey report run`
    """
    from covey import program

    path = program.report(run, out)
    if as_json:
        output.print_json({"report": str(path)})
    else:
        Page().say(f"Wrote {path}")
