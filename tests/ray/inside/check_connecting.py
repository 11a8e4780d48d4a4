"""Without a cluster to join."""

import importlib
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import covey


@pytest.fixture(autouse=True)
def imported_ray(quiet_ray):
    """Ray reads its settings on import, so the tests' own reach only the processes they start."""
    importlib.import_module("ray")


@pytest.mark.parametrize("listening", [False, True])
def test_no_cluster_at_the_address(listening, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")  # or Ray gives up first, for want of a token
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listening:
            mute.listen()
        runtime = covey.runtime.ray(f"127.0.0.1:{mute.getsockname()[1]}", timeout=2)
        reason = "no answer in 2 seconds" if listening else "refused"
        with pytest.raises(ConnectionError, match=f"No Ray cluster answers.*{reason}"), runtime:
            pass


def test_a_missing_token_is_not_taken_for_a_missing_cluster(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    with socket.create_server(("127.0.0.1", 0)) as head:
        runtime = covey.runtime.ray(f"127.0.0.1:{head.getsockname()[1]}")
        with pytest.raises(ConnectionError, match=r"Cannot join Ray.*token"), runtime:
            pass


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:port", "ray://127.0.0.1:10001"])
def test_an_address_of_another_form(address):
    with pytest.raises(ValueError, match="HOST:PORT"), covey.runtime.ray(address):
        pass


def test_it_starts_ray_and_stops_it(pids):
    import ray

    @covey.federated_computation("{int32*}@CLIENTS")
    def program(data):
        return covey.federated_map(covey.python_computation(returns="int32*")(lambda ds: ds), data)

    handler = signal.getsignal(signal.SIGTERM)
    with covey.runtime.ray(workers=1, timeout=300):
        assert pids(1) != {os.getpid()}
        (kept,) = program([covey.Dataset.from_tensor_slices(np.arange(100_000, dtype="i4"))])
    assert not ray.is_initialized() and signal.getsignal(signal.SIGTERM) == handler
    assert np.array_equal(kept.columns(), np.arange(100_000))


PROGRAM = """
import os, pathlib, ray, covey
with covey.runtime.ray(workers=1, timeout=300):
    assert ray.get(ray.remote(num_cpus=0)(lambda: True).remote())
    copies = list(pathlib.Path(os.environ["RAY_TMPDIR"]).rglob("patients.csv"))
    print("sent" if copies or "working_dir" in ray.get_runtime_context().runtime_env else "kept")
"""


def test_under_uv_run_the_working_folder_stays(tmp_path, need):
    (tmp_path / "patients.csv").write_text("id,age\n1,61\n")
    (tmp_path / "train.py").write_text(PROGRAM)
    uv = [need("uv").find_uv_bin(), "run", "--offline", "--no-project", "--python", sys.executable]
    done = subprocess.run([*uv, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["kept"], done.stderr
