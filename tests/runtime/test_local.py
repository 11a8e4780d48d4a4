"""What the local runtime promises beyond right answers."""

import gc
import os
import signal
import threading
import weakref

import jax
import numpy as np
import pytest
from compiling import compilations

import covey
from covey import Dataset


def summing(function, member):
    return covey.federated_computation(f"{{{member}}}@CLIENTS")(
        lambda x: covey.federated_sum(covey.federated_map(function, x))
    )


def python(function, returns="int32"):
    return covey.python_computation(returns=returns)(function)


def total_of(ds):
    return ds.reduce(0, lambda state, batch: state + batch.sum())


@pytest.mark.parametrize("lanes", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("source", ["lists", "in memory", "on demand"])
def test_other_cohorts_and_sizes_compile_nothing(source, lanes):
    rows = {str(n): np.ones(n, np.int32) for n in range(1, 200)}
    clients = covey.data.FromTensorSlicesClientData(rows)
    if source == "on demand":
        clients = covey.data.ClientData.from_function(
            rows, lambda key: Dataset.from_tensor_slices(rows[key])
        )

    def check(sizes):
        cohort = clients.preprocess(lambda ds: ds.batch(3)).datasets(map(str, sizes))
        assert program(list(cohort) if source == "lists" else cohort) == sum(sizes)

    program, rng = summing(total_of, "int32[?]*"), np.random.default_rng(0)
    with covey.runtime.local(2, lanes=lanes):
        with compilations() as first:
            check(range(1, 41))
        with compilations() as later:
            for count in (1, 7, 80, 120, 199):
                check(1 + rng.permutation(199)[:count])
    assert first and not later


@pytest.mark.parametrize("workers", [1, 3])
def test_no_more_results_are_alive_than_there_are_workers(workers):
    made, counts = [], []

    def work(x):
        counts.append(sum(reference() is not None for reference in made))
        result = np.full(1000, x, np.float32)
        result.flags.writeable = False  # so it is not copied
        made.append(weakref.ref(result))
        return result

    with covey.runtime.local(workers):
        assert summing(python(work, "float32[1000]"), "int32")([1] * 200)[0] == 200
    assert max(counts) < workers


def test_clients_made_on_demand_are_fetched_ahead_and_let_go():
    made, counts, fetched = [], [], {n: threading.Event() for n in range(101)}
    fetched[100].set()

    def make(client):
        dataset = Dataset.from_tensor_slices([int(client)])
        counts.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(dataset._table.columns[0]))
        fetched[int(client)].set()
        return dataset

    def work(ds):
        return fetched[int(next(iter(ds))) + 1].wait(20)  # the next client comes during this one

    clients = covey.data.ClientData.from_function(map(str, range(100)), make)
    with covey.runtime.local(1):
        assert summing(python(work), "int32*")(clients.datasets()) == 100
    gc.collect()
    assert max(counts) <= 4 and sum(reference() is not None for reference in made) <= 1


def test_a_clients_exception_names_the_client():
    clients = covey.data.FromTensorSlicesClientData({"ann": [1], "bob": [0], "cy": [2]})
    program = summing(python(lambda ds: 2 // int(next(iter(ds)))), "int32*")
    for cohort, name in [
        (clients.datasets(), "'bob'"),
        (list(clients.datasets()), "'bob'"),
        ([[1], [2], [0]], "2"),
        (clients.preprocess(lambda ds: ds.map(lambda x: 2 // int(x))).datasets(), "'bob'"),
    ]:
        with pytest.raises(ZeroDivisionError, match=f"client {name}"):
            program(cohort)


def test_ctrl_c_stops_a_round_and_leaves_the_state_usable():
    calls, stopped = [], threading.Event()

    def work(x, state):
        calls.append(x)
        if x < 0:
            os.kill(os.getpid(), signal.SIGINT)
            assert stopped.wait(20)  # the round stops although this client has not finished
        return state + x

    @covey.federated_computation("int32[2]@SERVER", "{int32}@CLIENTS")
    def round_(state, x):
        own = covey.federated_map(python(work, "int32[2]"), (x, covey.federated_broadcast(state)))
        return covey.federated_sum(own)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with covey.runtime.local(1):
            state = round_([0, 1], [5])
            with pytest.raises(KeyboardInterrupt):
                round_(state, [-1] + [0] * 1000)
            stopped.set()
            assert round_(state, [1, 2]).tolist() == [13, 15]
    finally:
        signal.signal(signal.SIGINT, previous)
    assert calls == [5, -1, 1, 2]


def test_a_client_may_call_a_computation_of_its_own():
    inner = summing(lambda x: x * 2, "int32")
    assert summing(python(lambda x: inner([x, 1])), "int32")(range(10)) == 110


def test_a_runtime_holds_for_its_block_and_its_thread():
    count = covey.federated_computation(
        lambda: covey.federated_sum(covey.federated_value(1, covey.CLIENTS))
    )
    with covey.runtime.local(num_clients=2):
        with covey.runtime.reference(num_clients=5):
            assert count() == 5
        assert count() == 2
    with pytest.raises(ValueError, match="num_clients"):
        count()


def test_an_absent_gpu_is_an_error(monkeypatch):
    def no_devices(*args, **kwargs):
        raise RuntimeError("Unknown backend")

    from covey.backends.jax.packing import device_of

    device_of.cache_clear()
    monkeypatch.setattr(jax, "local_devices", no_devices)
    with pytest.raises(ValueError, match="no GPU"):
        covey.runtime.local(device="gpu")


@pytest.mark.parametrize("options", [{"workers": 0}, {"device": "tpu"}, {"num_clients": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError):
        covey.runtime.local(**options)


@pytest.mark.parametrize("size", [3, 300_000, 3_000_000])  # many, few and one in a call
@pytest.mark.parametrize("compiled", [True, False])
def test_each_clients_result_is_its_own_to_change_and_holds_no_others(size, compiled):
    def same(x):
        return x

    work = same if compiled else python(same, f"float32[{size}]")
    program = covey.federated_computation(f"{{float32[{size}]}}@CLIENTS")(
        lambda x: [covey.federated_map(work, x)] * 2
    )
    given = [np.full(size, n, np.float32) for n in range(3 if size > 300_000 else 40)]
    first, second = program(given)
    for result in first:
        result += 1
        assert (result if result.base is None else result.base).nbytes <= 4 * size + 64
    for n, arrays in enumerate(zip(given, first, second, strict=True)):
        assert [(x.min(), x.max()) for x in arrays] == [(n, n), (n + 1, n + 1), (n, n)]


def test_shards_that_share_a_call_have_the_bits_that_they_have_alone():
    """The padding shows in the result, and merges in compiled code would flush the tiny sum."""

    def work(ds):
        padded = ds.reduce_padded(0.0, lambda total, x, _: total + x.size)
        return padded, ds.take(1).reduce_padded(0.0, lambda _, x, __: x[0])

    def client(n):
        rows = np.full(600 if n == 20 else 2, {0: 3e-38, 3: -2.5e-38}.get(n, 0), np.float32)
        return Dataset.from_tensor_slices(rows).batch(1000)

    program, found = summing(work, "float32[?]*"), []
    for workers in (1, 2, 16):
        with covey.runtime.local(workers):
            found.append(program(list(map(client, range(48)))))
    assert found == [(45 * 256 + 3 * 1000, np.float32(3e-38) - np.float32(2.5e-38))] * 3


@pytest.mark.parametrize("count", [5, 100, 3000])
def test_clients_in_one_table_are_seen_as_they_are_one_by_one(count):
    """Their table needs a cast, one has no rows, and one has the empty id."""
    rows = {"é" * (n % 2) + str(n or ""): np.arange(n % 7, dtype=np.int8) for n in range(count)}
    clients = covey.data.FromTensorSlicesClientData(rows)

    def work(ds, weight):
        return ds.client_seed, ds.size, weight * ds.reduce(0, lambda total, x: total + x)

    program = covey.federated_computation("{int32*}@CLIENTS", "{int32}@CLIENTS")(
        lambda data, weight: covey.federated_map(work, (data, weight))
    )
    for ids in (None, list(rows)[::-2]):
        for cohort in (clients.datasets(ids), clients.preprocess(lambda ds: ds).datasets(ids)):
            each = enumerate(cohort)
            expected = [(ds.client_seed, len(ds), n * sum(map(int, ds))) for n, ds in each]
            assert program(cohort, np.arange(len(cohort))) == expected
