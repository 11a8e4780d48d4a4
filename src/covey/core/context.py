"""Who answers when a computation is called: a runtime, or the function being traced."""

from __future__ import annotations

import abc
import contextlib
import importlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.core.computation import Computation


class Context(abc.ABC):
    @abc.abstractmethod
    def call(self, computation: Computation, argument: Any) -> Any:
        """Applies a computation to the user's argument, which is None if it takes none."""


_current: ContextVar[Context | None] = ContextVar("covey_context", default=None)

# The layers below the language plug in here, by name, so that they load on first use.
_providers: dict[str, str] = {}


def provide(role: str, location: str) -> None:
    _providers[role] = location


def provider(role: str) -> Any:
    module, _, name = _providers[role].partition(":")
    return getattr(importlib.import_module(module), name)


def current() -> Context:
    return _current.get() or provider("default runtime")()


def active() -> Context | None:
    """Like `current`, without starting the default runtime."""
    return _current.get()


@contextlib.contextmanager
def use(context: Context | None) -> Iterator[None]:
    """Makes `context` current on this thread. None stands for the default runtime."""
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
