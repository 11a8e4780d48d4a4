"""Makes a study, and amends it."""

import dataclasses
import datetime
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from covey import plans
from covey.core.checks import check_integer
from covey.core.errors import ExistingFileError, InputError, option
from covey.data.readers.tables import codebook
from covey.data.readers.tables.names import listed
from covey.formats import PathLike, files
from covey.sites.keys import Key, Party
from covey.sites.studies.study import (
    CERTIFICATE,
    EARLIER,
    OTHERS,
    PLAN,
    PROGRAM,
    SCHEMA,
    Study,
    address,
    check_kind,
    check_settings,
    files_in,
    read_study,
    write_settings,
)


def new_study(
    path: PathLike,
    *,
    key: PathLike,
    sites: Iterable[PathLike],
    url: str | None = None,
    plan: PathLike | None = None,
    program: PathLike | Iterable[PathLike] = (),
    quorum: int | None = None,
    min_rows: int = 5,
    by_site: bool = False,
    questions: bool | None = None,
    clear: Iterable[str] = (),
    schema: PathLike | None = None,
    until: datetime.date | str | None = None,
) -> Study:
    """Writes a study's folder, for the coordinator with the private `key`.

    `sites` are public keys. They dial the address `url`, or else use a mailbox. They answer a
    `plan`, or a `program`, or any of covey's built-in `questions`. `program` is the main Python
    file, then any files and folders that go beside it. With a `schema`, each site reads only those
    variables of its table.

    By default the `quorum` is all sites. `by_site` allows results for each site. `clear` names the
    computations of the program, and the kinds of question, that may upload without masks. Sites
    answer nothing after the day `until`.
    """
    path, hub, given = Path(path), Key.read(key), [Path(each) for each in _several(program)]
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise ExistingFileError(f"{path} exists. Use another folder, or `covey study change`.")
    rules = {
        "quorum": quorum if quorum is None else check_integer(option("quorum"), quorum),
        "min_rows": check_integer(option("min_rows"), min_rows, least=1),
        "by_site": bool(by_site),
        "questions": bool(questions),
        "clear": sorted(set(_several(clear))),
    }
    settings: dict[str, Any] = {
        "url": url,
        "coordinator": hub.party._asdict(),
        "sites": [Party.read(site)._asdict() for site in _several(sites)],
        "rules": rules,
        "program": given[0].name if given else None,
        "until": _day(until),
        "mailbox_key": hub.mailbox_key().public_key().public_bytes_raw().hex(),
    }
    _check(settings, plan, schema)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (made := Path(scratch, "study")).mkdir()
        for part in given:
            if (made / PROGRAM / part.resolve().name).exists():
                raise InputError(f"The program has two files named {part.name}. Rename one.")
            for file in files_in(part.resolve()) if part.is_dir() else [part]:
                inside = file.relative_to(part.resolve().parent) if part.is_dir() else file.name
                (made / PROGRAM / inside).parent.mkdir(parents=True, exist_ok=True)
                if file.suffix == ".key":
                    raise InputError(f"A study goes to every site. Leave {file} out of it.")
                shutil.copyfile(file, made / PROGRAM / inside)
        for source, name in ((schema, SCHEMA), (plan, PLAN)):
            if source is not None:
                shutil.copyfile(Path(source).expanduser(), made / name)
        if url is not None:
            (made / CERTIFICATE).write_bytes(hub.certificate(address(url)[0]))
        write_settings(made, settings)
        read_study(made)
        if path.exists():
            path.rmdir()
        made.rename(path)
    return read_study(path)


def change_study(
    path: PathLike,
    *,
    key: PathLike,
    add: Iterable[PathLike] = (),
    remove: Iterable[str] = (),
    replace: Iterable[PathLike] = (),
    url: str | None = None,
    quorum: int | None = None,
    plan: PathLike | None = None,
    until: datetime.date | str | None = None,
    restart: bool = False,
) -> Study:
    """Amends a study: its `plan`, its last day, or its parties.

    It adds sites by their public keys, and removes others by name. `replace` has new public keys of
    parties that keep their names; if the coordinator is among them, `key` is its new one. With
    `url` the coordinator has that address, and a new certificate.

    With `restart`, a plan's unfinished analyses may be asked again from their start, as after a
    site has lost its snapshot.

    The digest changes, so every site must get the folder and approve it anew. `study show` says
    what differs. Runs go on after a new key or address, and a plan's finished analyses are kept.
    """
    study, remove = read_study(path), _several(remove)
    for name in set(remove) - study.sites.keys():
        raise InputError(f"The study has no site {name!r}. It has {', '.join(study.sites)}.")
    added = list(map(Party.read, _several(add)))
    new_keys = {party.name: party for party in map(Party.read, _several(replace))}
    for name in new_keys.keys() - {study.coordinator.name, *study.sites}:
        raise InputError(f"The study has no party {name!r} whose key could be replaced.")
    # A site that is removed and added again keeps its place, on which a run depends.
    returning = {party.name: party for party in added if party.name in remove}
    sites = [
        (new_keys | returning).get(name, site)
        for name, site in study.sites.items()
        if name not in remove or name in returning
    ]
    sites += [party for party in added if party.name not in returning]
    coordinator = new_keys.get(study.coordinator.name, study.coordinator)
    settings: dict[str, Any] = study.settings | {
        "url": url or study.settings["url"],
        "coordinator": coordinator._asdict(),
        "sites": [site._asdict() for site in sites],
        "until": study.settings["until"] if until is None else _day(until),
        "restarts": study.settings["restarts"] + bool(restart),
        "history": [*study.settings["history"], study.digest],
        "removed": sorted({*study.settings["removed"], *remove} - {site.name for site in sites}),
    }
    hub = dataclasses.replace(study, settings=settings).key_of(key, coordinator=True)
    if quorum is not None:
        settings["rules"] = settings["rules"] | {"quorum": check_integer(option("quorum"), quorum)}
    settings["mailbox_key"] = hub.mailbox_key().public_key().public_bytes_raw().hex()
    if plan is not None and study.plan is None:
        raise InputError("The study has no plan to amend. Make a new study for this one.")
    _check(settings, plan or study.plan, None)
    replaced = {name: (study.path / name).read_bytes() for name in study.files if "/" not in name}
    amended = None if plan is None else Path(plan).expanduser().read_bytes()
    shutil.rmtree(study.path / EARLIER, ignore_errors=True)
    (study.path / EARLIER).mkdir()
    for name, content in replaced.items():
        files.write(study.path / EARLIER / name, content)
    hashes = {name: each for name, each in study.files.items() if name not in replaced}
    files.write(
        study.path / EARLIER / OTHERS, "".join(f"{h}  {n}\n" for n, h in hashes.items()).encode()
    )
    if amended is not None:
        files.write(study.path / PLAN, amended)
    if settings["url"] and (url or coordinator != study.coordinator):
        files.write(study.path / CERTIFICATE, hub.certificate(address(settings["url"])[0]))
    write_settings(study.path, settings)
    return read_study(path)


def _check(settings: dict[str, Any], plan: Any, schema: PathLike | None) -> None:
    check_settings(settings)
    planned = None if plan is None else plans.read_plan(plan)
    check_kind(settings, planned, has_schema=schema is not None)
    variables = planned.schema if planned else schema
    names = {*(site["name"] for site in settings["sites"]), *settings.get("removed", ())}
    strangers = codebook.Codebook.of(variables).sites.keys() - names if variables else ()
    if strangers:
        raise InputError(
            f"{schema or 'The plan'} has entries for {listed(sorted(strangers))}, which is no site."
        )


def _day(given: datetime.date | str | None) -> str | None:
    if given in (None, "never"):
        return None
    try:
        return datetime.date.fromisoformat(str(given)[:10]).isoformat()
    except ValueError:
        raise InputError(
            f"{option('until')} is a day like 2027-12-31, or never, not {given!r}."
        ) from None


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
