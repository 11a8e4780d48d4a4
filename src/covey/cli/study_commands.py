"""The commands for real sites, and the flags that let the others take a study."""

import contextlib
import functools
import inspect
import itertools
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from covey import sites
from covey.cli import output
from covey.cli.flags import Command, Json, flag, names, switch, with_flags
from covey.core.errors import InputError
from covey.frame.options import FileOptions
from covey.report.terminal import Terminal

study = typer.Typer(help="Make, show or change a study of real sites.", no_args_is_help=True)

Study = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's folder.")]
HubKey = Annotated[Path, flag("The coordinator's private key.", "FILE")]
Quorum = Annotated[int | None, flag("The fewest sites in a total.", "N", show_default="all")]
PlanFile = Annotated[
    Path | None, flag("The variables and the analyses: all that sites answer.", "FILE")
]
Until = Annotated[str | None, flag("The last day on which sites answer, or never.", "YYYY-MM-DD")]
MAILBOX = "A shared folder, or an address such as sftp://HOST/PATH, in place of HTTPS."
_PANEL = "With a study in place of PATH"


def _coordinating(
    key: Annotated[Path | None, flag("The coordinator's private key.", "FILE", _PANEL)] = None,
    deadline: Annotated[float, flag("How long to wait for the sites.", "SECONDS", _PANEL)] = 60,
    listen: Annotated[
        str | None, flag("Where to listen.", "HOST:PORT", _PANEL, show_default="the study's port")
    ] = None,
    certificate: Annotated[
        Path | None, flag("An authority's chain and its key, as PEM.", "FILE", _PANEL)
    ] = None,
    mailbox: Annotated[str | None, flag(MAILBOX, "FOLDER", _PANEL)] = None,
    state: Annotated[
        Path | None, flag("For its journal.", "FOLDER", _PANEL, show_default="NAME-state")
    ] = None,
) -> None:
    """Its parameters are the flags of `sites.connect`."""


def also_at_sites(command: Command) -> Command:
    """Lets a command's `path` be a study, whose sites it then gets in its place."""
    added = inspect.signature(_coordinating).parameters

    @functools.wraps(command)
    def either(path: str, **options: Any) -> None:
        given = {name: options.pop(name) for name in added}
        if given["key"] is None and Path(path, "study.json").is_file():
            raise InputError(f"{path} is a study. Give the coordinator's private key with --key.")
        with sites.connect(path, **given) if given["key"] else contextlib.nullcontext(path) as data:
            command(path=data, **options)

    own = inspect.signature(command).parameters.values()
    flags = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *added.values())]
    either.__annotations__ = {each.name: each.annotation for each in flags}
    vars(either)["__signature__"] = inspect.Signature(flags)
    return either


def keygen(
    name: Annotated[Path, typer.Argument(metavar="NAME", help="The party's name in studies.")],
) -> None:
    """Make a party's keys: NAME.key stays with it, and NAME.pub is sent round.

    Example: `covey keygen north`
    """
    private, public = sites.keygen(name)
    Terminal().say(f"Wrote {private}, which must stay here, and {public}, for the coordinator.")


@study.command()
def new(
    path: Study,
    key: HubKey,
    site: Annotated[list[Path], flag("A site's public key. Repeat it for each.", "FILE")],
    plan: PlanFile = None,
    url: Annotated[
        str | None,
        flag("Where the sites reach the coordinator. A mailbox needs none.", "https://HOST:PORT"),
    ] = None,
    until: Until = None,
    program: Annotated[
        list[Path] | None,
        flag("The main Python file. Repeat it for more files or folders.", "FILE"),
    ] = None,
    quorum: Quorum = None,
    min_rows: Annotated[int, flag("Withhold what rests on fewer people.", "N")] = 5,
    by_site: Annotated[bool, switch("--by-site", "Allow results for each site.")] = False,
    questions: Annotated[
        bool, switch("--questions", "Allow any built-in question. That needs a contract.")
    ] = False,
    clear: Annotated[
        list[str] | None, names("Computations, or kinds of question, that may upload unmasked.")
    ] = None,
    schema: Annotated[Path | None, flag("The variables that the sites agree on.", "FILE")] = None,
    as_json: Json = False,
) -> None:
    """Write a study's folder, to send to every site.

    Example: `covey study new heart --key hub.key --plan plan.toml --site
    north.pub --site south.pub --site east.pub`
    """
    rules: dict[str, Any] = {
        "quorum": quorum,
        "min_rows": min_rows,
        "by_site": by_site,
        "clear": clear or (),
    }
    rules |= {"plan": plan, "questions": questions, "program": program or (), "schema": schema}
    _present(sites.new_study(path, key=key, url=url, sites=site, until=until, **rules), as_json)


@study.command()
def show(
    path: Study,
    out: Annotated[
        Path | None, flag("Also write it as a page, for a review board.", "FILE.html")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a study as a protocol, with its digest. Nothing of it is run.

    Example: `covey study show heart --out protocol.html`
    """
    found = sites.read_study(path)
    if out is not None:
        sites.protocol_of(found).save(out)
    _present(found, as_json)


@study.command()
def change(
    path: Study,
    key: HubKey,
    plan: PlanFile = None,
    until: Until = None,
    restart: Annotated[
        bool, switch("--restart", "Let unfinished analyses start again, on new snapshots.")
    ] = False,
    add: Annotated[list[Path] | None, flag("The public key of a site to add.", "FILE")] = None,
    remove: Annotated[list[str] | None, flag("The name of a site to remove.", "NAME")] = None,
    replace: Annotated[
        list[Path] | None, flag("The new public key of a site, or of the coordinator.", "FILE")
    ] = None,
    url: Annotated[
        str | None, flag("A new address. The same one renews the certificate.", "https://HOST:PORT")
    ] = None,
    quorum: Quorum = None,
    as_json: Json = False,
) -> None:
    """Amend the plan, the sites, a key or the address. Every site must then approve the study anew.

    Example: `covey study change heart --key hub.key --add west.pub`
    """
    changes: dict[str, Any] = {"add": add or (), "remove": remove or (), "replace": replace or ()}
    changes |= {"url": url, "quorum": quorum, "plan": plan, "until": until, "restart": restart}
    _present(sites.change_study(path, key=key, **changes), as_json)


def _present(found: "sites.Study", as_json: bool) -> None:
    if as_json:
        output.print_json(found.to_json())
    else:
        output.present(sites.protocol_of(found), as_json)


def audit(
    state: Annotated[Path, typer.Argument(metavar="FOLDER", help="A site's state folder.")],
    as_json: Json = False,
) -> None:
    """Check a site's audit log, and list what was asked and what left.

    Example: `covey audit north-state`
    """
    summary = sites.read_audit(state)
    output.present(summary, as_json)
    if not summary.intact:
        raise InputError(f"The audit log in {state} is not whole. {summary.problems[0]}")


@with_flags(FileOptions)
def site(
    path: Study,
    key: Annotated[Path, flag("This site's private key.", "FILE")],
    data: Annotated[
        list[str],
        flag("This site's table or database, or what the program loads; or NAME=PATH.", "PATH"),
    ],
    approve: Annotated[str | None, flag("The digest of the reviewed study.", "DIGEST")] = None,
    mailbox: Annotated[str | None, flag(MAILBOX, "FOLDER")] = None,
    once: Annotated[bool, switch("--once", "Make one visit to the mailbox, and end.")] = False,
    hold: Annotated[
        bool, switch("--hold", "Write a page of what would leave, and send nothing.")
    ] = False,
    release: Annotated[bool, switch("--release", "Send what was held.")] = False,
    decline: Annotated[
        bool, switch("--decline", "Tell the coordinator that this round is declined.")
    ] = False,
    state: Annotated[
        Path | None, flag("For the audit log and state.", "FOLDER", show_default="NAME-state")
    ] = None,
    min_rows: Annotated[int | None, flag("A stricter limit than the study's.", "N")] = None,
    epsilon: Annotated[
        float | None, flag("Each row's privacy budget, over all runs. It is remembered.", "E")
    ] = None,
    delta: Annotated[float | None, flag("The budget's delta.", "D", show_default="1e-5")] = None,
    unprotected: Annotated[
        list[str] | None, names("What may use the rows without noise, despite the budget.")
    ] = None,
    rehearse: Annotated[
        bool, switch("--rehearse", "Run the study with no network, and show what would leave.")
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Take part in a study: visit its mailbox, or dial the coordinator, and answer.

    Example: `covey site heart --key north.key --data north.csv --approve DIGEST --mailbox box
    --once`
    """
    options |= {"key": key, "data": data[0] if len(data) == 1 else data, "min_rows": min_rows}
    options |= {"epsilon": epsilon, "delta": delta, "unprotected": unprotected or ()}
    if rehearse:
        found = sites.rehearse(path, approve=approve, **options)
        (output.print_json if as_json else _show_rehearsal)(found)
        if failed := [each["name"] for each in found if each["failed"]]:
            raise InputError(
                f"In the rehearsal, these failed or were refused: {', '.join(failed)}."
            )
        return
    if approve is None:
        raise InputError(
            "Review the study with `covey study show`, and give its digest with --approve. "
            "--rehearse shows what would leave."
        )
    logging.basicConfig(format="%(asctime)s %(message)s", stream=sys.stderr)
    logging.getLogger("covey.sites").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):  # that is how a site is meant to end
        options |= {"once": once, "hold": hold, "release": release, "decline": decline}
        visit = sites.run_site(path, approve=approve, state=state, mailbox=mailbox, **options)
        if visit is not None:
            output.present(visit, as_json)


def _show_rehearsal(results: list[dict[str, Any]]) -> None:
    from covey.sites.review.own_part import KINDS, values_of

    page = Terminal()
    page.say("A rehearsal, with no network. Masked values are shown here before their masks.")
    for result in results:
        page.heading(result["name"])
        for about, uploads in itertools.groupby(result["uploads"], lambda upload: upload["for"]):
            page.say(about, "bold")
            for upload in uploads:
                parts = [KINDS[upload["kind"]], upload["label"], upload["type"], values_of(upload)]
                page.say(
                    ": ".join(filter(None, parts)), "yellow" if upload["kind"] == "clear" else ""
                )
        if result["failed"]:
            page.say(f"It stops: {result['failed']}", "red")
