"""The commands that run a plan, and make up files for one."""

from pathlib import Path
from typing import Annotated, Any

import typer

from covey import plans, sites
from covey.cli import output
from covey.cli.flags import Json, flag, with_flags
from covey.cli.study_commands import MAILBOX
from covey.core.errors import InputError, option
from covey.frame.options import FileOptions
from covey.report.terminal import Terminal

_SIMULATION, _SITES = "With a plan, in simulation", "With a study"


def mock(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan's TOML file.")],
    out: Annotated[Path, flag("A new folder for the files.", "FOLDER")],
    sites: Annotated[int, flag("How many files.", "N")] = 6,
    rows: Annotated[int, flag("Rows in each.", "N")] = 400,
    seed: Annotated[int, flag("Decides the values.", "N")] = 0,
    as_json: Json = False,
) -> None:
    """Make up files for a few sites from a plan alone, to try its analyses on.

    Example: `covey mock plan.toml --out mock`
    """
    paths = plans.mock(plan, out, sites=sites, rows=rows, seed=seed)
    if as_json:
        output.print_json({"files": list(map(str, paths))})
    else:
        Terminal().say(
            f"Wrote {len(paths)} files of made-up rows. Next: covey run {plan} {out} --out results"
        )


@with_flags(FileOptions)
def run(
    path: Annotated[
        Path, typer.Argument(metavar="PLAN|STUDY", help="A plan's TOML file, or a study's folder.")
    ],
    data: Annotated[
        str | None,
        typer.Argument(
            metavar="[DATA]", help="For a plan: a folder with a file for each site, or one table."
        ),
    ] = None,
    out: Annotated[Path | None, flag("For each result, and report.html.", "FOLDER")] = None,
    client: Annotated[
        str | None, flag("The column of sites, if not a file each.", "COLUMN", _SIMULATION)
    ] = None,
    min_rows: Annotated[
        int | None,
        flag("The sites' limit on small counts. 0 has none.", "N", _SIMULATION, show_default="5"),
    ] = None,
    key: Annotated[Path | None, flag("The coordinator's private key.", "FILE", _SITES)] = None,
    mailbox: Annotated[str | None, flag(MAILBOX, "FOLDER", _SITES)] = None,
    wait: Annotated[
        bool | None, flag("Keep going until all is done.", panel=_SITES, show_default=False)
    ] = None,
    state: Annotated[
        Path | None, flag("For the journal.", "FOLDER", _SITES, show_default="NAME-state")
    ] = None,
    deadline: Annotated[
        float | None, flag("How long to wait over HTTPS.", "SECONDS", _SITES, show_default="60")
    ] = None,
    listen: Annotated[
        str | None, flag("Where to listen.", "HOST:PORT", _SITES, show_default="the study's port")
    ] = None,
    certificate: Annotated[
        Path | None, flag("An authority's chain and its key, as PEM.", "FILE", _SITES)
    ] = None,
    as_json: Json = False,
    **form: Any,
) -> None:
    """Run a plan: in simulation, or at a study's sites as far as their answers allow.

    Example: `covey run plan.toml mock --out results`

    Example: `covey run trial --key hub.key --mailbox box --out results`
    """
    simulated = _given(client=client, min_rows=min_rows, **FileOptions(**form).given())
    at_sites = _given(
        key=key,
        mailbox=mailbox,
        wait=wait,
        state=state,
        deadline=deadline,
        listen=listen,
        certificate=certificate,
    )
    if path.is_dir():
        if data is not None or simulated:
            given = data or option(next(iter(simulated)))
            raise InputError(
                f"A study's sites read their own data, by its rules. Leave out {given}."
            )
        if key is None:
            raise InputError(
                f"To run the study {path}, give the coordinator's private key with --key."
            )
        progress = sites.run_study(path, out=out, **at_sites)
    else:
        plan = plans.read_plan(path)
        if at_sites:
            raise InputError(
                f"{option(next(iter(at_sites)))} is for a study, which `covey study new --plan` "
                "makes."
            )
        if data is None:
            raise InputError(
                "The plan is sound. Give the data to run it on, or make some up: covey mock "
                f"{path} --out mock"
            )
        progress = plans.run(plan, data, out=out, **simulated)
    if out is None and not as_json:
        for result in progress.analyses.values():
            output.present(result, as_json)
    output.present(progress, as_json)
    if progress.done and progress.failed:
        raise InputError(f"These analyses gave no result: {', '.join(progress.failed)}.")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, [])}
