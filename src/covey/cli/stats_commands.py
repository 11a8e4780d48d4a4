"""The commands of `covey.stats`. Each keyword of a call is a flag here."""

import inspect
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from covey import stats
from covey.cli import output
from covey.cli.flags import Command, Json, flag, names, switch, with_flags
from covey.cli.study_commands import also_at_sites
from covey.core.errors import InputError, option
from covey.frame.options import Columns, FileOptions, People, Rules

_REQUIRED = inspect.Parameter.empty
Family = Literal["gaussian", "binomial", "poisson", "quasipoisson", "negative_binomial"]


def _column(help: str, default: Any = None) -> tuple[Any, Any]:
    return Annotated[str if default is _REQUIRED else str | None, flag(help, "COLUMN")], default


def _list(help: str) -> tuple[Any, Any]:
    return Annotated[list[str] | None, names(help)], None


# Each flag's type and default. A command takes some by name, and `name as other` renames one.
_FLAGS: dict[str, tuple[Any, Any]] = {
    "formula": (
        Annotated[str, typer.Argument(metavar="FORMULA", help="The model, in quotes.")],
        _REQUIRED,
    ),
    "family": (Annotated[Family, flag("The outcome's distribution.", "NAME")], "gaussian"),
    "time": _column("The time until the event, or until follow-up ended.", _REQUIRED),
    "time_at_risk": _column("The time at risk. Without it, the share with the event."),
    "event": _column("Whether the event happened, as in 'status == 2'.", _REQUIRED),
    "causes": _column("The column that has the cause, or says that a row is censored.", _REQUIRED),
    "cause": (Annotated[str, flag("The cause of interest.", "VALUE")], _REQUIRED),
    "censored": _list("The values that stand for censoring. By default, 0."),
    "censoring": _column("A variable with which follow-up differs, such as the arm."),
    "entry": _column("The time after which a row is at risk."),
    "by": _column("Compare the groups of this column, or of several: 'sex + stage'."),
    "at": _list("Times at which to give the curve."),
    "grid": _list("Count events in intervals: of this step, or up to these times."),
    "stratify": (Annotated[bool, flag("Each client has a baseline hazard of its own.")], True),
    "strata": _column("So has each level of this column."),
    "ties": (Annotated[Literal["efron", "breslow"], flag("For events at one time.")], "efron"),
    "offset": _column("A term with the coefficient 1: 'log(years)'."),
    "weights": _column("Each row's weight, or a file that `covey propensity --out` stored."),
    "freq_weights": _column("How many rows each stands for."),
    "robust": (Annotated[bool | None, flag("Sandwich errors.", show_default="where needed")], None),
    "cluster": (
        Annotated[bool, switch("--cluster", "Errors that are clustered by client.")],
        False,
    ),
    "subgroups": _list("Also the first term's estimates within these variables' levels."),
    "estimand": (
        Annotated[Literal["ate", "att", "overlap"], flag("For whom the effect is.")],
        "ate",
    ),
    "stabilise": (Annotated[bool, switch("--stabilise", "Multiply by each arm's share.")], False),
    "trim": (Annotated[float, flag("Leave out chances this near to 0 or 1.", "NUMBER")], 0.0),
    "per": (Annotated[float, flag("Give rates per so much time.", "NUMBER")], 1.0),
    "standardise": _column("Standardise directly by this variable."),
    "standard": _list("The standard's size for each of its levels, as in young=60,old=40."),
    "fit": (
        Annotated[Path, flag("A file that `covey glm --out` or `cox` stored.", "FILE")],
        _REQUIRED,
    ),
    "client": _column("The column of client ids, if not a file each."),
    "title": (Annotated[str | None, flag("The result's heading.", "TEXT")], None),
    "out": (
        Annotated[Path | None, flag("Store the result here, for `covey report`.", "FOLDER")],
        None,
    ),
    "csv": (Annotated[Path | None, flag("Also write the table to this file.", "FILE")], None),
}
_PATH = Annotated[
    str,
    typer.Argument(
        metavar="PATH",
        help="A table, a folder of tables, a database's ADDRESS#TABLE, or a study's folder.",
    ),
]


def _command(method: str, flags: str, help: str, example: str) -> Command:
    def command(path: str, csv: Path | None, as_json: bool, **given: Any) -> None:
        result = getattr(stats, method)(path, **_keywords(given))
        output.present(result, as_json)
        if csv is not None:
            result.to_csv(csv)

    Parameter = inspect.Parameter
    parameters = [Parameter("path", Parameter.KEYWORD_ONLY, annotation=_PATH)]
    for entry in [*flags.split(", "), "client", "title", "out", "csv"]:
        name, _, renamed = entry.partition(" as ")
        kind, default = _FLAGS[name]
        parameters.append(
            Parameter(renamed or name, Parameter.KEYWORD_ONLY, annotation=kind, default=default)
        )
    parameters.append(Parameter("as_json", Parameter.KEYWORD_ONLY, annotation=Json, default=False))
    vars(command)["__signature__"] = inspect.Signature(
        [*parameters, Parameter("given", Parameter.VAR_KEYWORD)]
    )
    command.__name__ = method
    command.__doc__ = f"{help}\n\nExample: `covey {method.replace('_', '-')} {example}`"
    return also_at_sites(with_flags(People, Rules, FileOptions, Columns)(command))


def _keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The flags' text as the library takes it."""
    from covey.stats.base import read_result

    if given.pop("cluster", False):
        given["robust"] = "client"
    if "grid" in given:
        times = _numbers("grid", given["grid"], "a step such as 30, or times such as 30,90,365")
        given["grid"] = times[0] if len(times) == 1 else times or None
    if "at" in given:
        given["at"] = _numbers("at", given["at"], "times such as 30,90,365")
    if "standard" in given:
        levels, sizes = (
            [each.rpartition("=")[at] for each in given["standard"] or ()] for at in (0, 2)
        )
        given["standard"] = (
            dict(zip(levels, _numbers("standard", sizes, "like young=60,old=40"), strict=True))
            or None
        )
    if "fit" in given:
        given["fit"] = read_result(given["fit"])
    if str(given.get("weights")).endswith(".json"):
        given["weights"] = read_result(Path(given["weights"]))
    return given


def _numbers(name: str, texts: list[str] | None, wanted: str) -> list[float]:
    try:
        return list(map(float, texts or ()))
    except ValueError:
        raise InputError(f"{option(name)} is {wanted}.") from None


_LUNG = 'lung.csv --client inst --time time --event "status == 2"'
_CAUSES = "--client site --time years --event cause --cause relapse"
_HAZARDS = "stratify, strata, ties, grid, weights, robust, cluster, subgroups"
COMMANDS = (
    _command(
        "table_one",
        "by, weights",
        "Describe the cohort, overall and by group, as the first table of a paper does.",
        "visits.csv --client site --by outcome",
    ),
    _command(
        "rates",
        "event, time_at_risk as time, entry, by, per, standardise, standard, weights, robust",
        "Give incidence rates or prevalences, with their ratios.",
        "visits.csv --client site --event died --time years --by sex --per 1000",
    ),
    _command(
        "glm",
        "formula, family, offset, weights, freq_weights, robust, cluster, subgroups",
        "Fit a linear, logistic, Poisson or mixed regression, as if the rows were pooled.",
        'visits.csv "outcome ~ age + C(grade)" --client site --family binomial',
    ),
    _command(
        "cox",
        f"formula, time, event, entry, offset, {_HAZARDS}",
        "Fit Cox's proportional hazards model, as if the rows were pooled.",
        'lung.csv "age + sex" --client inst --time time --event "status == 2"',
    ),
    _command(
        "kaplan_meier",
        "time, event, by, entry, weights, at, grid",
        "Estimate survival curves, with their medians and the log-rank test.",
        f"{_LUNG} --by sex",
    ),
    _command(
        "cumulative_incidence",
        "time, causes as event, cause, censored, by, entry, weights, at, grid",
        "Estimate the chance of one cause, among competing ones.",
        f"visits.csv {_CAUSES}",
    ),
    _command(
        "fine_gray",
        f"formula, time, causes as event, cause, censored, censoring, {_HAZARDS}",
        "Fit Fine and Gray's model of one cause, among competing ones.",
        f'visits.csv "age + sex" {_CAUSES}',
    ),
    _command(
        "propensity",
        "formula, estimand, stabilise, trim",
        "Find weights that balance two arms, for the other commands' --weights.",
        'visits.csv "treated ~ age + sex" --client site --out results',
    ),
    _command(
        "validate",
        "fit",
        "Measure a fitted model's calibration and discrimination on other clients.",
        "others --fit results/glm-ill-age-1a2b3c.json",
    ),
)
