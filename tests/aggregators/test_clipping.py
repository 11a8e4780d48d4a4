import numpy as np
import pytest
from aggregating import Rounds, normal

from covey import aggregators as agg

ROWS = normal(30, 4) * np.linspace(0.1, 2, 30, dtype=np.float32)[:, None]
WEIGHTS = np.arange(30) % 4
NORMS = np.linalg.norm(ROWS, axis=1)


def test_the_norm_spans_all_tensors():
    process = agg.clipped(agg.sum(), max_norm=1.0).create("<float32,float32>")
    assert process.next(process.initialize(), [(3, 4)], [1]).result == pytest.approx((0.6, 0.8))


def test_adaptive_clipping_follows_the_paper():
    rounds, limit = Rounds(agg.clipped(agg.mean(), agg.Quantile(0.8, initial=0.5)), 4), 0.5
    for _ in range(150):
        bounded = ROWS * np.minimum(1, limit / NORMS)[:, None]
        expected = np.average(bounded, axis=0, weights=WEIGHTS)
        np.testing.assert_allclose(rounds(ROWS, WEIGHTS), expected, atol=1e-5)
        assert rounds.measured["clipped"] == (NORMS[WEIGHTS > 0] > limit).sum()
        assert rounds.measured["clipped_above"] == pytest.approx(limit, rel=1e-5)
        limit *= np.exp(-0.2 * ((NORMS[WEIGHTS > 0] <= limit).mean() - 0.8))
    assert limit == pytest.approx(np.quantile(NORMS[WEIGHTS > 0], 0.8), rel=0.1)
    before = rounds.state
    rounds(ROWS, 0 * WEIGHTS)
    assert rounds.state == before


def test_zeroing_keeps_the_weight_and_estimates_the_quantile_itself():
    rounds = Rounds(agg.zeroed(agg.mean(), agg.Quantile(0.9, initial=1.0, multiplier=2.0)), 4)
    expected = np.average(ROWS * (NORMS <= 2)[:, None], axis=0, weights=WEIGHTS)
    np.testing.assert_allclose(rounds(ROWS, WEIGHTS), expected, atol=1e-6)
    assert rounds.measured["zeroed"] == (NORMS[WEIGHTS > 0] > 2).sum()
    share = (NORMS[WEIGHTS > 0] <= 1).mean()
    assert rounds.state["estimate"] == pytest.approx(np.exp(0.2 * (0.9 - share)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_no_magnitude_gets_past_the_clip(dtype):
    rounds, range_ = Rounds(agg.clipped(agg.sum(), 1e-25), 4, dtype), np.finfo(dtype)
    for size in [*np.geomspace(1e-24, float(range_.max) / 2, 25), range_.max]:
        result = rounds(np.array([[size, -size, size, size]], dtype))
        np.testing.assert_allclose(result / 5e-26, [1, -1, 1, 1], rtol=10 * range_.eps)
    assert not rounds(np.zeros((1, 4))).any()


@pytest.mark.slow
def test_wrappers_compose_and_count_each_rejection_once():
    inner = agg.clipped(agg.clipped(agg.median(), 3.0), 5.0)
    rounds = Rounds(agg.zeroed(inner, 100.0), 1)
    assert rounds([[1.0], [np.nan], [4.0], [9.0], [-np.inf], [500.0]]) == [2.0]  # of 1, 3, 3, 0
    counts = {"zeroed": 1, "clipped": 1, "inner_clipped": 2, "rejected": 2, "voters": 4}
    assert {name: rounds.measured[name] for name in counts} == counts
