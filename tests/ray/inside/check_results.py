"""On two one-core nodes, programs give what they give locally, and little is sent for it."""

import concurrent.futures as futures
import gc
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from runtime import conformance

import covey
from covey import aggregators, analytics, learning

SPEC = "<x=float32[?,4],y=int32[?]>"


@pytest.fixture(scope="module")
def runtime(cluster, pids):
    runtime = covey.runtime.ray(cluster.address, timeout=300)
    with runtime:
        pids(2)
        yield runtime


@pytest.fixture
def same(runtime, bits):
    """Checks that a function gives the same bits on the cluster as locally, and returns them."""

    def same(function):
        found = function()
        with covey.runtime.local():
            assert bits(found) == bits(function())
        return found

    return same


def two_rounds(process, clients):
    state, history = process.initialize(), []
    for ids in clients.client_ids[:23], clients.client_ids[10:]:
        state, metrics = process.next(state, clients.datasets(ids))
        history.append(metrics)
    return state, history


def mapping(function, member="int32", returns="int32"):
    own = covey.python_computation(member, returns=returns, pure=False)(function)
    return covey.federated_computation(f"{{{member}}}@CLIENTS")(
        lambda x: covey.federated_map(own, x)
    )


@pytest.mark.parametrize("case", conformance.CASES, ids=lambda case: case.__name__)
def test_conformance(case, runtime, monkeypatch):
    def with_clients(num_clients=None):  # a new runtime would start new workers
        monkeypatch.setattr(runtime, "num_clients", num_clients)
        return runtime

    case(with_clients)


def test_each_worker_has_one_core_and_a_node_of_its_own(runtime):
    def place(_):
        import ray

        return f"{len(os.sched_getaffinity(0))} {ray.get_runtime_context().get_node_id()}"

    places = set(mapping(place, returns="str")([0] * 16))
    assert [place.split()[0] for place in places] == ["1", "1"]


PRIVATE = {"noise_multiplier": 1.0, "clip_norm": 1.0, "clients_per_round": 37, "seed": 1}
AGGREGATORS = {
    "mean": aggregators.mean(),
    "sum": aggregators.sum(),
    "median": aggregators.median(),
    "trimmed_mean": aggregators.trimmed_mean(0.2),
    "geometric_median": aggregators.geometric_median(),
    "krum": aggregators.krum(3, keep=2),
    "gathering": aggregators.gathering("greatest", lambda rows: rows.max(axis=0)),
    "clipped": aggregators.clipped(aggregators.mean(), aggregators.Quantile(0.5)),
    "zeroed": aggregators.zeroed(aggregators.mean(), 4.0),
    "private_mean": aggregators.private_mean(**PRIVATE),
    "private_tree_mean": aggregators.private_tree_mean(**PRIVATE),
    "private_buffered_mean": aggregators.private_buffered_mean(
        **PRIVATE, rounds=4, participation=covey.privacy.HandPicked(4)
    ),
    "quantized_mean": aggregators.quantized_mean(4),
    "top_k_mean": aggregators.top_k_mean(0.3),
    "sample": aggregators.sample(5),
    "secure_sum": aggregators.secure_sum(2.0),
    "secure_mean": aggregators.secure_mean(2.0),
}


@pytest.mark.parametrize("name", [name for name in aggregators.__all__ if name.islower()])
def test_every_aggregator(name, same):
    rng = np.random.default_rng(1)
    values, weights = rng.normal(size=(37, 4, 5)).astype("f4"), rng.uniform(1, 9, 37).astype("f4")
    process = AGGREGATORS[name].create("float32[4,5]")
    start = process.initialize()
    same(lambda: process.next(process.next(start, values, weights).state, values, weights))


def test_a_studys_questions(same):
    rng = np.random.default_rng(2)
    x = rng.normal(size=120)
    table = {"site": np.arange(120) % 4, "x": x, "y": x + rng.normal(size=120) > 0}
    same(lambda: covey.stats.glm(table, "y ~ x", family="binomial", client="site").params)
    same(lambda: len(covey.tabular.inspect(table, client="site")["disagreements"]))
    trees = {"client": "site", "label": "y", "model": "trees", "rounds": 3}
    same(lambda: covey.tabular.train(table, **trees).run.weights)


ALGORITHMS = {
    "fed_avg": lambda model: learning.build_fed_avg(model, optax.adam(0.1), epochs=2, shuffle=True),
    "fed_per": lambda model: learning.build_fed_per(model, optax.sgd(0.1), local="b"),
    "scaffold": lambda model: learning.build_scaffold(model, 0.1, num_clients=40),
    "mime_lite": lambda model: learning.build_mime_lite(model, optax.sgd(0.1, momentum=0.9)),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithms_with_and_without_client_state(name, same, model, population):
    process = ALGORITHMS[name](model)
    _, history = same(lambda: two_rounds(process, population))
    assert history[1]["train"]["loss"] < history[0]["train"]["loss"]


def test_large_products_and_convolutions_do_not_depend_on_the_cores(same):
    shapes = (20, 14, 14, 32), (3, 3, 32, 64), (12 * 12 * 64, 128)

    def loss(x, kernel, dense):
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layout)
        return jnp.square(x.reshape(len(x), -1) @ dense).sum()

    @covey.federated_computation(*(f"{{float32{list(shape)}}}@CLIENTS" for shape in shapes))
    def gradients(x, kernel, dense):
        own = covey.federated_map(lambda x, k, d: jax.grad(loss, 1)(x, k, d), (x, kernel, dense))
        return covey.federated_sum(own)

    rng = np.random.default_rng(2)
    values = [rng.normal(size=(2, *shape)).astype("f4") for shape in shapes]
    same(lambda: gradients(*values))


def test_pytorch(same, population, need):
    torch = need("torch")
    nn = torch.nn
    model = learning.from_torch(
        nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 3)),
        loss=nn.CrossEntropyLoss(reduction="none"),
        input_spec=SPEC,
    )
    process = learning.build_fed_avg(model, lambda own: torch.optim.SGD(own, lr=0.05))
    same(lambda: two_rounds(process, population))


def test_own_functions_and_loaders_and_frozen_weights(same, need):
    torch = need("torch")

    def make_loader(client_id):
        rows = [(torch.full([4], int(client_id) + row / 9), row % 3) for row in range(9)]
        return torch.utils.data.DataLoader(rows, 4, shuffle=True)

    def fit(weights, loader, info):
        return {"first": next(iter(loader))[0][0]}, len(loader.dataset), {"seed": info.seed % 9}

    clients = covey.data.ClientData.from_function(map(str, range(14)), make_loader)
    own = learning.build_fed_avg(learning.from_functions({"first": np.zeros(4, "f4")}, fit=fit))
    same(lambda: two_rounds(own, clients))
    base = torch.nn.Linear(4, 512).requires_grad_(False)
    module = torch.nn.Sequential(base, torch.nn.Linear(512, 3))
    model = learning.from_torch(module, loss=torch.nn.CrossEntropyLoss(), input_spec=SPEC)
    process = learning.build_fed_avg(model, torch.optim.SGD)
    same(lambda: two_rounds(process, clients))


def test_flax(same, population, need):
    nnx = need("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
    loss = optax.softmax_cross_entropy_with_integer_labels
    model = learning.from_flax(nnx.Sequential(*layers), loss=loss, input_spec=SPEC)
    process = learning.build_fed_avg(model, optax.sgd(0.1))
    same(lambda: two_rounds(process, population))


def test_keras(same, population, need, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")  # the workers have started without it
    keras = need("keras")
    layers = [keras.Input([4]), keras.layers.Dropout(0.2), keras.layers.Dense(3)]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = learning.from_keras(keras.Sequential(layers), loss=loss, input_spec=SPEC)
    process = learning.build_fed_avg(model, optax.sgd(0.1))
    same(lambda: two_rounds(process, population))


def test_analytics(same):
    rows = {f"c{n}": {"text": [f"the naïve w{n % 3}"] * 2, "x": [n / 7, 1.0]} for n in range(20)}
    clients = covey.data.FromTensorSlicesClientData(rows)
    assert same(lambda: analytics.top_k_words(clients, 2, column="text")) == [
        ("naïve", 40),
        ("the", 40),
    ]
    same(lambda: analytics.summarize(clients))
    same(lambda: analytics.heavy_hitters(clients, 3, column="text"))


def test_wide_jax_arrays_keep_their_bits(same):
    with jax.enable_x64(True):
        captured, given = jnp.array([2**40 + 5]), jnp.array(2**41 + 1)

    @covey.federated_computation("int64@SERVER", "{int64}@CLIENTS")
    def program(shift, x):
        pair = x, covey.federated_broadcast(shift)
        return covey.federated_map(lambda x, shift: x + shift + captured[0], pair)

    assert same(lambda: program(given, [1, 2])) == [3 * 2**40 + 7, 3 * 2**40 + 8]


def test_threads_share_a_runtime(runtime):
    double = mapping(lambda x: 2 * x)

    def call(start):
        with runtime:
            return double(list(range(start, start + 20)))

    with futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(call, [0, 100, 200]))
    assert found == [list(range(2 * start, 2 * start + 40, 2)) for start in (0, 100, 200)]


# What is sent, and what is kept.


@pytest.fixture
def traffic(runtime, monkeypatch):
    """The bytes of each object put in Ray's store, of each shard and of each reply."""
    import ray

    from covey.runtime.ray.pool import Member

    sizes = {"stored": [], "shards": [], "replies": [], "in flight": []}
    put, get, send = ray.put, ray.get, Member.send

    def counted_put(parcel):
        sizes["stored"].append(parcel.nbytes)
        return put(parcel)

    def counted_get(reference):
        sizes["replies"].append(getattr(reply := get(reference), "nbytes", 0))
        return reply

    def counted_send(member, index, round_, shard, needs):
        send(member, index, round_, shard, needs)
        sizes["shards"].append(shard.nbytes)
        sizes["in flight"].append(len(member.shards))

    monkeypatch.setattr(ray, "put", counted_put)
    monkeypatch.setattr(ray, "get", counted_get)
    monkeypatch.setattr(Member, "send", counted_send)
    return sizes


@pytest.mark.parametrize("form", ["cohort", "preprocessed anew", "list of views"])
def test_the_population_is_sent_once_and_a_broadcast_once_a_round(form, traffic):
    ids = [f"client {n:0100}" for n in range(2000)]
    data = {name: np.full(200, n, "i4") for n, name in enumerate(ids)}
    clients = covey.data.FromTensorSlicesClientData(data)

    @covey.federated_computation("int32[30000]@SERVER", "{int32*}@CLIENTS")
    def program(shift, data):
        pair = covey.sequence_sum(data), covey.federated_broadcast(shift)
        return covey.federated_sum(covey.federated_map(lambda x, shift: x + shift[7], pair))

    for number in range(3):
        source = clients.preprocess(lambda ds: ds) if form == "preprocessed anew" else clients
        cohort = source.datasets(ids[number : number + 64])
        cohort = list(cohort) if form == "list of views" else cohort
        expected = 200 * sum(range(number, number + 64)) + 64 * number
        assert program(np.full(30_000, number, "i4"), cohort) == expected
        if number == 0:
            assert 1_600_000 < sum(traffic["stored"]) < 2_100_000
        else:
            assert 120_000 < sum(traffic["stored"]) < 130_000
        traffic["stored"].clear()
    assert max(traffic["shards"]) < 3000 and max(traffic["replies"]) < 1000
    assert max(traffic["in flight"]) == 2


def test_the_zeros_of_an_aggregation_are_not_sent(traffic):
    @covey.federated_computation("float32[30000]@SERVER", "{float32}@CLIENTS")
    def program(weights, shift):
        pair = covey.federated_broadcast(weights), shift
        return covey.federated_mean(covey.federated_map(lambda w, s: w + s, pair))

    for _ in range(2):
        traffic["stored"].clear()
        assert set(program(np.ones(30_000, "f4"), [1, 2, 6])) == {4}
    assert 120_000 < sum(traffic["stored"]) < 130_000


def test_a_view_comes_back_without_its_table(traffic):
    data = {f"c{n}": np.full(50_000, n, "i4") for n in range(4)}
    first = mapping(lambda ds: ds.take(2), "int32*", "int32*")
    found = first(covey.data.FromTensorSlicesClientData(data).datasets())
    assert [list(ds) for ds in found] == [[n, n] for n in range(4)]
    assert max(traffic["replies"]) < 2000


def test_workers_read_their_own_files(runtime, pids, tmp_path):
    for n in range(20):
        (tmp_path / str(n)).write_text(str(n * n))
    clients = covey.data.ClientData.from_function(
        map(str, range(20)), lambda name: [int((tmp_path / name).read_text()), os.getpid()]
    )
    found = np.array(mapping(list, "int32*", "int32[2]")(clients.datasets()))
    assert found[:, 0].tolist() == [n * n for n in range(20)]
    assert set(found[:, 1].tolist()) <= pids(2)


def test_workers_keep_their_compiled_stages(runtime, tmp_path):
    def double(x):
        with open(tmp_path / str(os.getpid()), "a") as traces:
            traces.write(".")
        return 2 * x

    program = covey.federated_computation("{int32}@CLIENTS")(
        lambda x: covey.federated_sum(covey.federated_map(double, x))
    )
    assert [program([1] * size) for size in (16, 40, 3, 100)] == [32, 80, 6, 200]
    on_workers = [file for file in tmp_path.iterdir() if file.name != str(os.getpid())]
    assert [file.read_text() for file in on_workers] == [".", "."]


def test_workers_let_go_of_what_is_dead_or_long_unused(runtime, monkeypatch):
    from covey.compiler.stages import Stage
    from covey.runtime.ray import pool

    def stages(_):
        gc.collect()
        return sum(type(each) is Stage for each in gc.get_objects())

    held = mapping(stages)
    monkeypatch.setattr(pool, "SPARE_STAGES", 2)
    programs = [mapping(lambda x, n=n: x + n) for n in range(5)]
    for _ in range(2):
        assert [program([1]) for program in programs] == [[1], [2], [3], [4], [5]]
    assert held([0]) == [3]
    del programs
    gc.collect()
    assert held([0]) == [1]


# Errors.


@pytest.mark.parametrize("kind", ["plain", "own arguments", "holds a lock"])
def test_a_clients_error_has_its_class_id_and_traceback(kind, runtime, tmp_path):
    class OutOfRange(ValueError):
        def __init__(self, value, limit):
            super().__init__(f"{value} is above {limit}")
            self.limit = threading.Lock() if kind == "holds a lock" else limit

    def fragile(ds):
        if next(iter(ds)) == 13:
            with open(tmp_path / "tries", "a") as tries:
                tries.write(".")
            raise KeyError(13) if kind == "plain" else OutOfRange(13, 12)
        return 1

    clients = covey.data.FromTensorSlicesClientData({f"c{n}": [n] for n in range(30)})
    program = mapping(fragile, "int32*")
    with pytest.raises(Exception, match="in client 'c13'") as raised:
        program(clients.datasets())
    error = raised.value
    assert type(error) is (KeyError if kind == "plain" else OutOfRange)
    assert "in fragile\n    raise KeyError(13) if" in str(error.__cause__)
    assert kind != "own arguments" or error.limit == 12
    assert program(clients.datasets(clients.client_ids[14:])) == [1] * 16
    assert (tmp_path / "tries").read_text() == "."


def test_code_that_cannot_be_sent_is_explained(runtime):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"(?s)cannot pickle.*inside the function that uses them"):
        mapping(lambda x: x + lock.locked())([1, 2])
    assert mapping(lambda x: x + 1)([1, 2]) == [2, 3]
