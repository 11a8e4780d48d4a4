"""What clients keep between rounds, by client id."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax

from covey.core.errors import InputError, InputTypeError


@jax.tree_util.register_pytree_node_class
class ClientStates(Mapping[str, Any]):
    """An immutable mapping that is cheap to update, however many clients it holds.

    Recent changes lie in a small dict over a large one, and the two are merged now and then. So
    changing k of n entries copies about sqrt(k * n) references, and earlier states stay valid.
    """

    def __init__(self, older: Any = None, recent: Any = None) -> None:
        self._older: dict[str, Any] = older or {}
        self._recent: dict[str, Any] = recent or {}

    @classmethod
    def of(cls, states: Mapping[str, Any]) -> Self:
        return states if isinstance(states, cls) else cls(dict(states))

    def updated(self, changes: dict[str, Any]) -> Self:
        recent = self._recent | changes
        if len(recent) ** 2 > len(self._older) * max(len(changes), 1):
            return type(self)(self._older | recent)
        return type(self)(self._older, recent)

    def __getitem__(self, client_id: str) -> Any:
        return (self._recent if client_id in self._recent else self._older)[client_id]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self._older, self._newcomers())

    def __len__(self) -> int:
        return len(self._older) + len(self._newcomers())

    def __repr__(self) -> str:
        return repr(dict(self))

    def tree_flatten(self) -> tuple[Any, None]:
        return (dict(self),), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        return cls(*children)

    def _newcomers(self) -> list[str]:
        return [client_id for client_id in self._recent if client_id not in self._older]


def client_ids(cohort: Any) -> list[str]:
    """The ids of a cohort whose clients keep state, or work for unequal lengths."""
    ids = getattr(cohort, "client_ids", None)
    ids = [getattr(data, "_owner", None) for data in cohort] if ids is None else list(ids)
    if not all(isinstance(client_id, str) for client_id in ids):
        raise InputTypeError(
            "This algorithm keeps state or sets the work for each client, so it must know who "
            "they are. Pass `clients.datasets(ids)` as the cohort."
        )
    for client_id, count in collections.Counter(ids).most_common(1):
        if count > 1:
            raise InputError(
                f"The client {client_id!r} keeps state, so it can join a round only once."
            )
    return ids
