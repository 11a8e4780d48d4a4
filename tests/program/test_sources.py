import itertools
import json
import zlib
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

import covey
from covey.program import (
    ClientIdDataSource,
    ClientIdDataSourceIterator,
    DatasetDataSource,
    DatasetDataSourceIterator,
    FederatedDataSource,
)
from covey.program.cohorts import randomness, source_bytes

IDS = ["a", "bb", "é"]


def restored(iterator):
    return type(iterator).from_bytes(iterator.to_bytes())


def selecting(k):
    return lambda ids: sorted(ClientIdDataSourceIterator(ids).select(k))


RECORDS = {
    # Our random state, of 51 bytes, follows what TFF writes.
    "to_bytes": lambda ids: ClientIdDataSourceIterator(ids).to_bytes()[:-51].hex(),
    "round_trip": lambda ids: restored(it := ClientIdDataSourceIterator(ids)) == it,
    "round_trip_tuple": lambda ids: restored(it := ClientIdDataSourceIterator(tuple(ids))) == it,
    "federated_type": lambda _: str(ClientIdDataSource(IDS).federated_type),
    **{f"select_{k}": selecting(k) for k in (0, None, 3, 4, -1, 1.0)},
    "empty": ClientIdDataSource,
    "integers": ClientIdDataSource,
    "duplicates": selecting(2),
}
OURS = {"round_trip_tuple": True}  # iterators compare by value, whatever held the ids


@pytest.fixture(scope="module")
def records(shared):
    listed = json.loads((shared / "reference/tff_core.json").read_text(encoding="utf-8"))
    return {r["name"].split("/")[1]: r for r in listed if r["name"].startswith("client_ids/")}


@pytest.mark.parametrize("name", RECORDS)
def test_tff_record(records, name):
    assert records.keys() == RECORDS.keys()
    record = records[name]
    if "error" in record:
        with pytest.raises({"ValueError": ValueError, "TypeError": TypeError}[record["error"]]):
            RECORDS[name](record["input"])
    else:
        expected = OURS.get(name, record.get("output", record.get("type_signature")))
        assert RECORDS[name](record.get("input")) == expected


def test_reads_the_bytes_of_tff(records):
    iterator = ClientIdDataSourceIterator.from_bytes(bytes.fromhex(records["to_bytes"]["output"]))
    assert iterator == ClientIdDataSourceIterator(IDS)
    assert sorted(iterator.select(3)) == IDS


@pytest.mark.parametrize("seed", [None, 3])
def test_a_restored_iterator_continues(seed):
    iterator = ClientIdDataSource(map(str, range(100)), seed=seed).iterator()
    iterator.select(5)
    copy = restored(iterator)
    assert copy == iterator
    assert [copy.select(k) for k in (1, 50, 7)] == [iterator.select(k) for k in (1, 50, 7)]


def test_iterators_of_one_source_agree_only_with_a_seed():
    ids = list(map(str, range(100)))
    seeded, unseeded = ClientIdDataSource(ids, seed=0), ClientIdDataSource(ids)
    assert isinstance(seeded, FederatedDataSource)
    assert seeded.iterator().select(20) == seeded.iterator().select(20)
    assert unseeded.iterator().select(20) != unseeded.iterator().select(20)
    used = seeded.iterator()
    used.select(1)
    assert used != seeded.iterator() != ClientIdDataSource(ids, seed=1).iterator()
    assert unseeded.iterator() != ClientIdDataSource(ids[1:]).iterator()


def test_cut_and_corrupt_bytes_are_refused():
    whole = ClientIdDataSourceIterator(IDS, seed=0).to_bytes()
    cut = [whole[:end] for end in range(len(whole)) if end != len(whole) - 51]
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
        for at, bit in itertools.product(range(len(whole)), range(8))
    ]
    others = [whole + b"x", b"\xff" * 16, source_bytes.pack([]), source_bytes.pack([b"\xff"])]
    for damaged in cut + flipped + others:
        with pytest.raises(ValueError):
            ClientIdDataSourceIterator.from_bytes(damaged)
    with pytest.raises(ValueError, match="corrupt"):
        DatasetDataSourceIterator.from_bytes(whole)


def test_a_later_version_is_named():
    body = ClientIdDataSourceIterator(IDS).to_bytes()[:-4].replace(b"covy\0\1", b"covy\0\2")
    with pytest.raises(ValueError, match="version 2"):
        ClientIdDataSourceIterator.from_bytes(body + zlib.crc32(body).to_bytes(4))


def test_every_ordered_pair_is_as_likely_whatever_came_before():
    iterator = ClientIdDataSource(list("abc"), seed=0).iterator()
    seen = Counter((*iterator.select(2), *iterator.select(2)) for _ in range(3600))
    assert len(seen) == 36
    assert sum((count - 100) ** 2 / 100 for count in seen.values()) < 66.6  # chi-squared, 99.9%


def test_poisson_sampling_takes_each_client_independently():
    key, trials = randomness.key_for(0), 5000
    streams = (randomness.stream_for(key, "cohort", number) for number in range(trials))
    seen = Counter(tuple(randomness.each_with_chance(stream, range(4), 0.3)) for stream in streams)
    expected = {subset: trials * 0.3 ** len(subset) * 0.7 ** (4 - len(subset)) for subset in seen}
    assert len(seen) == 16
    assert sum((seen[s] - mean) ** 2 / mean for s, mean in expected.items()) < 37.7


def test_a_draw_does_no_work_for_clients_that_it_leaves_out():
    population, stream = 10**15, randomness.stream_for(randomness.key_for(0), "cohort", 1)
    assert len(set(randomness.choose(stream, range(population), 100))) == 100
    assert 60 < len(randomness.each_with_chance(stream, range(population), 100 / population)) < 140


DATASETS = {
    "rows": {"x": np.arange(10.0).reshape(5, 2), "y": np.arange(5) % 2 == 0},
    "text": ["é", "", "a b", "\0", "z"],
    "bytes": [b"\xff", b"a"],
    "bfloat16": np.ones((2, 3), ml_dtypes.bfloat16),
    "none": np.zeros((0, 3), np.int64),
}


@pytest.mark.parametrize("name", [*DATASETS, "ragged", "uneven batches"])
def test_datasets_survive_as_bytes(name):
    if name in DATASETS:
        dataset = covey.Dataset.from_tensor_slices(DATASETS[name])
    elif name == "ragged":
        dataset = covey.Dataset.from_elements(
            [{"n": 1, "v": np.ones(2)}, {"n": 2, "v": np.ones(3)}]
        )
    else:
        dataset = covey.Dataset.from_elements([np.ones(2), np.ones(3), np.zeros(1)])
    for one in (dataset, dataset.batch(2)) if name in DATASETS else (dataset,):
        source = DatasetDataSource([one, one.take(1)], seed=1)
        assert str(source.federated_type) == f"{{{one.element_type}*}}@CLIENTS"
        iterator = source.iterator()
        copy = restored(iterator)
        assert copy == iterator
        for found, expected in zip(copy.select(2), iterator.select(2), strict=True):
            assert found.element_type == expected.element_type
            np.testing.assert_equal(list(found), list(expected))


def test_a_dataset_source_reads_only_the_chosen_clients():
    read = []
    clients = covey.data.ClientData.from_function(
        map(str, range(1000)), lambda name: read.append(name) or [int(name)]
    )
    chosen = DatasetDataSource(clients.datasets(), seed=0).iterator().select(3)
    assert [str(next(iter(dataset))) for dataset in chosen] == read


def test_bad_populations_are_refused():
    numbers = covey.Dataset.from_tensor_slices([1, 2])
    with pytest.raises(ValueError, match="no clients"):
        DatasetDataSource([])
    with pytest.raises(ValueError, match="position 1 has str"):
        DatasetDataSource([numbers, ["a"]])
    with pytest.raises(TypeError, match="list of datasets"):
        DatasetDataSource(numbers)
    with pytest.raises(TypeError, match="list of client ids"):
        ClientIdDataSource("abc")
