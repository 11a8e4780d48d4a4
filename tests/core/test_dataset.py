"""Random chains of Dataset methods, checked against the same steps on plain lists."""

import pickle
import random
from collections import Counter

import numpy as np
import pytest

import covey
from covey import Dataset

METHODS = "take skip repeat reshuffle shuffle filter unique map flat_map batch batch"


def plain(element):
    """A row as (n, word, vector), or a batch as a list of those."""
    n, word, vector = (np.asarray(element[key]).tolist() for key in ("n", "word", "vector"))
    if isinstance(n, list):
        return list(zip(n, word, map(tuple, vector), strict=True))
    return n, word, tuple(vector)


def listed(dataset):
    return list(map(plain, dataset))


def start(rng):
    numbers = np.array([rng.randrange(6) for _ in range(rng.choice([0, 1, 5, 12, 20]))], np.int32)
    words = np.array([f"é{n}" for n in numbers], object)
    vectors = np.stack([numbers, -numbers], axis=1).astype(np.float32)
    dataset = Dataset.from_tensor_slices({"n": numbers, "word": words, "vector": vectors})
    return dataset._owned_by("me"), [(n, f"é{n}", (n, -n)) for n in numbers.tolist()]


def rows_of(elements, batched):
    return [row for batch in elements for row in batch] if batched else elements


def step(rng, ds, want, batched):
    """Applies one random method to both."""
    k = rng.randrange(5)
    match rng.choice(
        [
            "take",
            "skip",
            "repeat",
            "reshuffle",
            "shuffle",
            "filter",
            "unique",
            "map",
            "flat_map",
            "batch",
            "batch",
        ]
    ):
        case "take":
            return ds.take(3 * k), want[: 3 * k], batched
        case "skip":
            return ds.skip(k), want[k:], batched
        case "repeat":
            return ds.repeat(k % 3), want * (k % 3), batched
        case "reshuffle":
            result = ds.repeat(2, reshuffle=k)
            got = listed(result)
            assert list(map(len, got)) == list(map(len, want)) * 2
            for epoch in (got[: len(want)], got[len(want) :]):
                assert sorted(rows_of(epoch, batched)) == sorted(rows_of(want, batched))
            return result, got, batched
        case "shuffle":
            order = Dataset.from_tensor_slices(np.arange(len(want))).shuffle(seed=k)
            assert sorted(order) == list(range(len(want)))
            return ds.shuffle(seed=k), [want[at] for at in order], batched
        case "filter":
            kept = [e for e in want if sum(row[0] for row in rows_of([e], batched)) % 3]
            return ds.filter(lambda e: np.sum(e["n"]) % 3), kept, batched
        case "unique":
            return ds.unique(), [e for at, e in enumerate(want) if e not in want[:at]], batched
        case "map":

            def add(e):
                return list(map(add, e)) if isinstance(e, list) else (e[0] + k, *e[1:])

            return ds.map(lambda e: e | {"n": e["n"] + k}), list(map(add, want)), batched
        case "flat_map" if not batched:
            copies = [e for e in want for _ in range(e[0] % 3)]
            return ds.flat_map(lambda e: [e] * (e["n"] % 3)), copies, False
        case "flat_map":
            return ds.flat_map(lambda e: [e, e]), [e for e in want for _ in range(2)], True
        case _ if batched:
            return ds.unbatch(), rows_of(want, True), False
    return ds.batch(k + 1), [want[at : at + k + 1] for at in range(0, len(want), k + 1)], True


@pytest.mark.parametrize("seeds", range(0, 400, 100))
def test_chains_of_methods_agree_with_lists(seeds):
    for seed in range(seeds, seeds + 100):
        rng = random.Random(seed)
        (ds, want), batched = start(rng), False
        types = {False: ds.element_type, True: ds.batch(1).element_type}
        for _ in range(6):
            before, earlier = ds, want
            ds, want, batched = step(rng, ds, want, batched)
            assert listed(ds) == want, seed
            assert listed(before) == earlier, seed
            assert ds.element_type == types[batched], seed
            assert (len(ds), ds.size, ds._owner) == (len(want), len(want), "me")
            assert ds.num_examples == len(rows_of(want, batched))
        assert plain(ds.columns()) == rows_of(want, batched)
        assert ds.reduce([], lambda seen, e: [*seen, plain(e)]) == want
        assert listed(pickle.loads(pickle.dumps(ds))) == want
        assert listed(Dataset.from_elements(list(ds), ds.element_type)) == want
        if batched:
            check_padding(ds, want)


def check_padding(ds, want):
    padded = ds.reduce_padded([], lambda seen, batch, mask: [*seen, (plain(batch), mask.tolist())])
    assert len({len(batch) for batch, _ in padded}) <= 1
    for (batch, mask), real in zip(padded, want, strict=True):
        assert len(real) <= ds.batch_size
        assert batch == real + real[-1:] * (len(batch) - len(real))
        assert mask == [at < len(real) for at in range(len(batch))]


def test_shuffles_are_uniform():
    ds = Dataset.from_tensor_slices([0, 1, 2])
    counts = Counter(tuple(ds.shuffle(seed=seed)) for seed in range(600))
    assert len(counts) == 6
    assert all(abs(count - 100) < 4 * np.sqrt(600 * 5 / 36) for count in counts.values())


def test_reshuffling_differs_between_passes():
    first, second = Dataset.from_tensor_slices(range(20)).repeat(2, reshuffle=0).batch(20)
    assert first.tolist() != second.tolist()


def test_a_dataset_cannot_be_changed():
    x = np.zeros((2, 2))
    ds = Dataset.from_tensor_slices(x)
    x[:] = 1
    with pytest.raises(ValueError, match="read-only"):
        next(iter(ds))[0] = 2
    assert not ds.columns().any()


def test_elements_of_different_sizes():
    ds = Dataset.from_elements([{"a": [1], "b": "x"}, {"a": [], "b": "y"}, {"a": [2, 3], "b": "z"}])
    assert str(ds.element_type) == "<a=int32[?],b=str>"
    assert [row["a"].tolist() for row in ds.skip(1).repeat(2)] == [[], [2, 3]] * 2
    with pytest.raises(ValueError, match="differ in size"):
        ds.batch(2)


def test_client_seeds_differ():
    ds = Dataset.from_tensor_slices([1])
    assert len({ds._owned_by(owner).batch(2).client_seed for owner in ("7", "007", 7, 8)}) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: ds.batch(0), "at least 1"),
        (lambda ds: ds.take(-1), "at least 0"),
        (lambda ds: ds.skip(1.5), "integer"),
        (lambda ds: ds.shuffle(seed=None), "seed"),
        (lambda ds: ds.unbatch(), r"\.batch\(n\)"),
        (lambda ds: ds.reduce_padded(0, max), r"\.batch\(n\)"),
        (lambda ds: ds.from_elements([]), "element_type"),
        (lambda ds: ds.from_tensor_slices({"a": [1], "b": [1, 2]}), "a has 1, b has 2"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Dataset.from_tensor_slices([1, 2]))


@pytest.mark.parametrize(("rows", "kept"), [(2, 0), (6, 6), (7, 6)])
def test_drop_remainder_leaves_out_a_short_batch(rows, kept):
    def total(data):
        batches = data.batch(3, drop_remainder=True)
        assert str(batches.element_type) == "int32[?]"
        return batches.reduce(0, lambda sum_, x: sum_ + x.sum()), batches.num_examples

    data = covey.Dataset.from_tensor_slices(list(range(rows)))
    assert total(data) == covey.jax_computation("int32*")(total)(data) == (sum(range(kept)), kept)
