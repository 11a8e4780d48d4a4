"""What can be known of the GPU's code without one. `benchmarks/gpu.py` checks the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from learning.catalogue import CLASSES, IMAGES, TABLE, client, one_round, same

import covey
from covey import learning
from covey.backends.jax import packing
from covey.backends.jax.xla import equations, tuned_jit
from covey.runtime.local import lanes


@pytest.fixture
def stages(monkeypatch):
    """The CPU stands in for a GPU. Gives the arguments of the loops that are then called."""
    cpu, calls, launch = jax.local_devices(backend="cpu"), [], lanes.LanedStage._launch
    monkeypatch.setattr(jax, "local_devices", lambda backend: cpu)
    monkeypatch.setattr(lanes.LanedStage, "_launch", lambda *a: calls.append(a) or launch(*a))
    yield calls
    packing.device_of.cache_clear()


@pytest.fixture
def no_default_device():
    """Whatever would run on JAX's default device, which is a GPU if there is one, then fails."""
    jax.config.update("jax_default_device", "tpu")
    yield
    jax.config.update("jax_default_device", None)


def test_products_are_exact_unless_the_user_names_a_precision():
    @jax.custom_vjp
    def square(x):
        return x @ x

    square.defvjp(lambda x: (x @ x, x), lambda x, g: (g @ x.T + x.T @ g,))

    def fn(x):
        x = jax.lax.fori_loop(0, 2, lambda _, x: jax.grad(lambda x: square(square(x)).sum())(x), x)
        return jnp.convolve(jnp.matmul(square(x), x, precision="high")[0], x[0])

    steps = equations(jax.make_jaxpr(tuned_jit(fn, platform="gpu"))(np.eye(3, dtype="f4")).jaxpr)
    found = [str(step.params["precision"]) for step in steps if "precision" in step.params]
    assert len(found) > 5 and [each for each in found if "HIGHEST" not in each] == [found[-2]]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", [covey.runtime.local, covey.runtime.reference])
def test_training_leaves_the_default_device_alone(no_default_device, runtime, tmp_path):
    with pytest.raises(RuntimeError, match="tpu"):
        jnp.zeros(3)
    table = {"site": ["a", "b"] * 50, "x": np.arange(100.0), "y": np.arange(100) // 50}
    options = {"client": "site", "label": "y", "rounds": 3, "out": tmp_path}
    with runtime():
        assert covey.tabular.train(table, **options).predict({"x": [0.0, 99]}).tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "native"])
def test_pytorch_leaves_the_default_device_alone(no_default_device, need, engine):
    nn, columns = need("torch").nn, {"x": TABLE, "y": CLASSES}
    options = {"loss": nn.CrossEntropyLoss(), "input_spec": client(columns).element_type}
    model = learning.from_torch(nn.Linear(5, 3), engine=engine, **options)
    assert one_round(model, optax.adam(0.1), columns)[1] > 0
    assert learning.build_fed_avg(model, optax.adam(0.1)).settings["algorithm"] == "fed_avg"


@pytest.mark.slow
def test_on_a_gpu_auto_compiles_convolutions(stages, need):
    nn, columns = need("torch").nn, {"x": IMAGES, "y": CLASSES}
    module = nn.Sequential(nn.Conv2d(6, 3, 2, 2), nn.Flatten(), nn.Linear(9, 3))
    options = {"loss": nn.CrossEntropyLoss(), "input_spec": client(columns).element_type}
    process = learning.build_fed_avg(learning.from_torch(module, **options), optax.sgd(0.1))
    cohort = [client(columns), client(columns).take(2)]
    expected = process.next(process.initialize(), cohort).state.weights
    with covey.runtime.local(device="gpu", lanes=2):
        found = process.next(process.initialize(), cohort).state.weights
    assert len(stages) == 1
    jax.tree.map(same, found, expected)


def test_rows_beyond_the_budget_go_to_the_card_a_part_at_a_time(stages):
    rows = {str(n): np.full(1000, n, np.int32) for n in range(50)}
    clients = covey.data.FromTensorSlicesClientData(rows)

    @covey.federated_computation("{int32[?]*}@CLIENTS")
    def total(data):
        own = covey.federated_map(lambda ds: ds.reduce(0, lambda n, x: n + x.sum()), data)
        return covey.federated_sum(own)

    with covey.runtime.local(device="gpu", lanes=4, memory_budget=200_000):
        assert total(clients.preprocess(lambda ds: ds.batch(2)).datasets()) == 1000 * 49 * 25
    assert max(data[0].columns[0].nbytes for *_, data, _ in stages) <= 200_000 / 4
