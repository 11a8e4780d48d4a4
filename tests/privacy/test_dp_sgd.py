"""The steps of DP-SGD, and an audit of what they give away."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from privacy.rows import SPEC, clipped_mean, dataset, dp_sgd, linear, median_norm, updates
from scipy import stats

from covey import aggregators, learning, privacy
from covey.learning import kit
from covey.learning.models.row_gradients import Factors, _factored
from covey.privacy import noise

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(40, 4)).astype("f"), RANDOM.integers(0, 3, 40, "i")
TOKENS = RANDOM.integers(0, 4, (40, 3), "i") * 9
LOSS = optax.softmax_cross_entropy_with_integer_labels


def normal(*shapes):
    return [np.random.default_rng(1).normal(0, 0.4, shape).astype("f") for shape in shapes]


def model_of(predict, weights, x=X):
    return learning.FunctionalModel(
        initial_weights=weights,
        predict_on_batch=lambda weights, x, training: predict(weights, x),
        loss=LOSS,
        input_spec=f"<x={x.dtype}[?,{x.shape[1]}],y=int32[?]>",
    )


def scanned(w, x):
    def step(h, column):
        return jnp.tanh(h @ w[0] + column[:, None]), None

    return jax.lax.scan(step, jnp.ones((len(x), 3)), x.T)[0]


def convolved(w, x):
    return jax.lax.conv(x[:, None], w[0], [1], "SAME").reshape(len(x), -1) @ w[1].T


# The model, its weights, its rows, and which of its gradients are never made.
MODELS = {
    "dense": (
        jax.jit(lambda w, x: jax.nn.relu(x @ w[0] + w[1]) @ w[2].T),
        normal((4, 8), (8,), (3, 8)),
        X,
        [True, False, True],
    ),
    "tokens": (
        lambda w, x: jnp.tanh(jnp.einsum("btd,dhk->bthk", w[0][x], w[1])).sum((1, 2)),
        normal((30, 16), (16, 5, 3)),
        TOKENS,
        [True, True],
    ),
    "tied": (lambda w, x: (jnp.tanh(x @ w[0]) @ w[0].T)[:, :3], normal((4, 8)), X, [False]),
    "scanned": (scanned, normal((3, 3)), X, [False]),
    "convolved": (convolved, normal((2, 1, 3), (3, 8)), X, [False, True]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_the_mean_of_the_rows_clipped_gradients(name):
    predict, weights, x, factored = MODELS[name]
    gradient = jax.jit(jax.grad(lambda w, x, y: LOSS(predict(w, x), y).sum()))
    each = [gradient(weights, x[i : i + 1], Y[i : i + 1]) for i in range(len(x))]
    clip_norm = median_norm(each)
    process = dp_sgd(model_of(predict, weights, x), clip_norm=clip_norm)
    state, metrics = process.next(process.initialize(), [dataset(x, Y)])
    steps = zip(weights, clipped_mean(each, clip_norm), strict=True)
    for found, (start, step) in zip(process.get_model_weights(state), steps, strict=True):
        np.testing.assert_allclose(start - found, step, atol=1e-5)
    assert metrics["train"] == {"num_examples": 40}

    traced = jax.make_jaxpr(gradient)(weights, x[:1], Y[:1])
    found = jax.eval_shape(lambda *given: _factored(traced, *given), *weights, x[:1], Y[:1])
    assert [one.left.shape != (1, 1) for one in found] == factored


def test_a_norm_is_never_too_small_where_terms_cancel_or_underflow():
    for seed in range(30):
        left, right = np.random.default_rng(seed).normal(size=(2, 1, 50))
        near = np.float32([left[0] * 1e4, -left[0] * (1e4 + 1)]), np.float32([right[0]] * 2)
        for a, b in (near, (np.float32(left * 1e18), np.float32(right * 1e-21))):
            exact = np.sum((np.float64(a).T @ np.float64(b)) ** 2)
            assert Factors(jnp.array(a), jnp.array(b), (50, 50)).squared_norm() >= exact


def test_each_row_is_sampled_on_its_own_and_a_batch_has_no_cap():
    process = dp_sgd(linear(300), sampling_rate=0.5, client_results=True, seed=0, clip_norm=2)
    taken = -150 * updates(process, [dataset(np.eye(300, dtype="f"))] * 300)
    np.testing.assert_allclose(taken, taken.round(), atol=1e-4)  # divided by the expected number
    assert set(taken.round().ravel()) == {0, 1}
    sizes = taken.sum(1)
    assert sizes.mean() == pytest.approx(150, abs=2) and sizes.var() == pytest.approx(75, rel=0.25)
    assert stats.kstest((taken.sum(0) - 150) / 75**0.5, "norm").pvalue > 0.001


def test_every_step_has_new_noise_even_if_it_samples_nothing():
    settings = {"noise_multiplier": 1.5, "clip_norm": 2, "sampling_rate": 1e-6, "steps": 4}
    process = dp_sgd(linear(20_000), client_results=True, seed=0, **settings)
    cohort = [dataset(np.zeros((2, 20_000), "f"))] * 2
    first, second = updates(process, cohort) * 2e-6 / (1.5 * 2 * 4**0.5)
    assert stats.kstest(first, "norm").pvalue > 0.001 and abs(first @ second) < 4 * 20_000**0.5


def test_only_a_seed_makes_the_noise_repeat():
    for seed in (None, 3):
        process = dp_sgd(linear(50), noise_multiplier=1, seed=seed, client_results=True)
        cohort = [dataset(np.zeros((2, 50), "f"))]
        state, first = process.next(process.initialize(), cohort)
        first, later = first["clients"][0]["update"], process.next(state, cohort)[1]["clients"][0]
        assert not np.allclose(first, later["update"])
        twin = cloudpickle.loads(cloudpickle.dumps(process.round))
        again = twin(process.initialize(), cohort)[1]["clients"][0]["update"]
        assert np.array_equal(first, again) == (seed is not None)


def test_the_noise_has_the_tails_of_a_normal():
    assert np.hypot(*noise.normal_of(np.zeros((2, 1), "uint32"))) > 7.5
    assert np.isfinite(noise.normal_of(jnp.full((2, 1), 2**32 - 1, "uint32"), jnp)).all()
    high, low = words = noise.words(noise.source([0]), 200_000)
    drawn = jax.jit(lambda words: noise.normal_of(words, jnp))(words)
    assert stats.kstest(drawn, "norm").pvalue > 0.001
    radius = np.sqrt(-2 * np.log((high + (low % 256 + 0.5) / 256) / 2**32))
    angle = np.pi * ((low // 512 + 0.5) / 2**23 + 0.5 + low // 256 % 2)
    exact = radius * np.cos(angle), radius * np.sin(angle)
    np.testing.assert_allclose(drawn, np.concatenate(exact), atol=3e-5)


def test_a_row_that_is_not_finite_adds_nothing_and_the_server_cannot_tell():
    process = dp_sgd(linear(2), clip_norm=10, client_results=True)
    rows = np.float32([[1, 2], [np.nan, 0], [3e38, 3e38], [np.inf, 1]])
    with pytest.warns(UserWarning, match="added nothing"):
        _, metrics = process.next(process.initialize(), [dataset(rows), dataset(rows[:0])])
    np.testing.assert_allclose(metrics["clients"][0]["update"], [-1 / 4, -2 / 4])
    assert metrics["rejected"] == 0 and not metrics["clients"][1]["update"].any()


def audited_epsilon(noise_multiplier=2.0, trials=600):
    """A lower bound, at 99.9% confidence, from telling a dataset with a canary from one in which
    that row is blank. The other rows pull against the canary, which is worst for a batch's clip."""
    process = dp_sgd(linear(1), noise_multiplier=noise_multiplier, client_results=True, seed=0)
    rest = [[-10.0]] * 9
    blank, canary = (
        updates(process, [dataset(np.float32([*rest, [row]]))] * trials * 2)[part, 0]
        for row, part in ((0, slice(trials)), (1000, slice(trials, None)))
    )
    threshold = (blank.mean() + canary.mean()) / 2
    wrong = (blank < threshold).sum(), (canary >= threshold).sum()
    rates = [stats.beta.ppf(0.9995, count + 1, trials - count) for count in wrong]
    distance = stats.norm.isf(rates).sum()  # between the two, in deviations of the noise
    return privacy.epsilon(noise_multiplier=1 / distance, delta=1e-5, accountant="pld")


@pytest.mark.slow
def test_the_audit_passes_and_fails_if_the_noise_is_cut_or_a_batch_is_clipped(need, monkeypatch):
    need("dp_accounting")
    claimed = privacy.spent(privacy.Gaussian(2.0), privacy.Poisson(1.0), 1, 1e-5).epsilon
    assert 0.2 * claimed < audited_epsilon() <= claimed

    with monkeypatch.context() as patch:
        real = noise.normal_of
        patch.setattr(noise, "normal_of", lambda *given: real(*given) / 2)
        assert audited_epsilon() > claimed

    def by_batch(self, clip_norm):
        def add(totals, parts, columns, rows, words):
            total = columns[0][rows].sum(0)
            return total * min(1, clip_norm / np.linalg.norm(total)), totals[-1]

        return add

    monkeypatch.setattr(learning.FunctionalModel, "clipper", by_batch)
    assert audited_epsilon() > claimed


@pytest.mark.parametrize(
    "predict",
    [
        lambda w, x: ((x - x.mean(0)) / (x.std(0) + 0.1)) @ w,
        lambda w, x: jax.nn.softmax(x @ x.T) @ x @ w,
    ],
)
def test_a_model_whose_rows_interact_is_refused(predict):
    with pytest.raises(ValueError, match="affect each other"):
        dp_sgd(model_of(predict, np.zeros((4, 3), "f")))


def test_dropout_is_no_interaction_and_differs_by_row():
    model = learning.FunctionalModel(
        initial_weights=np.zeros(4, "f"),
        predict_on_batch=lambda w, x, training, key: (
            x * jax.random.bernoulli(key, 0.5, x.shape) @ w
        ),
        loss=lambda output, label: output,
        input_spec=SPEC,
    )
    process = dp_sgd(model, clip_norm=9, client_results=True, seed=0)
    np.testing.assert_allclose(updates(process, [dataset(np.ones((999, 4), "f"))]), -0.5, atol=0.06)


def private(**changes):
    settings = {"noise_multiplier": 0, "clip_norm": 9, "sampling_rate": 1, "steps": 2}
    return kit.private_rows(linear(2), **settings | changes)


def test_other_algorithms_take_private_steps():
    process = learning.build_fed_prox(private(), optax.sgd(1.0), mu=0.5, client_results=True)
    np.testing.assert_allclose(updates(process, [dataset(np.float32([[1, 2]]))]), [[-1.5, -3]])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda client: client.train().send(client.data.columns()["x"].sum(0)),
            "only client.train",
        ),
        (lambda client: client.gradient()[1], "only client.train"),
        (lambda client: client.train().send(client.loss()), "only client.train"),
        (lambda client: client.train(client.train(steps=1), steps=2), "more than the 2 steps"),
        (lambda client: client.train(epochs=2), "more than the 2 steps"),
    ],
)
def test_a_step_cannot_go_round_the_noise(step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kit.build_algorithm("leaky", private(), step, client_optimizer=optax.sgd(1.0))


@pytest.mark.parametrize(
    "setting",
    [
        {"noise_multiplier": -1},
        {"clip_norm": 0},
        {"sampling_rate": 1.1},
        {"steps": 0},
        {"seed": -1},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        dp_sgd(linear(2), **setting)


def test_a_run_has_one_unit_of_privacy():
    whole = aggregators.private_mean(noise_multiplier=1, clip_norm=1, clients_per_round=2)
    with pytest.raises(ValueError, match="one unit"):
        dp_sgd(linear(2), aggregator=whole)
