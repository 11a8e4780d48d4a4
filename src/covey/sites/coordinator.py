"""`connect`, and the `Sites` that it gives."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NoReturn, Self

import filelock

from covey import frame
from covey.core.checks import check_instance, check_number
from covey.core.errors import InputError, Refusal, option
from covey.core.types import Type
from covey.data.remote import RemoteClients
from covey.formats import PathLike
from covey.sites.catalog import Catalog
from covey.sites.keys import Key
from covey.sites.planned.catalog import PlanCatalog
from covey.sites.runtime import SiteRuntime
from covey.sites.studies.program import Program
from covey.sites.studies.study import Study, read_study
from covey.sites.transport import require_https
from covey.sites.transport.mailbox.folder import Mailbox
from covey.sites.transport.mailbox.rounds import Rounds
from covey.sites.transport.mailbox.runtime import MailboxRuntime


class Sites(RemoteClients):
    """A study's sites as a `ClientData`, with ids but no rows. A computation that is given their
    `datasets()` runs at the sites."""

    _link: SiteRuntime  # type: ignore[assignment]

    @property
    def study(self) -> Study:
        return self._link.catalog.study

    @property
    def program(self) -> ModuleType:
        """The study's program, imported here as at each site."""
        return self._link.catalog.program.module

    @property
    def element_type(self) -> Type:
        """Sites that have only a table describe just its names, so a masked sum finds the types."""
        if self._steps or self.study.settings["program"] or self.study.schema:
            return super().element_type
        return frame.harmonised(self).element_type

    @property
    def answered(self) -> list[str]:
        """The sites that the latest result rests on."""
        return list(self._link.answered)

    def part(self, name: str) -> Self:
        """Where the program's `load` gives a dict of datasets: that one, and not the first."""
        check_instance("The part", name, str, "a key of the dict that `load` gives")
        return self._changed(_part=name, _steps=())

    def __repr__(self) -> str:
        return f"Sites({', '.join(self.client_ids)})"


@contextlib.contextmanager
def connect(
    study: PathLike,
    *,
    key: PathLike,
    deadline: float = 60,
    listen: str | None = None,
    certificate: PathLike | None = None,
    mailbox: PathLike | None = None,
    state: PathLike | None = None,
) -> Iterator[Sites]:
    """Acts as the study's coordinator within a `with` block, and gives its `Sites`.

    `key` is the coordinator's private key. The sites have `deadline` seconds to arrive and compute
    each stage. It listens at the port of the study's address, or at `listen`, as "HOST:PORT".
    `certificate` is a PEM file with an authority's chain and its key, in place of the study's own.

    With a `mailbox`, each stage is a round there. If the block ends while it waits for one, the
    same code goes on from that point when it is run again. Its journal is in the private folder
    `state`, by default NAME-state beside the key.
    """
    approved, deadline = read_study(study), check_number(option("deadline"), deadline)
    hub = approved.key_of(key, coordinator=True)
    approved.require_running()
    with Program(approved) as program:
        catalog = (PlanCatalog if approved.plan else Catalog)(approved, program)
        connection: contextlib.AbstractContextManager[SiteRuntime]
        if approved.plan and (mailbox or not approved.settings["url"]):
            connection = contextlib.nullcontext(SiteRuntime(catalog, _only_the_plan))
        elif mailbox is None:
            connection = _over_https(catalog, hub, deadline, listen, certificate)
        else:
            connection = _by_mailbox(catalog, hub, deadline, mailbox, state)
        with connection as runtime:
            try:
                yield Sites(runtime, approved.sites)  # type: ignore[arg-type]
            finally:
                runtime.gather = None


@contextlib.contextmanager
def state_folder(study: Study, key: Key, state: PathLike | None) -> Iterator[Path]:
    """The coordinator's own folder for this study, which only one process may use at a time."""
    root = key.path.with_name(f"{key.party.name}-state") if state is None else Path(state)
    for folder in (root, root / study.origin):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another coordinator is running with {folder}. Stop it first.") from None
    with lock:
        yield folder


def _only_the_plan(*_: object) -> NoReturn:
    raise Refusal("The sites answer only the study's plan, which `covey run` runs.")


@contextlib.contextmanager
def _over_https(
    catalog: Catalog, key: Key, deadline: float, listen: str | None, certificate: PathLike | None
) -> Iterator[SiteRuntime]:
    require_https()
    from covey.sites.transport.https import exchange, gathering, server

    sites = exchange.Exchange(catalog.study, key, deadline)
    with server.serving(sites, listen, certificate):
        yield SiteRuntime(catalog, functools.partial(gathering.Gathering, sites))


@contextlib.contextmanager
def _by_mailbox(
    catalog: Catalog, key: Key, deadline: float, mailbox: PathLike, state: PathLike | None
) -> Iterator[SiteRuntime]:
    with state_folder(catalog.study, key, state) as folder:
        rounds = Rounds(catalog.study, key, Mailbox(mailbox), folder)
        runtime = MailboxRuntime(catalog, rounds, "", deadline)
        try:
            with runtime.replaying():
                yield runtime
        except InputError:
            rounds.forget()
            raise
        rounds.forget()
