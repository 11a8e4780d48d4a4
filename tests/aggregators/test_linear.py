import numpy as np
import pytest
from aggregating import Rounds, normal

from covey import aggregators as agg


def test_mean_and_sum_match_numpy():
    rows, weights = normal(40, 3), np.arange(40) % 7
    expected = np.average(rows, axis=0, weights=weights)
    np.testing.assert_allclose(Rounds(agg.mean(), 3)(rows, weights), expected, atol=1e-6)
    expected = rows[weights > 0].sum(axis=0)
    np.testing.assert_allclose(Rounds(agg.sum(), 3)(rows, weights), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mean_of_narrow_floats_neither_stalls_nor_overflows(dtype):
    assert Rounds(agg.mean(), 1, dtype)(np.full((600, 1), 64.0), [2000] * 600) == [64]
