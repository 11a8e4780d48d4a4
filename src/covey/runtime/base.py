"""The base class of runtimes: the `with` block, and the conversion of arguments and results."""

import abc
import threading
from typing import Any, Self

from covey.core import values
from covey.core.checks import check_integer
from covey.core.computation import Computation, Context, use_context
from covey.core.types import CLIENTS, is_at
from covey.runtime import higher_order


class Runtime(Context):
    """Runs the computations that are called inside its `with` block, on that thread."""

    def __init__(self, num_clients: int | None) -> None:
        self.num_clients = (
            None if num_clients is None else check_integer("num_clients", num_clients)
        )
        self._thread = threading.local()

    def __enter__(self) -> Self:
        scope = use_context(self)
        scope.__enter__()
        vars(self._thread).setdefault("scopes", []).append(scope)
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.scopes.pop().__exit__(None, None, None)

    def call(self, computation: Computation, argument: Any) -> Any:
        type_ = computation.type_signature
        if type_.is_higher_order:
            return higher_order.call(computation, argument, self.call)
        value = values.from_python(argument, type_.parameter) if type_.parameter else None
        count = values.count_clients(value, type_.parameter, self.num_clients)
        if any(is_at(leaf, CLIENTS) for leaf in type_.result.leaves):
            values.require_clients(count)
        return values.to_python(
            self._execute(computation, value, count), type_.result, values.owned
        )

    @abc.abstractmethod
    def _execute(self, computation: Computation, argument: Any, count: int | None) -> Any:
        """Takes and returns values as `core.values` holds them."""
