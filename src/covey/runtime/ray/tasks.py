"""Runs whole jobs side by side on Ray, each in a process with a local runtime of its own."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray

from covey.core.errors import InputError
from covey.runtime.local.thread_pool import LocalRuntime
from covey.runtime.ray.actor import Actor, Failure, Settings
from covey.runtime.ray.connection import connected
from covey.runtime.ray.pool import Options, _xla_threads
from covey.runtime.ray.serialization import Parcel, pack
from covey.runtime.shards import Strategy


def run_all(
    function: Callable[[Any], Any], jobs: Iterable[Any], options: Options, strategy: Strategy
) -> Iterator[Any]:
    """Yields `function(job)` for each job, as it ends. After an error it starts no more, and
    raises that when the others have ended."""
    with connected(options.address, options.timeout):
        have = ray.cluster_resources()
        room = have.get("CPU", 0) / options.cpus
        room = min(room, have.get("GPU", 0) / options.gpus) if options.gpus else room
        if not (workers := options.workers or int(room)):
            raise InputError("The Ray cluster has no room for a worker. Ask less for each.")
        remote = ray.remote(num_cpus=options.cpus, num_gpus=options.gpus)(_run)
        remote = remote.options(max_retries=options.retries)
        shared = ray.put((Settings.of_driver(), _xla_threads(), options, strategy, pack(function)))
        started = (remote.remote(shared, job) for job in jobs)
        running, failure = list(itertools.islice(started, workers)), None
        try:
            while running:
                (ended,), running = ray.wait(running)
                if isinstance(result := ray.get(ended), Failure):
                    failure = failure or result
                    continue
                running += [] if failure else itertools.islice(started, 1)
                yield result
        finally:
            for each in running:
                ray.cancel(each, force=True)
        if failure:
            raise failure.error()


def _run(shared: tuple[Settings, str, Options, Strategy, Parcel], job: Any) -> Any:
    settings, threads, options, strategy, function = shared
    try:
        settings.apply()
        Actor(options.gpus, threads)
        with LocalRuntime(math.ceil(options.cpus), None, strategy):
            return function.open(copy=True)(job)
    except Exception as error:
        return Failure.of(error)
