"""The commands. Each is one call of the library, which loads only then: `--help` starts fast."""

import importlib.metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from covey import tabular
from covey.cli import output, plan_commands, report_command, stats_commands, study_commands
from covey.cli.flags import Json, flag, names, switch, with_flags
from covey.cli.study_commands import also_at_sites
from covey.frame.options import Columns, FileOptions, People, Rules
from covey.report.terminal import Terminal
from covey.tabular.options import Budget, Decision, Protection, Recipe, Target

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 done, 1 a bug in covey, 2 a mistake in the flags or the input, "
    "3 a failure of the system or of sites, 130 interrupted.",
)

# These are text, since a Path would spoil a database's address.
Table = Annotated[
    str,
    typer.Argument(
        metavar="PATH",
        help="A CSV, TSV, Excel, Parquet, JSON Lines, SPSS, Stata or SAS file, a folder, or a "
        "database's ADDRESS#TABLE.",
    ),
]
Data = Annotated[
    str,
    typer.Argument(
        metavar="PATH",
        help="A CSV, TSV, Excel, Parquet, JSON Lines, SPSS, Stata or SAS file, a folder of them, "
        "a database's ADDRESS#TABLE, or a study's folder.",
    ),
]
Trained = Annotated[
    Path, typer.Argument(metavar="RUN", help="The folder of `covey train`, or a file of `export`.")
]
Client = Annotated[
    str | None, flag("The column of client ids. Without it, each file is a client.", "COLUMN")
]
_SAME_CLIENT = "The column of client ids, or '' for a client a file."


def _print_version(asked: bool) -> None:
    if asked:
        print(f"covey {importlib.metadata.version('covey')}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option(
        "--version", metavar="", help="Print the version.", callback=_print_version, is_eager=True
    ),
]


@app.callback()
def covey(version: Version = False) -> None:
    """Federated learning and analytics on tables whose rows belong to many clients."""


@app.command()
def demo(
    sites: Annotated[
        bool, switch("--sites", "Run a plan by mailbox, with four sites on this machine.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train, evaluate and count words on built-in data."""
    from covey.cli import demo
    from covey.cli.demo import at_sites

    if sites:
        output.present(at_sites.run(), as_json)
    else:
        (output.print_json if as_json else demo.show)(demo.run())


@app.command()
@also_at_sites
@with_flags(Target, FileOptions, Columns, People, Rules)
def inspect(
    path: Data,
    client: Client = None,
    label: Annotated[str | None, flag("Show how this column differs by client.", "COLUMN")] = None,
    draft: Annotated[Path | None, flag("Write a schema of the columns, to edit.", "FILE")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show a table's clients, their sizes, its columns, and where the clients disagree.

    Example: `covey inspect visits.csv --client site --label outcome`
    """
    output.present(
        tabular.inspect(path, client=client, label=label, draft=draft, **options), as_json
    )


@app.command()
@also_at_sites
@with_flags(FileOptions, Columns, People, Rules)
def stats(
    path: Data,
    client: Client = None,
    by: Annotated[str | None, flag("A summary for each value of this column.", "COLUMN")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Summarise each column across clients: counts, means, quartiles, commonest values.

    The summary is a federated computation, without noise. As in R and pandas, the standard
    deviation (sd) divides by n - 1, and the quartiles are interpolated.

    Example: `covey stats visits.csv --client site --by ward`
    """
    output.present(tabular.stats(path, client=client, by=by, **options), as_json)


@app.command()
@also_at_sites
@with_flags(Budget, FileOptions, People, Rules)
def top_words(
    path: Data,
    text: Annotated[str, flag("The column of text.", "COLUMN")],
    client: Client = None,
    k: Annotated[int, typer.Option("-k", metavar="N", min=1, help="How many words.")] = 30,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Find the commonest words across clients, exactly or with differential privacy.

    Example: `covey top-words speeches.csv --client speaker --text line`
    """
    output.present(tabular.top_words(path, text=text, client=client, k=k, **options), as_json)


@app.command()
@also_at_sites
@with_flags(Recipe, Target, Decision, Protection, FileOptions, Columns, People, Rules)
def train(
    path: Data,
    out: Annotated[Path, flag("A new folder for the run, or a run to resume.", "RUN")],
    client: Client = None,
    leave_one_out: Annotated[
        bool, switch("--leave-one-out", "Train on all rows; test by leaving out each client.")
    ] = False,
    ray: Annotated[
        str | None, flag("Run on this Ray cluster: HOST:PORT, or auto.", "ADDRESS")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train a model of one column from the others, and test it on held-out rows.

    Repeat the command to resume a run that was stopped.

    Example: `covey train visits.csv --client site --label outcome --out run`
    """
    options |= {"client": client, "leave_one_out": leave_one_out, "ray": ray}
    model = tabular.train(path, out=out, progress=True, **options)
    assert model.results is not None
    output.present(model.results, as_json)


@app.command()
@also_at_sites
@with_flags(Decision, FileOptions, People, Rules)
def evaluate(
    run: Trained,
    path: Data,
    client: Annotated[
        str | None, flag(_SAME_CLIENT, "COLUMN", show_default="as in training")
    ] = None,
    all_rows: Annotated[
        bool,
        typer.Option("--all-rows", metavar="", help="Also score the rows that were trained on."),
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Score a trained model on a table, overall and by client.

    Of the table that it was trained on, only the held-out rows are scored.

    Example: `covey evaluate run visits.csv`
    """
    scores = tabular.load(run).evaluate(path, client=client, all_rows=all_rows, **options)
    output.present(scores, as_json)


@app.command()
@with_flags(FileOptions)
def predict(
    run: Trained,
    path: Table,
    keep: Annotated[
        list[str] | None, names("Columns to copy into the result, such as ids.")
    ] = None,
    out: Annotated[Path | None, flag("Write to this file, and not to stdout.", "FILE")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Predict the label of each row, in order, as CSV.

    The table needs neither the label nor the clients' ids.

    Example: `covey predict run new.csv --keep patient --out predictions.csv`
    """
    predictions = tabular.load(run).predictions(path, keep=keep or (), **options)
    if out is None:
        output.write_lines(predictions.lines(as_json))
    else:
        predictions.write(out, as_json)
    output.print_notes(predictions)


@app.command()
def export(
    run: Trained,
    out: Annotated[
        Path | None, flag("The file to write.", "FILE", show_default="RUN/model.safetensors")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write only what prediction needs, as one file to hand over.

    If the model was trained with --epsilon, the guarantee covers all of the file.

    Example: `covey export run --out model.safetensors`
    """
    path = tabular.load(run).export(out)
    if as_json:
        output.print_json({"model": str(path)})
    else:
        Terminal().say(f"Wrote {path}")


app.command()(plan_commands.mock)
app.command()(plan_commands.run)
for command in stats_commands.COMMANDS:
    app.command()(command)
app.command()(report_command.report)
app.command()(study_commands.keygen)
app.add_typer(study_commands.study, name="study")
app.command()(study_commands.site)
app.command()(study_commands.audit)
