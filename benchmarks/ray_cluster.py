"""Measures what a round on Ray costs the driver, and how many bytes travel. Linux only.

Run it as: unshare -n sh -c 'ip link set lo up && exec "$@"' sh python benchmarks/ray_cluster.py
"""

import argparse
import contextlib
import importlib
import os
import statistics
import time
from unittest import mock

import loopback
import models
import optax
from harness import workload

import covey


@contextlib.contextmanager
def two_workers():
    """Runs its block on two nodes of one core each, whose workers have done their imports."""

    @covey.python_computation("int32", returns="int32", pure=False)
    def prepare(_):
        for name in ("covey.data", "covey.learning", "covey.runtime.local.lanes", "optax"):
            importlib.import_module(name)
        return os.getpid()

    everywhere = covey.federated_computation("{int32}@CLIENTS")(
        lambda x: covey.federated_map(prepare, x)
    )
    with (
        loopback.quiet_ray(),
        loopback.cluster(2, store_bytes=500 << 20) as cluster,
        covey.runtime.ray(cluster.address, workers=2) as runtime,
    ):
        deadline = time.monotonic() + 120
        while len(set(everywhere([0] * 16))) < 2:
            if time.monotonic() > deadline:
                raise SystemExit("The second Ray worker did not start.")
            time.sleep(0.1)
        yield runtime


def driver_seconds(next_round, sizes, rounds):
    """For each size of cohort, the median CPU time of a round in all of this process's threads."""
    times = {size: [] for size in sizes}
    for number in range(rounds):
        for size in sizes:
            start = time.process_time()
            next_round(size, number)
            times[size].append(time.process_time() - start)
    return [statistics.median(times[size]) for size in sizes]


def bytes_moved(next_round):
    """The mean size of a round's broadcast, of a shard and of a shard's result."""
    from covey.runtime.ray.pool import Member
    from covey.runtime.ray.serialization import Parcel

    with (
        mock.patch.object(Member, "send", autospec=True, side_effect=Member.send) as send,
        mock.patch.object(Parcel, "open", autospec=True, side_effect=Parcel.open) as receive,
    ):
        next_round()
    places = (send, 2), (send, 3), (receive, 0)
    return [statistics.mean(call.args[at].nbytes for call in f.call_args_list) for f, at in places]


def measure(name, clients, rounds):
    model = models.image_model(workload.initial_weights(name))
    process = covey.learning.build_fed_avg(model, optax.sgd(workload.CLIENT_LEARNING_RATE))
    state = process.initialize()

    def next_round(size=16, number=0):
        process.next(state, clients.datasets(clients.client_ids[number : number + size]))

    for _ in range(3):
        next_round()
    few, many = driver_seconds(next_round, (2, 16), rounds)  # a shard for each client
    per_shard = (many - few) / 14
    return 1000 * (few - 2 * per_shard), 1000 * per_shard, *bytes_moved(next_round)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with two_workers():
        everyone = covey.data.FromTensorSlicesClientData(workload.clients())
        size = workload.BATCH_SIZE  # the workers cannot import `workload`
        clients = everyone.preprocess(lambda ds: ds.batch(size).take(1))
        times = "Driver's CPU, ms a round | and ms a shard"
        print(f"| Model | {times} | Bytes a round to each node | Shard, bytes | Result, bytes |")
        print("|---|---|---|---|---|---|")
        for name in workload.COHORT_SIZE:
            a_round, a_shard, *sizes = measure(name, clients, args.rounds)
            cells = " | ".join(f"{each:,.0f}" for each in sizes)
            print(f"| {name} | {a_round:.2f} | {a_shard:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
