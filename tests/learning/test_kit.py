"""The kit, and the four examples on it, against each paper's update written in NumPy."""

import ast
import importlib
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from learning.regression import (
    CLIENTS,
    COHORTS,
    ROWS,
    SPEC,
    START,
    assert_fast,
    batches,
    by_size,
    close,
    gradient,
    linear,
    loss,
    run,
    sgd,
    size,
    slow,
    whole,
)

import covey
from covey import aggregators, learning
from covey.learning import kit

EXAMPLES = Path(__file__).parents[2] / "examples"


class Jax:
    def __init__(self, need):
        self.model, self.sgd = linear(), optax.sgd(0.1)

    def tree(self, vector):
        return {"w": np.float32(vector[:3]), "b": np.float32(vector[3])}

    def weights(self, process, state, client_id=None):
        found = process.get_model_weights(state, client_id=client_id)
        found = getattr(found, "trainable", found)
        return np.concatenate([np.ravel(x) for x in sorted(found.values(), key=np.size)[::-1]])

    def trained(self, process):
        if type(self) in (Jax, CompiledTorch):
            assert_fast(process.round)
        return self.weights(process, run(process)[0])


def half_square(output, label):
    return (output[:, 0] - label) ** 2 / 2


class Torch(Jax):
    engine = "native"

    def __init__(self, need):
        self.torch = torch = need("torch")
        module = torch.nn.Linear(3, 1)
        module.load_state_dict(jax.tree.map(torch.tensor, self.tree(START)))
        self.model = learning.from_torch(
            module, loss=half_square, input_spec=SPEC, engine=self.engine
        )
        self.sgd = lambda parameters: torch.optim.SGD(parameters, lr=0.1)

    def tree(self, vector):
        return {"weight": np.float32(vector[None, :3]), "bias": np.float32(vector[3:])}


class TorchWithOptax(Torch):
    def __init__(self, need):
        super().__init__(need)
        self.sgd = optax.sgd(0.1)


class CompiledTorch(Torch):
    engine = "compiled"


class Flax(Jax):
    def __init__(self, need):
        nnx = need("flax.nnx")
        module = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        module.kernel[...], module.bias[...] = START[:3, None], START[3:]
        self.model = learning.from_flax(module, loss=half_square, input_spec=SPEC)
        self.sgd = optax.sgd(0.1)


class Keras(Jax):
    def __init__(self, need):
        keras = need("keras")
        module = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        module.set_weights([START[:3, None], START[3:]])
        self.model = learning.from_keras(module, loss=half_square, input_spec=SPEC)
        self.sgd = optax.sgd(0.1)


@pytest.fixture(params=[Jax, slow(Torch)])
def frame(request, need):
    return request.param(need)


def example(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) <= 30
    return runpy.run_path(EXAMPLES / f"{name}.py")["build"]


def test_fed_nova(frame):
    x = START
    for ids in COHORTS:
        steps = [len(batches(i, epochs=2)) for i in ids]
        moves = [
            (sgd(x, batches(i, epochs=2), 0.1) - x) / k for i, k in zip(ids, steps, strict=True)
        ]
        x = x + by_size(steps, ids) * by_size(moves, ids)
    close(frame.trained(example("fed_nova")(frame.model, frame.sgd, epochs=2)), x)


def test_fed_dyn(frame):
    x, h, terms, alpha = START, 0, dict.fromkeys(ROWS, 0), 0.5
    for ids in COHORTS:
        ends = []
        for i in ids:
            w = x
            for batch in batches(i):
                w = w - 0.1 * (gradient(w, batch) - terms[i] + alpha * (w - x))
            terms[i] = terms[i] - alpha * (w - x)
            ends.append(w)
        h = h - alpha * sum(w - x for w in ends) / len(ROWS)
        x = np.mean(ends, 0) - h / alpha
    close(frame.trained(example("fed_dyn")(frame.model, frame.sgd, alpha=alpha, num_clients=4)), x)


def test_ditto(frame):
    x, personal = START, dict.fromkeys(ROWS, START)
    for ids in COHORTS:
        for i in ids:
            for batch in batches(i):
                v = personal[i]
                personal[i] = v - 0.1 * (gradient(v, batch) + 0.7 * (v - x))
        x = by_size([sgd(x, batches(i), 0.1) for i in ids], ids)
    process = example("ditto")(frame.model, frame.sgd, strength=0.7)
    state, _ = run(process)
    for name, expected in (personal | {None: x}).items():
        close(frame.weights(process, state, name), expected)


def test_ifca(frame):
    starts = [START, np.array([0, 0, 0, 3.0]), np.full(4, 50.0)]
    models, best = list(starts), {}
    for ids in COHORTS:
        best |= {i: np.argmin([loss(w, whole(i)) for w in models]) for i in ids}
        ends = [
            [sgd(w, batches(i), 0.1) for i in ids if best[i] == j] for j, w in enumerate(models)
        ]
        models = [np.mean(own, 0) if own else w for own, w in zip(ends, models, strict=True)]
    assert set(best.values()) == {0, 1}
    process = example("ifca")(frame.model, frame.sgd, starts=list(map(frame.tree, starts)))
    state, _ = run(process)
    for name in ROWS:
        close(frame.weights(process, state, name), models[best[name]])
    np.testing.assert_equal(state.server.shared[2], frame.tree(starts[2]))


BUILT_IN = {
    "fed_avg": lambda f: learning.build_fed_avg(f.model, f.sgd, learning.fed_adam(0.1), steps=3),
    "fed_sgd": lambda f: learning.build_fed_sgd(f.model, optax.sgd(0.2)),
    "fed_prox": lambda f: learning.build_fed_prox(f.model, f.sgd, mu=1.5, shuffle=True),
    "mime_lite": lambda f: learning.build_mime_lite(f.model, optax.adam(0.1), epochs=2),
    "scaffold": lambda f: learning.build_scaffold(f.model, lambda r: 0.1 / (1 + r), num_clients=4),
    "fed_per": lambda f: learning.build_fed_per(f.model, f.sgd, local="*b*"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_trains_every_framework_alike(name, need):
    expected = Jax(need).trained(BUILT_IN[name](Jax(need)))
    for kind in (Torch, TorchWithOptax, CompiledTorch, Flax, Keras):
        other = kind(need)
        found = other.trained(BUILT_IN[name](other))
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=kind.__name__)


def test_the_built_ins_import_only_public_names():
    files = list(Path(learning.__file__).with_name("algorithms").glob("*.py"))
    assert len(files) > 8
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("covey"):
            public = importlib.import_module(node.module).__all__
            assert {alias.name for alias in node.names} <= set(public)
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")


def test_a_weight_is_a_function_of_the_clients_work(frame):
    def weigh(work):
        return work.steps * work.metrics["loss"] / work.examples / 100

    ids = COHORTS[0]
    ends, weights = [], []
    for i in ids:
        w, total = START, 0
        for batch in batches(i):
            total, w = total + loss(w, batch) * len(batch[1]), w - 0.1 * gradient(w, batch)
        ends.append(w)
        weights.append(len(batches(i)) * total / size(i) ** 2)
    process = learning.build_fed_avg(frame.model, frame.sgd, weighting=weigh)
    close(frame.weights(process, run(process, [ids])[0]), np.average(ends, 0, weights))


def test_a_negative_weight_is_rejected():
    process = learning.build_fed_avg(linear(), optax.sgd(0.1), weighting=lambda w: w.examples - 8.5)
    state, [metrics] = run(process, [["a", "b"]])
    assert metrics["rejected"] == 1
    close(Jax(None).weights(process, state), sgd(START, batches("a"), 0.1))


def test_training_that_goes_on_from_a_result_uploads_the_whole_change():
    own = Jax(None)
    twice = kit.build_algorithm(
        "twice", own.model, lambda c: c.train(c.train()), client_optimizer=own.sgd
    )
    close(own.trained(twice), own.trained(learning.build_fed_avg(own.model, own.sgd, epochs=2)))


def test_gradient_and_loss_on_a_dataset(frame):
    def measure(client, other):
        return client.loss(), client.gradient(data=other)[0], client.train(steps=5).steps

    local = kit.client_computation(frame.model, measure, frame.sgd)
    weights_type, data_type = frame.model.evaluation_types
    place = covey.FederatedType(data_type, covey.CLIENTS)

    @covey.federated_computation(covey.FederatedType(weights_type, covey.SERVER), place, place)
    def program(weights, data, other):
        return covey.federated_map(local, (covey.federated_broadcast(weights), data, other))

    cohorts = CLIENTS.datasets(["a"]), CLIENTS.datasets(["d"])
    [(mean, slope, steps)] = program(frame.model.initial_weights, *cohorts)
    close(mean, loss(START, whole("a")))
    jax.tree.map(close, slope, frame.tree(gradient(START, whole("d"))))
    assert steps == 5


def test_local_layers_go_with_a_correction_and_a_state(frame):
    def step(client):
        result = client.train(pull=1.0)
        return result.send(result.change, keep=client.state + result.steps)

    options = {"client_optimizer": frame.sgd, "local": "b*", "client_state": lambda _: 0}
    process = kit.build_algorithm("both", frame.model, step, **options)
    state, _ = run(process, [["a"], ["a"]])
    w = START
    for _ in range(2):
        x = w
        for batch in batches("a"):
            w = w - 0.1 * (gradient(w, batch) + w - x)
    close(frame.weights(process, state, "a"), w)
    assert (frame.weights(process, state)[3], state.clients["a"][1]) == (START[3], 6)


@pytest.mark.slow
def test_own_pytorch_code_borrows_the_module(need):
    frame = Torch(need)
    torch = frame.torch

    def train(module, batches, loss):
        module.bias.requires_grad_(torch.randn(()).isfinite().item())
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for batch in batches:
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
        module.eval().requires_grad_(False)

    before = torch.get_rng_state()
    own = kit.build_algorithm("own", frame.model, lambda client: client.train_with(train), epochs=2)
    library = learning.build_fed_avg(frame.model, frame.sgd, epochs=2)
    np.testing.assert_equal(run(own), run(library))
    assert torch.equal(torch.get_rng_state(), before)


def test_each_call_has_its_own_random_numbers():
    def step(client):
        orders = [client.train().change["w"] for _ in range(2)]
        return client.train().send(
            {"w": orders[0] - orders[1], "b": jax.random.normal(client.key())}
        )

    options = {"client_optimizer": optax.sgd(0.1), "shuffle": True, "client_results": True}
    _, history = run(kit.build_algorithm("twice", linear(), step, **options), [["a", "d"]] * 2)
    updates = [client["update"] for metrics in history for client in metrics["clients"]]
    assert all(update["w"].any() for update in updates)
    assert len({float(update["b"]) for update in updates}) == 4


PRIVATE = aggregators.private_mean(noise_multiplier=1.0, clip_norm=1.0, clients_per_round=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client_step": lambda c: c.train().change}, "returns the result of client.train"),
        ({"client_step": lambda c: c.train(offset={"w": 1.0, "b": 1.0})}, "shaped like"),
        ({"client_step": lambda c: c.train(toward=c.weights)}, "Give `pull`"),
        ({"client_step": lambda c: c.train_with(print)}, "Only a PyTorch model"),
        ({"client_step": lambda c: c.train().send(c.weights, keep=1.0)}, "must keep the form"),
        (
            {
                "client_step": lambda c: c.train().send(c.weights, keep=0.5),
                "client_state": lambda _: 0,
            },
            r"form int\[\], but is float",
        ),
        ({"client_optimizer": None}, "Give `client_optimizer`"),
        ({"server_step": lambda server, change: change}, "returns server.apply"),
        ({"server_step": lambda s, d: s.replace(weights={"w": 0.0, "b": 0.0})}, "server.weights"),
        ({"server_step": lambda s, d: s.total_weight, "aggregator": PRIVATE}, "exact figure"),
        ({"weighting": lambda work: 1.0, "aggregator": PRIVATE}, "weighs all clients alike"),
        ({"weighting": lambda work: jnp.ones(2)}, "one number"),
    ],
)
def test_mistakes(options, message):
    options = {"client_step": kit.Client.train, "client_optimizer": optax.sgd(0.1)} | options
    with pytest.raises(covey.CoveyError, match=message):
        kit.build_algorithm("wrong", linear(), **options)


@pytest.mark.parametrize(
    ("optimizer", "text"),
    [
        (optax.sgd(0.1), "sgd(learning_rate=0.1)"),
        (optax.sgd(0.1, 0.9), "sgd(learning_rate=0.1, momentum=0.9)"),
        (optax.adam(0.01), "adam(b1=0.9, b2=0.999, eps=1e-08, learning_rate=0.01)"),
        (learning.fed_yogi(0.1), "fed_yogi(b1=0.9, b2=0.99, learning_rate=0.1, tau=0.001)"),
        (
            lambda r: optax.sgd(1 / (1 + r / 10)),
            "sgd(learning_rate=1) in round 0, sgd(learning_rate=0.5) in round 10",
        ),
    ],
)
def test_an_optimisers_settings_are_readable(optimizer, text):
    assert learning.optimizers.readable(optimizer) == text
