"""The command that writes reports."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli import output
from covey.cli.flags import Json, flag
from covey.report.terminal import Terminal


def report(
    run: Annotated[
        list[Path],
        typer.Argument(metavar="FOLDER...", help="Runs, or folders of analyses: what --out named."),
    ],
    out: Annotated[
        Path | None,
        flag("The file to write.", "FILE", show_default="FOLDER/report.html, or comparison.html"),
    ] = None,
    title: Annotated[str, flag("The report's heading.", "TEXT", show_default=False)] = "",
    csv: Annotated[Path | None, flag("Write a study's tables here too.", "FOLDER")] = None,
    figures: Annotated[Path | None, flag("Write each figure here, as SVG.", "FOLDER")] = None,
    word: Annotated[Path | None, flag("Write the text and tables for Word.", "FILE.docx")] = None,
    latex: Annotated[Path | None, flag("Write the text and tables as LaTeX.", "FILE.tex")] = None,
    as_json: Json = False,
) -> None:
    """Write one HTML file: of a run, of several runs, or of a study's analyses and models.

    Example: `covey report results run --csv tables --word report.docx`
    """
    from covey import program, stats
    from covey.plans.results import contents_of
    from covey.stats.base import stored

    also = {"figures": figures, "word": word, "latex": latex}
    if csv is None and not any(contents_of(each) or stored(each) for each in run):
        path = program.report(run, out, title=title, **also)
    else:
        path = stats.report(*run, out=out, title=title, csv=csv, **also)
    written = {"report": str(path)} | {name: str(each) for name, each in also.items() if each}
    if as_json:
        output.print_json(written)
    else:
        Terminal().say(f"Wrote {', '.join(written.values())}")
