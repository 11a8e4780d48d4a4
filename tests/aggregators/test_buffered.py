"""Matrix-factorisation noise, against dense matrices in NumPy and against jax-privacy."""

import itertools

import numpy as np
import optax
import pytest
from aggregating import Rounds, normal
from privacy.rows import clients, linear
from scipy.linalg import toeplitz

from covey import aggregators, learning, privacy
from covey.privacy import Buffered, HandPicked, buffered
from covey.program import train

PLAN = HandPicked(3, separation=4)


def aggregator(noise=1.0, **changes):
    settings = {"clip_norm": 1.0, "clients_per_round": 1, "rounds": 12, "participation": PLAN}
    return aggregators.private_buffered_mean(noise_multiplier=noise, **settings | changes)


def matrix(decays, scales, rounds):
    below = [sum(s * d**k for d, s in zip(decays, scales, strict=True)) for k in range(rounds - 1)]
    return np.tril(toeplitz([1, *below]))


def worst_norm(c, times, separation):
    patterns = (p for k in range(times) for p in itertools.combinations(range(len(c)), k + 1))
    allowed = (p for p in patterns if (np.diff(p) >= separation).all())
    return max(np.linalg.norm(c[:, p].sum(1)) for p in allowed)


def test_the_noise_is_the_inverse_of_the_accounted_matrix_times_independent_noise():
    settings = {"clip_norm": 3.0, "clients_per_round": 4, "seed": 5}
    own = aggregator(2.0, **settings)
    correlated = Rounds(own, 50)
    independent = Rounds(aggregators.private_mean(noise_multiplier=2.0, **settings), 50)
    values = normal(12, 2, 50)
    means = (3 * values / np.linalg.norm(values, axis=2, keepdims=True)).sum(1) / 4
    found, drawn = ([call(v) for v in values] - means for call in (correlated, independent))
    c = matrix(own.mechanism.decays, own.mechanism.scales, 12)
    np.testing.assert_allclose(c @ found, drawn, atol=1e-5)
    assert any("buffers" in name for name in own.mechanism.unprotected)


@pytest.mark.parametrize("seed", range(12))
def test_sensitivity_and_error_are_those_of_the_dense_matrix(seed):
    random = np.random.default_rng(seed)
    decays, scales = random.uniform(size=3), random.dirichlet(np.ones(4))[:3]
    rounds, times, separation = random.integers(1, [12, 5, 7]).tolist()
    c = matrix(decays, scales, rounds)
    found = buffered.sensitivity_squared(decays, scales, rounds, times, separation)
    assert found == pytest.approx(worst_norm(c, times, separation) ** 2)
    error = np.square(np.linalg.inv(c).sum(0)).sum()
    assert buffered.error_squared(decays, scales, rounds) == pytest.approx(error)


def test_it_is_near_the_best_toeplitz_matrix_for_one_participation():
    best = np.cumprod([1, *(1 - 0.5 / np.arange(1, 1000))])  # the square root of the running sum
    c = matrix(*buffered.best(1000, 1, 1), 1000)
    found = np.linalg.norm(c[:, 0]) * np.linalg.norm(np.linalg.inv(c).sum(0))
    assert best @ best <= found < 1.02 * best @ best


# From jax-privacy 2.0.0 in float64: `buffered_toeplitz.optimize` with three buffers, rounded, and
# for that matrix `toeplitz.minsep_sensitivity_squared` and the last of `toeplitz.per_query_error`.
@pytest.mark.parametrize(
    ("pattern", "decays", "scales", "sensitivity", "error"),
    [
        (
            (100, 5, 20),
            [1.0, 0.993399, 0.886809],
            [0.03317, 0.0, 0.428996],
            15.916195594228515,
            3.350032998055865,
        ),
        (
            (500, 1, 1),
            [0.998104, 0.965934, 0.685986],
            [0.059503, 0.138083, 0.289144],
            3.0401591101104186,
            3.052644342512884,
        ),
        (
            (1000, 6, 150),
            [1.0, 0.9847, 0.69388],
            [0.011, 0.178533, 0.2995],
            25.22227591819199,
            4.2401838369392655,
        ),
    ],
)
def test_it_agrees_with_jax_privacy_and_is_as_good(pattern, decays, scales, sensitivity, error):
    def figures(*own):
        arrays = map(np.array, own)
        return buffered.sensitivity_squared(*own, *pattern), buffered.error_squared(
            *arrays, pattern[0]
        )

    assert figures(decays, scales) == pytest.approx((sensitivity, error), rel=1e-9)
    assert np.prod(figures(*buffered.best(*pattern))) < 1.005 * sensitivity * error


def test_it_leaves_less_noise_than_the_tree_and_than_none_that_cancels(need):
    need("dp_accounting")
    plan, budget = HandPicked(5, separation=20), {"epsilon": 2.0, "delta": 1e-5, "rounds": 100}
    kinds = Buffered, privacy.Tree, privacy.Gaussian
    own, tree, plain = (privacy.noise_for(plan, mechanism=kind, **budget) for kind in kinds)
    own *= np.linalg.norm(np.linalg.inv(matrix(*buffered.best(100, 5, 20), 100)).sum(0))
    assert own < 0.75 * tree * (100).bit_count() ** 0.5 and own < 0.5 * plain * 100**0.5


def test_a_run_is_accounted_by_its_real_cohorts_and_resumes(need, tmp_path):
    dp, own = need("dp_accounting"), aggregator(4.0, seed=0)
    process = learning.build_fed_avg(linear(2), optax.sgd(0.1), aggregator=own)
    c = matrix(own.mechanism.decays, own.mechanism.scales, 8)
    for period in (4, 2):
        settings = {"cohorts": [[f"c{n % period}"] for n in range(8)], "delta": 1e-5}
        run = train(process, clients(4), rounds=8, **settings)
        exact = dp.get_epsilon_gaussian(4 / worst_norm(c, 8 // period, period), 1e-5)
        assert run.privacy.epsilon == pytest.approx(exact)
    train(process, clients(4), rounds=3, directory=tmp_path, **settings)
    resumed = train(process, clients(4), rounds=8, directory=tmp_path, **settings)
    assert np.array_equal(resumed.weights, run.weights) and resumed.history == run.history
    with pytest.raises(ValueError, match="gains nothing from random sampling"):
        train(process, clients(4), rounds=1, sampling_rate=0.5)


def test_what_the_bound_does_not_cover_is_refused():
    with pytest.raises(ValueError, match="sum of the scales"):
        Buffered(1.0, decays=(0.5, 0.5), scales=(0.7, 0.7))
    with pytest.raises(ValueError, match="fixed clip_norm"):
        aggregator(clip_norm=aggregators.Quantile(0.5))
    with pytest.raises(ValueError, match="from 1 to 100000"):
        aggregator(rounds=10**9)
    with pytest.raises(TypeError, match="HandPicked"):
        aggregator(participation=privacy.Poisson(0.1))
