"""Runs inside/check_*.py, the tests that start Ray, in a network that has only loopback.

Where there is no such network, COVEY_RAY_ON_ANY_NETWORK=1 lets them start Ray all the same.
"""

import importlib.metadata
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import lacking

import covey

INSIDE = sorted(Path(__file__).with_name("inside").glob("check_*.py"))


def isolation(loopback):
    """The words to put before a command."""
    if loopback.is_loopback_only():
        return []
    program, *options = loopback.LOOPBACK_ONLY
    for words in loopback.LOOPBACK_ONLY, [program, "--map-root-user", *options]:
        try:
            subprocess.run([*words, "true"], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return words
    if os.environ.get("COVEY_RAY_ON_ANY_NETWORK") != "1":
        lacking("`unshare -n` and `ip`, to keep Ray on this machine")
    return []


@pytest.mark.slow
@pytest.mark.parametrize("file", INSIDE, ids=lambda file: file.stem)
def test_on_a_cluster(file, loopback):
    if not any(importlib.metadata.distributions(name="ray")):  # `import ray` could find this folder
        lacking("ray")
    command = [*isolation(loopback), sys.executable, "-m", "pytest", "-q", "-rs", file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]


def test_ray_is_not_started_in_a_network_that_leads_outside(loopback, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(RuntimeError, match="nothing but loopback"), loopback.quiet_ray():
        pass


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"address": 6379}, TypeError, "address must be text"),
        ({"workers": 0}, ValueError, "workers must be at least 1"),
        ({"retries": -1}, ValueError, "retries must be at least 0"),
        ({"cpus_per_worker": 0}, ValueError, "cpus_per_worker must lie in"),
        ({"gpus_per_worker": "1"}, TypeError, "gpus_per_worker must be a number"),
        ({"gpus_per_worker": 2}, ValueError, "one GPU or a part of one"),
        ({"timeout": float("nan")}, ValueError, "timeout must lie in"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        covey.runtime.ray(**options)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "ray.exceptions", None)
    with pytest.raises(ImportError, match=r"covey\[ray\]"):
        covey.runtime.ray()


def test_a_renamed_private_name_is_refused_only_where_data_could_leave():
    if not any(importlib.metadata.distributions(name="ray")):
        lacking("ray")
    code = """
import os, sys, ray, covey
sys.modules["ray._private.ray_constants"] = None
from covey.runtime.ray import private
os.environ.pop(private.UV_HOOK, None)
os.environ.pop("UV_RUN_RECURSION_DEPTH", None)
with private.without_upload():
    print("goes on")
os.environ["UV_RUN_RECURSION_DEPTH"] = "1"
with private.without_upload():
    print("uploads")
"""
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert done.stdout == "goes on\n" and "covey cannot stop it" in done.stderr
