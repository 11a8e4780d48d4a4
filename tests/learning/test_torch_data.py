"""PyTorch's `Dataset` and `DataLoader` as clients' data, and Hugging Face's tables."""

import random

import numpy as np
import pytest
from learning.catalogue import CLASSES, TABLE, one_round, same

import covey
from covey import learning
from covey.data import ClientData

pytestmark = pytest.mark.slow

SPEC = "<x=float32[?,5],y=int32[?]>"


@pytest.fixture
def torch(need):
    torch = need("torch")
    torch.manual_seed(0)
    return torch


def items(torch, noise=0.0, reads=None):
    class Items(torch.utils.data.Dataset):
        targets = CLASSES.tolist()

        def __len__(self):
            return len(TABLE)

        def __getitem__(self, index):
            draw = torch.rand(()).item() + np.random.random() + random.random()
            if reads is not None:
                reads.append((index, draw))
            return torch.tensor(TABLE[index]) + noise * draw, int(CLASSES[index])

    return Items()


def linear(torch, engine="native"):
    loss = torch.nn.CrossEntropyLoss()
    return learning.from_torch(torch.nn.Linear(5, 3), loss=loss, input_spec=SPEC, engine=engine)


def test_every_form_trains_as_the_same_rows_in_arrays_do(torch, tmp_path):
    data, model = torch.utils.data, linear(torch, "auto")
    tensors = data.TensorDataset(torch.tensor(TABLE), torch.tensor(CLASSES).long())

    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(tensors)

    expected, _ = one_round(model, torch.optim.Adam, {"x": TABLE, "y": CLASSES}, epochs=2)
    process = learning.build_fed_avg(model, torch.optim.Adam, epochs=2)
    forms = [
        ClientData.from_function(["a"], lambda _, source=source: data.DataLoader(source, 4))
        for source in (tensors, items(torch), Stream())
    ]
    rows = ClientData.from_function(["a"], lambda _: items(torch))
    forms.append(rows.preprocess(lambda ds: ds.map(lambda row: row).take(10).batch(4)))
    for number, clients in enumerate(forms):
        run = covey.program.train(process, clients, rounds=1, directory=tmp_path / str(number))
        same(run.weights.trainable["weight"], expected.trainable["weight"])
        assert run.history[0]["train"]["num_examples"] == 20
    with pytest.raises(TypeError, match="Batch the dataset"):
        covey.program.train(process, rows, rounds=1)


@pytest.mark.parametrize("engine", ["native", "compiled"])
def test_augmentation_and_order_are_seeded_and_fresh_in_each_epoch(torch, engine):
    reads = []
    source = items(torch, 0.1, reads)
    clients = ClientData.from_function(
        list("ab"), lambda _: torch.utils.data.DataLoader(source, 4, True)
    )
    process = learning.build_fed_avg(linear(torch, engine), torch.optim.SGD, epochs=2)
    cohort = list(clients.datasets())
    assert cohort[0].num_examples == 10 and not reads

    def draws(workers):
        reads.clear()
        with covey.runtime.local(workers=workers):
            return covey.program.train(process, clients, rounds=2).history, list(reads)

    before = torch.get_rng_state()
    (history, first), (again, second) = draws(1), draws(3)
    assert history == again and sorted(first) == sorted(second)
    assert len({draw for _, draw in first}) == len(first) == 2 * 2 * 2 * 10
    assert len({tuple(i for i, _ in first[at : at + 10]) for at in range(0, 80, 10)}) == 8
    assert torch.equal(before, torch.get_rng_state())


def test_the_algorithms_shuffle_reaches_a_loader_that_reads_in_order(torch):
    reads = []
    loader = torch.utils.data.DataLoader(items(torch, reads=reads), 4)
    process = learning.build_fed_avg(linear(torch), torch.optim.SGD, epochs=2, shuffle=True)
    process.next(process.initialize(), [loader])
    first, second = ([index for index, _ in part] for part in (reads[:10], reads[10:]))
    assert first != second and sorted(first) == sorted(second) == list(range(10))


def test_a_partition_of_a_dataset_is_that_of_its_arrays_and_stays_lazy(torch):
    reads, options = [], {"label": 1, "alpha": 0.5, "seed": 3}
    source = torch.utils.data.Subset(items(torch, reads=reads), range(9, -1, -1))
    lazy = covey.data.partition_dirichlet(source, 3, **options)
    assert len(dict(reads)) < 10
    arrays = covey.data.partition_dirichlet((TABLE[::-1], CLASSES[::-1]), 3, **options)
    for ours, theirs in zip(lazy.datasets(), arrays.datasets(), strict=True):
        assert ours.is_lazy
        np.testing.assert_array_equal([x for x, _ in ours], theirs.columns()[0])


def test_a_hugging_face_table_is_read_as_it_shows_itself(need):
    table = need("datasets").Dataset.from_dict({"site": list("abab"), "age": [1, 2, 3, 4]})
    clients = covey.data.read_table(table.select([3, 2, 0]), client="site")
    ages = {name: clients.dataset(name).columns()["age"].tolist() for name in clients.client_ids}
    assert ages == {"a": [3, 1], "b": [4]}
    assert covey.data.read_table({"one": table, "two": table}).client_ids == ["one", "two"]
    with pytest.raises(covey.InputError, match="has a transform"):
        covey.data.read_table(table.with_transform(lambda rows: rows), client="site")


def test_data_that_is_made_from_the_global_generator_leaves_dropout_alone(torch):
    def make(client_id):
        torch.manual_seed(int(client_id))
        rows = {"x": torch.randn(200, 5).numpy(), "y": np.zeros(200, np.int32)}
        return covey.Dataset.from_tensor_slices(rows).batch(20)

    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(5, 3))
    options = {"loss": torch.nn.CrossEntropyLoss(), "input_spec": SPEC, "engine": "native"}
    process = learning.build_fed_avg(learning.from_torch(module, **options), torch.optim.SGD)
    clients, histories = ClientData.from_function(map(str, range(16)), make), []
    for workers in (1, 4):
        with covey.runtime.local(workers=workers):
            histories.append(covey.program.train(process, clients, rounds=1).history)
    assert histories[0] == histories[1]


def test_preprocessing_reads_no_item_and_may_repeat(torch):
    reads = []
    rows = ClientData.from_function(["a"], lambda _: items(torch, reads=reads))
    twice = rows.preprocess(lambda ds: ds.batch(4)).preprocess(lambda ds: ds.repeat(2))
    assert twice.dataset("a").num_examples == 20 and not reads
    in_memory = twice.preprocess(lambda ds: ds.unbatch()).dataset("a")
    assert in_memory._table.multiplied  # so privacy for each row refuses it


def test_a_random_split_is_the_same_in_every_round_and_for_the_test_rows(torch):
    def part(number):
        def make(_):
            shuffled = torch.utils.data.Subset(items(torch), np.random.permutation(10))
            return torch.utils.data.random_split(shuffled, [6, 4])[number]

        return ClientData.from_function(["a"], make)

    train, test = part(0), part(1)
    first, again, held = ([x[0] for x, _ in each.dataset("a")] for each in (train, train, test))
    assert first == again and sorted(first + held) == sorted(TABLE[:, 0])


@pytest.mark.parametrize("form", ["loader", "rows", "batches", "mapped"])
@pytest.mark.parametrize("trainer", ["from_torch", "fit"])
def test_a_datasets_own_generator_is_seeded_and_fresh_in_each_pass(torch, form, trainer):
    draws = []

    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.rng = np.random.default_rng()

        def __len__(self):
            return 4

        def __getitem__(self, index):
            draws.append(self.rng.random() if form != "mapped" else torch.rand(()).item())
            return TABLE[index], 0

    def fit(weights, data, info):
        loader = torch.utils.data.DataLoader(data, 2) if form == "rows" else data
        return weights, sum(len(y) for _ in range(2) for _, y in loader), {}

    process = learning.build_fed_avg(learning.from_functions({"w": 0.0}, fit=fit))
    if trainer == "from_torch":
        process = learning.build_fed_avg(linear(torch), torch.optim.SGD, epochs=2)
    clients = covey.data.partition_iid(Noisy(), 2)
    if form == "loader":
        clients = ClientData.from_function(["a"], lambda _: torch.utils.data.DataLoader(Noisy(), 2))
    elif (form, trainer) != ("rows", "fit"):
        clients = clients.preprocess(lambda ds: ds.batch(2))
    if form == "mapped":
        clients = clients.preprocess(lambda ds: ds.map(lambda batch: batch))

    def two_rounds():
        draws.clear()
        state = process.initialize()
        for _ in range(2):
            state, _ = process.next(state, clients.datasets())
        return sorted(draws)

    first = two_rounds()
    assert len(set(first)) == len(first) == 2 * 2 * 4 and first == two_rounds()


def test_fit_can_put_a_partition_of_tensors_in_a_loader(torch):
    def fit(weights, data, info):
        total = sum(x.sum(0) for x, _ in torch.utils.data.DataLoader(data, 4, shuffle=True))
        return {"mean": total / len(data), "low": torch.ones(1).bfloat16()}, len(data), {}

    tensors = torch.utils.data.TensorDataset(torch.tensor(TABLE), torch.tensor(CLASSES))
    start = {"mean": torch.zeros(5), "low": torch.zeros(1).bfloat16()}
    process = learning.build_fed_avg(learning.from_functions(start, fit=fit))
    run = covey.program.train(process, covey.data.partition_iid(tensors, 3), rounds=1)
    same(run.weights["mean"], TABLE.mean(0))
    assert (run.weights["low"].dtype.name, run.weights["low"][0]) == ("bfloat16", 1)


def test_a_resumed_run_notices_any_row_of_a_loaders_tensors(torch, tmp_path):
    def clients(last):
        rows = torch.utils.data.TensorDataset(torch.tensor([0, 1, last]))
        return ClientData.from_function(["a"], lambda _: torch.utils.data.DataLoader(rows, 2, True))

    model = learning.from_functions({"w": 0.0}, fit=lambda weights, *_: (weights, 1, {}))
    process = learning.build_fed_avg(model)
    for rounds in (1, 2):
        covey.program.train(process, clients(2), rounds=rounds, directory=tmp_path)
    with pytest.raises(covey.program.RunError, match="other settings or data"):
        covey.program.train(process, clients(3), rounds=3, directory=tmp_path)


def test_a_stream_that_can_be_read_only_once_is_refused(torch):
    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = zip(TABLE, CLASSES, strict=True)

        def __iter__(self):
            return self.rows

    process = learning.build_fed_avg(linear(torch), torch.optim.SGD)
    with pytest.raises(covey.InputError, match="start from the beginning"):
        process.next(process.initialize(), [torch.utils.data.DataLoader(Once(), 4)])


def test_a_stream_of_varying_length_is_read_to_its_end(torch):
    lengths = iter([2, 5])  # when it is counted, and when it is trained on

    class Growing(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(TABLE[: next(lengths)], CLASSES, strict=False)

    process = learning.build_fed_avg(linear(torch), torch.optim.SGD)
    _, metrics = process.next(process.initialize(), [torch.utils.data.DataLoader(Growing(), 1)])
    assert metrics["train"]["num_examples"] == 5


@pytest.mark.parametrize(
    "steps",
    [
        lambda ds: ds.batch(4).map(lambda batch: (2 * batch[0], batch[1])),
        lambda ds: ds.batch(4).map(lambda batch: (2 * batch[0], batch[1])).take(2),
        lambda ds: ds.batch(4).repeat(2).take(4),
        lambda ds: ds.repeat(2).batch(4),
        lambda ds: ds.repeat(2, reshuffle=1).batch(4),
    ],
)
def test_lazy_steps_are_reshuffled_as_they_are_on_arrays(torch, steps):
    def passes(rows):
        batches = steps(ClientData.from_function(["a"], lambda _: rows).dataset("a"))
        return batches.is_lazy, [x.tolist() for x, _ in batches.repeat(2, reshuffle=7)]

    _, expected = passes(covey.Dataset.from_tensor_slices((TABLE, CLASSES)))
    assert passes(items(torch)) == (True, expected)


def test_repeated_rows_of_a_loader_are_refused_for_privacy_once_they_are_in_memory(torch):
    loader = torch.utils.data.DataLoader(items(torch), 4)
    batches = ClientData.from_function(["a"], lambda _: loader).dataset("a")
    learning.kit.require_original_rows(batches.unbatch())
    with pytest.raises(covey.InputError, match="each row once"):
        learning.kit.require_original_rows(batches.repeat(2).take(len(batches)).unbatch())
