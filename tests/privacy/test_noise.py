import os

import numpy as np
import pytest
from scipy import stats

import covey
from covey import aggregators, analytics
from covey.privacy.noise import keyed_normal


def test_the_noise_is_standard_normal_and_follows_from_its_key():
    noise = keyed_normal(b"one", 200_001)
    assert len(noise) == 200_001 and stats.kstest(noise, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(noise[:100_000], noise[100_001:])[0, 1]) < 0.015
    assert (noise == keyed_normal(b"one", 200_001)).all()
    assert abs(np.corrcoef(noise, keyed_normal(b"two", 200_001))[0, 1]) < 0.015


def noisy_mean(make, state=None):
    process = make(noise_multiplier=1, clip_norm=1, clients_per_round=1).create("float32[5]")
    return process.next(state or process.initialize(), [np.zeros(5, "f4")], [1.0]).result


def noisy_sum():
    privacy = analytics.Privacy(epsilon=1, delta=1e-6, per_client=1)
    return analytics.moments([[0.5]], bounds=(0, 1), privacy=privacy).sum


@pytest.mark.parametrize(
    "release",
    [
        lambda: noisy_mean(aggregators.private_mean),
        lambda: noisy_mean(aggregators.private_tree_mean),
        noisy_sum,
    ],
)
def test_without_a_seed_all_noise_comes_from_the_system_and_none_from_numpy(release, monkeypatch):
    monkeypatch.delattr(np.random, "default_rng")
    assert np.all(release() != release())
    monkeypatch.setattr(os, "urandom", lambda size: (b"repeatable" * size)[:size])
    assert np.all(release() == release())


def test_a_stored_tree_goes_on_with_the_generator_that_it_began_with():
    state = {"round": 0, "estimate": (), "key": np.uint32([1, 2, 3, 4])}
    seeds = np.random.SeedSequence([1, 2, 3, 4], spawn_key=(0, 1))
    expected = np.random.default_rng(seeds).standard_normal(5)
    with covey.runtime.local():
        np.testing.assert_allclose(noisy_mean(aggregators.private_tree_mean, state), expected, 1e-6)
