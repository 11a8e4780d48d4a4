import functools

import numpy as np
import pytest

import covey
from covey import data

PARTITIONS = [
    data.partition_iid,
    functools.partial(data.partition_skewed, sigma=3),
    functools.partial(data.partition_dirichlet, label="y", alpha=0.05),
    functools.partial(data.partition_shards, label="y", shards_per_client=1),
]


def table(size, labels=10):
    return {"row": np.arange(size), "y": np.arange(size) % labels}


def shares(clients, field="row"):
    return [dataset.columns()[field].tolist() for dataset in clients.datasets()]


def sizes(clients):
    return np.array(list(map(len, clients.datasets())))


@pytest.mark.parametrize("partition", PARTITIONS)
def test_every_row_goes_to_exactly_one_client(partition):
    rng = np.random.default_rng(0)
    for seed in range(30):
        count = int(rng.integers(1, 20))
        size = count + int(rng.choice([0, 1, 200]))
        rows = covey.Dataset.from_tensor_slices(table(size + 3)).skip(3)
        clients = partition(rows, count, seed=seed)
        assert clients.client_ids == list(map(str, range(count)))
        assert sorted(np.concatenate(shares(clients))) == list(range(3, size + 3))
        assert sizes(clients).min() >= 1
    first, again, other = (shares(partition(table(99), 9, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("partition", PARTITIONS)
def test_too_few_rows_is_an_error(partition):
    with pytest.raises(ValueError, match="need 6 rows, but there are 5"):
        partition(table(5), 6)


def test_iid_shares_are_equal_and_mixed():
    clients = data.partition_iid(table(1003), 10)
    assert set(sizes(clients)) == {100, 101}
    assert all(len(set(labels)) == 10 for labels in shares(clients, "y"))


def test_skewed_sizes_are_log_normal():
    assert np.log(
        sizes(data.partition_skewed(table(200_000), 500, sigma=0.7))
    ).std() == pytest.approx(0.7, rel=0.1)
    assert set(sizes(data.partition_skewed(table(100), 10, sigma=0))) == {10}
    assert sizes(data.partition_skewed(table(100), 10, sigma=1000, min_size=4)).min() == 4


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_proportions_have_the_right_variance(alpha):
    clients = data.partition_dirichlet(table(200_000, 200), 10, label="y", alpha=alpha)
    proportions = np.stack([np.bincount(y, minlength=200) for y in shares(clients, "y")]) / 1000
    assert proportions.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


@pytest.mark.parametrize(("alpha", "min_size"), [(0.01, 1), (0.01, 10), (0.01, 500), (1e-9, 10)])
def test_a_tiny_alpha_ends_and_keeps_labels_few(alpha, min_size):
    clients = data.partition_dirichlet(
        table(50_000), 100, label="y", alpha=alpha, min_size=min_size
    )
    assert sorted(np.concatenate(shares(clients))) == list(range(50_000))
    assert sizes(clients).min() >= min_size
    assert np.median([len(set(labels)) for labels in shares(clients, "y")]) <= 2


def test_shards_give_few_labels():
    words = np.array(list("abcdefghij"))[np.arange(2000) % 10]
    clients = data.partition_shards((np.arange(2000), words), 50, label=1)
    assert set(sizes(clients)) == {40}
    assert {len(set(labels)) for labels in shares(clients, 1)} == {1, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_size": 3}, "need 6 rows"),
        ({"alpha": 0}, "alpha"),
        ({"alpha": np.nan}, "alpha"),
        ({"label": "z"}, "no field 'z'"),
        ({"label": "x"}, "no class"),
    ],
)
def test_impossible_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        data.partition_dirichlet(
            table(4) | {"x": [0.5] * 4}, 2, **{"label": "y", "alpha": 1} | options
        )


def test_a_split_within_clients():
    whole = {f"c{size}": table(size) for size in (1, 2, 10, 99)}
    clients = data.FromTensorSlicesClientData(whole)
    train, test = data.split_within_clients(clients, 0.2, seed=1)
    assert sizes(test).tolist() == [0, 1, 2, 20]
    for kept, held, everything in zip(shares(train), shares(test), shares(clients), strict=True):
        assert sorted(kept + held) == everything
    # Neither the other clients nor where the data is held changes a client's split.
    lazy = data.ClientData.from_function(["c99", "c10"], clients.dataset)
    lazy_train, lazy_test = data.split_within_clients(lazy, 0.2, seed=1)
    assert (shares(lazy_train), shares(lazy_test)) == (shares(train)[:1:-1], shares(test)[:1:-1])
    other = data.split_within_clients(lazy, 0.2, seed=2)[1]
    assert shares(other) != shares(lazy_test)
    assert other._fingerprint() != lazy_test._fingerprint()


def test_every_position_is_held_out_equally_often():
    clients = data.read_table({"id": np.arange(20_000) // 5, "row": np.arange(20_000) % 5}, "id")
    held = data.split_within_clients(clients, 0.2)[1].pooled().columns()["row"]
    np.testing.assert_allclose(np.bincount(held), 800, atol=4 * np.sqrt(4000 * 0.2 * 0.8))


def test_a_split_across_clients():
    clients = data.partition_iid(table(100), 20)
    train, test = data.split_across_clients(clients, 0.25)
    assert (len(train), len(test)) == (15, 5)
    assert sorted(train.client_ids + test.client_ids, key=int) == clients.client_ids
    assert shares(test)[0] == shares(clients)[int(test.client_ids[0])]
    assert test.client_ids != data.split_across_clients(clients, 0.25, seed=1)[1].client_ids
    with pytest.raises(KeyError):
        train.dataset(test.client_ids[0])
    with pytest.raises(ValueError, match=r"must lie in \(0, 1\)"):
        data.split_across_clients(clients, 20)
    with pytest.raises(ValueError, match="One client"):
        data.split_across_clients(data.partition_iid(table(5), 1))


@pytest.mark.parametrize("seed", range(5))
def test_a_test_set_is_dealt_like_the_training_set_although_each_lacks_a_class(seed):
    train, test = table(900, 9), table(450, 9)
    test["y"] += 1
    clients = data.partition_dirichlet(train, 7, label="y", alpha=0.1, seed=seed)
    alike = data.partition_like(
        test, clients.preprocess(lambda d: d.batch(8)), label="y", seed=seed
    )
    assert alike.client_ids == clients.client_ids
    assert sorted(row for own in shares(alike) for row in own) == list(range(450))
    for theirs, mine in zip(shares(clients, "y"), shares(alike, "y"), strict=True):
        expected = [0, *(theirs.count(y) / 2 for y in range(1, 9)), 50 * len(theirs) / 900]
        assert all(abs(mine.count(y) - count) < 1 for y, count in enumerate(expected))
    by_size = sizes(data.partition_like(test, clients))
    assert np.abs(np.array(by_size) - np.array(sizes(clients)) / 2).max() < 1
