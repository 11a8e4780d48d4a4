import numpy as np
import pytest
from aggregating import Rounds, normal
from compiling import compilations

import covey
from covey import aggregators as agg
from covey.aggregators import robust


def test_median_and_trimmed_mean_match_numpy_for_any_cohort():
    median, trimmed = Rounds(agg.median(), 3), Rounds(agg.trimmed_mean(0.29), 3)
    for count, cut in [(1, 0), (2, 0), (7, 2), (100, 29)]:
        rows, weights = normal(count, 3), 1 + np.arange(count)
        np.testing.assert_allclose(median(rows, weights), np.median(rows, axis=0), atol=1e-7)
        expected = [np.mean(sorted(column)[cut : count - cut]) for column in rows.T]
        np.testing.assert_allclose(trimmed(rows, weights), expected, atol=1e-6)


def test_the_geometric_median_is_where_the_pulls_of_the_values_cancel():
    rounds = Rounds(agg.geometric_median(), 5000, "float64")
    for seed, count in enumerate([3, 4, 9, 30]):
        rows = normal(count, 5000, seed=seed).astype(np.float64) + 1e6
        rows[: count // 3] *= 1e30
        gaps = rows - rounds(rows)
        assert np.linalg.norm((gaps / np.linalg.norm(gaps, axis=1)[:, None]).sum(0)) < 1e-5


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[0, 0], [2, 0], [1, 9]], [1, 3**-0.5]),  # Fermat's point
        ([[0, 0], [1, 0], [0, 1]], [0.5 - 12**-0.5] * 2),  # the iteration starts on a value
        ([[0, 0], [-5, 1], [5, 1]], [0, 0]),  # an angle of over 120 degrees
        ([[1, 2], [1, 2], [3e38, -3e38]], [1, 2]),
        ([[1, 2]], [1, 2]),
    ],
)
def test_the_geometric_median_of_a_triangle(rows, expected):
    found = Rounds(agg.geometric_median(), 2)(np.float32(rows))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def krum(rows, corrupt, keep):
    rows = rows.astype(np.float64)
    gaps = [sorted(((a - b) ** 2).sum() for b in rows)[1:] for a in rows]
    scores = [sum(own[: len(rows) - corrupt - 2]) for own in gaps]
    return rows[np.argsort(scores)[:keep]].mean(axis=0)


@pytest.mark.parametrize("keep", [1, 4])
@pytest.mark.slow
def test_krum_matches_the_paper_far_from_zero(keep):
    rounds = Rounds(agg.krum(3, keep=keep), 5000, "float64")
    for seed in range(4):
        rows = normal(11, 5000, seed=seed).astype(np.float64) + 1e9
        rows[:3] *= 1e30
        np.testing.assert_allclose(rounds(rows), krum(rows, 3, keep), rtol=0, atol=1e-5)
    np.testing.assert_allclose(rounds(rows[2:7]), krum(rows[2:7], 1, keep), rtol=0, atol=1e-5)


@pytest.mark.parametrize("aggregator", [agg.median(), agg.trimmed_mean(0.25), agg.krum(2)], ids=str)
def test_only_finite_clients_with_a_weight_vote(aggregator):
    rounds = Rounds(aggregator, 2)
    rows = [[3e38, -3e38]] * 2 + [[2, 2]] * 6 + [[np.nan, 0], [0, np.inf]] * 4 + [[0, 0]] * 20
    assert rounds(np.array(rows), [1e6] * 2 + [1] * 14 + [0] * 20).tolist() == [2, 2]
    assert (rounds.measured["voters"], rounds.measured["rejected"]) == (8, 8)
    assert rounds([[np.nan, 1]]).tolist() == [0, 0]
    assert rounds([[5, 1]]).tolist() == [5, 1]


def test_rows_arrive_in_order():
    seen = []
    rounds = Rounds(agg.gathering("spy", lambda rows: seen.append(rows) or rows[0]), 1)
    for runtime in (covey.runtime.local(workers=2), covey.runtime.reference()):
        with runtime:
            rounds(np.arange(150.0)[:, None])
        assert seen.pop().ravel().tolist() == list(range(150))


def test_holding_rows_copies_each_only_a_few_times():
    blocks, copied = (np.zeros((0, 1)),) * 8, 0
    for _ in range(5000):
        before, blocks = blocks, robust._append(blocks, [np.zeros((1, 1))])
        copied += sum(len(new) for new, old in zip(blocks, before, strict=True) if new is not old)
    assert sum(map(len, blocks)) == 5000
    assert copied < 5000 * 2 * np.log2(5000)


@pytest.mark.slow
def test_a_new_cohort_size_compiles_nothing():
    rounds = Rounds(agg.median(), 3)
    with compilations() as found:
        rounds(normal(4, 3))
        first = len(found)
        for count in (1, 9, 50):
            rounds(normal(count, 3))
    assert len(found) == first > 0
