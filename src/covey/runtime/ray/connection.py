"""Joins or starts Ray for as long as some runtime needs it."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import ray

from covey.core.errors import InputError
from covey.runtime.ray.private import UV_HOOK, without_upload

_lock = threading.Lock()
_users = 0
_ours = contextlib.ExitStack()  # undoes `ray.init`, if it was not the user who called it


@contextlib.contextmanager
def connected(address: str | None, timeout: float) -> Iterator[None]:
    global _users
    with _lock:
        if not ray.is_initialized():
            _init(address or os.environ.get("RAY_ADDRESS") or "local", timeout)
        elif address not in (None, "auto", "local"):
            _require_same(address)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _ours.close()


def _init(address: str, timeout: float) -> None:
    if address != "local":
        _require_cluster(address, timeout)
    if threading.current_thread() is threading.main_thread():  # Ray puts in its own handler
        _ours.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    _ours.callback(ray.shutdown)
    try:
        with without_upload():
            ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
    except BaseException:
        _ours.close()
        raise


def _require_cluster(address: str, timeout: float) -> None:
    """`ray.init` may try for many minutes and cannot be stopped, so another process goes first."""
    check = [sys.executable, "-c", "import ray, sys; ray.init(sys.argv[1])", address]
    env = os.environ | {UV_HOOK: "0"}
    try:
        if address != "auto":
            socket.create_connection(_host_and_port(address), timeout).close()
        subprocess.run(check, capture_output=True, text=True, timeout=timeout, check=True, env=env)
    except (OSError, subprocess.SubprocessError) as error:
        if isinstance(error, subprocess.CalledProcessError):
            reason = (error.stderr.strip() or "ray.init failed").splitlines()[-1]
            if "AuthenticationError" in reason:  # Ray's own message has the cure
                raise ConnectionError(f"Cannot join Ray at {address!r}: {reason}") from error
        else:
            reason = getattr(error, "strerror", None) or f"no answer in {timeout:g} seconds"
        raise ConnectionError(
            f"No Ray cluster answers at {address!r} ({reason}). Start one with `ray start --head`, "
            "and give its HOST:PORT (6379 unless you chose one), or 'auto' on one of its nodes."
        ) from error


def _require_same(address: str) -> None:
    current = ray.get_runtime_context().gcs_address
    (host, port), (own_host, own_port) = _host_and_port(address), _host_and_port(current)
    found = _resolved(host)
    here = own_host == ray.util.get_node_ip_address() and any(ip.is_loopback for ip in found)
    if port != own_port or not (here or found & _resolved(own_host)):
        raise InputError(
            f"This process is already connected to the Ray cluster at {current!r}, not "
            f"{address!r}. Leave the address out to use it, or call ray.shutdown() first."
        )


def _resolved(host: str) -> set[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    return {ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)}


def _host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    raise InputError(
        f"A Ray address is the head's HOST:PORT, or 'auto', not {address!r}. Run the program on "
        "one of the cluster's nodes, or send it there with `ray job submit`."
    )
