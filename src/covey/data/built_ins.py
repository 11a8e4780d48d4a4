"""The built-in questions and views of data, which a site rebuilds from a name and JSON arguments.

The arguments come from another party, and pass through JSON in simulation too.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from covey.backends import python_computation
from covey.core.datasets.dataset import Dataset
from covey.core.errors import Refusal
from covey.core.operators import federated_broadcast, federated_map, federated_sum
from covey.core.tracing import federated_computation
from covey.core.types import CLIENTS, SERVER, FederatedType, SequenceType, Type, to_type
from covey.core.values import type_of
from covey.data.client_data import ClientData
from covey.data.remote import RemoteClients
from covey.data.requests import Routine, View

F = TypeVar("F", bound=Callable[..., Any])

Measure = Callable[[Dataset], Any]

MOST_NUMBERS = 2**23  # in one answer

UNPORTED: dict[str, Any] = {}


def _unported(base: type, name: str, clear: str | None, **methods: Any) -> Any:
    class Unported(base):  # type: ignore[misc]
        def __init__(self, keywords: dict[str, Any]) -> None:
            self.keywords = json.loads(json.dumps(keywords))

        def settings(self) -> dict[str, Any]:
            return self.keywords

        @classmethod
        def from_settings(cls, settings: dict[str, Any]) -> Any:
            return cls(settings)

    UNPORTED[name] = type(name, (Unported,), {"name": name, "clear": clear, **methods})
    return UNPORTED[name]


def question(name: str, *, clear: str | None = None) -> Callable[[F], F]:
    """Registers a function of keywords that builds a new computation or `LearningProcess`."""

    def register(build: F) -> F:
        made = _unported(Routine, name, clear, define=lambda self: build(**self.keywords))
        return cast(F, functools.wraps(build)(lambda **keywords: made(keywords).build()))

    return register


def summed(
    name: str, additive: bool = False
) -> Callable[[Callable[..., Measure]], Callable[..., Any]]:
    """Registers `build(element type, **keywords)`, whose result turns a dataset into arrays of
    fixed shapes. `(clients, **keywords)` then gives their sums, which sites mask."""
    return functools.partial(_asking, name, True, additive)


def by_client(name: str) -> Callable[[Callable[..., Measure]], Callable[..., Any]]:
    """Like `summed`, but a dataset is turned into JSON, and each client's is given by its id.
    Sites send it in the clear, so it must withhold what rests on fewer than `MIN_ROWS` rows."""
    return functools.partial(_asking, name, False, False)


def _asking(
    name: str, total: bool, additive: bool, build: Callable[..., Measure]
) -> Callable[..., Any]:
    def computation(element: Type, keywords: dict[str, Any]) -> Any:
        measure = build(element, **keywords)
        gives = type_of(measure(Dataset.from_elements([], element))) if total else "str"

        def local(dataset: Dataset) -> Any:
            return measure(dataset) if total else json.dumps(measure(dataset))

        def whole(data: Any) -> Any:
            found = federated_map(python_computation(returns=gives, additive=additive)(local), data)
            return federated_sum(found) if total else found

        local.__name__ = whole.__name__ = name.rpartition(".")[2]
        return federated_computation(whole, FederatedType(SequenceType(element), CLIENTS))

    at_sites = question(name)(lambda *, element, **more: computation(to_type(element), more))

    @functools.wraps(build)
    def ask(clients: ClientData, **keywords: Any) -> Any:
        if isinstance(clients, RemoteClients):
            asked = at_sites(element=str(clients.element_type), **keywords)
        else:
            asked = computation(clients.element_type, keywords)
        found = asked(clients.datasets())
        return (
            found if total else dict(zip(clients.client_ids, map(json.loads, found), strict=True))
        )

    return ask


def given(
    measure: Callable[[Any, Dataset], Any], sent: Any, element: Type, like: Any, own: bool = False
) -> Any:
    """For a `question` with more to send than suits keywords: a computation of a value of the type
    `sent`, or of each client's `own`, and of the datasets. It gives the sum of `measure(value,
    dataset)`, which must add up over rows and be `like` that; or, for None, each client's text."""
    gives, additive = "str" if like is None else type_of(like), like is not None and not own
    local = python_computation(returns=gives, additive=additive)(measure)

    def whole(value: Any, data: Any) -> Any:
        found = federated_map(local, (value if own else federated_broadcast(value), data))
        return found if like is None else federated_sum(found)

    whole.__name__ = measure.__name__
    first = FederatedType(to_type(sent), CLIENTS if own else SERVER)
    return federated_computation(whole, first, FederatedType(SequenceType(element), CLIENTS))


def check_size(*shape: int) -> None:
    """Bounds the memory that another party's arguments can take."""
    if math.prod(max(size, 1) for size in shape) > MOST_NUMBERS:
        raise Refusal(
            f"A site would have to send more than {MOST_NUMBERS:,} numbers. Ask about fewer "
            "groups or columns."
        )


def view(name: str, *, clear: str | None = None) -> Callable[[F], F]:
    """Registers a function of clients and keywords that gives the same clients with other data.
    It must treat each client by itself: given sites, it runs at each of them."""

    def register(change: F) -> F:
        made = _unported(
            View,
            name,
            clear,
            reads_files=True,
            derive=lambda self, clients: change(clients, **self.keywords),
        )
        return cast(F, functools.wraps(change)(lambda clients, **more: made(more).of(clients)))

    return register
