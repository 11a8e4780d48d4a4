"""Flax, Keras and PyTorch models, each through the same checks."""

import copy
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest

import covey
from covey import aggregators, learning
from covey.learning import build_fed_avg, build_federated_evaluation

pytestmark = pytest.mark.slow  # importing the three frameworks takes most of the time

SPEC = "<x=float32[?,2],y=float32[?]>"
KERNEL = np.array([[0.5], [-0.25]], np.float32)


def squared(output, label):
    return (output[:, 0] - label) ** 2


class Kit:
    """Builds a stack of the layers "linear", "frozen", "dropout" and "norm"."""

    def adapt(self, *names, **options):
        module = self.stack(names)
        return module, self.adapter(module, **{"loss": squared, "input_spec": SPEC} | options)

    def sgd(self, rate):
        return optax.sgd(rate)

    def adamw(self):
        return optax.adamw(0.1, weight_decay=0.5)


class Flax(Kit):
    def __init__(self, need):
        self.nnx = need("flax.nnx")

    def adapter(self, module, **options):
        return learning.from_flax(module, trainable=lambda _, w: w.shape != (2, 2), **options)

    def stack(self, names):
        nnx, rngs = self.nnx, self.nnx.Rngs(0)
        layers = {
            "linear": nnx.Linear(2, 1, kernel_init=lambda *_: jax.numpy.array(KERNEL), rngs=rngs),
            "frozen": nnx.Linear(2, 2, use_bias=False, rngs=rngs),
            "dropout": nnx.Dropout(0.5, rngs=rngs),
            "norm": nnx.BatchNorm(2, momentum=0.9, rngs=rngs),
        }
        return nnx.Sequential(*map(layers.get, names))


class Keras(Kit):
    adapter = staticmethod(learning.from_keras)

    def __init__(self, need):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KERAS_BACKEND", "jax")
            self.keras = need("keras")

    def stack(self, names):
        layers = self.keras.layers
        known = {
            "linear": layers.Dense(1, kernel_initializer=lambda *_, **__: KERNEL),
            "frozen": layers.Dense(2, use_bias=False, trainable=False),
            "dropout": layers.Dropout(0.5),
            "norm": layers.BatchNormalization(momentum=0.9),
        }
        return self.keras.Sequential([self.keras.Input((2,)), *map(known.get, names)])


class Torch(Kit):
    adapter = staticmethod(functools.partial(learning.from_torch, engine="native"))

    def __init__(self, need):
        self.torch = need("torch")

    def stack(self, names):
        nn = self.torch.nn
        layers = {
            "linear": nn.Linear(2, 1),
            "frozen": nn.Linear(2, 2, bias=False).requires_grad_(False),
            "dropout": nn.Dropout(0.5),
            "norm": nn.BatchNorm1d(2, momentum=0.1),
        }
        start = {"weight": self.torch.tensor(KERNEL.T), "bias": self.torch.zeros(1)}
        layers["linear"].load_state_dict(start)
        return nn.Sequential(*map(layers.get, names))

    def sgd(self, rate):
        return functools.partial(self.torch.optim.SGD, lr=rate)

    def adamw(self):
        return functools.partial(self.torch.optim.AdamW, lr=0.1, weight_decay=0.5)


@pytest.fixture(params=[Flax, Keras, Torch])
def kit(request, need):
    return request.param(need)


def client(x, y, size=4):
    columns = {"x": np.asarray(x, np.float32), "y": np.asarray(y, np.float32)}
    return covey.Dataset.from_tensor_slices(columns).batch(size)


def cohort(sizes=(2, 6, 0, 10, 4, 8)):
    rng = np.random.default_rng(0)
    return [client(x, x @ [1, 2] + 1) for x in (rng.normal(size=(n, 2)) for n in sizes)]


def trained(process, clients, rounds=1):
    state = process.initialize()
    for _ in range(rounds):
        state, _ = process.next(state, clients)
    return process.get_model_weights(state)


def flat(weights):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(weights)])


def named(weights, *words):
    (found,) = (value for name, value in weights.items() if any(w in name for w in words))
    return found


def numpy_fed_avg(clients, rounds):
    weights = np.append(KERNEL, 0.0)
    for _ in range(rounds):
        ends = []
        for data in clients:
            own = weights
            for batch in data:
                x = np.c_[batch["x"], np.ones(len(batch["y"]))]
                own = own - 0.1 * 2 * x.T @ (x @ own - batch["y"]) / len(x)
            ends.append(own)
        weights = np.average(ends, 0, [data.num_examples for data in clients])
    return weights


def test_a_functional_model_matches_numpy():
    model = learning.FunctionalModel(
        initial_weights=(KERNEL, np.zeros(1, np.float32)),
        predict_on_batch=lambda w, x, training: x @ w[0] + w[1],
        loss=squared,
        input_spec=SPEC,
    )
    weights = trained(build_fed_avg(model, optax.sgd(0.1)), cohort(), 3)
    np.testing.assert_allclose(flat(weights), numpy_fed_avg(cohort(), 3), atol=4e-6)


def test_it_matches_numpy_and_changes_the_module_only_when_asked(kit):
    module, model = kit.adapt("linear")
    weights = trained(build_fed_avg(model, kit.sgd(0.1)), cohort(), 3)
    found = [named(weights.trainable, "kernel", "weight"), named(weights.trainable, "bias")]
    np.testing.assert_allclose(flat(found), numpy_fed_avg(cohort(), 3), atol=4e-6)

    def now():
        return flat(kit.adapter(module, loss=squared, input_spec=SPEC).initial_weights)

    assert (now() == flat(model.initial_weights)).all()
    model.assign_weights(module, weights)
    assert (now() == flat(weights)).all()
    with pytest.raises(ValueError, match="not built like"):
        model.assign_weights(kit.stack(["norm", "linear"]), weights)


@pytest.mark.parametrize("shuffle", [False, True], ids=["dropout", "shuffling"])
def test_randomness_follows_seed_round_and_client_and_not_the_workers(kit, shuffle):
    _, model = kit.adapt(*["dropout"] * (not shuffle), "linear")
    twins = cohort([30]) * 8

    @functools.cache
    def process(seed):
        options = {"shuffle": shuffle, "seed": seed, "client_results": True}
        return build_fed_avg(model, kit.sgd(0.05), optax.sgd(0.0), **options)

    def updates(seed, workers):
        state, found = process(seed).initialize(), []
        with covey.runtime.local(workers=workers):
            for _ in range(2):
                state, metrics = process(seed).next(state, twins)
                found += [flat(each["update"]).tobytes() for each in metrics["clients"]]
        return found

    first = updates(0, workers=1)
    assert updates(0, workers=4) == first
    assert len({*first, *updates(1, workers=2)}) == 32


def test_evaluation_has_no_dropout(kit):
    positive = learning.Metric(lambda output, label: output > 0, lambda total: total[0])
    _, model = kit.adapt("dropout", "linear", metrics={"positive": positive})
    result = build_federated_evaluation(model)(model.initial_weights, cohort())["eval"]
    x, y = (np.concatenate([data.columns()[name] for data in cohort()]) for name in "xy")
    loss, count = squared(x @ KERNEL, y).mean(), (x @ KERNEL > 0).sum()
    assert result == pytest.approx({"loss": loss, "positive": count, "num_examples": 30}, 1e-5)


@pytest.mark.parametrize("server", [optax.sgd(1.0), optax.adam(0.1)], ids=["sgd", "adam"])
def test_batch_statistics_are_averaged(kit, server):
    _, model = kit.adapt("norm", "linear")
    clients = [client([[m - 1] * 2, [m + 1] * 2] * n, [0, 1] * n, 8) for m, n in ((1, 1), (5, 3))]
    rest = trained(build_fed_avg(model, kit.sgd(0.1), server), clients).non_trainable
    np.testing.assert_allclose(named(rest, "mean"), [0.4, 0.4], 1e-6)
    if isinstance(kit, Torch):
        count = named(rest, "num_batches_tracked")
        assert (count, count.dtype) == (1, np.int64)


def test_frozen_weights_stay_and_are_not_uploaded(kit):
    _, model = kit.adapt("frozen", "linear")
    process = build_fed_avg(model, kit.adamw(), optax.adamw(0.1, weight_decay=0.5))
    start, end = model.initial_weights, trained(process, cohort(), 2)
    assert flat(end.non_trainable).size == 4
    assert flat(end.non_trainable).tobytes() == flat(start.non_trainable).tobytes()
    assert (flat(end.trainable) != flat(start.trainable)).all()
    uploads = [line for line in covey.explain(process.next).splitlines() if "  upload" in line]
    assert uploads and not any("[2,2]" in line for line in uploads)


def test_a_tied_weight_is_one_weight(kit):
    _, model = kit.adapt("norm", "norm", "linear")
    weights = trained(build_fed_avg(model, kit.sgd(0.1)), cohort())
    assert flat(weights.trainable).size == 2 + 2 + 3


AGGREGATORS = {
    "mean": aggregators.mean,
    "sum": aggregators.sum,
    "median": aggregators.median,
    "trimmed_mean": lambda: aggregators.trimmed_mean(0.2),
    "krum": lambda: aggregators.krum(1),
    "clipped": lambda: aggregators.clipped(aggregators.mean(), max_norm=1.0),
    "zeroed": lambda: aggregators.zeroed(aggregators.mean(), max_norm=100.0),
    "quantized_mean": aggregators.quantized_mean,
    "top_k_mean": lambda: aggregators.top_k_mean(0.5),
    "secure_mean": lambda: aggregators.secure_mean(20.0),
    "secure_sum": lambda: aggregators.secure_sum(20.0),
} | {
    name: functools.partial(
        getattr(aggregators, name), noise_multiplier=0.01, clip_norm=1, clients_per_round=5, seed=0
    )
    for name in ("private_mean", "private_tree_mean")
}


@pytest.mark.parametrize(
    ("name", "kit"),
    list(zip(AGGREGATORS, itertools.cycle([Torch, Flax, Torch, Keras]))),
    indirect=["kit"],
)
def test_every_aggregator_lowers_the_loss(kit, name):
    _, model = kit.adapt("linear")
    process = build_fed_avg(model, kit.sgd(0.02), aggregator=AGGREGATORS[name]())
    weights = trained(process, cohort()).trainable
    x, y = (np.concatenate([data.columns()[column] for data in cohort()]) for column in "xy")
    output = x @ named(weights, "kernel", "weight").reshape(2, 1) + named(weights, "bias")
    assert squared(output, y).mean() < 0.97 * squared(x @ KERNEL, y).mean()


def test_it_can_be_sent_to_another_process(kit, need):
    kit.adapter = getattr(kit.adapter, "func", kit.adapter)  # PyTorch's compiled engine
    pickler = need("cloudpickle")
    _, model = kit.adapt("dropout", "norm")
    moved = pickler.loads(pickler.dumps(model))
    results = [trained(build_fed_avg(each, kit.sgd(0.1)), cohort([4])) for each in (model, moved)]
    assert (flat(results[0]) == flat(results[1])).all()


def test_settings_tell_optimisers_apart(kit):
    _, model = kit.adapt("linear")
    first, same, other = (build_fed_avg(model, kit.sgd(r)).settings for r in (0.1, 0.1, 0.2))
    assert first == same != other


def test_something_else_is_refused(kit):
    with pytest.raises(TypeError, match="takes a"):
        kit.adapter(len, loss=squared, input_spec=SPEC)


def test_keras_losses_regularisers_and_refusals(need, monkeypatch):
    kit = Keras(need)
    keras, module = kit.keras, kit.stack(["linear"])
    module.layers[0].kernel.regularizer = keras.regularizers.L2(2.0)
    options = {"loss": keras.losses.MeanSquaredError(), "input_spec": SPEC}
    model = learning.from_keras(module, metrics={"y": lambda y_true, y_pred: y_true}, **options)
    result = build_federated_evaluation(model)(model.initial_weights, [client([[2, 0]], [4])])
    assert result["eval"] == {"loss": 9 + 2 * (0.25 + 0.0625), "y": 4, "num_examples": 1}
    with pytest.raises(TypeError, match="keeps its state in Keras"):
        learning.from_keras(module, metrics={"auc": keras.metrics.AUC()}, **options)
    monkeypatch.setattr(keras.backend, "backend", lambda: "tensorflow")
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        learning.from_keras(module, **options)


def test_what_cannot_serve_pytorch_says_so_when_built(need):
    kit = Torch(need)
    _, model = kit.adapt("linear")
    for optimizer in (0.1, lambda parameters: 0.1):
        with pytest.raises(TypeError, match="PyTorch optimiser"):
            build_fed_avg(model, optimizer)
    with pytest.raises(TypeError, match="is Optax's, for PyTorch models too"):
        learning.build_mime_lite(model, kit.sgd(0.1))


def test_a_pytorch_schedule_gets_the_round(need):
    kit = Torch(need)
    _, model = kit.adapt("linear", loss=lambda output, label: -output)
    process = build_fed_avg(model, lambda p, r: kit.torch.optim.SGD(p, lr=0.1 * 0.5**r))
    assert named(trained(process, cohort([4]), 3).trainable, "bias") == pytest.approx(0.175)


@pytest.mark.parametrize("draw", ["dropout", "randn_like", "checkpoint"])
def test_pytorch_globals_are_left_alone(need, draw):
    kit, torch = Torch(need), need("torch")
    checkpoint = need("torch.utils.checkpoint").checkpoint
    inner, threads = kit.stack(["dropout", "linear"]), set()

    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = copy.deepcopy(inner)

        def forward(self, x):
            if threading.current_thread() is not threading.main_thread():
                threads.add(torch.get_num_threads())
            if draw == "checkpoint":
                return checkpoint(self.inner, x, use_reentrant=False)
            return self.inner(x + torch.randn_like(x) if draw == "randn_like" else x)

    def global_state():
        with ThreadPoolExecutor(1) as fresh:
            default = fresh.submit(torch.get_num_threads).result()
        return torch.get_rng_state().tolist(), torch.get_num_threads(), default

    def run(module, workers):
        model = kit.adapter(module, loss=squared, input_spec=SPEC)
        with covey.runtime.local(workers=workers):
            return flat(trained(build_fed_avg(model, kit.sgd(0.05)), cohort([30] * 8))).tolist()

    before = global_state()
    assert run(Noisy(), 1) == run(Noisy(), 4)
    if draw == "checkpoint":  # the backward pass must see the masks of the forward pass
        assert run(Noisy(), 4) == run(inner, 1)
    assert global_state() == before
    assert threads == {1}


def test_pytorch_clients_share_the_frozen_weights(need):
    kit, places = Torch(need), set()
    module = kit.stack(["frozen", "linear"])
    module[0].register_forward_hook(lambda layer, *_: places.add(layer.weight.data_ptr()))
    process = build_fed_avg(kit.adapter(module, loss=squared, input_spec=SPEC), kit.sgd(0.1))
    places.clear()
    with covey.runtime.local(workers=4):
        trained(process, cohort([30] * 8))
    assert len(places) == 1
