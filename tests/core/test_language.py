"""Tracing, its refusals, and values on their way in and out."""

import collections
import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from runtime.conformance import plain
from runtime.runtimes import RUNTIMES

import covey
from covey import CLIENTS, SERVER, FederatedTypeError, PlacementError
from covey import federated_computation as computation
from covey import federated_map as fmap

INTS = "{int32}@CLIENTS"
add = covey.jax_computation("int32", "int32")(lambda a, b: a + b)


@pytest.fixture(params=["reference", "local"])
def runtime(request):
    with RUNTIMES[request.param](num_clients=2):
        yield


def identity(type_):
    return computation(type_)(lambda x: x)


@pytest.mark.parametrize(
    ("body", "error", "parts"),
    [
        (lambda s, c: covey.federated_sum(s), PlacementError, f"int32@SERVER {INTS} _broadcast"),
        (lambda s, c: covey.federated_broadcast(c), PlacementError, f"int32@SERVER {INTS} _sum"),
        (lambda s, c: fmap(add, (s, c)), PlacementError, f"int32@SERVER {INTS} _broadcast"),
        (lambda s, c: fmap(add, (c, 1)), PlacementError, f"{INTS} federated_value"),
        (lambda s, c: add(c, c), PlacementError, f"<a=int32,b=int32> {INTS} federated_map"),
        (lambda s, c: fmap(identity("float32"), c), FederatedTypeError, "float32 int32 Convert"),
        (lambda s, c: fmap(identity(INTS), c), PlacementError, f"{INTS} directly"),
        (lambda s, c: identity("int32@CLIENTS")(c), PlacementError, f"{INTS} same"),
        (lambda s, c: covey.federated_mean(c), FederatedTypeError, "int32 Cast"),
        (lambda s, c: c * 2, FederatedTypeError, f"{INTS} federated_map"),
        (lambda s, c: c[0], FederatedTypeError, f"{INTS} local"),
        (lambda s, c: fmap(lambda x: x + s, c), FederatedTypeError, "int32@SERVER argument"),
        (lambda s, c: fmap(lambda x: s, c), FederatedTypeError, "int32@SERVER argument"),
        (lambda s, c: fmap(lambda x, y: x, c), FederatedTypeError, "parameter"),
        (lambda s, c: covey.federated_value(1, "SERVER"), FederatedTypeError, "covey.SERVER"),
    ],
)
def test_a_mistake_is_refused_with_its_line_its_types_and_the_cure(body, error, parts):
    with pytest.raises(error) as caught:
        computation("int32@SERVER", INTS)(body)
    message, _, line = str(caught.value).partition("\n  at ")
    assert line.startswith(f"{__file__}:{body.__code__.co_firstlineno}: (lambda s, c")
    assert all(part in message for part in parts.split()), message


def test_operators_and_traced_values_work_only_in_their_own_body():
    leaked = []
    computation(INTS)(lambda x: leaked.append(x) or x)
    with pytest.raises(FederatedTypeError, match="another federated computation"):
        computation(INTS)(lambda x: covey.federated_sum(leaked[0]))
    with pytest.raises(FederatedTypeError, match="federated_computation"):
        covey.federated_sum([1, 2])


def test_placed_structs_are_indexed_sliced_and_unpacked(runtime):
    @computation("{<a=int32,b=<int32,str>,c=float32>}@CLIENTS")
    def program(x):
        a, (_, text), _ = x
        return a, text, x["c"], x[-1], x[::-2], x.b[0]

    assert program([(1, (2, "é"), 3)]) == ([1], ["é"], [3], [3], [{"c": 3, "a": 1}], [2])


def test_functions_are_arguments_and_results(runtime):
    twice = computation("(int32 -> int32)", INTS)(lambda f, x: fmap(f, fmap(f, x)))
    adder = computation("int32")(lambda n: computation("int32")(lambda x: add(x, n)))
    assert twice(lambda x: x * 3, [1, 2]) == [9, 18]
    assert twice(adder(10), [1, 2]) == [21, 22]
    assert computation("int32", INTS)(lambda n, x: twice(adder(n), x))(5, [0]) == [10]


def test_a_polymorphic_computation_is_traced_once_for_each_type():
    seen = []

    @computation
    def total(x):
        seen.append(str(x.type_signature))
        return covey.federated_sum(x)

    program = computation(INTS, "{float32}@CLIENTS")(lambda a, b: (total(a), total(b), total(a)))
    assert program([1, 2], [0.5, 1]) == (3, 1.5, 3)
    assert seen == [INTS, "{float32}@CLIENTS"]


def test_dicts_are_matched_by_key_everywhere(runtime):
    gap = covey.jax_computation("<a=int32,b=int32>")(lambda x: x["a"] - x["b"])

    @computation("{<b=int32,a=int32>}@CLIENTS", "<b=int32,a=int32>*")
    def program(x, rows):
        def swapped(s, v):
            return {"b": s["b"] + v["b"], "a": s["a"] + v["a"]}

        return (
            fmap(gap, x),
            fmap(gap, {"b": x.b, "a": x.a}),
            fmap(lambda a, b: a - b, x),
            covey.sequence_map(gap, rows),
            covey.federated_aggregate(x, {"a": 0, "b": 0}, swapped, swapped, gap),
            covey.federated_secure_sum(x, {"a": 10, "b": 1}).a,
        )

    one = {"a": 10, "b": 1}
    assert plain(program([one, one], [one])) == [[9, 9], [9, 9], [9, 9], [9], 18, 20]


@dataclasses.dataclass(frozen=True)
class Doubled:
    value: np.ndarray

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    value: np.ndarray
    label: str = dataclasses.field(metadata={"static": True})


ONE = np.float32(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"z": ONE, 3: [ONE, None, ()], "a": collections.OrderedDict(y=ONE, x=ONE)},
        lambda: collections.namedtuple("Pair", "b a")(ONE, (ONE,)),
        lambda: Doubled(ONE),
        lambda: (Registered(ONE, "this"), Registered(ONE, "that")),
        lambda: jax.tree.map(lambda x: np.asarray(x)[()], optax.adam(0.1).init({"w": ONE})),
    ],
)
def test_containers_pass_through_every_backend(runtime, make):
    value = make()

    @computation(covey.FederatedType(value, SERVER))
    def program(x):
        x = fmap(lambda x: x, covey.federated_broadcast(x))
        return covey.federated_max(fmap(covey.python_computation(returns=value)(lambda x: x), x))

    assert repr(program(value)) == repr(value)


def test_a_dict_keeps_its_order_through_jax_tree_map():
    double = covey.jax_computation(lambda x: jax.tree.map(lambda v: v * 2, x))
    assert list(double({"z": 1, "a": 2}).items()) == [("z", 2), ("a", 4)]


@pytest.mark.parametrize(
    ("type_", "value", "reason"),
    [
        ("int32", 2**31, "range"),
        ("uint8", -1, "range"),
        ("int64", 2**70, "range"),
        ("float32", 1e300, "range"),
        ("int32", np.float32(1), "float32"),
        ("bool", 2, "int"),
        ("float32", "1.5", "text"),
        ("float32", None, "no number"),
        ("str", 1, "other than text"),
        ("int32[?,?]", [[1], [1, 2]], "differ in length"),
        ("float32[2]", np.ma.array([1, 2], "f4", mask=[0, 1]), "masked"),
        ("{float32}@CLIENTS", np.ma.array([1, 2], "f4", mask=[0, 1]), r"(?s)masked.*client 1"),
        (INTS, [1, 2.5], "client 1"),
        (INTS, b"ab", "each client"),
        ("{int32*}@CLIENTS", covey.Dataset.from_tensor_slices([1, 2]).batch(1), "each client"),
        ("<a=int32,b=<c=str>>", {"a": 1, "b": {"c": 2}}, "field 'c'"),
        ("int32*", {"x": [1]}, "from_tensor_slices"),
    ],
)
def test_an_argument_that_would_lose_something_is_refused(type_, value, reason):
    with pytest.raises(FederatedTypeError, match=reason):
        identity(type_)(value)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("int64", np.int64(2**40 + 5)),
        ("uint64", np.uint64(2**64 - 1)),
        ("float64", np.float64(1 + 2**-50)),
        ("complex128", np.complex128(1j + 2**-50)),
        ("bfloat16", ml_dtypes.bfloat16(1.5)),
    ],
)
def test_no_value_is_narrowed(runtime, type_, value):
    @computation(f"{{{type_}}}@CLIENTS", f"{{{type_}*}}@CLIENTS")
    def program(x, data):
        last = covey.sequence_reduce(data, value * 0, lambda _, item: item)
        return covey.federated_sum(fmap(lambda x: x * 1, x)), last

    assert repr(program([value], [[value]])) == repr((value, [value]))


def test_integers_beyond_int64_are_not_rounded():
    hashes = [2**63 + 1, 1]
    assert identity("uint64[2]")(hashes).tolist() == hashes
    assert plain(covey.Dataset.from_tensor_slices(hashes)) == hashes
    with pytest.raises(FederatedTypeError, match="range"):
        identity("uint64[2]")([2**63 + 1, -1])


def test_jax_scalars_in_bfloat16_are_stacked(runtime):
    @computation("{bfloat16}@CLIENTS", "{<bfloat16>}@CLIENTS", "bfloat16*")
    def program(x, y, rows):
        doubled = covey.sequence_map(lambda row: row * 2, rows)
        return covey.federated_mean(x, x), covey.federated_sum(y), covey.sequence_sum(doubled)

    two = jnp.bfloat16(2)
    assert plain(program([two, two], [(two,), (two,)], [two, two])) == [2, [4], 8]


def test_jax_code_that_asks_for_64_bits_gets_them(runtime):
    square = covey.jax_computation("int32")(lambda x: x.astype(jnp.int64) ** 2)
    assert square(2**30) == 2**60
    assert covey.jax_computation("int32")(lambda x: square(x) // 2**40)(2**30) == 2**20


def test_a_constant_that_needs_64_bits_gets_them(runtime):
    table = np.array([2**40 + 5, 1])
    assert covey.jax_computation("int32")(lambda i: jnp.asarray(table)[i])(0) == 2**40 + 5


@pytest.mark.slow
def test_32_bit_code_is_the_same_beside_64_bit_code(runtime):
    def draw(seed):
        key = jax.random.key(seed)
        return jax.random.randint(key, (), 0, 10**6), jax.random.uniform(key, (3,)).argmax()

    program = computation(INTS, "{float64}@CLIENTS")(lambda s, wide: (fmap(draw, s), wide))
    assert plain(program([1, 2], [0, 0])[0]) == plain([draw(1), draw(2)])


def test_a_secure_sum_checks_all_64_bits(runtime):
    @computation("{int64}@CLIENTS")
    def program(x):
        return covey.federated_secure_sum(fmap(lambda x: x + 1, x), 10)

    with pytest.raises(ValueError, match=str(2**32 + 1)):
        program([2**32])


def test_changing_a_constant_or_a_result_changes_no_program(runtime):
    constant = np.ones(2, np.float32)
    program = computation(lambda: covey.federated_value(constant, SERVER))
    constant[:] = 5
    program()[:] = 7
    assert program().tolist() == [1, 1]
    spread = computation("float32[2]@CLIENTS")(lambda x: fmap(identity("float32[2]"), x))
    first, second = spread(constant)
    first[:] = 9
    assert second.tolist() == constant.tolist() == [5, 5]


def test_a_zero_of_the_wrong_shape_is_refused():
    with pytest.raises(FederatedTypeError, match=r"zero is float32, .* float32\[2\].* np.zeros"):
        computation("float32[2]*")(lambda rows: covey.sequence_reduce(rows, 0.0, jnp.add))


def test_a_python_computation_is_checked_and_cannot_change_its_argument(runtime):
    with pytest.raises(FederatedTypeError, match="result of lambda, declared as int32"):
        covey.python_computation("int32", returns="int32")(lambda x: x / 2)(1)
    with pytest.raises(ValueError, match="read-only"):
        covey.python_computation("int32[2]", returns=int)(lambda x: x.fill(0) or 0)([1, 2])


def test_impure_calls_are_never_shared(runtime):
    counter = iter(range(1000))
    draw = covey.python_computation("int32", returns="int32", pure=False)(lambda x: next(counter))
    through_jax = covey.jax_computation("int32")(lambda x: draw(x) + 0)
    nested = computation("int32")(lambda x: draw(x))
    program = computation(INTS)(lambda x: [fmap(f, x) for f in (draw, through_jax, nested) * 2])
    assert len(set(np.ravel(program([0, 0])))) == 12


def test_a_constant_dataset_is_mapped_with_a_clients_value(runtime):
    rows = covey.Dataset.from_tensor_slices([1, 2, 3])

    @computation("int32")
    def own(n):
        shifted = covey.sequence_map(computation(lambda row: add(row, n)), rows)
        return covey.sequence_reduce(shifted, 0, add)

    assert computation(INTS)(lambda x: fmap(own, x))([0, 10]) == [6, 36]


def test_each_function_keeps_the_loop_variable_that_it_saw(runtime):
    @computation("{float32[?]*}@CLIENTS")
    def program(data):
        results = []
        for scale in (1, 10):

            def scaled(batch):
                return batch.sum() * scale  # noqa: B023

            def total(step):
                return lambda ds: ds.reduce(0.0, lambda state, batch: state + step(batch))

            slope, polymorphic = jax.grad(scaled), covey.jax_computation(scaled)
            results += [
                fmap(total(scaled), data),
                fmap(total(polymorphic), data),
                fmap(total(lambda batch, slope=slope: slope(batch) @ batch), data),
                fmap(covey.python_computation(returns=float)(total(scaled)), data),
            ]
        return results

    assert program([[[1, 2], [3]]]) == [[6]] * 4 + [[60]] * 4


def test_a_python_computation_still_assigns_to_its_callers_variables():
    calls = 0

    @computation(INTS)
    def program(x):
        @covey.python_computation(returns=int)
        def count(x):
            nonlocal calls
            calls += 1
            return x

        return fmap(count, x)

    program([1])
    assert calls == 1


def test_a_value_at_all_clients_is_one_value(runtime):
    program = computation("int32@CLIENTS")(lambda x: (x, covey.federated_value("é", CLIENTS)))
    assert program(3) == (3, "é")


def test_import_loads_no_framework_and_a_run_changes_no_setting():
    script = """
import os, sys, threading, warnings
import numpy as np
state = lambda: (dict(os.environ), np.geterr(), sys.getrecursionlimit(), list(warnings.filters))
before = state()
import covey
assert not {"jax", "tensorflow", "torch", "pyarrow", "asyncio"} & sys.modules.keys()
assert state() == before and threading.active_count() == 1
import jax
settings, events = dict(jax.config.values), []
watched = ("socket.", "subprocess.", "os.fork", "os.exec", "os.posix_spawn", "os.system")
sys.addaudithook(lambda event, _: event.startswith(watched) and events.append(event))
program = covey.federated_computation("{float64}@CLIENTS")(
    lambda x: covey.federated_sum(covey.federated_map(lambda x: x * 2, x))
)
assert program([1, 2]) == 6
assert not events, events  # an event loop would open a pair of sockets
assert jax.config.values == settings and "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
