"""Each algorithm against its paper's formulas, written again in NumPy."""

import json

import numpy as np
import optax
import pytest
from learning.regression import (
    CLIENTS,
    COHORTS,
    ROWS,
    START,
    assert_fast,
    batches,
    by_size,
    close,
    gradient,
    labelled,
    linear,
    loss,
    run,
    sgd,
    shifting,
    size,
    slow,
    trained,
    vector,
    whole,
)
from numpy.testing import assert_allclose

import covey
from covey import learning

MODEL = linear()


def uploads(computation):
    return str([line for line in covey.explain(computation).splitlines() if " upload " in line])


@pytest.mark.parametrize(
    ("work", "weighting"),
    [({"epochs": 2}, "examples"), slow({"steps": 2}, "examples"), slow({"steps": 5}, "uniform")],
)
def test_fed_avg(work, weighting):
    x, momentum = START, 0
    for ids in COHORTS:
        changes = [sgd(x, batches(i, **work), 0.1) - x for i in ids]
        used = [min(size(i), sum(len(y) for _, y in batches(i, **work))) for i in ids]
        mean = np.average(changes, 0, used if weighting == "examples" else None)
        momentum = 0.5 * momentum + mean
        x = x + 0.7 * momentum
    server = optax.sgd(0.7, momentum=0.5)
    process = learning.build_fed_avg(MODEL, optax.sgd(0.1), server, weighting=weighting, **work)
    close(trained(process), x)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [(learning.fed_adam, [0.099005, 0.232741]), (learning.fed_yogi, [0.099005, 0.232409])],
)
def test_two_updates_of_one(optimizer, expected):
    server = optimizer(0.1, b1=0.9, b2=0.99, tau=1e-3)
    process = learning.build_fed_avg(shifting(), optax.sgd(1.0), server)
    state = process.initialize()
    for weight in expected:
        state, _ = process.next(state, labelled([1]))
        assert process.get_model_weights(state) == pytest.approx(weight, abs=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "b1", "next_v"),
    [
        (learning.fed_adagrad, 0.0, lambda v, d: v + d**2),
        slow(learning.fed_yogi, 0.9, lambda v, d: v - 0.01 * d**2 * np.sign(v - d**2)),
        slow(learning.fed_adam, 0.9, lambda v, d: 0.99 * v + 0.01 * d**2),
    ],
)
def test_adaptive_servers(optimizer, b1, next_v):
    x, m, v = START, 0, 0.1**2
    for ids in COHORTS:
        d = by_size([sgd(x, batches(i), 0.1) - x for i in ids], ids)
        m, v = b1 * m + (1 - b1) * d, next_v(v, d)
        x = x + 0.3 * m / (np.sqrt(v) + 0.1)
    close(trained(learning.build_fed_avg(MODEL, optax.sgd(0.1), optimizer(0.3, tau=0.1))), x)


def test_fed_sgd_is_gradient_descent_on_the_pooled_cohort():
    x, losses = START, []
    for ids in COHORTS:
        pooled = [np.concatenate(column) for column in zip(*map(whole, ids), strict=True)]
        losses.append(loss(x, pooled))
        x = x - 0.2 * gradient(x, pooled)
    process = learning.build_fed_sgd(MODEL, optax.sgd(0.2))
    close(trained(process), x)
    close([metrics["train"]["loss"] for metrics in run(process)[1]], losses)


def test_fed_prox():
    def solve(x, name):
        w, momentum = x, 0
        for batch in batches(name, epochs=2):
            momentum = 0.5 * momentum + gradient(w, batch) + 1.5 * (w - x)
            w = w - 0.1 * momentum
        return w

    x = START
    for ids in COHORTS:
        x = by_size([solve(x, i) for i in ids], ids)
    process = learning.build_fed_prox(MODEL, optax.sgd(0.1, momentum=0.5), mu=1.5, epochs=2)
    close(trained(process), x)


def test_mime_lite():
    beta, x, s = 0.8, START, 0

    def solve(y, name):
        for batch in batches(name, steps=3):
            y = y - 0.2 * ((1 - beta) * gradient(y, batch) + beta * s)
        return y

    for ids in COHORTS:
        full = np.mean([gradient(x, whole(i)) for i in ids], 0)
        x = np.mean([solve(x, i) for i in ids], 0)
        s = (1 - beta) * full + beta * s
    base = optax.chain(optax.ema(beta, debias=False), optax.scale(-0.2))
    close(trained(learning.build_mime_lite(MODEL, base, steps=3, weighting="uniform")), x)


def test_scaffold():
    x, c, controls = START, np.zeros(4), dict.fromkeys(ROWS, np.zeros(4))
    for number, ids in enumerate(COHORTS):
        rate, changes, moves = 0.1 / (1 + number), [], []
        for i in ids:
            y, steps = x, batches(i, epochs=2)
            for batch in steps:
                y = y - rate * (gradient(y, batch) - controls[i] + c)
            new = controls[i] - c + (x - y) / (len(steps) * rate)
            changes.append(y - x)
            moves.append(new - controls[i])
            controls[i] = new
        x, c = x + 0.9 * np.mean(changes, 0), c + len(ids) / 4 * np.mean(moves, 0)
    process = learning.build_scaffold(
        MODEL, lambda r: 0.1 / (1 + r), optax.sgd(0.9), num_clients=4, epochs=2
    )
    close(trained(process), x)
    state, _ = run(process)
    kept = [vector(state.clients[i]) for i in ROWS]
    assert_allclose(kept, list(controls.values()), atol=2e-5)
    assert_allclose(vector(state.server.shared), np.mean(kept, 0), atol=2e-6)


@pytest.mark.slow
def test_scaffold_finds_the_optimum_that_fed_avg_drifts_from():
    everyone = [list(ROWS)] * 60
    optimum = np.linalg.solve(
        sum(x.T @ x / len(y) for x, y in map(whole, ROWS)),
        sum(x.T @ y / len(y) for x, y in map(whole, ROWS)),
    )
    full_batches = covey.data.FromTensorSlicesClientData(ROWS).preprocess(lambda ds: ds.batch(16))

    def distance(process):
        state = process.initialize()
        for ids in everyone:
            state, _ = process.next(state, full_batches.datasets(ids))
        return np.abs(vector(process.get_model_weights(state)) - optimum).max()

    assert distance(learning.build_scaffold(MODEL, 0.05, num_clients=4, steps=10)) < 1e-3
    fed_avg = learning.build_fed_avg(MODEL, optax.sgd(0.05), steps=10, weighting="uniform")
    assert distance(fed_avg) > 0.05


def test_fed_per_keeps_a_bias_for_each_client():
    w, biases = START[:3], dict.fromkeys(ROWS, START[3])
    for ids in COHORTS[:3]:
        ends = [sgd(np.append(w, biases[i]), batches(i), 0.1) for i in ids]
        biases |= {i: end[3] for i, end in zip(ids, ends, strict=True)}
        w = by_size(ends, ids)[:3]
    process = learning.build_fed_per(MODEL, optax.sgd(0.1), local="b")
    close(trained(process, COHORTS[:3]), np.append(w, START[3]))
    state, _ = run(process, COHORTS[:3])
    for name, bias in (biases | {"stranger": START[3]}).items():
        close(vector(process.get_model_weights(state, client_id=name)), np.append(w, bias))


def test_local_layers_are_never_uploaded():
    assert "[3]" in uploads(learning.build_fed_per(MODEL, optax.sgd(0.1), local="b").round)
    assert "[3]" not in uploads(learning.build_fed_per(MODEL, optax.sgd(0.1), local=["w"]).round)


@pytest.mark.slow
def test_new_clients_start_from_the_servers_local_layers():
    process = learning.build_fed_per(MODEL, optax.sgd(0.1), local="b")
    state = process.set_model_weights(process.initialize(), {"w": np.zeros(3, "f"), "b": 7.0})
    state, _ = process.next(state, CLIENTS.datasets(["a"]))
    own = process.get_model_weights(state, client_id="a")
    close(vector(own), sgd(np.array([0, 0, 0, 7.0]), batches("a"), 0.1))
    assert list(own) == ["w", "b"]


@pytest.mark.parametrize("running_mean", [False, slow(True)])
def test_kmeans(running_mean):
    first = np.array([[-1.0, 0, 0], [1, 0, 0], [0, 1, 1], [90, 90, 90]])
    process = learning.build_fed_kmeans(
        first, input_spec=MODEL.input_spec, running_mean=running_mean
    )
    centroids, members, losses = first.copy(), [[] for _ in first], []
    for ids in COHORTS:
        points = np.concatenate([ROWS[i]["x"] for i in ids])
        distances = np.linalg.norm(points[:, None] - centroids, axis=-1)
        losses.append(np.mean(distances.min(1) ** 2))
        for k, seen in enumerate(members):
            seen[:] = [*(seen if running_mean else []), *points[distances.argmin(1) == k]]
            centroids[k] = np.mean(seen, 0) if seen else centroids[k]
    state, history = run(process)
    assert_fast(process.round)
    close(process.get_model_weights(state), centroids)
    close([metrics["train"]["loss"] for metrics in history], losses)


@pytest.mark.slow
def test_kmeans_in_bad_rounds():
    def cohort(*clients):
        arrays = (np.array(points, np.float32).reshape(-1, 1) for points in clients)
        return [covey.Dataset.from_tensor_slices(array).batch(2) for array in arrays]

    process = learning.build_fed_kmeans([[0], [10]])
    state, metrics = process.next(process.initialize(), cohort([1, 3, 9], [4, np.nan], []))
    assert state.centroids.tolist() == [[2], [9]]
    assert (metrics["rejected"], metrics["skipped"]) == (1, False)
    same, metrics = process.next(state, [])
    np.testing.assert_equal(same, state)
    assert metrics["skipped"]


def test_personalization():
    train, test = ["a", "d", "b"], ["c", "b", "a"]
    personalize = learning.build_personalization(MODEL, optax.sgd(0.1), epochs=3)
    result = personalize(MODEL.initial_weights, CLIENTS.datasets(train), CLIENTS.datasets(test))
    tuned = [sgd(START, batches(i, epochs=3), 0.1) for i in train]
    for when, weights in {"before": [START] * 3, "after": tuned}.items():
        losses = [loss(w, whole(i)) for w, i in zip(weights, test, strict=True)]
        close([client[when]["loss"] for client in result["clients"]], losses)
        close(result[when]["loss"], by_size(losses, test))
        assert result[when]["num_examples"] == sum(map(size, test))
    assert_fast(personalize)
    assert "[3]" not in uploads(personalize)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: learning.build_fed_prox(MODEL, optax.sgd(0.1), mu=-1), ValueError, "mu must"),
        (lambda: learning.build_fed_prox(MODEL, optax.sgd(0.1), mu=np.nan), ValueError, "mu must"),
        (lambda: learning.build_fed_sgd(lambda: MODEL, optax.sgd(0.1)), TypeError, "Functional"),
        (lambda: learning.build_scaffold(MODEL, 0, num_clients=4), ValueError, "above 0"),
        (lambda: learning.build_scaffold(MODEL, 0.1, num_clients=0), ValueError, "at least 1"),
        (
            lambda: learning.build_scaffold(MODEL, optax.sgd(0.1), num_clients=4),
            TypeError,
            "client_learning_rate must be a number",
        ),
        (lambda: learning.fed_adam(0.1, b2=1.0), ValueError, "b2 must lie in \\[0, 1\\)"),
        (lambda: learning.fed_yogi(0.1, tau=0), ValueError, "tau must lie in"),
        (lambda: learning.build_fed_per(MODEL, optax.sgd(1), local="c"), ValueError, "'w', 'b'"),
        (lambda: learning.build_fed_per(MODEL, optax.sgd(1), local="*"), ValueError, "every"),
        (lambda: learning.build_fed_kmeans([1, 2]), ValueError, "one row for each cluster"),
        (
            lambda: learning.build_fed_kmeans([[1, 2]], input_spec=MODEL.input_spec),
            TypeError,
            r"float32\[\?,2\]",
        ),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.slow
def test_settings_tell_algorithms_apart():
    def processes():
        step = optax.sgd(0.1)
        return [
            learning.build_fed_avg(MODEL, step),
            learning.build_fed_avg(MODEL, step, epochs=2),
            learning.build_fed_avg(MODEL, optax.sgd(0.2)),
            learning.build_fed_avg(MODEL, lambda r: optax.sgd(0.1 * 0.99**r)),
            learning.build_fed_avg(MODEL, step, learning.fed_adam(0.1)),
            learning.build_fed_avg(MODEL, step, learning.fed_yogi(0.1)),
            learning.build_fed_sgd(MODEL, step),
            learning.build_fed_prox(MODEL, step, mu=0.1),
            learning.build_fed_prox(MODEL, step, mu=0.2),
            learning.build_mime_lite(MODEL, step),
            learning.build_scaffold(MODEL, 0.1, num_clients=4),
            learning.build_scaffold(MODEL, 0.2, num_clients=4),
            learning.build_scaffold(MODEL, 0.1, num_clients=5),
            learning.build_fed_per(MODEL, step, local="b"),
            learning.build_fed_per(MODEL, step, local="w"),
            learning.build_fed_kmeans([[0.0]]),
            learning.build_fed_kmeans([[1.0]]),
        ]

    first, second = ([json.dumps(p.settings) for p in processes()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


@pytest.mark.slow
def test_personal_layers_and_fine_tuning_in_pytorch(need):
    torch = need("torch")
    module = torch.nn.Linear(3, 1)
    module.load_state_dict(
        {"weight": torch.tensor(START[None, :3]), "bias": torch.tensor(START[3:])}
    )
    model = learning.from_torch(
        module,
        loss=lambda output, y: (output[:, 0] - y) ** 2 / 2,
        input_spec=MODEL.input_spec,
        engine="native",
    )

    def step(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    tuned = sgd(START, batches("a"), 0.1)
    process = learning.build_fed_per(model, step, local="bias")
    own = process.get_model_weights(run(process, [["a"]])[0], client_id="a").trainable
    close(np.append(own["weight"], own["bias"]), tuned)
    cohorts = CLIENTS.datasets(["a"]), CLIENTS.datasets(["b"])
    result = learning.build_personalization(model, step)(model.initial_weights, *cohorts)
    close(result["after"]["loss"], loss(tuned, whole("b")))
