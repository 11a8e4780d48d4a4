import importlib
import math
from functools import partial

import numpy as np
import pytest

import covey
from covey import Dataset, analytics
from covey.analytics import Privacy, top_words


@pytest.fixture(autouse=True)
def accountant(need):
    need("dp_accounting")


def privacy(per_client=2, seed=0, **changes):
    return Privacy(**{"epsilon": 1.0, "delta": 1e-5} | changes, per_client=per_client, seed=seed)


def releases(question, clients, runs):
    """Many answers to one question. The clients' work is done once, as it has no randomness."""
    data_type = covey.FederatedType(covey.SequenceType(clients[0].element_type), covey.CLIENTS)
    one_round = covey.federated_computation(lambda s, d: (s, question(d)), "<>@SERVER", data_type)
    form = covey.compiler.to_map_reduce_form(one_round)
    total = form.zero()
    for client in clients:
        total = form.accumulate(total, form.work(client, form.prepare(())))
    reported = form.report(total)
    return [form.update((), reported)[1] for _ in range(runs)]


def test_counts_have_the_stated_noise_also_in_groups_without_rows():
    clients = [Dataset.from_tensor_slices({"g": np.arange(600)})] * 40
    settings = privacy(per_client=600, epsilon=20_000.0)
    stddev = 600 * covey.privacy.noise_multiplier(epsilon=20_000.0, delta=1e-5)
    found = analytics.count(clients, by="g", groups=range(1200), privacy=settings)
    present, absent = np.reshape(list(found.values()), (2, 600))
    assert present.mean() == pytest.approx(40, abs=stddev / 6)
    assert present.std() == pytest.approx(stddev, rel=0.1)
    assert absent.mean() == pytest.approx(stddev / math.sqrt(2 * math.pi), rel=0.2)


def test_moments_have_the_stated_noise():
    values = np.random.default_rng(0).uniform(20, 30, 3000)
    clients = [Dataset.from_tensor_slices(part) for part in np.split(values, 100)]
    settings = privacy(per_client=30, epsilon=8.0)
    runs = releases(partial(analytics.moments, bounds=(10, 30), privacy=settings), clients, 500)
    count, _, total, mean, variance, least, greatest = np.array(runs).T
    s = 30 * settings.noise_multiplier
    assert count.std() == pytest.approx(1.73 * s, rel=0.1)
    assert total.std() == pytest.approx(1.73 * s * math.hypot(10, 20), rel=0.1)
    assert total.mean() == pytest.approx(values.sum(), abs=total.std() / 5)
    assert np.sqrt(np.mean((mean - values.mean()) ** 2)) < 2.45 * s * 10 / 3000
    assert np.sqrt(np.mean((variance - values.var()) ** 2)) < 4.4 * s * 100 / 3000
    assert np.isnan([least, greatest]).all()


def test_quantiles_have_the_stated_error():
    values = np.sort(np.random.default_rng(0).normal(50, 10, 20_000))
    clients = [Dataset.from_tensor_slices(part) for part in np.split(values, 50)]
    settings, q = privacy(per_client=400, epsilon=60.0), np.array([0.1, 0.5, 0.9])
    question = partial(analytics.quantiles, q=q, bounds=(0, 100), privacy=settings)
    errors = np.searchsorted(values, releases(question, clients, 200)) - q * len(values)
    s = 400 * settings.noise_multiplier
    assert (s < errors.std(axis=0)).all() and (np.sqrt(np.mean(errors**2, axis=0)) < 6 * s).all()


@pytest.mark.parametrize(
    ("question", "sensitivity"),
    [
        (analytics.count, 1),
        (partial(analytics.histogram, edges=[0, 1, 2]), 1),
        (partial(analytics.moments, bounds=(-1, 3)), math.sqrt(3)),
        (partial(analytics.quantiles, bounds=(-1, 3), depth=2), math.sqrt(2)),
    ],
)
def test_no_client_sends_more_than_the_noise_is_made_for(question, sensitivity, monkeypatch):
    stddevs = []
    monkeypatch.setattr("covey.analytics.statistic.gaussian", lambda s, _: stddevs.append(s))
    ask = partial(question, by="g", groups=[0, 1], privacy=privacy(per_client=3))
    one_round = covey.federated_computation(
        lambda state, data: (state, ask(data)), "<>@SERVER", "{<g=int64,x=float64[2]>*}@CLIENTS"
    )
    form, rng, norms = covey.compiler.to_map_reduce_form(one_round), np.random.default_rng(0), []
    for _ in range(100):
        size, pool = rng.choice([1, 3, 50]), [-math.inf, 1e300, math.nan, 0.5, 1.0]
        x = rng.choice(rng.choice(pool, rng.integers(1, 3)), (size, 2))
        data = Dataset.from_tensor_slices(
            {"g": rng.integers(rng.integers(1, 4), size=size), "x": x}
        )
        ((_, rows),) = form.work(data, form.prepare(()))
        norms.append(np.linalg.norm(rows))
    assert max(norms) == pytest.approx(3 * sensitivity)
    assert stddevs == [pytest.approx(max(norms) * privacy().noise_multiplier)]


def test_noise_is_new_each_time_unless_seeded():
    clients = [Dataset.from_tensor_slices([1.0])]

    def sums(seed):
        question = partial(analytics.moments, bounds=(0, 1), privacy=privacy(seed=seed))
        return [answer.sum for answer in releases(question, clients, 2)]

    assert len({*sums(None), *sums(None)}) == 4
    assert sums(1) == sums(1) != sums(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: analytics.count(rows, by="x", privacy=privacy()), "List them with groups="),
        (lambda rows: analytics.moments(rows, privacy=privacy()), "need bounds="),
        (lambda rows: analytics.count(rows, privacy=1.0), "must be analytics.Privacy"),
        (lambda rows: analytics.private_heavy_hitters(rows, privacy=None), "must be analytics"),
        (lambda _: privacy(epsilon=0), "epsilon must lie in"),
        (lambda _: privacy(delta=1), "delta must lie in"),
        (lambda _: privacy(per_client=0), "at least 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call([[{"x": 1.0}]])


def test_private_shakespeare_is_near_the_exact_votes(shakespeare):
    votes = {}
    for dataset in shakespeare.datasets():
        words = analytics.tokenize(" ".join(dataset.columns()["snippets"].to_pylist()))
        names, counts = np.unique(words, return_counts=True)
        for word in names[np.argsort(-counts, kind="stable")[:8]]:
            votes[word] = votes.get(word, 0) + 1
    found = analytics.private_heavy_hitters(shakespeare, privacy=privacy(8, epsilon=2.0))
    sure = {word for word, count in votes.items() if count > found.threshold + 3 * found.stddev}
    assert {"the", "and"} <= sure <= dict(found.words).keys()
    for word, count in found.words:
        assert count >= found.threshold - 0.5 and abs(count - votes[word]) < 4 * found.stddev


def test_the_calibration_spends_the_budget():
    found = analytics.private_heavy_hitters([["secret " * 10_000]], privacy=privacy(4))
    assert found.words == []
    spent = covey.privacy.epsilon(noise_multiplier=found.stddev / 2, delta=0.5e-5)
    assert 0.999 < spent <= 1
    assert 4 * math.erfc((found.threshold - 1) / found.stddev / math.sqrt(2)) / 2 == pytest.approx(
        0.5e-5
    )


def audit(settings, runs=2500):
    """A lower bound on epsilon, with 99.9% confidence for each rate, from how often events occur
    with and without one client. It shares four words with the others, and repeats them."""
    others = [Dataset.from_tensor_slices(["a b c d"])] * 120
    target = Dataset.from_tensor_slices(["a b c d " * 50 + "e f g"])
    question = partial(analytics.private_heavy_hitters, privacy=settings)
    without, with_ = (
        np.array([answer.words["counts"].sum() for answer in releases(question, clients, runs)])
        for clients in (others, [*others, target])
    )
    bounds, stats = [0.0], importlib.import_module("scipy.stats")  # it comes with dp-accounting
    for cut in range(470, 500, 2):
        for likely, rare in ((with_ > cut, without > cut), (without < cut, with_ < cut)):
            low = stats.binomtest(likely.sum(), runs).proportion_ci(0.998).low - settings.delta
            high = stats.binomtest(rare.sum(), runs).proportion_ci(0.998).high
            bounds.append(math.log(max(low, 1e-9) / high))
    return max(bounds)


def test_the_audit_passes():
    assert audit(privacy(4)) < 1


def test_the_audit_fails_with_a_quarter_of_the_noise(monkeypatch):
    gaussian = top_words.gaussian
    monkeypatch.setattr(top_words, "gaussian", lambda stddev, seed: gaussian(stddev / 4, seed))
    assert audit(privacy(4)) > 1


def test_a_word_of_one_client_comes_out_no_more_often_than_delta_allows():
    question = partial(analytics.private_heavy_hitters, privacy=privacy(4, delta=0.2))
    runs = releases(question, [Dataset.from_tensor_slices(["a b c d e f " * 9])], 1500)
    assert np.mean([len(answer.words["words"]) > 0 for answer in runs]) == pytest.approx(
        0.1, abs=0.025
    )
