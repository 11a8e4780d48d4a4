"""What runs in a worker's process, and the messages that it exchanges with the driver."""

from __future__ import annotations

import concurrent.futures as futures
import contextlib
import functools
import os
import threading
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from covey.backends.jax.packing import device_of
from covey.compiler.stages import Stage
from covey.runtime.local.worker import Worker
from covey.runtime.ray.serialization import Parcel, on_host, own_rows, pack
from covey.runtime.shards import Strategy, Task

# With other values than the driver's, the same code would give other numbers.
_JAX_OPTIONS = (
    "jax_debug_nans",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)
_VARIABLES = ("KERAS_BACKEND",)


class Settings(NamedTuple):
    """The global settings in which a worker's process follows the driver's."""

    environment: dict[str, str]
    jax_options: dict[str, Any]

    @staticmethod
    def of_driver() -> Settings:
        environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        names = [name for name in _JAX_OPTIONS if hasattr(jax.config, name)]
        # A new thread, like the local runtime's, does not see the caller's `with` blocks.
        with futures.ThreadPoolExecutor(1) as thread:
            options = thread.submit(lambda: {n: getattr(jax.config, n) for n in names})
        return Settings(environment, options.result())

    def apply(self) -> None:
        os.environ.update(self.environment)
        for name, value in self.jax_options.items():
            jax.config.update(name, value)


@dataclass(frozen=True, eq=False)
class Round:
    """What all shards of one run of a stage share. `task` has no clients."""

    stage: Stage
    task: Task
    strategy: Strategy
    settings: Settings

    def __reduce__(self) -> tuple[Any, ...]:
        # The settings come first, because unpickling the stage may import a framework.
        return _with_settings, (self.settings,), vars(self)

    @functools.cached_property
    def worker(self) -> Worker:
        return Worker(self.stage, self.task, self.strategy)


def _with_settings(settings: Settings) -> Round:
    settings.apply()
    return object.__new__(Round)


class Actor:
    """Runs one shard at a time. The driver decides what it holds between them."""

    def __init__(self, gpus: float, xla_threads: str) -> None:
        # XLA splits the sums in a convolution's gradient by the size of its pool of threads.
        os.environ["PJRT_NPROC"] = xla_threads
        if not gpus:  # or it would take the memory of a card that it was not given
            jax.config.update("jax_platforms", "cpu")
        elif gpus < 1:
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(0.75 * gpus)
        device_of("gpu" if gpus else "cpu")
        threading.current_thread().name = "covey-worker"  # PyTorch uses one thread on those
        self._parcels: dict[int, tuple[Parcel, bool]] = {}
        self._objects: dict[int, Any] = {}

    def answer(self) -> None:
        """Shows that the process is alive and has finished all it was sent before."""

    def run(
        self, key: int, shard: Parcel, drop: list[int], new: dict[int, bool], *parcels: Parcel
    ) -> Parcel | Failure:
        """Runs a shard of the round `key`. `new` has the key of each of `parcels`, and whether
        its arrays must be writable."""
        for old in drop:
            del self._parcels[old]
            self._objects.pop(old, None)
        self._parcels.update(zip(new, zip(parcels, new.values(), strict=True), strict=True))
        try:
            round_ = self._find(key)
            task = Task(round_.task.broadcast, *shard.open(self._find))
            return pack(on_host(tuple(round_.worker.run(task))), own_rows)
        except Exception as error:
            return Failure.of(error)

    def _find(self, key: int) -> Any:
        if key not in self._objects:
            parcel, writable = self._parcels[key]
            self._objects[key] = parcel.open(self._find, copy=writable)
        return self._objects[key]


class WorkerTraceback(Exception):
    """Shows, as the cause of an error, where in the worker's process it was raised."""


class Failure(NamedTuple):
    """An exception on its way to the driver. Ray's own wrapping would change its class and text."""

    forms: list[Parcel]  # the most faithful first
    summary: str
    traceback: str

    @staticmethod
    def of(error: Exception) -> Failure:
        notes = {"__notes__": getattr(error, "__notes__", [])}
        forms = []
        for form in error, _Raw(error, error.args, vars(error)), _Raw(error, (str(error),), notes):
            with contextlib.suppress(Exception):
                parcel = pack(form, own_rows)
                if _summary(parcel.open()) == _summary(error):
                    forms.append(parcel)
        return Failure(forms, _summary(error), "".join(traceback.format_exception(error)))

    def error(self) -> Exception:
        error: Exception = RuntimeError(self.summary)
        for form in self.forms:
            with contextlib.suppress(Exception):  # its class may not be installed here
                error = form.open(copy=True)
                break
        error.__cause__ = WorkerTraceback(f"\n{self.traceback}")
        return error


@dataclass(frozen=True)
class _Raw:
    """Unpickles as an exception whose `__init__`, which may want other arguments, is not run."""

    error: Exception
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _raw, (type(self.error), self.args), self.attributes


def _raw(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error


def _summary(error: Exception) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()
