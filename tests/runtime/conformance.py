"""What every runtime must do. A runtime's tests run each of `CASES` on it:

    @pytest.mark.parametrize("case", conformance.CASES, ids=lambda case: case.__name__)
    def test_conformance(case):
        case(lambda num_clients=None: covey.runtime.local(num_clients=num_clients))

The cases define their functions inside themselves, so that those can be sent to other processes.
"""

import collections
import dataclasses

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import covey
from covey import CLIENTS, SERVER

CASES = []


def case(function):
    CASES.append(function)
    return function


def plain(value):
    """Nested Python lists, dicts and scalars, for comparing with `==`."""
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple | covey.Dataset):
        return [plain(child) for child in value]
    return np.asarray(value, object if isinstance(value, str | bytes) else None).tolist()


def variance_program():
    @covey.federated_computation("{float32}@CLIENTS")
    def variance(x):
        mean = covey.federated_broadcast(covey.federated_mean(x))
        return covey.federated_mean(covey.federated_map(lambda x, m: (x - m) ** 2, (x, mean)))

    return variance


@case
def two_stages(runtime):
    with runtime():
        assert variance_program()([1.0, 2.0, 3.0, 6.0]) == 3.5


@case
def clients_keep_values_between_stages(runtime):
    @covey.federated_computation("{int32}@CLIENTS")
    def program(x):
        kept = x = covey.federated_map(lambda x: x * 3, x)
        for _ in range(3):
            total = covey.federated_broadcast(covey.federated_sum(x))
            x = covey.federated_map(lambda x, t, k: (x + t) % 101 + k, (x, total, kept))
        return x, covey.federated_max(x)

    kept = x = np.arange(37) * 3
    for _ in range(3):
        x = (x + x.sum()) % 101 + kept
    with runtime():
        assert plain(program(list(range(37)))) == [x.tolist(), x.max()]


@case
def closures_and_nested_calls(runtime):
    add = covey.jax_computation(lambda a, b: a + b)

    @covey.federated_computation("int32", "{int32}@CLIENTS")
    def program(offset, x):
        @covey.federated_computation("int32")
        def shift(value):
            return add(value, offset)

        @covey.federated_computation("{int32}@CLIENTS")
        def with_x(y):
            return covey.federated_map(add, (x, covey.federated_map(shift, y)))

        return covey.federated_sum(with_x(with_x(x)))

    with runtime():
        assert program(100, [1, 2, 3]) == 3 * 6 + 2 * 300


@case
def accumulators_grow_in_the_order_of_the_clients(runtime):
    @covey.federated_computation("{int32[?]}@CLIENTS")
    def joined(x):
        def join(a, b):
            return jnp.concatenate([a, b])

        return covey.federated_aggregate(x, np.zeros(0, np.int32), join, join, lambda a: a)

    clients = [[client] * (client % 2 + 1) for client in range(5)]
    with runtime():
        assert joined(clients).tolist() == [x for own in clients for x in own]


@case
def merges_keep_the_order_of_the_clients(runtime):
    @covey.federated_computation("{int32*}@CLIENTS")
    def digits(data):
        def join(a, b):
            return (a[0] * b[1] + b[0]) % 9973, a[1] * b[1] % 9973

        own = covey.federated_map(lambda x: (x, 10), covey.sequence_sum(data))
        return covey.federated_aggregate(own, (0, 1), join, join, lambda a: a[0])

    sizes = [(7 * client) % 10 for client in range(1, 71)]
    with runtime():
        assert digits([[1] * size for size in sizes]) == int("".join(map(str, sizes))) % 9973


@case
def strings_and_python_computations(runtime):
    @covey.python_computation("str*", returns="str[?]")
    def words(lines):
        return [word for line in lines for word in line.split()]

    @covey.python_computation("str[?]", "str[?]", returns="str[?]")
    def union(a, b):
        return sorted({*a, *b})

    @covey.federated_computation("{str*}@CLIENTS", "str@SERVER")
    def program(lines, mark):
        own = covey.federated_map(words, lines)
        glue = covey.python_computation(returns="str")(lambda own, mark: mark.join(own))
        report = covey.python_computation(returns="str")(lambda found: " ".join(found))
        return (
            covey.federated_map(glue, (own, covey.federated_broadcast(mark))),
            covey.federated_aggregate(own, [], union, union, report),
        )

    with runtime():
        result = program([["naïve 東京", "a"], [], ["a 🙂"]], "·")
    assert result == (["naïve·東京·a", "", "a·🙂"], "a naïve 東京 🙂")


@case
def jax_and_python_in_one_stage(runtime):
    @covey.federated_computation("{float32[2]}@CLIENTS")
    def program(x):
        largest = covey.python_computation(returns="float32")(lambda x: x.max())
        x = covey.federated_map(largest, covey.federated_map(lambda x: x * 2, x))
        return covey.federated_mean(covey.federated_map(lambda x: x + 1, x), weight=x)

    with runtime():
        assert program([[1, 0.5], [2, 3]]) == (3 * 2 + 7 * 6) / 8


@case
def an_empty_cohort(runtime):
    @covey.federated_computation("{int32}@CLIENTS")
    def program(x):
        total = covey.federated_broadcast(covey.federated_sum(x))
        y = covey.federated_map(lambda a, b: a + b, (x, total))
        return y, covey.federated_sum(y), covey.federated_min(y)

    with runtime():
        assert program([]) == ([], 0, 2**31 - 1)
        with pytest.raises(ValueError, match="no clients"):
            variance_program()([])


@case
def the_number_of_clients_comes_from_the_runtime(runtime):
    @covey.federated_computation("int32@SERVER")
    def program(x):
        index = covey.federated_index()
        own = covey.federated_map(lambda x, i: x + i, (covey.federated_broadcast(x), index))
        return own, covey.federated_sum(covey.federated_eval(lambda: 1, CLIENTS))

    with runtime(num_clients=20):
        assert program(5) == (list(range(5, 25)), 20)
    with runtime(), pytest.raises(ValueError, match="num_clients"):
        program(5)


@case
def batched_datasets_of_any_size(runtime):
    @covey.federated_computation("{<x=float32[?,2],y=int32[?]>*}@CLIENTS")
    def program(data):
        def padded(total, batch, mask):
            return total + jnp.where(mask, batch["y"], 0).sum()

        def own(ds):
            sums = ds.reduce(jnp.zeros(2), lambda total, batch: total + batch["x"].sum(0))
            return sums, ds.reduce_padded(0, padded), ds.size

        return covey.federated_sum(covey.federated_map(own, data))

    sizes = [0, 1, 3, 4, 10]
    columns = ({"x": np.ones((n, 2), "f4"), "y": np.arange(n, dtype="i4")} for n in sizes)
    with runtime():
        result = program([covey.Dataset.from_tensor_slices(own).batch(3) for own in columns])
    assert plain(result) == [[18, 18], 0 + 0 + 3 + 6 + 45, 0 + 1 + 1 + 2 + 4]


@case
def a_lazy_cohort(runtime):
    clients = covey.data.FromTensorSlicesClientData({f"c{n}": [n] * n for n in range(1, 30)})
    program = covey.federated_computation("{int32*}@CLIENTS")(covey.sequence_sum)
    with runtime():
        assert program(clients.datasets(["c7", "c2", "c29"])) == [49, 4, 841]


@case
def selection(runtime):
    @covey.federated_computation("{int32[2]}@CLIENTS", "float32[3]@SERVER")
    def program(keys, table):
        rows = covey.federated_select(keys, 2, table, lambda table, key: table[key])
        return rows, covey.federated_sum(covey.sequence_sum(rows))

    with runtime():
        assert plain(program([[2, 0], [1, 1]], [1, 10, 100])) == [[[100, 1], [10, 10]], 121]
        with pytest.raises(ValueError, match=r"key 3 is outside \[0, 2\]"):
            program([[3, 0]], [1, 10, 100])


@case
def integer_sums_are_exact_or_refused(runtime):
    wide = covey.federated_computation("{int64}@CLIENTS")(covey.federated_sum)
    narrow = covey.federated_computation("{int32}@CLIENTS")(covey.federated_sum)
    with runtime():
        assert wide([2**30] * 10) == 10_737_418_240
        assert wide([2**62 + 1, 2**62, -(2**62)]) == 2**62 + 1
        with pytest.raises(OverflowError, match="int32"):
            narrow([2**30] * 10)


@case
def wide_and_narrow_floats(runtime):
    @covey.federated_computation("{float64}@CLIENTS", "{bfloat16}@CLIENTS")
    def program(wide, narrow):
        wide = covey.federated_map(lambda x: x + 2.0**-40, wide)
        return covey.federated_mean(wide), covey.federated_sum(narrow)

    with runtime():
        mean, total = program([1.0] * 512, [1.0] * 512)
    assert (mean, mean.dtype) == (1 + 2.0**-40, np.float64)
    assert (total, total.dtype) == (512, ml_dtypes.bfloat16)


@case
def containers_come_back_as_they_were_written(runtime):
    Pair = collections.namedtuple("Pair", "b a")

    @dataclasses.dataclass
    class State:
        weights: dict
        pair: Pair

    @covey.federated_computation("{int32}@CLIENTS")
    def program(x):
        own = covey.federated_map(lambda x: State({"z": x, "a": -x}, Pair(x * 2, [x])), x)
        return covey.federated_sum(own), covey.federated_value("done", SERVER)

    with runtime():
        state, text = program([1, 2])
    assert (state, text) == (State({"z": 3, "a": -3}, Pair(6, [3])), "done")
    assert list(state.weights) == ["z", "a"] and type(state.pair) is Pair


@case
def a_clients_error_reaches_the_caller(runtime):
    @covey.python_computation("int32", returns="int32")
    def fragile(x):
        return 6 // int(x)

    program = covey.federated_computation("{int32}@CLIENTS")(
        lambda x: covey.federated_sum(covey.federated_map(fragile, x))
    )
    with runtime():
        with pytest.raises(ZeroDivisionError):
            program([1, 2, 0, 3])
        assert program([1, 2, 3]) == 11
