import warnings

import jax
import numpy as np
import pytest
from aggregating import Rounds, normal

from covey import aggregators as agg
from covey import privacy

KINDS = [agg.private_mean, agg.private_tree_mean]


def private(kind=agg.private_mean, **settings):
    return kind(**{"noise_multiplier": 1.0, "clip_norm": 1.0, "clients_per_round": 1} | settings)


def test_the_noise_has_the_stated_deviation_whoever_joins():
    aggregator = private(noise_multiplier=0.5, clip_norm=2.0, clients_per_round=100, seed=0)
    rounds = Rounds(aggregator, 20_000)
    full, empty = rounds(np.zeros((100, 20_000))), rounds([])
    assert [full.std(), empty.std()] == pytest.approx([0.01, 0.01], rel=0.02)
    assert abs(np.corrcoef(full, empty)[0, 1]) < 0.03
    assert rounds.measured["noise_std"] == pytest.approx(0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_each_client_counts_once_and_none_breaks_the_clip(kind):
    rounds = Rounds(private(kind, noise_multiplier=0, clients_per_round=10), 2)
    rows = [[3, 4], [0.1, 0], [np.nan, 1], [-np.inf, 1], [3e38, 0], [9, 9]]
    result = rounds(rows, [1000, 1, 1, 1, np.inf, 0])
    np.testing.assert_allclose(result, [(0.6 + 0.1 + 1) / 10, 0.8 / 10], rtol=1e-6)


def test_without_a_seed_the_state_tells_nothing_of_the_noise():
    process = private().create("float32[4]")
    state = process.initialize()
    assert jax.tree.leaves(state) == [0]
    first, second = (process.next(state, [], []).result for _ in range(2))
    assert (first != second).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_only_a_seed_repeats_the_noise_and_secrets_are_named(kind):
    noise = {tuple(Rounds(private(kind, seed=s), 2)([])) for s in (1, 1, 2, None, None)}
    assert len(noise) == 4
    assert "seed" in str(private(kind, seed=1).mechanism.unprotected)
    unseeded = str(private(kind).mechanism.unprotected)
    assert "seed" not in unseeded
    assert "bytes_uploaded" in unseeded
    assert ("checkpoints" in unseeded) == (kind is agg.private_tree_mean)


@pytest.mark.slow
def test_prefix_sums_of_tree_noise_share_exactly_their_common_nodes():
    def nodes(t):
        return {(level, t >> level) for level in range(t.bit_length()) if t >> level & 1}

    rounds = Rounds(private(agg.private_tree_mean, seed=0), 40_000)
    prefixes = np.cumsum([rounds([]) for _ in range(17)], axis=0)
    expected = [[len(nodes(s) & nodes(t)) for s in range(1, 18)] for t in range(1, 18)]
    np.testing.assert_allclose(np.cov(prefixes), expected, atol=0.1)


@pytest.mark.slow
def test_adaptive_clipping_splits_the_budget():
    norm = agg.Quantile(0.5, initial=2.0)
    rounds = Rounds(private(clip_norm=norm, clients_per_round=20, count_noise=0.625, seed=0), 300)
    limits, noise = [], []
    for _ in range(1500):
        noise.append(rounds([]) / rounds.measured["clip_norm"])
        limits.append(rounds.measured["clip_norm"])
    on_sum, on_count = np.std(noise) * 20, np.std(np.diff(np.log(limits))) / 0.2 * 20
    assert on_count == pytest.approx(0.625, rel=0.06)
    assert on_sum == pytest.approx((1 - 1.25**-2) ** -0.5, rel=0.01)


def test_adaptive_clipping_without_noise_follows_the_paper():
    rows, limit = normal(12, 3), 1.0
    rounds = Rounds(
        private(noise_multiplier=0, clip_norm=agg.Quantile(0.7), clients_per_round=15), 3
    )
    norms = np.linalg.norm(rows, axis=1)
    for _ in range(5):
        result = rounds([*rows, [np.nan] * 3, [0] * 3], [2] * 13 + [0])
        np.testing.assert_allclose(result, np.minimum(1, limit / norms) @ rows / 15, atol=1e-6)
        limit *= np.exp(-0.2 * (((norms <= limit) - 0.5).sum() / 15 + 0.5 - 0.7))


@pytest.mark.parametrize("wrap", [agg.clipped, agg.zeroed])
def test_a_wrapper_keeps_the_guarantee_or_refuses(wrap):
    inner = private(seed=0)
    assert wrap(inner, 5.0).mechanism is inner.mechanism
    rounds, seen = Rounds(wrap(inner, 5.0), 1), []
    for rows in ([[1.0], [2.0]], [[9.0], [np.nan]]):
        rounds(rows)
        seen.append(rounds.measured)
    assert seen[0] == seen[1]
    for private_inside in (inner, wrap(inner, 5.0)):
        with pytest.raises(ValueError, match="would void the guarantee"):
            wrap(private_inside, agg.Quantile(0.5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip_norm": agg.Quantile(0.5), "clients_per_round": 10}, r"2 \* count_noise = 1,"),
        ({"clip_norm": agg.Quantile(0.5), "kind": agg.private_tree_mean}, "fixed clip_norm"),
        ({"count_noise": 1.0}, "needs a clip_norm that adapts"),
        ({"noise_multiplier": -1}, r"\[0, inf\)"),
        ({"clip_norm": np.inf}, "clip_norm must lie in"),
        ({"clients_per_round": 0}, r"\(0, inf\)"),
        ({"seed": -1}, "at least 0"),
    ],
)
def test_impossible_settings_are_refused_with_the_limit(settings, message):
    with pytest.raises(ValueError, match=message):
        private(**settings)


@pytest.mark.parametrize(("share", "passes"), [(1.0, True), (0.25, False)])
@pytest.mark.slow
def test_an_audit_finds_no_more_leakage_than_is_claimed(need, share, passes):
    """One canary far outside the clip is added to a cohort. Any test for it must obey
    `hits <= exp(epsilon) * false alarms + delta`; the rates are bounded by Clopper and Pearson."""
    need("dp_accounting")
    beta, trials = need("scipy.stats").beta, 400
    noise = privacy.noise_multiplier(epsilon=2.0, delta=0.01)
    rounds = Rounds(private(noise_multiplier=noise * share, seed=0), 1)
    without = np.array([rounds([[0.25]]) for _ in range(trials)])
    with_canary = np.array([rounds([[0.25], [1e6]], [1, 50]) for _ in range(trials)])
    found = 0.0
    for threshold in (0.75, 1.25, 2.0):
        hits, alarms = (with_canary > threshold).sum(), (without > threshold).sum()
        least = beta.ppf(0.005, hits, trials - hits + 1) if hits else 0
        most = beta.ppf(0.995, alarms + 1, trials - alarms)
        found = max(found, np.log(max(least - 0.01, 1e-9) / most))
    assert found > 0.2  # the audit does see the canary
    assert (found <= 2.0) == passes


def test_an_adaptive_clip_that_multiplies_the_noise_is_pointed_out():
    settings = {"noise_multiplier": 0.99, "clip_norm": agg.Quantile(0.5)}
    with pytest.warns(UserWarning, match="7.1 times that of a fixed one"):
        agg.private_mean(clients_per_round=10, **settings)
    with warnings.catch_warnings(action="error"):
        agg.private_mean(clients_per_round=10, count_noise=1.98, **settings)
