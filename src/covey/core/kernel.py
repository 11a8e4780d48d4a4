"""`Kernel`, the interface of a local computation. Each backend implements it."""

import abc
from collections.abc import Callable
from contextvars import ContextVar

from covey.core.representation.values import RuntimeValue
from covey.core.types import FunctionType

# The device of the runtime whose clients this thread is running: "cpu" or "gpu".
PLATFORM = ContextVar("covey_platform", default="cpu")


class Kernel(abc.ABC):
    """A function that runs in one place. It takes and returns values as `core.representation` holds
    them.

    `obstacle` is None if the kernel can be traced into a larger JAX program, else the reason.
    `caveat` names data on which it would be slow all the same, and `engine` says which of several
    ways of running its code was chosen, and why.
    A kernel that is not `pure` may answer differently each time, so its calls are never shared.
    An `additive` one may get several clients' datasets as one, as `python_computation` says.
    One with an obstacle may offer `for_gpu`, which builds a traceable twin if it can.
    One that `falls_back` has a slower way, which `run` takes for lazy datasets, and wherever it
    `doubts` what its traced code gave.
    """

    name: str
    type: FunctionType
    obstacle: str | None = None
    caveat: str | None = None
    engine: str | None = None
    pure: bool = True
    additive: bool = False
    needs_x64: bool = False
    for_gpu: "Callable[[], Kernel | None] | None" = None
    falls_back: bool = False

    def doubts(self, result: RuntimeValue) -> RuntimeValue:
        """A traced bool."""
        return False

    @abc.abstractmethod
    def run(self, argument: RuntimeValue) -> RuntimeValue:
        """Computes the result. Several threads may call this at once."""

    def interpret(self, argument: RuntimeValue) -> RuntimeValue:
        """Like `run`, in the plainest way that the backend has."""
        return self.run(argument)

    def trace(self, argument: RuntimeValue) -> RuntimeValue:
        """Like `run`, on JAX tracers."""
        raise Untraceable(f"{self.name}: {self.obstacle}")


class Untraceable(TypeError):
    """Raised when code cannot be compiled for every size of client. The runtime falls back."""
