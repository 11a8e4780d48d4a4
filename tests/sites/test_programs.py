"""A study's program gives the simulation's results at sites, within the study's rules."""

import gc

import jax
import numpy as np
import pytest
from sites.helpers import audit, in_process

import covey
from covey.sites import Refusal, SiteError

pytestmark = pytest.mark.slow

PROGRAM = """
import jax.numpy as jnp, numpy as np, optax
import covey
from covey import aggregators, learning

SPEC = "<x=float32[?,3],y=int32[?]>"
DATA = f"{{{SPEC}*}}@CLIENTS"

def load(path):
    rng = np.random.default_rng(seed := int(path))
    x = np.float32(rng.normal(seed / 3, size=(20 + 7 * seed, 3)))
    rows = covey.Dataset.from_tensor_slices({"x": x, "y": np.int32(x[:, 0] > x[:, 1])})
    return {"train": rows.skip(6).batch(8), "test": rows.take(6).batch(8)}

model = learning.FunctionalModel(
    initial_weights={"w": np.zeros((3, 2), "f4"), "b": np.zeros(2, "f4")},
    predict_on_batch=lambda w, x, training: x @ w["w"] + w["b"],
    loss=optax.softmax_cross_entropy_with_integer_labels,
    metrics={"auc": learning.metrics.auc()},
    input_spec=SPEC,
)
sgd = optax.sgd(0.3)
evaluate = learning.build_federated_evaluation(model)
each = learning.build_federated_evaluation(model, metrics_aggregator=learning.finalize_per_client)
fed_avg = learning.build_fed_avg(model, sgd, shuffle=True, epochs=2)
fed_sgd = learning.build_fed_sgd(model, sgd)
fed_prox = learning.build_fed_prox(model, sgd, mu=0.5)
mime_lite = learning.build_mime_lite(model, optax.sgd(0.3, 0.5))
scaffold = learning.build_scaffold(model, 0.3, num_clients=3)
fed_per = learning.build_fed_per(model, sgd, local="b")
noise = aggregators.private_mean(noise_multiplier=0.1, clip_norm=1, clients_per_round=3, seed=0)
private = learning.build_fed_avg(model, sgd, aggregator=noise)
secure = learning.build_fed_avg(model, sgd, aggregator=aggregators.secure_mean(4.0))
median = learning.build_fed_avg(model, sgd, aggregator=aggregators.median())
unlisted = learning.build_fed_avg(model, sgd, aggregator=aggregators.median())

size = covey.python_computation(returns="int32")(lambda rows: rows.num_examples)

@covey.federated_computation(DATA, "{float32}@CLIENTS", "str@SERVER")
def spread(data, factor, word):
    given = covey.federated_map(size, data), factor, covey.federated_broadcast(word)
    x = covey.federated_map(covey.python_computation(returns="float64")(lambda n, f, w: n * f + len(w)), given)
    gaps = covey.federated_map(jnp.subtract, (x, covey.federated_broadcast(covey.federated_mean(x))))
    return covey.federated_mean(covey.federated_map(jnp.square, gaps), covey.federated_index())

@covey.federated_computation
def untyped(data):
    return covey.federated_sum(covey.federated_map(size, data))

@covey.federated_computation(DATA, "int32")
def bounded(data, bound):
    return covey.federated_secure_sum(covey.federated_map(size, data), bound)

@covey.federated_computation(DATA, "float32@SERVER")
def large(data, scale):
    def ramp(n, scale):
        return jnp.linspace(-1, 1, 1_200_000) * n * scale
    given = covey.federated_map(size, data), covey.federated_broadcast(scale)
    ramps = covey.federated_map(ramp, given)
    total = covey.federated_broadcast(covey.federated_sum(ramps))
    return covey.federated_mean(covey.federated_map(jnp.add, (ramps, total)))

@covey.federated_computation(DATA, "float32[40]@SERVER")
def selected(data, table):
    keys = covey.federated_map(lambda n: n[None], covey.federated_map(size, data))
    rows = covey.federated_secure_select(keys, 39, table, lambda table, key: table[key])
    return covey.federated_sum(covey.sequence_sum(rows))

rows = covey.federated_computation(DATA)(lambda data: data)
"""  # noqa: E501
PATHS = {"north": "1", "south": "2", "east": "3"}


@pytest.fixture(scope="module")
def sites():
    with in_process(PATHS, PROGRAM, by_site=True, clear=["median"]) as sites:
        yield sites


def simulated(sites, part="train"):
    return covey.data.ClientData.from_function(PATHS, lambda n: sites.program.load(PATHS[n])[part])


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b) and np.asarray(a).dtype == np.asarray(b).dtype
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=1e-6 * np.abs(b).max())


@pytest.mark.parametrize(
    "name",
    [
        "fed_avg",
        "fed_sgd",
        "fed_prox",
        "mime_lite",
        "scaffold",
        "fed_per",
        "private",
        "secure",
        "median",
    ],
)
def test_an_algorithm_trains_and_resumes_as_in_simulation(sites, name, tmp_path):
    process, options = getattr(sites.program, name), {"evaluate": sites.program.evaluate}
    options |= {"delta": 1e-5} if name == "private" else {}
    expected = covey.program.train(
        process, simulated(sites), rounds=3, eval_data=simulated(sites, "test"), **options
    )
    for rounds in (2, 3):
        run = covey.program.train(
            process,
            sites,
            rounds=rounds,
            eval_data=sites.part("test"),
            directory=tmp_path,
            **options,
        )
    assert_same(*(process.get_model_weights(each.state) for each in (run, expected)))
    assert_same(run.history, expected.history)
    kinds = {e["kind"] for e in audit(sites.study, "east", "upload") if e.get("name") == name}
    assert kinds == ({"masked", "clear"} if name == "median" else {"masked"})


@pytest.mark.parametrize(
    "call",
    [
        lambda p, data: p.spread(data, [1.0, -2.5, 1e10], "word"),
        lambda p, data: p.untyped(data),
        lambda p, data: p.bounded(data, 35),
        lambda p, data: p.large(data, 1e-20),
        lambda p, data: p.selected(data, np.arange(40, dtype="f4") ** 2),
        lambda p, data: p.each({"w": np.eye(3, 2, dtype="f4"), "b": np.ones(2, "f4")}, data),
    ],
)
def test_a_computation_gives_what_it_does_in_simulation(sites, call):
    assert_same(*(call(sites.program, data.datasets()) for data in (sites, simulated(sites))))


def test_a_clients_state_stays_at_its_site_and_is_forgotten_when_nothing_needs_it(sites):
    process, folder = sites.program.fed_per, sites.study.path.parent / "north-state" / "clients"
    before, state = set(folder.iterdir()), process.initialize()
    for _ in range(6):
        state, _ = process.next(state, sites.datasets())
        gc.collect()
    assert len(set(folder.iterdir()) - before) <= 3  # the last two, and one in ClientStates
    with pytest.raises(Refusal, match="stay at that site"):
        process.get_model_weights(state, client_id="north")
    (folder / state.clients["north"].token).unlink()
    with pytest.raises(SiteError, match="north: The site no longer has its state"):
        process.next(state, sites.datasets())


def test_an_input_out_of_bounds_tells_neither_its_value_nor_its_site(sites):
    with pytest.raises(SiteError, match="outside its bound") as error:
        sites.program.bounded(sites.datasets(), 30)
    assert "35" not in str(error.value) and "east" not in str(error.value)
    logs = {name: str(audit(sites.study, name)) for name in ("east", "north")}
    assert "outside its bound" in logs["east"] and "outside its bound" not in logs["north"]


def test_an_upload_that_is_not_finite_does_not_name_its_site(sites):
    with pytest.raises(SiteError, match=r"^An upload is not finite\. So there is no total"):
        sites.program.large(sites.datasets(), 3e38)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s, p: covey.program.train(p.unlisted, s, rounds=1), "--clear unlisted"),
        (lambda s, p: p.rows(s.datasets()), "rows never travel"),
        (
            lambda s, p: covey.federated_computation(p.DATA)(lambda d: d)(s.datasets()),
            "not approved",
        ),
        (lambda s, p: covey.analytics.count(s), "--questions"),
        (lambda s, p: p.bounded(s.datasets(["north", "south"]), 99), "quorum is 3"),
        (lambda s, p: p.bounded(s.datasets(["north", "south", "south"]), 99), "quorum is 3"),
        (lambda s, p: covey.program.train(p.fed_avg, s, rounds=1, dropout=0.1), "quorum"),
        (lambda s, p: p.large(s.datasets(), np.nan), "not finite"),
        (lambda s, p: s.pooled(), "rows stay at the sites"),
        (lambda s, p: s.preprocess(lambda rows: rows), "runs no function"),
    ],
)
def test_what_cannot_run_there_is_refused_before_any_site_is_asked(sites, call, cause):
    sites.program.untyped(sites.datasets())
    before = audit(sites.study, "north")
    with pytest.raises(Refusal, match=cause):
        call(sites, sites.program)
    assert audit(sites.study, "north") == before


TORCH = """
import numpy as np, torch, covey

def load(path):
    x = np.float32(np.random.default_rng(int(path)).normal(size=(12 * int(path), 4)))
    return covey.Dataset.from_tensor_slices({"x": x, "y": np.int32(x[:, 0] > 0)}).batch(8)

torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Linear(4, 5, bias=False), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 2))
model = covey.learning.from_torch(
    module, loss=torch.nn.CrossEntropyLoss(), input_spec="<x=float32[?,4],y=int32[?]>", engine=ENGINE
)
process = covey.learning.build_fed_avg(model, lambda p: torch.optim.SGD(p, 0.1, 0.9))
"""  # noqa: E501


@pytest.mark.parametrize("engine", ["native", "compiled"])
def test_a_pytorch_module_trains_with_its_buffers(need, engine):
    need("torch")
    with in_process(PATHS, TORCH.replace("ENGINE", repr(engine))) as sites:
        own = covey.data.ClientData.from_function(PATHS, lambda n: sites.program.load(PATHS[n]))
        runs = [covey.program.train(sites.program.process, data, rounds=2) for data in (sites, own)]
    assert_same(runs[0].weights, runs[1].weights)
