"""The runtimes. Computations called inside `with runtime:` run on it; others run on `local()`."""

import functools

from covey.core import context
from covey.runtime.base import Runtime
from covey.runtime.interpreter import ReferenceRuntime
from covey.runtime.threads import LocalRuntime, choose_strategy

__all__ = ["local", "reference"]


def local(
    workers: int | None = None,
    num_clients: int | None = None,
    *,
    device: str = "cpu",
    lanes: int | None = None,
    memory_budget: int | None = None,
) -> Runtime:
    """Runs the compiled plan on this machine. Results do not depend on `workers`.

    `workers` is the number of threads, by default one for each core. `num_clients` applies where
    no argument has a value for each client. With `device="gpu"`, up to `lanes` clients of like
    size run side by side, within `memory_budget` bytes (by default 3/4 of the card's).
    """
    strategy = choose_strategy(device, lanes, memory_budget)
    if device != "cpu":
        from covey.backends.packing import device_of

        device_of(device)
    return LocalRuntime(workers, num_clients, strategy)


def reference(num_clients: int | None = None) -> Runtime:
    """Interprets the program as written, one client after another. It is slow, and simple enough
    to trust: use it to check a result or to step through JAX code in a debugger."""
    return ReferenceRuntime(num_clients)


_default = functools.cache(local)
context.provide("default runtime", f"{__name__}:_default")
