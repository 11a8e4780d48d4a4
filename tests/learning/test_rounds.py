"""What all the algorithms get from the round that they share."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiling import compilations
from learning.regression import (
    CLIENTS,
    COHORTS,
    ROWS,
    SPEC,
    START,
    batches,
    by_size,
    close,
    gradient,
    labelled,
    linear,
    run,
    sgd,
    shifting,
    size,
    slow,
    trained,
    vector,
    whole,
)
from numpy.testing import assert_allclose, assert_equal

import covey
from covey import aggregators, learning
from covey.learning.models.base import Parts
from covey.learning.models.jax_model import Forward

MODEL, STEP = linear(), optax.sgd(0.1)

BUILDERS = {
    "fed_avg": lambda model, **options: learning.build_fed_avg(
        model, STEP, learning.fed_adam(0.1), **options
    ),
    "fed_sgd": lambda model, **options: learning.build_fed_sgd(model, optax.adam(0.1), **options),
    "fed_prox": functools.partial(learning.build_fed_prox, client_optimizer=STEP, mu=0.5),
    "mime_lite": functools.partial(learning.build_mime_lite, base_optimizer=optax.sgd(0.1, 0.5)),
    "scaffold": functools.partial(learning.build_scaffold, client_learning_rate=0.1, num_clients=9),
    "fed_per": functools.partial(learning.build_fed_per, client_optimizer=STEP, local="b"),
}


@pytest.fixture(scope="module")
def adding_labels():
    """A client's update is its mean label. The server has momentum, and so a state."""
    return learning.build_fed_avg(shifting(), optax.sgd(1.0), optax.sgd(1.0, momentum=0.9))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_update_that_is_not_finite_is_rejected(adding_labels, bad):
    state, metrics = adding_labels.next(adding_labels.initialize(), labelled([1], [3], [bad]))
    assert adding_labels.get_model_weights(state) == 2
    assert (metrics["rejected"], metrics["skipped"]) == (1, False)
    assert metrics["train"] == {"loss": 0, "num_examples": 2}


def test_a_client_without_examples_has_no_say(adding_labels):
    state, metrics = adding_labels.next(adding_labels.initialize(), labelled([], [4, 4]))
    assert (adding_labels.get_model_weights(state), metrics["rejected"]) == (4, 0)


@pytest.mark.parametrize("labels", [[], [[]], [[np.nan], [], [np.inf]]])
def test_a_round_without_usable_examples_is_skipped(adding_labels, labels):
    before, _ = adding_labels.next(adding_labels.initialize(), labelled([1]))
    after, metrics = adding_labels.next(before, labelled(*labels))
    assert_equal(after, before._replace(round=2))
    assert metrics["skipped"]
    assert metrics["rejected"] == sum(map(len, labels))
    assert metrics["train"]["num_examples"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_bad_clients_change_nothing(name):
    broken = {"x": ROWS["a"]["x"], "y": np.full(9, np.nan, np.float32)}
    clients = covey.data.FromTensorSlicesClientData(ROWS | {"broken": broken, "empty": broken})
    clients = clients.preprocess(lambda ds: ds.batch(4))
    bad = [clients.dataset("broken"), clients.dataset("empty").take(0)]
    process = BUILDERS[name](MODEL)
    state = process.initialize()
    for ids in COHORTS:
        state, metrics = process.next(state, [*bad, *clients.datasets(ids)])
        assert (metrics["rejected"], metrics["skipped"]) == (1, False)
    for cohort in (bad, []):
        state, metrics = process.next(state, cohort)
        assert metrics["skipped"]
    close(vector(process.get_model_weights(state)), trained(process))
    if process.client_state is not None:
        assert_equal(state.clients["broken"], process.client_state)


@pytest.mark.parametrize("side", ["client", slow("server")])
def test_a_schedule_compiles_once(side):
    optimizers = [lambda r: optax.sgd(0.1 * 0.5**r), optax.sgd(1.0)]
    process = learning.build_fed_avg(shifting(), *optimizers[:: 1 if side == "client" else -1])
    state, counts = process.initialize(), []
    with compilations() as compiled:
        for expected in (0.1, 0.15, 0.175):
            state, _ = process.next(state, labelled([1]))
            assert process.get_model_weights(state) == pytest.approx(expected)
            counts.append(len(compiled))
    assert 0 < counts[0] == counts[2]


@pytest.mark.parametrize("name", ["fed_avg", slow("scaffold")])
def test_client_results_leave_the_training_alone(name):
    plain, plain_history = run(BUILDERS[name](MODEL))
    state, history = run(BUILDERS[name](MODEL, client_results=True))
    assert_equal(jax.tree.leaves(state), jax.tree.leaves(plain))
    clients, *_ = [metrics.pop("clients") for metrics in history]
    assert_equal(history, plain_history)
    assert [c["metrics"]["num_examples"] for c in clients] == list(map(size, COHORTS[0]))
    if name == "fed_avg":
        changes = [sgd(START, batches(i), 0.1) - START for i in COHORTS[0]]
        close([vector(client["update"]) for client in clients], changes)


@pytest.mark.slow
def test_the_map_reduce_form_reproduces_the_round():
    process, rng = BUILDERS["fed_avg"](MODEL), np.random.default_rng(0)
    form = covey.compiler.to_map_reduce_form(process.round)
    state = process.initialize()
    for _ in range(8):
        cohort = CLIENTS.datasets(rng.choice(list(ROWS), 7).tolist())
        sent, totals = form.prepare(state), [form.zero() for _ in range(rng.integers(1, 6))]
        for data in cohort:
            group = rng.integers(len(totals))
            totals[group] = form.accumulate(totals[group], form.work(data, sent))
        while len(totals) > 1:
            at = rng.integers(len(totals) - 1)
            totals[at : at + 2] = [form.merge(*totals[at : at + 2])]
        expected, got = process.next(state, cohort), form.update(state, form.report(totals[0]))
        jax.tree.map(close, got, expected)
        state = got.state


@pytest.mark.slow
def test_shuffling_differs_by_client_round_and_seed_but_not_by_workers():
    twins = covey.data.FromTensorSlicesClientData({str(i): ROWS["d"] for i in range(40)})
    twins = twins.preprocess(lambda ds: ds.batch(1))

    @functools.cache
    def standing_still(seed):
        options = {"shuffle": True, "seed": seed, "client_results": True}
        return learning.build_fed_avg(MODEL, STEP, optax.sgd(0.0), **options)

    def updates(seed, runtime):
        process, found = standing_still(seed), []
        state = process.initialize()
        for _ in range(2):
            with runtime:
                state, metrics = process.next(state, twins.datasets())
            found += [tuple(vector(client["update"])) for client in metrics["clients"]]
        return found

    first = updates(0, covey.runtime.local(workers=1))
    assert updates(0, covey.runtime.local(workers=3)) == first
    close(updates(0, covey.runtime.reference()), first)
    assert len({*first, *updates(1, covey.runtime.local())}) == 160


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("fed_avg", jnp.bfloat16, 0.05),
        ("mime_lite", jnp.bfloat16, 0.05),
        ("scaffold", jnp.bfloat16, 0.05),
        ("scaffold", np.float64, 1e-5),
    ],
)
def test_weights_keep_their_dtype_and_order(name, dtype, tolerance):
    process = BUILDERS[name](linear(dtype))
    weights = process.get_model_weights(run(process)[0])
    assert [(key, w.dtype) for key, w in weights.items()] == [("w", dtype), ("b", dtype)]
    assert_allclose(vector(weights), in_float32(name), atol=tolerance)


@functools.cache
def in_float32(name):
    return trained(BUILDERS[name](MODEL))


@pytest.mark.slow
def test_float64_weights_train_in_float64():
    x = START
    for ids in COHORTS:
        x = by_size([sgd(x, batches(i), 0.1) for i in ids], ids)
    assert_allclose(trained(learning.build_fed_avg(linear(np.float64), STEP)), x, rtol=1e-12)


@pytest.mark.slow
def test_weights_may_be_a_registered_dataclass():
    @dataclasses.dataclass
    class Line:
        w: np.ndarray
        b: np.ndarray

    def model():
        return learning.FunctionalModel(
            initial_weights=Line(**MODEL.initial_weights),
            predict_on_batch=lambda line, x, training: x @ line.w + line.b,
            loss=MODEL.loss,
            input_spec=SPEC,
        )

    with pytest.raises(TypeError, match="register_dataclass"):
        BUILDERS["scaffold"](model())
    jax.tree_util.register_dataclass(Line)
    process = BUILDERS["scaffold"](model())
    close(vector(vars(process.get_model_weights(run(process)[0]))), in_float32("scaffold"))


def stacking():
    """An aggregator whose result has an axis too many."""

    def update(state, value, weight):
        stacked = covey.federated_map(lambda v: jax.tree.map(lambda x: x[None], v), value)
        return covey.templates.MeasuredProcessOutput(state, covey.federated_sum(stacked), {})

    return aggregators.Aggregator(aggregators.mean().init, update)


OPTIMIZERS = {
    "masked": lambda: optax.adamw(0.1, weight_decay=0.5, mask={"w": True, "b": False}),
    "partitioned": lambda: optax.multi_transform(
        {"on": optax.adam(0.1), "off": optax.set_to_zero()}, {"w": "on", "b": "off"}
    ),
    "injected": lambda: optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.2, 0.05, 3)),
    "accumulating": lambda: optax.MultiSteps(optax.sgd(0.1), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_masks_or_more_state(name):
    optimizer = OPTIMIZERS[name]()
    update = jax.jit(optimizer.update)

    def tree(v):
        return {"w": jnp.float32(v[:3]), "b": jnp.float32(v[3])}

    def step(x, slope, state):
        change, state = update(tree(slope), state, tree(x))
        return x + vector(change), state

    def train(x, client):
        state = optimizer.init(tree(x))
        for batch in batches(client):
            x, state = step(x, gradient(x, batch), state)
        return x

    x, state = START, optimizer.init(tree(START))
    for ids in COHORTS:
        x, state = step(x, x - by_size([train(x, i) for i in ids], ids), state)
    process = learning.build_fed_avg(MODEL, optimizer, optimizer)
    assert_allclose(trained(process), x, atol=1e-4)
    assert len(process.settings["server optimizer"]) == 4


def with_a_raw_key(gradient, key, _):
    key, own = jax.random.split(key)
    return jax.random.normal(own, gradient.shape), key


TYPED = optax.chain(optax.scale(0.0), optax.add_noise(1.0, 0.0, key=0))
RAW = optax.GradientTransformation(lambda _: jax.random.PRNGKey(0), with_a_raw_key)


@pytest.mark.parametrize(
    "noisy", [TYPED, pytest.param(RAW, marks=pytest.mark.slow)], ids=["typed", "raw"]
)
def test_an_optimisers_noise_is_new_for_each_client_and_round(noisy):
    process = learning.build_fed_avg(shifting(), noisy, noisy, client_results=True)
    state, updates, weights = process.initialize(), [], [0]
    for _ in range(4):
        state, metrics = process.next(state, labelled(*[[1]] * 50))
        updates += [client["update"] for client in metrics["clients"]]
        weights.append(process.get_model_weights(state))
    assert (len(set(updates)), len(set(np.diff(weights).round(4)))) == (200, 4)
    assert np.std(updates) == pytest.approx(1, abs=0.15)


def test_noise_that_would_repeat_is_refused():
    fixed = optax.stateless(lambda g, _: g + jax.random.normal(jax.random.key(0)))
    with pytest.raises(ValueError, match="keeps no key"):
        learning.build_fed_avg(shifting(), fixed)
    with pytest.raises(ValueError, match="repeat its noise"):
        learning.build_mime_lite(MODEL, optax.noisy_sgd(0.1, key=0))
    model = learning.FunctionalModel(
        initial_weights=START[:3].astype("f"),
        predict_on_batch=lambda w, x, training: x @ w,
        loss=MODEL.loss,
        input_spec=SPEC,
    )
    with pytest.raises(ValueError, match="a gradient for each example"):
        learning.build_fed_avg(model, optax.contrib.dpsgd(0.1, 1.0, 1.0, 0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"client_optimizer": 0.1}, TypeError, r"such as optax.sgd\(0.1\).*got 0.1"),
        ({"server_optimizer": 0.0}, TypeError, "got 0.0"),
        ({"client_optimizer": optax.sgd}, TypeError, "round number for its learning rate"),
        ({"server_optimizer": learning.fed_adam}, TypeError, "round number for its learning rate"),
        ({"client_optimizer": functools.partial(optax.sgd, momentum=0.9)}, TypeError, "round num"),
        ({"client_optimizer": lambda r: 0.1}, TypeError, "a function that gives float"),
        (
            {"server_optimizer": lambda r: optax.inject_hyperparams(optax.sgd)(0.5**r)},
            ValueError,
            "no effect",
        ),
        ({"epochs": 1, "steps": 1}, ValueError, "not in both"),
        ({"epochs": 0}, ValueError, "at least 1"),
        ({"steps": 2.5}, TypeError, "integer"),
        ({"weighting": "size"}, ValueError, "uniform"),
        ({"aggregator": aggregators.median}, TypeError, r"aggregators.mean\(\)"),
        ({"aggregator": stacking()}, TypeError, "shaped like one client's update"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        learning.build_fed_avg(MODEL, **{"client_optimizer": STEP} | options)


def test_set_model_weights_copies_and_checks(adding_labels):
    given = np.array(5, np.float32)
    state = adding_labels.set_model_weights(adding_labels.initialize(), given)
    given += 1
    assert adding_labels.get_model_weights(adding_labels.next(state, labelled([1])).state) == 6
    with pytest.raises(TypeError, match="float32"):
        adding_labels.set_model_weights(state, [1.0, 2.0])


def noiseless(clip_norm=100.0):
    return aggregators.private_mean(noise_multiplier=0.0, clip_norm=clip_norm, clients_per_round=4)


@pytest.mark.slow
def test_a_private_round_ignores_sizes_and_is_never_skipped():
    server = optax.sgd(1.0, momentum=0.5)
    process = learning.build_fed_avg(shifting(), optax.sgd(1.0), server, aggregator=noiseless())
    state, _ = process.next(process.initialize(), labelled([1], [3, 3, 3]))
    assert process.get_model_weights(state) == (1 + 3) / 4
    state, metrics = process.next(state, [])
    assert (process.get_model_weights(state), metrics["skipped"]) == (1.5, False)
    assert process.settings["weighting"] == "uniform"


@pytest.mark.slow
def test_mime_lites_gradient_goes_through_the_aggregator():
    process = BUILDERS["mime_lite"](MODEL, aggregator=aggregators.median())
    state, _ = run(process, COHORTS[:1])
    gradients = [gradient(START, whole(i)) for i in COHORTS[0]]
    close(vector(state.shared[0].trace), np.median(gradients, 0))
    state, _ = run(BUILDERS["mime_lite"](MODEL, aggregator=noiseless(0.01)), COHORTS[:1])
    assert np.linalg.norm(vector(state.shared[0].trace)) <= 3 * 0.01 / 4


@pytest.mark.parametrize("aggregator", [aggregators.median(), aggregators.sum(), noiseless()])
def test_scaffold_needs_the_mean(aggregator):
    with pytest.raises(ValueError, match="exact mean"):
        BUILDERS["scaffold"](MODEL, aggregator=aggregator)


class WithBuffers(learning.FunctionalModel):
    """The linear model, which also counts its batches and remembers its last mean label."""

    def __init__(self):
        buffers = {"norm": {"batches": np.int32(0), "label": np.float32(0)}}
        super().__init__(
            initial_weights=Parts(MODEL.initial_weights, buffers),
            predict_on_batch=lambda parts, x, _: MODEL.predict_on_batch(parts.trainable, x, _),
            loss=MODEL.loss,
            input_spec=SPEC,
        )

    def split(self, weights):
        return weights

    join = split

    def forward(self, parts, batch, key, training):
        buffers = {"batches": parts.buffers["norm"]["batches"] + 1, "label": batch.y.mean()}
        return Forward(*super().forward(parts, batch, key, training)[:2], {"norm": buffers})


def test_a_private_model_has_no_shared_buffers():
    with pytest.raises(ValueError, match="would not be private"):
        learning.build_fed_avg(WithBuffers(), STEP, aggregator=noiseless())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fed_sgd", "mime_lite"])
def test_buffers_are_averaged(name):
    process, ids = BUILDERS[name](WithBuffers()), ["b", "d"]
    found = process.get_model_weights(run(process, [ids])[0]).buffers["norm"]
    mean = functools.partial(np.average, weights=[3, 14])
    close(found["label"], mean([batches(i)[-1][1].mean() for i in ids]))
    assert (found["batches"], found["batches"].dtype) == (round(mean([1, 4])), np.int32)


@pytest.mark.slow
def test_local_buffers_stay_local_and_are_named_as_unprotected():
    process = learning.build_fed_per(WithBuffers(), STEP, local="norm", aggregator=noiseless())
    state, _ = run(process)
    assert process.get_model_weights(state).buffers == {"norm": {"batches": 0, "label": 0}}
    assert process.get_model_weights(state, client_id="d").buffers["norm"]["batches"] == 8
    assert "the state that each keeps" in str(process.unprotected)
    assert "buffers" not in str(process.unprotected)
