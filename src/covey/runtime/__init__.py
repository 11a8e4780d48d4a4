"""The runtimes. Computations called inside `with runtime:` run on it; others run on `local()`."""

import functools
import math
import numbers

# The subpackages load first, so that the functions below keep the names `local` and `ray`.
import covey.runtime.ray  # noqa: F401
from covey.core import context
from covey.core.checks import check_integer, require
from covey.core.errors import InputError, InputTypeError
from covey.runtime.base import Runtime
from covey.runtime.interpreter import ReferenceRuntime
from covey.runtime.local.thread_pool import LocalRuntime, choose_strategy

__all__ = ["local", "ray", "reference"]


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
        from covey.backends.jax.packing import device_of

        device_of(device)
    return LocalRuntime(workers, num_clients, strategy)


def reference(num_clients: int | None = None) -> Runtime:
    """Interprets the program as written, one client after another. It is slow, and simple enough
    to trust: use it to check a result or to step through JAX code in a debugger."""
    return ReferenceRuntime(num_clients)


def ray(
    address: str | None = None,
    *,
    workers: int | None = None,
    num_clients: int | None = None,
    cpus_per_worker: float = 1,
    gpus_per_worker: float = 0,
    lanes: int | None = None,
    memory_budget: int | None = None,
    timeout: float = 120,
    retries: int = 3,
) -> Runtime:
    """Runs the compiled plan on a trusted Ray cluster, with the results of `local`.

    `address` is the head's "HOST:PORT", or "auto". Without one it uses the Ray that this process
    has initialised, or else `RAY_ADDRESS`, or else starts Ray on this machine. The workers are
    processes that live as long as the `with` block; by default there are as many as fit and have
    work. Those with a GPU use `lanes` and `memory_budget` as `local(device="gpu")` does.

    It waits `timeout` seconds for the cluster to answer, or for a worker whenever it has none.
    Clients whose worker dies run again, up to `retries` times. Needs the `ray` extra.
    """
    if address is not None and not isinstance(address, str):
        raise InputTypeError(f"A Ray address is text such as 'head:6379', not {address!r}.")
    if workers is not None:
        workers = check_integer("The number of workers", workers, least=1)
    retries = check_integer("The number of retries", retries)
    cpus = _amount("cpus_per_worker", cpus_per_worker)
    gpus = _amount("gpus_per_worker", gpus_per_worker) if gpus_per_worker != 0 else 0
    if gpus > 1:
        raise InputError(f"A worker uses one GPU or a part of one, not {gpus:g}. Add workers.")
    timeout = _amount("timeout", timeout)
    strategy = choose_strategy("gpu" if gpus else "cpu", lanes, memory_budget)
    require("ray.exceptions", extra="ray")
    from covey.runtime.ray.driver import RayRuntime
    from covey.runtime.ray.pool import Demand

    demand = Demand(workers, cpus, gpus, timeout)
    return RayRuntime(address, num_clients, strategy, demand, retries)


def _amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be positive and finite, not {value}.")
    return float(value)


_default = functools.cache(local)
context.provide("default runtime", f"{__name__}:_default")
