"""A `Query`, and the `Question` that puts it to some clients."""

import hashlib
import json
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from covey.core.checks import check_instance
from covey.core.representation import structs
from covey.core.representation.values import type_of
from covey.core.types import Type, to_type
from covey.data import ClientData
from covey.data.requests import Request

Release = Literal["total", "by_site", "by_key", "values"]


class Query(Request):
    """What each client adds to an answer. A subclass is a frozen dataclass of its settings, with a
    method `measure(self, rows, **broadcast)`, which runs at each client on its `Rows`.

    What `measure` returns depends on the `release`:

    - "total": arrays, alone or in tuples, dicts and dataclasses, whose shapes do not depend on the
      rows. The answer is their sum, which sites mask. A `Total` in it is withheld where it rests on
      too little. An array that is not finite at some client is NaN.
    - "by_site": anything that JSON can hold. The answer has each client's by its name. It leaves in
      the clear, so it needs a policy that allows results by site, and must obey `rows.policy`.
    - "by_key": a dict of counts by text. The answer is their sum. It cannot be masked, so only a
      simulation without `min_rows` gives it.
    - "values": an array of floats. The answer has the different ones of all clients, in order. This
      too is only for such a simulation.

    `sends` says in words what leaves a site. A plan lets it be asked `most_asks` times. If it
    `is_additive`, its result for two clients' rows together is the sum of its results for each, and
    a simulation may call it once for many clients.
    """

    sends: ClassVar[str] = "Sums that the study's program defines"
    release: ClassVar[Release] = "total"
    most_asks: ClassVar[int] = 1

    if TYPE_CHECKING:
        measure: Any

    def is_additive(self, clients: ClientData) -> bool:
        return False

    def readable(self, result: Any, /, **broadcast: Any) -> Any:
        """What `measure` has returned, as a site's staff should see it."""
        return result

    def ask(self, clients: ClientData, **broadcast: Any) -> "Question":
        """The question to await. `broadcast` has numbers, text and arrays, alone or in tuples and
        dicts. They reach `measure` as keywords, lists as arrays."""
        check_instance("The clients", clients, ClientData, "a ClientData, as `frame.read` gives")
        return Question(self, clients, _as_arrays(broadcast))


@dataclass(frozen=True, eq=False)
class Question:
    """A query, put to some clients with a broadcast. To await it gives its answer."""

    query: Query
    clients: ClientData
    broadcast: dict[str, Any]

    def __await__(self) -> Generator[list["Question"], list[Any], Any]:
        (answer,) = yield [self]
        return answer

    @cached_property
    def broadcast_type(self) -> Type:
        return to_type(str(type_of(self.broadcast)))

    @cached_property
    def key(self) -> str:
        """The same for the same question about the same data."""
        clients = self.clients
        about = [self.query.name, self.query.settings(), str(self.broadcast_type)]
        about += [clients.client_ids, clients._digest, repr(clients._policy)]
        digest = hashlib.sha256(json.dumps(about).encode())
        for leaf in structs.leaves_of(self.broadcast, self.broadcast_type):
            digest.update(json.dumps(leaf.tolist()).encode() if leaf.dtype.kind in "OU" else leaf)
        return digest.hexdigest()


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_arrays(part) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_as_arrays, value))
    return np.asarray(value, order="C")
