"""Flattens states and weights into the named values of a tensor file, and rebuilds them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.core.representation import structs
from covey.core.representation.containers import split
from covey.core.types import Type
from covey.data.remote import Retained
from covey.learning import StateWithClients

_TOKENS = "client_tokens"


class Layout:
    """The containers of an example value, and a distinct name for each of its leaves."""

    def __init__(self, example: Any, prefix: str = "") -> None:
        self._outline: Type = structs.outline(example)
        names: dict[str, None] = {}
        for path in structs.paths(self._outline, prefix):
            name = path or "weights"
            while name in names:  # {"a.b": x} beside {"a": {"b": y}}
                name += "'"
            names[name] = None
        self.names = list(names)

    def take_apart(self, value: Any) -> dict[str, Any]:
        return dict(zip(self.names, structs.leaves_of(value, self._outline), strict=True))

    def put_together(self, values: Mapping[str, Any]) -> Any:
        return structs.build((values[name] for name in self.names), self._outline)


class StateLayout:
    """The `Layout` of a process's state. The clients' own states are stacked into one tensor for
    each leaf, so that their number does not multiply the tensors. Of states that stay at real sites
    there are only tokens."""

    def __init__(self, state: Any, client_state: Any) -> None:
        self._client = None if client_state is None else Layout(client_state, "clients")
        self._server = Layout(state if client_state is None else state.server, "state")

    def take_apart(self, state: Any) -> dict[str, Any]:
        if self._client is None:
            return self._server.take_apart(state)
        if tokens := [each.token for each in retained(state)]:
            stacked = {_TOKENS: np.array(tokens, object)}
        else:
            rows = list(map(self._client.take_apart, state.clients.values()))
            stacked = {name: _stacked([row[name] for row in rows]) for name in self._client.names}
        ids = np.fromiter(state.clients, object, len(state.clients))
        return {**self._server.take_apart(state.server), **stacked, "client_ids": ids}

    def put_together(self, values: Mapping[str, Any]) -> Any:
        server = self._server.put_together(values)
        if self._client is None:
            return server
        if _TOKENS in values:
            pairs = zip(values["client_ids"], values[_TOKENS], strict=True)
            return StateWithClients(server, {s: Retained(s, t, saved=True) for s, t in pairs})
        clients = {
            client_id: self._client.put_together({n: values[n][row] for n in self._client.names})
            for row, client_id in enumerate(values["client_ids"])
        }
        return StateWithClients(server, clients)


def retained(state: Any) -> list[Retained]:
    """The clients' states, if they stay at real sites."""
    kept = state.clients.values() if isinstance(state, StateWithClients) else ()
    return list(kept) if isinstance(next(iter(kept), None), Retained) else []


def _stacked(rows: list[Any]) -> np.ndarray:
    kinds = {(getattr(row, "dtype", None), np.shape(row)) for row in rows}
    if len(kinds) == 1 and hasattr(rows[0], "dtype"):
        return np.stack(rows)
    return np.fromiter(rows, object, len(rows))


def describe(value: Any) -> Any:
    """The nesting of `value` as JSON, in which each leaf is its name in `Layout(value)`."""
    names = iter(Layout(value).names)

    def outline(node: Any) -> Any:
        if (parts := split(node)) is None:
            return next(names)
        children = list(map(outline, parts[1]))
        if parts[0].keys is None:
            return None if node is None else children
        return dict(zip(map(str, parts[0].keys), children, strict=True))

    return outline(value)


def fill(description: Any, values: Mapping[str, Any]) -> Any:
    """The value that was described, in plain dicts and lists."""
    if isinstance(description, dict):
        return {key: fill(child, values) for key, child in description.items()}
    if isinstance(description, list):
        return [fill(child, values) for child in description]
    return None if description is None else values[description]
