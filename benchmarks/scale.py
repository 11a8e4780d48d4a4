"""Measures start-up, scale and memory: scale.py [NAME ...]. Linux only.

Each measurement runs in a process of its own, so that its peak memory is its own.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import covey

MEASUREMENTS = {}


def measurement(function):
    MEASUREMENTS[function.__name__] = function
    return function


def apart(function, *args):
    """Calls a function of this file in a new process."""
    code = f"import json, scale; print(json.dumps(scale.{function.__name__}(*{args!r})))"
    here = Path(__file__).parent
    return json.loads(subprocess.check_output([sys.executable, "-B", "-c", code], cwd=here))


def memory(field="VmHWM"):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def seconds(action, repeats=1):
    laps = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        laps.append(time.perf_counter() - start)
    return statistics.median(laps)


def fashion(name):
    """A FedAvg process on the benchmark's workload, and its clients."""
    import models
    import optax
    from harness import workload

    model = models.image_model(workload.initial_weights(name))
    clients = covey.data.FromTensorSlicesClientData(workload.clients())
    process = covey.learning.build_fed_avg(model, optax.sgd(workload.CLIENT_LEARNING_RATE))
    return process, clients.preprocess(lambda ds: ds.batch(workload.BATCH_SIZE))


@measurement
def imports():
    laps = {"covey": [], "jax": [], "covey.learning": []}
    for _ in range(7):
        for name, own in laps.items():
            command = [sys.executable, "-c", f"import {name}"]
            own.append(seconds(lambda command=command: subprocess.run(command, check=True)))
    return {f"import {name}, s": statistics.median(own) for name, own in laps.items()}


@measurement
def long_run():
    import jax

    process, clients = fashion("mlp")
    compilations, found = [], {}
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: event.endswith("compile_duration") and compilations.append(event)
    )
    rng, state = np.random.default_rng(0), process.initialize()
    sampler = covey.program.ClientIdDataSource(clients.client_ids, seed=0).iterator()
    for number in range(1, 501):
        cohort = clients.datasets(sampler.select(int(rng.integers(80, 121))))
        state, _ = process.next(state, cohort)
        if number == 1:
            compilations.clear()
        if number in (50, 500):
            found[f"memory at round {number}, MB"] = memory("VmRSS")
    return found | {"compilations after round 1, cohorts of 80 to 120": len(compilations)}


@measurement
def cohort_size():
    process, clients = fashion("mlp")
    state, ids = process.initialize(), list(clients.client_ids)
    tenths = [clients.datasets(ids[start::10]) for start in range(10)]
    process.next(state, tenths[0])
    hundred = seconds(lambda: [process.next(state, cohort) for cohort in tenths], 5) / 10
    thousand = seconds(lambda: process.next(state, clients.datasets(ids)), 5)
    return {"100 clients, s": hundred, "1,000 clients, s": thousand, "ratio": thousand / hundred}


def small_clients(count):
    """`count` clients with five rows each."""
    import pyarrow as pa

    rng = np.random.default_rng(0)
    columns = {key: rng.random(5 * count, np.float32) for key in "xy"}
    owners = pa.array(np.repeat(np.arange(count), 5)).cast(pa.string())
    return covey.data.read_table(pa.table(columns | {"client": owners}), client="client")


@measurement
def population():
    import optax

    model = covey.learning.FunctionalModel(
        initial_weights=np.float32(0),
        predict_on_batch=lambda weight, x, training: weight * x,
        loss=lambda output, label: (output - label) ** 2,
        input_spec="<x=float32[?],y=float32[?]>",
    )
    process = covey.learning.build_fed_avg(model, optax.sgd(0.1))
    state, rounds = process.initialize(), {}
    for count in (1000, 1_000_000):
        clients = small_clients(count).preprocess(lambda ds: ds.batch(5))
        sampler = covey.program.ClientIdDataSource(clients.client_ids, seed=0).iterator()
        rounds[count] = lambda c=clients, s=sampler: process.next(state, c.datasets(s.select(100)))
    laps = [[seconds(run, 20) for run in rounds.values()] for _ in range(15)]
    small, large = np.median(laps, axis=0)
    return {"100 of 1,000, s": small, "100 of 1,000,000, s": large, "ratio": large / small}


@measurement
def sum_of_a_million():
    clients = small_clients(1_000_000)

    @covey.federated_computation("{<x=float32,y=float32>*}@CLIENTS")
    def total(data):
        own = covey.federated_map(lambda ds: ds.reduce(0.0, lambda s, row: s + row["x"]), data)
        return covey.federated_sum(own)

    return {"s": seconds(lambda: total(clients.datasets())), "peak, MB": memory()}


def average_updates(count):
    @covey.federated_computation("float32[2500000]@SERVER", "{float32}@CLIENTS")
    def average(weights, shift):
        updates = covey.federated_map(
            lambda w, s: w + s, (covey.federated_broadcast(weights), shift)
        )
        return covey.federated_mean(updates)

    average(np.ones(2_500_000, np.float32), np.arange(count))
    return memory()


@measurement
def large_updates():
    return {f"peak with {n:,} clients, MB": apart(average_updates, n) for n in (10, 1000)}


@measurement
def on_demand():
    """4 GB in 1,000 clients. Fetching one waits as long as computing on it takes."""
    import jax.numpy as jnp

    rows, weights = np.ones((1000, 1000), np.float32), np.ones((1000, 256), np.float32)

    def clients(wait):
        def fetch(_):
            time.sleep(wait)
            return covey.Dataset.from_tensor_slices(rows).batch(100)

        return covey.data.ClientData.from_function([str(i) for i in range(1000)], fetch).datasets()

    def work(data):
        return data.reduce_padded(0.0, lambda s, x, _: s + jnp.tanh(x @ weights).mean())

    @covey.federated_computation("{float32[?,1000]*}@CLIENTS")
    def total(data):
        return covey.federated_sum(covey.federated_map(work, data))

    with covey.runtime.local(workers=2):
        total(clients(0)[:10])
        computing = seconds(lambda: total(clients(0)))
        both = seconds(lambda: total(clients(computing * 2 / 1000)))
    return {"computing alone, s": computing, "with as long a wait, s": both, "peak, MB": memory()}


def long_program(length):
    add_one = covey.jax_computation("float32")(lambda x: x + 1)

    def chain(x):
        for _ in range(length):
            x = covey.federated_map(add_one, x)
        return covey.federated_sum(x)

    return seconds(lambda: covey.federated_computation(chain, "{float32}@CLIENTS")([1.0, 2.0]))


@measurement
def program_size():
    sizes = (1000, 10_000)
    return {f"trace, compile and run {n:,} operators, s": apart(long_program, n) for n in sizes}


if __name__ == "__main__":
    for name in sys.argv[1:] or MEASUREMENTS:
        for label, value in apart(MEASUREMENTS[name]).items():
            print(f"{name}: {label}: {value:.4g}", flush=True)
