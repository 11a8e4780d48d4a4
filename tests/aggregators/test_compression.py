"""Quantisation, sparsification, the secure sum and sampling."""

import numpy as np
import pytest
from aggregating import Rounds, normal

import covey
from covey import aggregators as agg
from covey.aggregators.compression import hadamard


def test_top_k_matches_numpy_and_sends_only_k():
    rows, weights = normal(6, 100), np.arange(6)
    rounds = Rounds(agg.top_k_mean(0.07), 100)
    sparse = rows * (np.abs(rows) >= np.sort(np.abs(rows))[:, -7, None])
    expected = np.average(sparse, axis=0, weights=weights)
    np.testing.assert_allclose(rounds(rows, weights), expected, atol=1e-6)
    assert rounds.measured["bytes_uploaded"] == 6 * (7 * 8 + 8)


@pytest.mark.parametrize("width", [8, 1024])
def test_hadamard_matches_its_definition(width):
    signs = (-1.0) ** np.bitwise_count(np.arange(width)[:, None] & np.arange(width))
    rows = normal(2, width)
    np.testing.assert_allclose(hadamard(rows), rows @ signs / width**0.5, atol=1e-5)


def numpy_quantized(rows, weights, bits, rng):
    """Suresh et al., with other random numbers, for one block."""
    index = np.arange(rows.shape[1])
    rotation = (-1.0) ** np.bitwise_count(index[:, None] & index) / len(index) ** 0.5
    rotation = rng.choice([-1, 1], (len(index), 1)) * rotation
    rotated = rows @ rotation
    low, step = rotated.min(1, keepdims=True), np.ptp(rotated, 1, keepdims=True) / (2**bits - 1)
    levels = np.floor((rotated - low) / step + rng.random(rows.shape))
    return np.average(low + levels * step, axis=0, weights=weights) @ rotation.T


@pytest.mark.parametrize("bits", [1, 4, 16])
@pytest.mark.slow
def test_quantisation_is_unbiased_with_the_error_of_the_paper(bits):
    # Equal clients: if they rounded alike, their errors would not cancel.
    rows, weights = np.tile(normal(64), (4, 1)), [1, 2, 2, 3]
    rows[:, 0] = 30  # without the rotation, this would make the error far larger
    rounds, rng = Rounds(agg.quantized_mean(bits), 64), np.random.default_rng(0)
    errors = np.array([rounds(rows, weights) for _ in range(60)]) - rows[0]
    expected = np.array([numpy_quantized(rows, weights, bits, rng) for _ in range(60)]) - rows[0]
    assert errors.std() == pytest.approx(expected.std(), rel=0.1)
    assert np.abs(errors.mean(axis=0)).max() < 4.5 * expected.std() / 60**0.5
    assert rounds.measured["bytes_uploaded"] == 4 * (64 * bits // 8 + 16)


@pytest.mark.slow
def test_quantisation_over_several_blocks_repeats_for_any_number_of_workers():
    rows, rounds = normal(3, 2500), Rounds(agg.quantized_mean(8), 2500)
    results = []
    for workers in (1, 2):
        with covey.runtime.local(workers=workers):
            results.append(rounds.process.next(rounds.state, list(rows), [1] * 3).result)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], rows.mean(axis=0), atol=0.03)


@pytest.mark.slow
def test_the_secure_sum_is_within_a_step_for_each_client_and_unbiased():
    rows, rounds = normal(6, 50), Rounds(agg.secure_sum(2.0, bits=4), 50)
    rows[0, 0], rows[:, 1] = np.nan, 0
    results = np.array([rounds(rows, [1, 0, 5, 1, 1, 1]) for _ in range(100)])
    errors = results - np.clip(rows[2:], -2, 2).sum(axis=0)
    assert np.abs(errors).max() < 4 * 2 / 7
    assert np.abs(errors.mean(axis=0)).max() < 4 * (2 / 7) / 100**0.5
    assert not results[:, 1].any()
    assert rounds.measured["clamped"] == (np.abs(rows[2:]).max(axis=1) > 2).sum()
    assert rounds.measured["rejected"] == 1
    assert covey.explain(rounds.process.next).count("upload ") == 1
    assert "to federated_secure_sum_bitwidth" in covey.explain(rounds.process.next)


@pytest.mark.slow
def test_a_secure_sum_of_too_many_clients_is_an_error():
    rounds = Rounds(agg.secure_mean(1.0, bits=24), 1)
    assert rounds(np.ones((256, 1))) == [1]
    with pytest.raises(OverflowError):
        rounds(np.ones((257, 1)))


@pytest.mark.slow
def test_a_sample_is_uniform_over_the_clients_with_a_weight():
    rounds, counts = Rounds(agg.sample(2), 1), np.zeros(70)
    rows, weights = np.arange(70.0)[:, None], (np.arange(70) < 10) * np.arange(1, 71)
    for _ in range(150):
        result = rounds(rows, weights)
        (a,), (b,) = rounds.measured["sample"]
        assert a != b
        assert result == (a + b) / 2
        counts[[int(a), int(b)]] += 1
    assert counts[:10].sum() == 300
    assert ((counts[:10] - 30) ** 2 / 30).sum() < 27.9  # chi-squared with 9 degrees, at 99.9%
    rounds(rows[3:5], [0, 1])
    assert rounds.measured["sample"].tolist() == [[4.0]]
