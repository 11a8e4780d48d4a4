"""The commands. Each imports its work when it runs, so that `--help` starts fast."""

import contextlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli import terminal, views
from covey.cli.options import (
    Budget,
    Client,
    Columns,
    Format,
    Json,
    Recipe,
    Target,
    flag,
    names,
    with_groups,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 done, 1 a bug in covey, 2 a mistake in the flags or the input, "
    "3 a failure of the system, 130 interrupted.",
)

Table = Annotated[
    Path,
    typer.Argument(
        metavar="PATH", help="A CSV, TSV, Parquet or JSON Lines file, or a folder of them."
    ),
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that `covey train` wrote.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"covey {importlib.metadata.version('covey')}")
        raise typer.Exit


def _present(result: Any, as_json: bool, view: Callable[[Any], None]) -> None:
    (terminal.print_json if as_json else view)(result)


@app.callback()
def covey(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            metavar="",
            help="Print the version.",
            callback=_print_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    """Federated learning and analytics on tables whose rows belong to many clients."""


@app.command()
def demo(as_json: Json = False) -> None:
    """Train, evaluate and count words on built-in data."""
    from covey.cli import demo

    _present(demo.run(), as_json, demo.show)


@app.command()
@with_groups
def inspect(
    *,
    path: Table,
    client: Client = None,
    label: Annotated[str | None, flag("Show how this column differs by client.", "COLUMN")] = None,
    target: Target,
    form: Format,
    columns: Columns,
    as_json: Json = False,
) -> None:
    """Show a table's clients, their sizes, its columns and the label skew.

    Example: `covey inspect visits.csv --client site --label outcome`
    """
    from covey.cli.tabular import describing

    result = describing.inspect(path, client, label, target, form, columns)
    _present(result, as_json, views.inspection)


@app.command()
@with_groups
def stats(
    *,
    path: Table,
    client: Client = None,
    by: Annotated[str | None, flag("A summary for each value of this column.", "COLUMN")] = None,
    form: Format,
    columns: Columns,
    as_json: Json = False,
) -> None:
    """Summarise each column across clients: counts, means, quartiles, commonest values.

    The summary is a federated computation, without noise. The standard deviation (sd) divides
    by n, not by n - 1.

    Example: `covey stats visits.csv --client site --by ward`
    """
    from covey.cli.tabular import describing

    _present(describing.stats(path, client, by, form, columns), as_json, views.statistics)


@app.command()
@with_groups
def top_words(
    *,
    path: Table,
    text: Annotated[str, flag("The column of text.", "COLUMN")],
    client: Client = None,
    k: Annotated[int, typer.Option("-k", metavar="N", min=1, help="How many words.")] = 30,
    budget: Budget,
    form: Format,
    as_json: Json = False,
) -> None:
    """Find the commonest words across clients, exactly or with differential privacy.

    Example: `covey top-words speeches.csv --client speaker --text line`
    """
    from covey.cli import words

    found = words.top_words(path, client, text, k, budget, form)
    counted = "count" if budget.epsilon is None else "clients"
    _present(found, as_json, lambda found: views.top_words(found, counted))


@app.command()
@with_groups
def train(
    *,
    path: Table,
    out: Annotated[Path, flag("A new folder for the run, or a run to resume.", "RUN")],
    client: Client = None,
    recipe: Recipe,
    target: Target,
    budget: Budget,
    form: Format,
    columns: Columns,
    ray: Annotated[
        str | None, flag("Run on this Ray cluster: HOST:PORT, or auto.", "ADDRESS")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a model of one column from the others, and test it on held-out rows.

    Repeat the command to resume a run that was stopped.

    Example: `covey train visits.csv --client site --label outcome --out run`
    """
    from covey import runtime
    from covey.cli.tabular import training

    with contextlib.nullcontext() if ray is None else runtime.ray(ray):
        result = training.train(path, client, out, recipe, target, budget, form, columns)
    _present(result, as_json, views.training)


@app.command()
@with_groups
def evaluate(
    *,
    run: Run,
    path: Table,
    client: Annotated[
        str | None,
        flag(
            "The column of client ids, or '' for a client a file.",
            "COLUMN",
            show_default="as in training",
        ),
    ] = None,
    all_rows: Annotated[
        bool,
        typer.Option("--all-rows", metavar="", help="Also score the rows that were trained on."),
    ] = False,
    form: Format,
    as_json: Json = False,
) -> None:
    """Score a trained model on a table, overall and by client.

    Of the table that it was trained on, only the held-out rows are scored.

    Example: `covey evaluate run visits.csv`
    """
    from covey.cli.tabular import scoring

    _present(scoring.evaluate(run, path, client, form, all_rows), as_json, views.evaluation)


@app.command()
@with_groups
def predict(
    *,
    run: Run,
    path: Table,
    keep: Annotated[
        list[str] | None, names("Columns to copy into the result, such as ids.")
    ] = None,
    out: Annotated[Path | None, flag("Write to this file, and not to stdout.", "FILE")] = None,
    form: Format,
    as_json: Json = False,
) -> None:
    """Predict the label of each row, in order, as CSV.

    The table needs neither the label nor the clients' ids.

    Example: `covey predict run new.csv --keep patient --out predictions.csv`
    """
    from covey.cli.tabular import predicting

    views.gaps(predicting.predict(run, path, form, keep or [], out, as_json))


@app.command()
def report(
    run: Run,
    out: Annotated[
        Path | None, flag("The file to write.", "FILE", show_default="RUN/report.html")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a run's curves, results by client and settings as one HTML file.

    Example: `covey report run`
    """
    from covey import program

    result = {"report": str(program.report(run, out))}
    _present(result, as_json, lambda found: terminal.say(f"Wrote {found['report']}"))
