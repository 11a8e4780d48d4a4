import json
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import covey
from covey.data import ClientData, FromTensorSlicesClientData, read_table


@pytest.fixture
def clients():
    return FromTensorSlicesClientData(
        {
            "b": {"x": [1.0, 2.0, 3.0], "word": ["one", "two", "três"]},
            "a": {"word": ["four"], "x": [4.0]},
        }
    )


def xs(dataset):
    return [element["x"].tolist() for element in dataset]


# Where covey differs from TFF on purpose. Every other record holds as it is.
OURS = {
    "empty_later_client": (ValueError, "'b' has no data"),  # at once, not when it is read
    "no_clients": (ValueError, "no clients"),
    "key_mismatch": (TypeError, "'b'.*lacks the field 'x'"),
    "dtype_mismatch": (TypeError, "'b'.*float32, not int32"),
    "bare_array": [1, 2],
}
RECORDS = [
    *OURS,
    *("basic", "empty_first_client", "empty_columns", "unknown_id"),
    *("container_mismatch", "column_length_mismatch"),
]


@pytest.mark.parametrize("name", RECORDS)
def test_tff_record(shared, name):
    records = json.loads((shared / "reference/tff_core.json").read_text())
    records = {r["name"][12:]: r for r in records if r["name"].startswith("client_data/")}
    assert sorted(records) == sorted(RECORDS)
    record = records[name]
    data = {"a": np.array(record["input"]["a"])} if name == "bare_array" else record["input"]
    client_id = record["program"].split("'")[-2]
    want = OURS.get(name, record.get("output"))
    if want is None:
        kinds = {"KeyError": KeyError, "TypeError": TypeError, "ValueError": ValueError}
        want = kinds[record["error"]], "client '[abz]'"
    if isinstance(want, tuple):
        with pytest.raises(want[0], match=want[1]):
            clients = FromTensorSlicesClientData(data)
            assert name == "unknown_id", "only an unknown id fails late"
            clients.dataset(client_id)
        return
    clients = FromTensorSlicesClientData(data)
    got = json.dumps(list(clients.dataset(client_id)), default=lambda value: value.tolist())
    assert json.loads(got) == want
    assert clients.client_ids == record.get("client_ids", ["a"])
    assert str(clients.element_type) == record.get("type_signature", "int64")


def test_fields_are_matched_by_key(clients):
    assert list(clients.dataset("a")) == [{"x": 4.0, "word": "four"}]
    assert xs(clients.pooled()) == [1, 2, 3, 4]
    assert len(clients) == 2


def test_the_data_is_copied():
    x = np.zeros(2)
    clients = FromTensorSlicesClientData({"a": x})
    x[0] = 9
    assert list(clients.dataset("a")) == [0, 0]


def test_batched_clients_are_views_of_one_shared_table(clients):
    b, a = clients.preprocess(lambda ds: ds.batch(2)).datasets()
    assert b._table is a._table
    assert b._table.shared
    assert (b._owner, a._owner) == ("b", "a")
    assert xs(b) == [[1, 2], [3]]


def test_pooling_keeps_each_clients_batches(clients):
    assert xs(clients.preprocess(lambda ds: ds.batch(2)).pooled()) == [[1, 2], [3], [4]]


def test_cohorts_read_nothing_until_they_are_used():
    asked = []
    clients = ClientData.from_function(map(str, range(100)), lambda i: asked.append(i) or [int(i)])
    cohort = clients.preprocess(lambda ds: ds.repeat(2)).datasets(["7", "3", "7"])
    assert (len(cohort), asked) == (3, [])
    assert [list(ds) for ds in cohort] == [[7, 7], [3, 3], [7, 7]]
    assert asked == ["7", "3", "7"]


def test_a_cohort_is_an_argument_at_clients(clients):
    total = covey.python_computation("<x=float32,word=str>*", returns="float32")(
        lambda ds: sum(row["x"] for row in ds)
    )

    @covey.federated_computation("{<x=float32,word=str>*}@CLIENTS")
    def grand_total(data):
        return covey.federated_sum(covey.federated_map(total, data))

    assert grand_total(clients.datasets()) == 10


def test_empty_datasets_fit_any_type(clients):
    late = clients.preprocess(lambda ds: ds.filter(lambda r: r["x"] > 3).map(lambda r: r["word"]))
    assert str(late.element_type) == "str"
    assert [list(ds) for ds in late.datasets()] == [[], ["four"]]
    assert str(late.dataset("b").element_type) == "str"
    assert list(late.preprocess(lambda ds: []).pooled()) == []


def test_clients_made_on_demand_must_agree():
    data = {"a": [np.zeros(2, np.int32)], "b": [np.zeros(3, np.int32)]}
    with pytest.raises(TypeError, match=r"'b' differs.*'a'.*int32\[3\], not int32\[2\]"):
        list(ClientData.from_function(data, data.get).datasets())
    declared = ClientData.from_function(data, data.get, element_type="int64[?]")
    assert [row.shape for row in declared.pooled()] == [(2,), (3,)]


def test_a_function_that_fails_names_the_client(clients):
    with pytest.raises(ZeroDivisionError, match="client 'a'"):
        clients.preprocess(lambda ds: ds.take(1 // (len(ds) - 1))).pooled()


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (["a", "b", "a"], ValueError, "'a' occurs more than once"),
        ([1, 2], TypeError, "is a str"),
        ("ab", TypeError, "list of client ids"),
        ([], ValueError, "no clients"),
    ],
)
def test_bad_ids_are_refused(ids, error, message):
    with pytest.raises(error, match=message):
        ClientData.from_function(ids, lambda _: [1])


def test_ids_are_not_copied_and_cannot_be_changed(clients):
    assert clients.client_ids is clients.preprocess(lambda ds: ds).client_ids
    with pytest.raises(TypeError, match="copy"):
        random.Random(0).shuffle(clients.client_ids)
    assert clients.datasets(np.array(["a"])).client_ids == ["a"]


def test_sources_work_from_threads_and_after_pickling(clients, need):
    batched = clients.preprocess(lambda ds: ds.batch(2))
    copy = pickle.loads(need("cloudpickle").dumps(batched))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: xs(copy.dataset(i)), ["a", "b"] * 20))
    assert results == [[[4]], [[1, 2], [3]]] * 20


def test_the_fingerprint_names_what_changed():
    def fingerprint(site=("a", "a", "b"), x=(1, 2, 3), s=("p", "q", "r"), batch=2):
        clients = read_table({"site": list(site), "x": list(x), "s": list(s)}, client="site")
        return clients.preprocess(lambda ds: ds.batch(batch))._fingerprint()

    def changed(**changes):
        return [key for key, value in fingerprint(**changes).items() if value != base[key]]

    base = fingerprint()
    assert changed() == []
    assert changed(site="aac") == ["client ids"]
    assert "element type" in changed(x=(1.0, 2, 3))
    for change in ({"x": (1, 2, 4)}, {"s": "pqs"}, {"site": "abb"}, {"batch": 1}):
        assert changed(**change) == ["content"]


@pytest.mark.slow
def test_importing_loads_no_reader():
    heavy = "{'duckdb', 'pyarrow', 'pandas', 'PIL', 'pooch', 'tensorflow'}"
    code = f"import sys, covey.data; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_tensorflow_datasets_go_in_and_come_out(clients, need):
    tf = need("tensorflow")
    assert clients.output_types == {"x": tf.float32, "word": tf.string}
    batched = clients.preprocess(lambda ds: ds.batch(2))
    assert batched.output_shapes["x"].as_list() == [None]
    words = batched.create_tf_dataset_for_client("b").as_numpy_iterator()
    assert [batch["word"].tolist() for batch in words] == [[b"one", b"two"], ["três".encode()]]
    everyone = clients.create_tf_dataset_from_all_clients()
    assert xs(everyone.as_numpy_iterator()) == xs(everyone.as_numpy_iterator()) == [1, 2, 3, 4]
    shuffled = (clients.create_tf_dataset_from_all_clients(seed) for seed in range(6))
    assert {xs(ds.as_numpy_iterator())[0] for ds in shuffled} == {1, 4}
    held = FromTensorSlicesClientData({"c": everyone})
    made = ClientData.from_function(["c"], lambda _: everyone)
    assert list(held.dataset("c")) == list(made.dataset("c")) == list(clients.pooled())
