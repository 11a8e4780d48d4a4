"""The commands of `covey.stats`: regression, survival and the table of a cohort."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from covey import stats
from covey.cli import output
from covey.cli.flags import Json, flag, names, switch, with_flags
from covey.cli.study_commands import also_at_sites
from covey.core.errors import InputError
from covey.tabular.options import Columns, Format

Data = Annotated[
    Path, typer.Argument(metavar="PATH", help="A table, a folder of tables, or a study's folder.")
]
Formula = Annotated[str, typer.Argument(metavar="FORMULA", help="The model, in quotes.")]
Client = Annotated[str | None, flag("The column of client ids, if not a file each.", "COLUMN")]
Time = Annotated[str, flag("The time until the event, or until follow-up ended.", "COLUMN")]
Event = Annotated[str, flag("Whether the event happened, as in 'status == 2'.", "COLUMN")]
By = Annotated[str | None, flag("Compare the groups of this column.", "COLUMN")]
Grid = Annotated[list[str] | None, names("Round times up: to this step, or to these times.")]
Offset = Annotated[str | None, flag("A term with the coefficient 1: 'log(years)'.", "COLUMN")]
Weights = Annotated[str | None, flag("Each row's weight.", "COLUMN")]
Robust = Annotated[bool, switch("--robust", "Sandwich standard errors.")]
Cluster = Annotated[bool, switch("--cluster", "Standard errors that are clustered by client.")]
BySite = Annotated[bool, switch("--by-site", "Also each site's estimates, and their summary.")]
Out = Annotated[Path | None, flag("Store the result here, for `covey report`.", "FOLDER")]
Csv = Annotated[Path | None, flag("Also write the table to this file.", "FILE")]


@also_at_sites
@with_flags(Format, Columns)
def glm(
    path: Data,
    formula: Formula,
    family: Annotated[
        Literal["gaussian", "binomial", "poisson"], flag("Linear, logistic or Poisson regression.")
    ] = "gaussian",
    client: Client = None,
    offset: Offset = None,
    weights: Weights = None,
    freq_weights: Annotated[str | None, flag("How many rows each stands for.", "COLUMN")] = None,
    robust: Robust = False,
    cluster: Cluster = False,
    by_site: BySite = False,
    out: Out = None,
    csv: Csv = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit a linear, logistic or Poisson regression, as if the rows were pooled.

    Example: `covey glm visits.csv "outcome ~ age + C(grade)" --client site --family binomial`
    """
    options |= {"family": family, "offset": offset, "weights": weights, "by_site": by_site}
    options |= {"freq_weights": freq_weights, "robust": "client" if cluster else robust}
    _present(stats.glm(path, formula, client=client, out=out, **options), csv, as_json)


@also_at_sites
@with_flags(Format, Columns)
def cox(
    path: Data,
    formula: Formula,
    time: Time,
    event: Event,
    client: Client = None,
    stratify: Annotated[bool, flag("Each client has a baseline hazard of its own.")] = True,
    strata: Annotated[str | None, flag("So has each level of this column.", "COLUMN")] = None,
    ties: Annotated[Literal["efron", "breslow"], flag("For events at one time.")] = "efron",
    grid: Grid = None,
    offset: Offset = None,
    weights: Weights = None,
    robust: Robust = False,
    cluster: Cluster = False,
    by_site: BySite = False,
    out: Out = None,
    csv: Csv = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit Cox's proportional hazards model, as if the rows were pooled.

    Example: `covey cox lung.csv "age + sex" --client inst --time time --event "status == 2"`
    """
    options |= {"time": time, "event": event, "stratify": stratify, "strata": strata, "ties": ties}
    options |= {"grid": _grid(grid), "offset": offset, "weights": weights, "by_site": by_site}
    options |= {"robust": "client" if cluster else robust}
    _present(stats.cox(path, formula, client=client, out=out, **options), csv, as_json)


@also_at_sites
@with_flags(Format, Columns)
def kaplan_meier(
    path: Data,
    time: Time,
    event: Event,
    by: By = None,
    client: Client = None,
    grid: Grid = None,
    out: Out = None,
    csv: Csv = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Estimate survival curves, with their medians and the log-rank test.

    Example: `covey kaplan-meier lung.csv --client inst --time time --event "status == 2" --by sex`
    """
    options |= {"time": time, "event": event, "by": by, "grid": _grid(grid)}
    _present(stats.kaplan_meier(path, client=client, out=out, **options), csv, as_json)


@also_at_sites
@with_flags(Format, Columns)
def table_one(
    path: Data,
    by: By = None,
    client: Client = None,
    out: Out = None,
    csv: Csv = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Describe the cohort, overall and by group, as the first table of a paper does.

    Example: `covey table-one visits.csv --client site --by outcome`
    """
    _present(stats.table_one(path, by=by, client=client, out=out, **options), csv, as_json)


def _grid(given: list[str] | None) -> float | list[float] | None:
    try:
        times = list(map(float, given or ()))
    except ValueError:
        raise InputError("--grid is a step such as 30, or times such as 30,90,365.") from None
    return times[0] if len(times) == 1 else times or None


def _present(result: Any, csv: Path | None, as_json: bool) -> None:
    output.present(result, as_json)
    if csv is not None:
        result.to_csv(csv)


COMMANDS = (table_one, glm, cox, kaplan_meier)
