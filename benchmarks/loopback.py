"""Starts Ray so that it cannot reach beyond this machine. For the benchmarks and the tests.

Left to itself, a Ray head asks the clouds' metadata addresses where it runs, and looks up a route
to a public address.
"""

import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

# Put before a command, this runs it in a network of its own that has only loopback.
LOOPBACK_ONLY = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def is_loopback_only():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@contextlib.contextmanager
def quiet_ray(*, any_network=False):
    """The only scope in which Ray may be imported and started, also by child processes."""
    if not any_network and not is_loopback_only():
        raise RuntimeError(
            "Ray is started only in a network that has nothing but loopback. Run this as: "
            """unshare -n sh -c 'ip link set lo up && exec "$@"' sh COMMAND"""
        )
    if "ray" in sys.modules:
        raise RuntimeError("Ray has been imported already, and has read its settings.")
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # so that it skips the metadata
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # selects loopback, on Linux too
        }
        with mock.patch.dict(os.environ, settings):
            os.environ.pop("RAY_ADDRESS", None)
            yield


@contextlib.contextmanager
def cluster(nodes, store_bytes=150 << 20):
    """Within `quiet_ray`: a head that runs no workers, and `nodes` nodes of one core each."""
    import ray
    from ray.cluster_utils import Cluster

    started = Cluster()
    try:
        started.add_node(num_cpus=0, include_dashboard=False, object_store_memory=store_bytes)
        for _ in range(nodes):
            add_node(started, object_store_memory=store_bytes)
        yield started
    finally:
        ray.shutdown()
        started.shutdown()


def add_node(cluster, **options):
    """Adds a node whose processes are all held to one core, where the system can do that."""
    if not hasattr(os, "sched_setaffinity"):
        return cluster.add_node(num_cpus=1, **options)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[len(cluster.worker_nodes) % len(cores)]])  # they inherit it
    try:
        return cluster.add_node(num_cpus=1, **options)
    finally:
        os.sched_setaffinity(0, cores)
