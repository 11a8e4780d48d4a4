import collections
import dataclasses
import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from runtime.conformance import plain
from runtime.runtimes import RUNTIMES

import covey

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples/top_words_tensorflow.py"


@pytest.fixture
def tf(need):
    return need("tensorflow")


def test_result_types_are_found_by_tracing(tf):
    @covey.tf_computation(tf.TensorSpec([None, 2], tf.float64), tf.string)
    def describe(x, name):
        return {"z": tf.reduce_sum(x, 0), "name": name + "é", "rows": x[:, 0], "n": [1, 2.5]}

    assert str(describe.type_signature) == (
        "(<x=float64[?,2],name=str> -> <z=float64[2],name=str,rows=float64[?],n=<int32,float32>>)"
    )
    result = describe([[1, 2], [3, 2**-40]], "東京")
    assert list(result) == ["z", "name", "rows", "n"]
    assert plain(result) == {"z": [4, 2 + 2**-40], "name": "東京é", "rows": [1, 3], "n": [1, 2.5]}


def test_tensorflow_specs_are_types(tf):
    spec = {"y": tf.TensorSpec(None, tf.bfloat16), "x": tf.TensorSpec([None], tf.string)}
    assert str(covey.to_type(spec)) == "<y='bfloat16'(shape=None),x=str[?]>"
    assert str(covey.to_type(tf.data.DatasetSpec(spec["x"]))) == "str[?]*"


@pytest.mark.parametrize(
    ("element", "values"),
    [
        ("int64", [2**40, -1]),
        ("bfloat16[2]", [[1, 2]]),
        ("str", ["é", ""]),
        ("str", [b"\xff\x00"]),
        ("str[?]", [["a", "é"], [], ["b"]]),
        ("<y=int32[?],x=float32[?,2]>", [{"y": [1], "x": [[1, 2]]}, {"y": [2], "x": [[3, 4]]}]),
        ("<int32[?,?],bool>", [[[[1, 2]], True], [[[3], [4]], False]]),
        ("'int32'(shape=None)", [1, [2], [[3, 4]]]),
    ],
)
def test_sequences_go_in_and_come_out(tf, element, values):
    twice = covey.tf_computation(f"{element}*")(lambda ds: ds.repeat(2))
    assert twice.type_signature.result.is_equivalent_to(f"{element}*")
    assert plain(twice(values)) == values * 2
    assert len(twice([])) == 0


def test_containers_reach_the_code(tf):
    Pair = collections.namedtuple("Pair", "b a")
    Box = dataclasses.make_dataclass("Box", ["pair", "items"])
    swap = covey.tf_computation(lambda box: Box(Pair(box.pair.a, box.pair.b), box.items[::-1]))
    assert swap(Box(Pair(1, 2), [3, 4])) == Box(Pair(2, 1), [4, 3])
    total = covey.tf_computation(covey.SequenceType(Box(Pair(int, int), [int, int])))(
        lambda ds: ds.reduce(0, lambda total, row: total + row["pair"].a * row["items"][1])
    )
    assert total([Box(Pair(1, 2), [3, 4])] * 2) == 16


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_tf_datasets_are_clients_data_for_any_backend(tf, runtime):
    own = covey.tf_computation(
        lambda ds: ds.reduce(np.int64(0), lambda total, batch: total + tf.reduce_sum(batch))
    )

    @covey.federated_computation("{int64[?]*}@CLIENTS")
    def program(data):
        sums = covey.sequence_sum(covey.sequence_map(lambda batch: batch.sum(), data))
        return covey.federated_map(own, data), sums

    with RUNTIMES[runtime]():
        found = program([tf.data.Dataset.range(size).batch(3) for size in range(20)])
    assert found == ([sum(range(size)) for size in range(20)],) * 2


def test_sequence_operators_take_a_tf_dataset(tf):
    program = covey.federated_computation("int32*")(
        lambda x: (covey.sequence_map(lambda v: v + 1, x), covey.sequence_sum(x))
    )
    assert plain(program(tf.data.Dataset.from_tensor_slices([1, 2, 3]))) == [[2, 3, 4], 6]


def test_lookup_tables(tf):
    @covey.tf_computation("str[?]")
    def ids(words):
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "é"], [0, 1])
        return tf.lookup.StaticHashTable(pairs, -1).lookup(words)

    program = covey.federated_computation("{str[?]}@CLIENTS")(lambda x: covey.federated_map(ids, x))
    with covey.runtime.local(workers=4):
        assert plain(program([["é", "b", "a"]] * 40)) == [[1, -1, 0]] * 40


def test_tensorflow_computations_call_each_other(tf):
    double = covey.tf_computation(lambda x: x * 2)
    add = covey.tf_computation("float32", "float32")(lambda a, b: a + b)
    assert covey.tf_computation("float32")(lambda x: add(double(x), 1))(3) == 7
    with pytest.raises(covey.FederatedTypeError, match="expects float32 but got int32"):
        covey.tf_computation("int32")(lambda x: add(x, 1))
    with pytest.raises(covey.FederatedTypeError, match="not a tf_computation"):
        covey.tf_computation("int32")(lambda x: covey.jax_computation(abs, "int32")(x))


def test_random_draws_are_never_shared(tf):
    draw = covey.tf_computation(lambda: tf.random.uniform([], dtype=tf.float64))
    program = covey.federated_computation(
        lambda: [covey.federated_eval(draw, covey.CLIENTS) for _ in range(2)]
    )
    with covey.runtime.local(num_clients=3):
        assert len(set(np.ravel(program()))) == 6


def test_what_cannot_work_is_refused(tf):
    with pytest.raises(covey.FederatedTypeError, match=r"(?s)creates a tf.Variable.*test_tensorf"):
        covey.tf_computation("int32")(lambda x: tf.Variable(0).assign_add(x))
    with pytest.raises(covey.FederatedTypeError, match="RaggedTensor"):
        covey.tf_computation("str[?]")(tf.strings.split)
    with pytest.raises(covey.FederatedTypeError, match="returns nothing"):
        covey.tf_computation("int32")(lambda x: None)
    with pytest.raises(covey.PlacementError, match="federated_map"):
        covey.tf_computation("int32@SERVER")(lambda x: x)


def test_a_pickled_computation_keeps_the_values_it_was_traced_with(tf, need):
    steps = [covey.tf_computation("int32")(lambda x: tf.add(x, n)) for n in range(3)]  # noqa: B023
    copies = pickle.loads(need("cloudpickle").dumps(steps))
    assert [step(10) for step in copies] == [10, 11, 12]


def test_the_example_finds_tffs_top_words(tf, shared, capsys):
    path = shared / "data/shakespeare.csv"
    runpy.run_path(str(EXAMPLE))["main"]([str(path), "--client", "speaker", "--text", "snippets"])
    expected = json.loads((shared / "reference/tff_top_words.json").read_text(encoding="utf-8"))
    assert capsys.readouterr().out.splitlines() == [f"{w} {n}" for w, n in expected["top_30"]]
