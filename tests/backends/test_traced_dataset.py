"""A dataset in compiled code is the same as on the host."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from runtime.conformance import plain
from runtime.random_programs import seeds

import covey
from covey import Dataset

ROWS, BATCHES = "int32", "int32[?]"


def random_views(rng, batched):
    """Each is a method's name, its arguments and its keywords."""
    views = []
    for _ in range(rng.randint(1, 4)):
        count, seed = rng.randrange(4), rng.randrange(100)
        choices = [
            ("take", [count + 1], {}),
            ("skip", [count], {}),
            ("shuffle", [], {"seed": seed}),
            ("repeat", [count], {}),
            ("repeat", [count], {"reshuffle": seed}),
            ("map", [lambda x: x * 2 + 1], {}),
            ("unbatch", [], {}) if batched else ("batch", [count + 1], {}),
        ]
        views.append(rng.choice(choices))
        batched ^= views[-1][0].endswith("batch")
    return views, batched


def summary(xp, ds, views, how):
    """A hash that depends on every row, its place, and where the batches end."""
    for name, args, keywords in views:
        ds = getattr(ds, name)(*args, **keywords)

    def step(state, element, mask=True):
        rows = xp.atleast_1d(element) + 1
        weighted = xp.where(mask, rows * xp.arange(1, len(rows) + 1), 0)
        return xp.int32((state * 31 + weighted.sum()) % 10007)

    return getattr(ds, how)(xp.int32(1), step), ds.size


def random_clients(rng, kind):
    rows = [np.arange(n, dtype="i4") + rng.randrange(99) for n in (0, 1, 7, 8, 45)]
    if kind == "irregular":
        cuts = (sorted(rng.sample(range(1, len(r)), len(r) // 3)) for r in rows)
        lists = (np.split(r, at) if len(r) else [] for r, at in zip(rows, cuts, strict=True))
        return [Dataset.from_elements(batches, BATCHES) for batches in lists]
    if kind == "shared":
        clients = covey.data.FromTensorSlicesClientData({str(len(r)): r for r in rows[1:]})
        return list(clients.preprocess(lambda ds: ds.skip(1).batch(3)).datasets())
    datasets = list(map(Dataset.from_tensor_slices, rows))
    sizes = {"regular": [4] * 5, "mixed": [2, 3, 2, 4, 3], "large": [40] * 5, "huge": [999] * 5}
    return list(map(Dataset.batch, datasets, sizes[kind])) if kind in sizes else datasets


@pytest.mark.parametrize("seed", seeds(quick=1, total=21))
def test_random_chains_of_views(seed):
    rng = random.Random(seed)
    kind = ["rows", "regular", "irregular", "shared", "mixed", "large", "huge"][seed % 7]
    clients = random_clients(rng, kind)
    views, batched = random_views(rng, kind != "rows")
    how = rng.choice(["reduce", "reduce_padded"]) if batched else "reduce"
    expected = plain([summary(np, ds, views, how) for ds in clients])
    own = covey.jax_computation(f"{ROWS if kind == 'rows' else BATCHES}*")(
        lambda ds: summary(jnp, ds, views, how)
    )
    program = covey.federated_computation(
        covey.FederatedType(own.type_signature.parameter, covey.CLIENTS)
    )(lambda data: covey.federated_map(own, data))
    with covey.runtime.local(lanes=rng.choice([1, 4])):
        assert plain(program(clients)) == expected, views
    assert plain(own(clients[-1])) == expected[-1], views


@pytest.mark.parametrize(
    "measure",
    [
        lambda ds: ds.num_examples,
        lambda ds: ds.skip(1).num_examples,
        lambda ds: ds.take(2).repeat(3).num_examples,
        lambda ds: ds.map(lambda batch: batch.sum()).num_examples,
        lambda ds: ds.map(lambda batch: jnp.tile(batch, 2)).num_examples,
        lambda ds: ds.batch_size,
        lambda ds: ds.skip(2).shuffle(seed=1).batch_size,
        lambda ds: ds.map(lambda batch: batch.sum()).batch_size or 0,
        lambda ds: len(ds.filter(lambda batch: len(batch) == 3)),
        lambda ds: sum(batch.max() for batch in ds),
    ],
)
def test_sizes_and_python_loops(measure):
    ds = Dataset.from_tensor_slices(range(8)).batch(3)
    assert covey.jax_computation("int32[?]*")(measure)(ds) == measure(ds)


def test_a_very_long_repeat_does_not_wrap():
    first_five = covey.jax_computation("int32*")(
        lambda ds: ds.repeat(2**30).take(5).reduce(0, lambda state, row: 10 * state + row)
    )
    assert first_five([1, 2, 3, 4]) == 12341


def test_padding_never_shows():
    @covey.jax_computation("float32[?]*")
    def total(ds):
        return ds.reduce_padded(0.0, lambda s, batch, mask: s + (mask / batch).sum())

    assert total(Dataset.from_tensor_slices([1.0, 2.0, 4.0]).batch(2)) == 1.75


@pytest.mark.parametrize("size", [1, 2, 4, 33])
def test_accuracy_does_not_depend_on_the_batch_size(size):
    @covey.federated_computation("{int32[?]*}@CLIENTS")
    def accuracy(data):
        own = covey.federated_map(
            lambda ds: (ds.reduce_padded(0, lambda s, b, m: s + (b * m).sum()), ds.num_examples),
            data,
        )
        return covey.federated_map(lambda right, count: right / count, covey.federated_sum(own))

    scores = [[1], [0] * 6 + [1] * 3]
    assert accuracy([Dataset.from_tensor_slices(s).batch(size) for s in scores]) == np.float32(0.4)
