"""Clients whose rows stay at real sites: as the coordinator holds them, and as each site does."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, Self

from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, Refusal
from covey.core.types import Type
from covey.data import digest
from covey.data.client_data import ClientData

# Whatever rests on fewer rows must not leave in the clear. A site sets it for its own work.
MIN_ROWS = ContextVar("covey_min_rows", default=0)


class Rules(NamedTuple):
    """What a study lets leave its sites. `clear` names what may upload without masks."""

    quorum: int
    min_rows: int = 5
    by_site: bool = False
    questions: bool = True
    clear: Sequence[str] = ()


class Description(NamedTuple):
    """What a site tells of its data: the type of an element, and a keyed hash of the rows, which
    shows only whether they have changed."""

    element_type: Type
    mark: str


class Link(Protocol):
    rules: Rules

    def describe(self, clients: RemoteClients) -> dict[str, Description]:
        """Asks the sites once. Those that are absent are left out."""


class RemoteClients(ClientData):
    """Ids, but no rows. A site makes its dataset from the `_part` of its data, by the views in
    `_steps`. If `_all_needed`, a computation fails rather than go on without a site."""

    def __init__(self, link: Link, client_ids: Iterable[str]) -> None:
        super().__init__(client_ids)
        self._link = link
        self._part: str | None = None
        self._steps: tuple[tuple[str, str], ...] = ()
        self._all_needed = False

    @property
    def element_type(self) -> Type:
        (first, found), *others = self._link.describe(self).items()
        for name, own in others:
            if own.element_type != found.element_type:
                raise InputError(
                    f"The data of the site {name!r} is {own.element_type}, but that of {first!r} "
                    f"is {found.element_type}. Make them alike."
                )
        return found.element_type

    def preprocess(self, function: Any, **_: Any) -> ClientData:  # type: ignore[override]
        raise Refusal(
            "A site runs no function that the coordinator sends. Preprocess the rows in the "
            "`load` of the study's program."
        )

    preprocess_by_round = preprocess  # type: ignore[assignment]

    def _load(self, client_ids: Sequence[str]) -> Iterable[Dataset]:
        raise Refusal(
            "The rows stay at the sites. Pass `sites.datasets()` to a computation of the study's "
            "program, within `with covey.sites.connect(...)` and no other runtime. Pooling and "
            "partitioning are for simulation."
        )

    def _present(self) -> Self:
        present = self._changed(_all_needed=True)
        ClientData.__init__(present, self._link.describe(self))
        return present

    def _changed(self, **fields: object) -> Self:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    @property
    def _digest(self) -> str:  # type: ignore[override]
        return digest.of_json([self._part, self._steps])

    def _marks(self) -> dict[str, str]:
        return {name: found.mark for name, found in self._link.describe(self).items()}


class OwnData(ClientData):
    """A site's data, as its one client. It is loaded when first needed.

    If it is a table, `read(**options)` gives the client that `read_table` makes of the site's file
    with those options. If it comes from the `load` of a program, `read` is None.
    """

    def __init__(
        self, name: str, load: Callable[[], Dataset], read: Callable[..., ClientData] | None
    ) -> None:
        super().__init__([name])
        self._rows, self.read = functools.cache(load), read

    @property
    def element_type(self) -> Type:
        return self._rows().element_type

    def _load(self, client_ids: Sequence[str]) -> Iterable[Dataset]:
        return [self._rows()._owned_by(client_id) for client_id in client_ids]
