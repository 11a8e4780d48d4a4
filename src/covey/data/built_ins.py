"""The built-in questions and views of data, which a site rebuilds from a name and JSON arguments.

The arguments come from another party, and pass through JSON in simulation too.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from covey.data.client_data import ClientData
from covey.data.remote import RemoteClients

F = TypeVar("F", bound=Callable[..., Any])

QUESTIONS: dict[str, Callable[..., Any]] = {}
VIEWS: dict[str, Callable[..., ClientData]] = {}


class Asked(NamedTuple):
    """How a computation was built. It may upload in the clear if the study lists `clear`."""

    name: str
    arguments: str
    clear: str | None


def question(name: str, *, clear: str | None = None) -> Callable[[F], F]:
    """Registers a function of keywords that builds a new computation or `LearningProcess`."""

    def register(build: F) -> F:
        @functools.wraps(build)
        def built(**keywords: Any) -> Any:
            arguments = json.dumps(keywords)
            result = build(**json.loads(arguments))
            vars(getattr(result, "round", result))["_asked"] = Asked(name, arguments, clear)
            return result

        QUESTIONS[name] = built
        return cast(F, built)

    return register


def view(name: str) -> Callable[[F], F]:
    """Registers a function of clients and keywords that gives the same clients with other data.
    It must treat each client by itself: given sites, it runs at each of them."""

    def register(change: F) -> F:
        @functools.wraps(change)
        def changed(clients: ClientData, **keywords: Any) -> ClientData:
            arguments = json.dumps(keywords)
            if isinstance(clients, RemoteClients):
                return clients._changed(_steps=(*clients._steps, (name, arguments)))
            return change(clients, **json.loads(arguments))

        VIEWS[name] = changed
        return cast(F, changed)

    return register
