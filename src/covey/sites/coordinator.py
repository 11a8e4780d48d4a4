"""`connect`, and the `Sites` that it gives."""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Self

from covey.core.checks import check_instance, check_number
from covey.core.errors import option
from covey.data.remote import RemoteClients
from covey.formats import PathLike
from covey.sites.catalog import Catalog
from covey.sites.exchange import Exchange
from covey.sites.gathering import Gathering
from covey.sites.program import Program
from covey.sites.runtime import SiteRuntime
from covey.sites.server import serving
from covey.sites.study import Study, read_study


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
) -> Iterator[Sites]:
    """Acts as the study's coordinator within a `with` block, and gives its `Sites`.

    `key` is the coordinator's private key. The sites have `deadline` seconds to arrive and compute
    each stage. It listens at the port of the study's address, or at `listen`, as "HOST:PORT".
    `certificate` is a PEM file with an authority's chain and its key, in place of the study's own.
    """
    found, deadline = read_study(study), check_number(option("deadline"), deadline)
    exchange = Exchange(found, found.key_of(key, coordinator=True), deadline)
    with Program(found) as program, serving(exchange, listen, certificate):
        runtime = SiteRuntime(Catalog(found, program), functools.partial(Gathering, exchange))
        try:
            yield Sites(runtime, found.sites)  # type: ignore[arg-type]
        finally:
            runtime.gather = None
