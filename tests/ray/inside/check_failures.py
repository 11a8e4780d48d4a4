"""Workers and nodes come and go, and the results stay the same."""

import concurrent.futures as futures
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import optax
import pytest

import covey

VALUES = np.random.default_rng(0).lognormal(0, 4, 48).astype("f4")


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def stalling(folder, *stalled):
    """A program that sums VALUES and counts each client. The first time that it reaches one of
    `stalled`, it writes where it runs into a file of that client's name, and hangs."""

    @covey.python_computation("int32", returns="<float32,int32[48]>")
    def work(index):
        if index in stalled and not (file := folder / str(index)).exists():
            import ray

            place = [os.getpid(), ray.get_runtime_context().get_node_id()]
            (folder / "new").write_text(json.dumps(place))
            (folder / "new").rename(file)
            time.sleep(600)
        return values[index], np.eye(48, dtype="i4")[index]

    values = VALUES
    return covey.federated_computation("{int32}@CLIENTS")(
        lambda index: covey.federated_sum(covey.federated_map(work, index))
    )


def once_stalled(file, action):
    """Calls `action(pid, node id)` on another thread, as soon as a client hangs."""

    def watch():
        wait_for(file.exists)
        return action(*json.loads(file.read_text()))

    return futures.ThreadPoolExecutor(1).submit(watch)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.fixture(scope="module")
def own_ray(cluster):
    """A Ray that the user has initialised."""
    import ray

    ray.init(cluster.address)
    yield ray
    ray.shutdown()


def test_a_worker_and_then_a_node_die_in_mid_round(cluster, own_ray, loopback, pids, tmp_path):
    (tmp_path / "local").mkdir()
    total, counts = stalling(tmp_path / "local")(range(48))
    assert counts.tolist() == [1] * 48

    def kill_node(_, node_id):
        node = next(node for node in cluster.worker_nodes if node.node_id == node_id)
        cluster.remove_node(node, allow_graceful=False)

    with covey.runtime.ray(timeout=300):
        for client, kill in (10, lambda pid, _: os.kill(pid, signal.SIGKILL)), (22, kill_node):
            before = pids(2)  # the second time, one of them is a replacement
            killing = once_stalled(tmp_path / str(client), kill)
            found = stalling(tmp_path, client)(range(48))
            killing.result()
            assert found[0].tobytes() == total.tobytes() and found[1].tolist() == [1] * 48
        loopback.add_node(cluster)
        assert len(pids(2) - before) == 1  # the late node has a worker


def test_interrupts_crashes_and_leaving(cluster, own_ray, pids, tmp_path):
    def interrupt(pid, _):
        os.kill(os.getpid(), signal.SIGINT)
        return pid

    @covey.python_computation("int32", returns="int32")
    def crash(x):
        with open(tmp_path / "tries", "a") as tries:
            tries.write(".")
        os._exit(1)

    crashing = covey.federated_computation("{int32}@CLIENTS")(
        lambda x: covey.federated_map(crash, x)
    )
    with covey.runtime.ray(cluster.address, workers=1, retries=1, timeout=300):
        program, watch = stalling(tmp_path, 5), once_stalled(tmp_path / "5", interrupt)
        with pytest.raises(KeyboardInterrupt):
            program(range(48))
        wait_for(lambda: has_ended(watch.result()))
        assert program(range(48))[1].tolist() == [1] * 48
        with pytest.raises(ChildProcessError, match=r"(?s)2 times.*in client 0"):
            crashing([1])
        assert (tmp_path / "tries").read_text() == ".."
        (last,) = pids(1)
    wait_for(lambda: has_ended(last) and own_ray.available_resources().get("CPU") == 2)
    assert own_ray.is_initialized()


def test_lanes_give_the_same_bits(own_ray, model, population, bits):
    process = covey.learning.build_fed_avg(model, optax.sgd(0.1))
    found = []
    for runtime in covey.runtime.local(lanes=4), covey.runtime.ray(workers=1, lanes=4, timeout=300):
        with runtime:
            found.append(bits(process.next(process.initialize(), population.datasets())))
    assert found[0] == found[1]


def test_workers_that_fit_no_node_are_explained(own_ray):
    runtime = covey.runtime.ray(gpus_per_worker=0.5, timeout=1)
    with (
        pytest.raises(ConnectionError, match=r"needs 1 CPU and 0\.5 GPU.* 0 GPU are free"),
        runtime,
    ):
        pass
    assert own_ray.is_initialized()


def test_another_cluster_than_the_users_is_refused(own_ray):
    with socket.create_server(("127.0.0.1", 0)) as other:
        runtime = covey.runtime.ray(f"127.0.0.1:{other.getsockname()[1]}")
        with pytest.raises(ValueError, match="already connected"), runtime:
            pass


def test_the_command(cluster, bits, tmp_path):
    x = np.random.default_rng(3).normal(size=200)
    lines = [f"s{n % 5},{value:.3f},{int(value > 0)}" for n, value in enumerate(x)]
    (tmp_path / "rows.csv").write_text("\n".join(["site,x,y", *lines]))

    def train(out, *more):
        words = ["train", "rows.csv", "--client", "site", "--label", "y", "--rounds", "2"]
        command = [sys.executable, "-m", "covey", *words, "--out", out, "--json", *more]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        json.loads(done.stdout)
        return bits(covey.program.open_run(tmp_path / out).weights)

    assert train("there", "--ray", cluster.address) == train("here")


def test_a_run_moves_between_runtimes_and_outlives_all_workers(
    cluster, own_ray, loopback, model, population, bits, tmp_path
):
    process = covey.learning.build_scaffold(model, 0.1, num_clients=40)

    def train(rounds, directory=tmp_path / "run", **options):
        options |= {"clients_per_round": 20, "directory": directory, "checkpoint_every": 1}
        return covey.program.train(process, population, rounds=rounds, **options)

    def lose_all_nodes(record):
        if record["round"] == 4:
            for node in list(cluster.worker_nodes):
                cluster.remove_node(node, allow_graceful=False)

    train(2)
    with covey.runtime.ray(timeout=300) as runtime:
        patience = runtime._pool.options
        runtime._pool.options = dataclasses.replace(patience, timeout=2)
        with pytest.raises(ConnectionError, match="no worker for 2 seconds"):
            train(8, callback=lose_all_nodes)
        assert len(covey.program.open_run(tmp_path / "run").history) == 4
        runtime._pool.options = patience
        loopback.add_node(cluster)
        train(6)
    resumed, whole = train(8), train(8, directory=None)
    assert bits(resumed.state) == bits(whole.state)
    assert [each["train"] for each in resumed.history] == [each["train"] for each in whole.history]
