"""The help for each flag. Its type, default and limits are those of the library's option."""

import csv
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args

import typer

from covey.frame.options import keywords
from covey.tabular.options import Aggregator, Algorithm

Command = Callable[..., None]

READING, COLUMNS, TRAINING, PRIVACY = "Reading the table", "Columns", "Training", "Privacy"
RESULTS, PEOPLE = "Results", "Who is included"


def flag(help: str, metavar: str | None = None, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel, **more)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, metavar="", help=help)


Json = Annotated[bool, switch("--json", "Print the result as JSON, and nothing else.")]


def names(help: str, panel: str | None = None) -> Any:
    return flag(help, "A,B,...", panel, callback=_split)


def _split(given: Sequence[str] | None) -> list[str]:
    """Lists are written with commas, as a row of CSV is, or by repeating the flag."""
    rows = csv.reader((" ".join(row.splitlines()) for row in given or ()), skipinitialspace=True)
    return [name.strip() for row in rows for name in row]


def _count(help: str, default: str | bool = True) -> Any:
    return flag(help, "N", TRAINING, min=1, show_default=default)


_RATES = "0.1 for classes, up to 0.05 for numbers, 0.3 for trees"
_FLAGS = {
    "columns": names("The names of all columns, for files without a header.", READING),
    "encoding": flag("The encoding of text files.", "NAME", READING),
    "decimal": flag("The decimal mark, where the numbers do not show it.", panel=READING),
    "separator": flag("What is between cells, such as ::, tab or space.", "TEXT", READING),
    "quote": flag("The mark around quoted cells, or none.", "MARK", READING),
    "sheet": flag("The sheet of a workbook that has several.", "NAME", READING),
    "schema": flag("The agreed variables, and how each site writes them.", "FILE", READING),
    "select": names("Use only these columns.", COLUMNS),
    "ignore": names("Leave these columns out.", COLUMNS),
    "categorical": names("Columns of categories, even if written as numbers.", COLUMNS),
    "numeric": names("Columns that must hold numbers.", COLUMNS),
    "missing": names("Codes for a missing value: -999 in all columns, chol=0 in one.", COLUMNS),
    "where": flag("Use only the rows that meet this. Repeat it for several.", "CONDITION", PEOPLE),
    "person": flag("The column that says whose each row is.", "COLUMN", PEOPLE),
    "min_rows": flag("Answer as sites with this limit on small counts would.", "N", PEOPLE, min=1),
    "by_site": switch("--by-site", "Also each site's estimates. With --min-rows, allow those."),
    "epsilon": flag("The budget of differential privacy.", "NUMBER", PRIVACY),
    "delta": flag("Goes with --epsilon: far below 1/clients. For rows, 1e-6.", "NUMBER", PRIVACY),
    "protect": flag("Hide each whole client, or each row: for a few large sites.", panel=PRIVACY),
    "task": flag("What the label holds. Without it, the label's values decide."),
    "one_vs_rest": flag("Make two classes: this value of the label, and all others.", "VALUE"),
    "label": flag("The column to predict.", "COLUMN"),
    "model": flag("Linear or logistic regression, a neural net, or boosted trees."),
    "rounds": _count("Rounds in all. Raise it to go on with a finished run."),
    "clients_per_round": _count("Clients in a round.", "all, up to 100"),
    "epochs": _count("A client's passes over its rows.", "by size"),
    "batch_size": _count("Rows in a client's step.", "by size"),
    "learning_rate": flag("The first round's rate.", "NUMBER", TRAINING, show_default=_RATES),
    "algorithm": flag(f"One of: {', '.join(get_args(Algorithm))}.", "NAME", TRAINING),
    "aggregator": flag(
        f"Combines the updates: {', '.join(get_args(Aggregator))}.", "NAME", TRAINING
    ),
    "test_fraction": flag("The share of rows to hold out. 0 trains on all.", "NUMBER", TRAINING),
    "depth": _count("The layers of a tree. A round adds one layer.", "by size"),
    "positive": flag("The class that sensitivity is about.", "CLASS", RESULTS),
    "threshold": flag("The chance from which a row is called positive.", "NUMBER", RESULTS),
    "seed": flag("Decides the split, the start and the order.", "N", TRAINING, min=0),
}


def with_flags(*groups: type) -> Callable[[Command], Command]:
    """Gives a command a flag for each option in these groups, which it gets as `**options`."""

    def add(command: Command) -> Command:
        *own, as_json, _ = inspect.signature(command).parameters.values()
        shared = [
            option.replace(annotation=Annotated[option.annotation, _FLAGS[option.name]])
            for group in groups
            for option in keywords(group)
        ]
        flags = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared, as_json)]
        command.__annotations__ = {each.name: each.annotation for each in flags}
        vars(command)["__signature__"] = inspect.Signature(flags)
        return command

    return add
