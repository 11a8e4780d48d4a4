"""The runtimes. Computations called inside `with runtime:` run on it; others run on `local()`."""

import functools

# Importing a submodule binds its name here. All three load first, so that the functions win.
import covey.runtime.ray  # noqa: F401
from covey.core.checks import check_choice, check_instance, check_integer, check_number, require
from covey.core.computation import Defaults
from covey.core.errors import InputError
from covey.runtime.base import Runtime
from covey.runtime.local.thread_pool import LocalRuntime
from covey.runtime.reference import ReferenceRuntime
from covey.runtime.shards import Strategy

__all__ = ["local", "ray", "reference"]

GPU_LANES = 64


def local(
    workers: int | None = None,
    num_clients: int | None = None,
    *,
    device: str = "cpu",
    lanes: int | None = None,
    memory_budget: int | None = None,
) -> Runtime:
    """Runs the compiled stages on this machine. Results do not depend on `workers`.

    `workers` is the number of threads, by default one for each core. `num_clients` applies where
    no argument has a value for each client. With `device="gpu"`, up to `lanes` clients of like
    size run side by side, within `memory_budget` bytes (by default 3/4 of the card's).
    """
    strategy = _strategy(device, lanes, memory_budget)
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
    """Runs the compiled stages on a trusted Ray cluster, with the results of `local`.

    `address` is the head's "HOST:PORT", or "auto". Without one it uses the Ray that this process
    has initialised, or else `RAY_ADDRESS`, or else starts Ray on this machine. The workers are
    processes that live as long as the `with` block; by default there are as many as fit and have
    work. Those with a GPU use `lanes` and `memory_budget` as `local(device="gpu")` does.

    It waits `timeout` seconds for the cluster to answer, or for a worker whenever it has none.
    Clients whose worker dies run again, up to `retries` times. Needs the `ray` extra.
    """
    if address is not None:
        check_instance("A Ray address", address, str, "text such as 'head:6379'")
    if workers is not None:
        workers = check_integer("The number of workers", workers, least=1)
    retries = check_integer("The number of retries", retries)
    cpus = check_number("cpus_per_worker", cpus_per_worker)
    gpus = check_number("gpus_per_worker", gpus_per_worker, "[0, inf)")
    if gpus > 1:
        raise InputError(f"A worker uses one GPU or a part of one, not {gpus:g}. Add workers.")
    timeout = check_number("timeout", timeout)
    strategy = _strategy("gpu" if gpus else "cpu", lanes, memory_budget)
    require("ray.exceptions", extra="ray")
    from covey.runtime.ray.driver import RayRuntime
    from covey.runtime.ray.pool import Options

    return RayRuntime(
        num_clients, strategy, Options(address, workers, cpus, gpus, timeout, retries)
    )


def _strategy(device: str, lanes: int | None, memory_budget: int | None) -> Strategy:
    check_choice("The device", device, ("cpu", "gpu"))
    if lanes is None:
        lanes = GPU_LANES if device == "gpu" else 1
    if memory_budget is not None:
        memory_budget = check_integer("The memory budget, in bytes,", memory_budget, least=1)
    return Strategy(device, check_integer("The number of lanes", lanes, least=1), memory_budget)


Defaults.runtime = functools.cache(local)
