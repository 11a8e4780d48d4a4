"""The built-in aggregations against Python's exact arithmetic."""

import random
from fractions import Fraction

import numpy as np
import pytest
from runtime.runtimes import RUNTIMES

import covey

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def aggregation(operator, *members, python=False):
    def body(*values):
        if python:
            same = covey.python_computation(returns=lambda type_: type_)(lambda x: x)
            values = [covey.federated_map(same, value) for value in values]
        return operator(*values)

    return covey.federated_computation(body, *(f"{{{member}}}@CLIENTS" for member in members))


@pytest.mark.parametrize("way", [*RUNTIMES, "python", "sequence"])
@pytest.mark.parametrize(
    "dtype",
    [d if d in ("int8", "uint64") else pytest.param(d, marks=pytest.mark.slow) for d in INTEGERS],
)
def test_an_integer_sum_fails_only_if_the_true_total_does_not_fit(dtype, way):
    rng, limits, outcomes = random.Random(dtype), np.iinfo(dtype), set()
    total = aggregation(covey.federated_sum, dtype, python=way == "python")
    if way == "sequence":
        total = covey.federated_computation(covey.sequence_sum, f"{dtype}*")
    edges = [limits.min, limits.max, limits.max // 2, limits.min // 2, limits.min + 1, 1, 0, 0]
    with RUNTIMES.get(way, RUNTIMES["local"])():
        for _ in range(25):
            values = rng.choices(edges, k=rng.randint(1, 4))
            if limits.min:  # partial sums that leave the range, and come back
                values += [limits.max] * 10 + [-limits.max] * 10
                rng.shuffle(values)
            outcomes.add(fits := limits.min <= sum(values) <= limits.max)
            if fits:
                assert repr(total(values)) == repr(np.dtype(dtype).type(sum(values)))
            else:
                with pytest.raises(OverflowError, match=dtype):
                    total(values)
    assert outcomes == {True, False}


@pytest.mark.parametrize("python", [False, True])
def test_a_float_sum_has_the_same_bits_for_any_number_of_workers(python):
    total = aggregation(covey.federated_sum, "float32", python=python)
    many = np.random.default_rng(0).choice([1e8, 1, -1e8], 500)
    for values in ([1e8, 1, -1e8], many):
        found = set()
        for workers in (1, 2, 3, 8):
            with covey.runtime.local(workers):
                found.add(total(values).tobytes())
        assert len(found) == 1


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("value", "weight", "tolerance"),
    [("float64", "int64", 1e-14), ("float16", "uint8", 1e-3), ("float32", "float16", 1e-6)],
)
def test_a_weighted_mean_does_not_overflow_its_small_types(runtime, value, weight, tolerance):
    rng = random.Random(0)
    values = [rng.randrange(1000, 2000) for _ in range(600)]
    weights = [rng.randrange(256) for _ in values]
    exact = Fraction(sum(map(int.__mul__, values, weights)), sum(weights))
    with RUNTIMES[runtime]():
        mean = aggregation(covey.federated_mean, value, weight)(values, weights)
    assert mean.dtype == value and float(mean) == pytest.approx(float(exact), rel=tolerance)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_extremes_keep_infinities_and_nans(runtime):
    both = aggregation(lambda x: (covey.federated_min(x), covey.federated_max(x)), "float32[3]")
    values = [[np.inf, -np.inf, 1]] * 20 + [[np.inf, -np.inf, np.nan]] + [[np.inf, -np.inf, 2]] * 20
    with RUNTIMES[runtime]():
        np.testing.assert_array_equal(both(values), [[np.inf, -np.inf, np.nan]] * 2)


@pytest.mark.parametrize("type_", ["float32*", "{float32*}@CLIENTS"])
def test_a_long_sequence_sum_does_not_stall(type_):
    total = covey.federated_computation(covey.sequence_sum, type_)
    for rows in ([2**24] + [1] * 100, [1, np.inf, 1], [-np.inf, np.inf, 1]):
        np.testing.assert_array_equal(total(rows if type_ == "float32*" else [rows]), sum(rows))


def test_weights_that_overflow_are_an_error_and_not_a_mean_of_zero():
    with pytest.raises(OverflowError, match="weights"):
        aggregation(covey.federated_mean, "float32", "float32")([1e-3, 3e-3], [3e38, 3e38])
