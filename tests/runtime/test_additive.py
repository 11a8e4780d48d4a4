"""An additive Python computation may get several clients at once, where that cannot show."""

import numpy as np
import pytest

import covey
from covey import analytics
from covey.data import FromTensorSlicesClientData
from covey.runtime.local import worker

RANDOM = np.random.default_rng(0)
ROWS = {str(i): RANDOM.integers(1, 9, 1 + i % 7, np.int32) for i in range(80)}
CLIENTS = FromTensorSlicesClientData(ROWS)
TOTALS = [int(rows.sum()) for rows in ROWS.values()]


def totalling(seen, **promises):
    @covey.python_computation("int32*", returns="int32", **promises)
    def total(dataset):
        seen.append(dataset.num_examples)
        return int(dataset.columns().sum())

    return total


def run(question, ids=None):
    return covey.federated_computation(question, "{int32*}@CLIENTS")(CLIENTS.datasets(ids))


@pytest.mark.parametrize("ids", [None, [str(i) for i in RANDOM.choice(80, 64, replace=False)]])
def test_a_sum_takes_one_call_for_each_shard(ids):
    total = totalling(seen := [], additive=True)
    found = run(lambda data: covey.federated_sum(covey.federated_map(total, data)), ids)
    assert found == sum(TOTALS[int(i)] for i in ids or ROWS)
    assert len(seen) == 16


def test_the_rows_of_one_call_are_bounded(monkeypatch):
    monkeypatch.setattr(worker, "POOLED_ROWS", 1)
    total = totalling(seen := [], additive=True)
    assert run(lambda data: covey.federated_sum(covey.federated_map(total, data))) == sum(TOTALS)
    assert len(seen) == 80


def with_sum(other):
    return lambda totals: (covey.federated_sum(totals), other(totals))[::-1]


SQUARE = covey.python_computation("int32", returns="int32", additive=True)(lambda x: x * x)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (covey.federated_max, max(TOTALS)),
        (lambda totals: totals, TOTALS),
        (lambda totals: covey.federated_secure_sum(totals, max(TOTALS)), sum(TOTALS)),
        (lambda _: covey.federated_sum(covey.federated_value(1, covey.CLIENTS)), 80),
        (lambda t: covey.federated_sum(covey.federated_map(SQUARE, t)), np.square(TOTALS).sum()),
    ],
)
def test_any_other_use_of_the_results_keeps_clients_apart(use, expected):
    total = totalling([], additive=True)
    found = run(lambda data: with_sum(use)(covey.federated_map(total, data)))
    assert np.array_equal(found[0], expected)
    assert found[1] == sum(TOTALS)


@pytest.mark.parametrize("promises", [{}, {"additive": True, "pure": False}])
def test_without_the_promise_each_client_has_a_call(promises):
    total = totalling(seen := [], **promises)
    run(lambda data: covey.federated_sum(covey.federated_map(total, data)))
    assert len(seen) == 80


def test_only_the_sum_by_key_is_additive():
    @covey.python_computation(returns="<str,int64[?]>", additive=True)
    def keyed(dataset):
        return "all\n", [int(dataset.columns().sum())]

    def greatest(codes, size, rows):
        return np.array([rows[codes == code].max() for code in range(size)])

    for options, expected in (({}, sum(TOTALS)), ({"reduce": greatest}, max(TOTALS))):
        _, rows = run(
            lambda data, o=options: analytics.aggregate_by_key(
                covey.federated_map(keyed, data), **o
            )
        )
        assert rows.tolist() == [expected]


def test_an_error_names_its_client():
    @covey.python_computation("int32*", returns="int32", additive=True)
    def refuse(dataset):
        if dataset.num_examples >= 7:
            raise ValueError("too many")
        return 0

    with pytest.raises(ValueError, match="too many") as error:
        run(
            lambda data: covey.federated_sum(covey.federated_map(refuse, data)),
            [str(i) for i in range(80) if i % 7 != 6 or i == 6],
        )
    assert "in client '6'" in "".join([str(error.value), *getattr(error.value, "__notes__", [])])
