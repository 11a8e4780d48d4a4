"""Every observation of TFF's core, with our own value where we differ on purpose."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from runtime.conformance import plain
from runtime.runtimes import RUNTIMES

import covey
from covey import CLIENTS, SERVER, FederatedType, FunctionType, SequenceType, StructType, TensorType
from covey import federated_broadcast as broadcast
from covey import federated_map as fmap
from covey import federated_value as place
from covey import federated_zip as fzip

TESTED_ELSEWHERE = ("client_ids/", "client_data/")
INTS, FLOATS, INT = "{int32}@CLIENTS", "{float32}@CLIENTS", "int32@SERVER"
RECORDS = "{<a=int32,b=float32[2]>}@CLIENTS"

add_one = covey.jax_computation("int32")(lambda x: x + 1)
add = covey.jax_computation("int32", "int32")(lambda a, b: a + b)
push = covey.jax_computation("int32", "int32")(lambda a, v: 10 * a + v)
seven = covey.jax_computation(lambda: 7)
exclaim = covey.python_computation("str", returns="str")(lambda text: text + "!")
join = covey.jax_computation("int32[?]", "int32[?]")(lambda a, b: jnp.concatenate([a, b]))
append = covey.jax_computation("int32[?]", "int32")(lambda a, v: jnp.append(a, v))


def same(x):
    return x


def average(x):
    return covey.federated_aggregate(
        x,
        {"total": 0.0, "n": 0},
        lambda a, v: {"total": a["total"] + v, "n": a["n"] + 1},
        lambda a, b: {"total": a["total"] + b["total"], "n": a["n"] + b["n"]},
        lambda a: a["total"] / a["n"],
    )


def selecting(operator, keys="{int32[2]}@CLIENTS"):
    def program(keys, max_key, table):
        return operator(keys, max_key, table, lambda table, key: table[key])

    return program, keys, INT, "float32[3]@SERVER"


TYPES = {
    "scalar": lambda: TensorType(np.float32),
    "matrix": lambda: TensorType(np.int64, [2, 3]),
    "unknown_dim": lambda: TensorType(np.float32, [None, 784]),
    "unknown_rank": lambda: TensorType(np.int32, None),
    "string": lambda: TensorType(np.str_, [3]),
    "bytes": lambda: TensorType(np.bytes_),
    "struct_unnamed": lambda: StructType([np.int32, np.bool_]),
    "struct_named": lambda: StructType({"y": np.int32, "x": (np.float32, [2])}),
    "struct_plain_dict": lambda: covey.to_type({"y": np.int32, "x": np.float32}),
    "struct_mixed": lambda: StructType([("a", np.int32), StructType([])]),
    "struct_duplicate_names": lambda: StructType([("a", np.int32), ("a", np.int32)]),
    "sequence": lambda: SequenceType({"x": (np.float32, [None, 2]), "y": (np.int32, [None])}),
    "function": lambda: FunctionType((np.int32, np.int32), np.float32),
    "function_no_parameter": lambda: FunctionType(None, FederatedType(np.int32, SERVER)),
    "clients": lambda: FederatedType(SequenceType(np.str_), CLIENTS),
    "clients_all_equal": lambda: FederatedType(np.int32, CLIENTS, all_equal=True),
    "server_not_all_equal": lambda: FederatedType(np.int32, SERVER, all_equal=False),
    "nested_placement": lambda: FederatedType(INT, CLIENTS),
    "sequence_of_placed": lambda: SequenceType(INT),
    "sequence_of_sequence": lambda: SequenceType("int32*"),
    "placed_function": lambda: FederatedType("(int32 -> int32)", SERVER),
}

# Each row: the records of a group, the body, and its parameters' types.
PROGRAMS = {
    "sum": [
        ("int zero_clients overflow float_given_for_int", covey.federated_sum, INTS),
        ("input_too_large scalar_given_for_clients", covey.federated_sum, INTS),
        ("struct zero_clients_struct", covey.federated_sum, RECORDS),
        ("uint8_overflow", covey.federated_sum, "{uint8}@CLIENTS"),
        ("bool", covey.federated_sum, "{bool}@CLIENTS"),
        ("string", covey.federated_sum, "{str}@CLIENTS"),
        ("unknown_dim", covey.federated_sum, "{int32[?]}@CLIENTS"),
        ("of_server", covey.federated_sum, INT),
        ("of_unplaced", covey.federated_sum, "int32"),
        ("int_given_for_float", covey.federated_sum, FLOATS),
        ("wrong_shape", covey.federated_sum, "{int32[2]}@CLIENTS"),
    ],
    "mean": [
        ("float zero_clients nan", covey.federated_mean, FLOATS),
        ("struct", covey.federated_mean, "{<a=float32,b=float64[2]>}@CLIENTS"),
        ("int", covey.federated_mean, INTS),
        *(
            (names, lambda x, w: covey.federated_mean(x, weight=w), FLOATS, weight)
            for names, weight in [
                ("weighted zero_weights negative_weight nan_with_zero_weight", FLOATS),
                ("mismatched_client_counts", FLOATS),
                ("int_weights", INTS),
                ("vector_weight", "{float32[2]}@CLIENTS"),
                ("server_weight", "float32@SERVER"),
            ]
        ),
    ],
    **{
        name: [
            ("elementwise", operator, "{int32[2]}@CLIENTS"),
            ("struct", operator, RECORDS),
            ("zero_clients_int", operator, INTS),
            ("zero_clients_float nan", operator, FLOATS),
        ]
        for name, operator in [("min", covey.federated_min), ("max", covey.federated_max)]
    },
    "broadcast": [
        ("no_client_count three_clients", broadcast, INT),
        ("then_sum then_sum_no_client_count", lambda x: covey.federated_sum(broadcast(x)), INT),
        ("of_clients", broadcast, INTS),
        ("of_unplaced", broadcast, "int32"),
        ("then_map", lambda x: fmap(add_one, broadcast(x)), INT),
    ],
    "map": [
        ("clients zero_clients", lambda x: fmap(add_one, x), INTS),
        ("server", lambda x: fmap(add_one, x), INT),
        ("unplaced", lambda x: fmap(add_one, x), "int32"),
        ("wrong_member_type", lambda x: fmap(add_one, x), FLOATS),
        ("plain_python_function", lambda x: fmap(same, x), INTS),
        ("ragged_clients", lambda x: fmap(lambda v: v.sum(), x), "{int32[?]}@CLIENTS"),
        ("strings non_ascii_str non_ascii_bytes", lambda x: fmap(exclaim, x), "{str}@CLIENTS"),
        ("implicit_zip mismatched_client_counts", lambda a, b: fmap(add, (a, b)), INTS, INTS),
        ("mixed_placements", lambda a, b: fmap(add, (a, b)), INT, INTS),
        ("unplaced_in_tuple", lambda a, b: fmap(add, (a, b)), "int32", INTS),
    ],
    "zip": [
        ("clients", lambda a, b: fzip((a, b)), INTS, FLOATS),
        ("server", lambda a, b: fzip((a, b)), INT, "float32@SERVER"),
        ("all_equal_with_varying", lambda a, b: fzip((a, b)), "int32@CLIENTS", FLOATS),
        ("mixed_placements", lambda a, b: fzip((a, b)), INT, FLOATS),
        ("nested_named", lambda a, b: fzip({"z": a, "inner": (b, a)}), INTS, INTS),
        ("empty", lambda: fzip(())),
        ("all_equal_pair", lambda a, b: fzip((a, b)), "int32@CLIENTS", "int32@CLIENTS"),
    ],
    "value": [
        ("server", lambda: place((1, 2.5, "a", True), SERVER)),
        ("clients", lambda: place(5, CLIENTS)),
        ("already_placed", lambda x: place(x, CLIENTS), INT),
        ("count_clients", lambda x: covey.federated_sum(place(1, CLIENTS)), FLOATS),
    ],
    "eval": [
        ("server", lambda: covey.federated_eval(seven, SERVER)),
        ("clients", lambda: covey.federated_eval(seven, CLIENTS)),
        ("function_with_parameter", lambda: covey.federated_eval(add_one, SERVER)),
    ],
    "aggregate": [
        ("average", average, FLOATS),
        *(
            (names, lambda x, parts=parts: covey.federated_aggregate(x, *parts), INTS)
            for names, *parts in [
                ("nonneutral_zero zero_clients", 100, add, add, add_one),
                ("order_and_merge", 0, push, lambda a, b: -1, same),
                ("growing_accumulator", np.zeros(0, np.int32), append, join, same),
                ("wrong_zero_type", np.float32(0), add, add, add_one),
            ]
        ),
    ],
    "select": [
        ("basic key_above_max_key key_out_of_range", *selecting(covey.federated_select)),
        ("unknown_key_count", *selecting(covey.federated_select, "{int32[?]}@CLIENTS")),
        ("int64_keys", *selecting(covey.federated_select, "{int64[2]}@CLIENTS")),
    ],
    "secure_select": [("basic key_above_max_key", *selecting(covey.federated_secure_select))],
    "secure_sum": [
        (names, lambda x, bound=bound: covey.federated_secure_sum(x, max_input=bound), type_)
        for names, bound, type_ in [
            ("basic above_max negative zero_clients", 10, INTS),
            ("float", 10, FLOATS),
            ("struct_one_bound", 10, "{<int32,int32[2]>}@CLIENTS"),
            ("overflow", 2**31 - 1, INTS),
            ("int64_with_int32_bound", 10, "{int64}@CLIENTS"),
        ]
    ],
    "secure_sum_bitwidth": [
        (names, lambda x, bits=bits: covey.federated_secure_sum_bitwidth(x, bitwidth=bits), type_)
        for names, bits, type_ in [
            ("sum_wider_than_bitwidth input_too_wide negative", 2, INTS),
            ("struct", (2, 4), "{<int32,int32>}@CLIENTS"),
            ("structure_mismatch", (2, 4), INTS),
        ]
    ],
    "sequence_map": [
        ("unplaced empty dataset_input", lambda x: covey.sequence_map(add_one, x), "int32*"),
        ("clients", lambda x: covey.sequence_map(add_one, x), "{int32*}@CLIENTS"),
        ("server", lambda x: covey.sequence_map(add_one, x), "int32*@SERVER"),
        (
            "then_reduce",
            lambda x: covey.sequence_reduce(covey.sequence_map(add_one, x), 9, push),
            "int32*",
        ),
    ],
    "sequence_sum": [
        ("unplaced empty dataset_input", covey.sequence_sum, "int32*"),
        ("clients", covey.sequence_sum, "{int32*}@CLIENTS"),
        ("server", covey.sequence_sum, "int32*@SERVER"),
    ],
    "sequence_reduce": [
        ("unplaced empty", lambda x: covey.sequence_reduce(x, 9, push), "int32*"),
        ("clients_unplaced_zero", lambda x: covey.sequence_reduce(x, 9, push), "{int32*}@CLIENTS"),
        (
            "clients_placed_zero",
            lambda x: covey.sequence_reduce(x, place(9, CLIENTS), push),
            "{int32*}@CLIENTS",
        ),
    ],
    "sequence": [
        (
            "local_reduce_with_empty_client",
            lambda x: fmap(lambda ds: ds.reduce(0, jnp.add), x),
            "{int32*}@CLIENTS",
        )
    ],
    "body": [
        ("field_of_placed_struct", lambda x: x.a, RECORDS),
        ("plus_on_placed", lambda x: x + x, INT),
        ("python_if_on_value", lambda x: 1 if x else 2, "bool"),
        ("local_call_on_placed", lambda x: add_one(x), INTS),
        ("returns_none", lambda x: None, "int32"),
        ("plain_dict_result", lambda x: {"z": x, "a": x}, INT),
        ("placed_parameter_of_local", lambda: covey.jax_computation(INT)(same)),
    ],
    "call": [
        ("dict_keys_in_other_order tuple_for_named_struct", same, "<a=int32,b=float32>@SERVER"),
        ("dict_keys_in_other_order_same_dtype", same, "<a=int32,b=int32>@SERVER"),
        ("dict_with_other_keys", same, "<a=int32,b=int32>@SERVER"),
    ],
    "strip_placement": [
        ("identity", same, INT),
        ("nothing_placed", same, "int32"),
        ("map_clients", lambda x: fmap(covey.federated_computation(same), x), INTS),
        ("map_server", lambda x: fmap(add_one, x), INT),
        ("zip", lambda a, b: fzip((a, b)), INTS, FLOATS),
        ("value", lambda x: place(x, CLIENTS), "int32"),
        ("eval", lambda: covey.federated_eval(seven, SERVER)),
        ("two_placements", lambda a, b: (a, b), INT, INTS),
        ("sum", covey.federated_sum, INTS),
        ("broadcast", broadcast, INT),
        ("sequence_sum", covey.sequence_sum, "int32*"),
        ("values_at_both_placements", lambda x: (place(x, SERVER), place(x, CLIENTS)), "int32"),
    ],
}
BODIES = {
    f"{group}/{name}": program
    for group, rows in PROGRAMS.items()
    for names, *program in rows
    for name in names.split()
}

# Where we differ on purpose: our value, or the error that the call raises.
OURS = {
    "sum/overflow": OverflowError,
    "sum/uint8_overflow": OverflowError,
    "sum/int_given_for_float": 3.0,
    "mean/zero_clients": ValueError,
    "mean/zero_weights": ValueError,
    "broadcast/then_sum_no_client_count": ValueError,
    "map/zero_clients": [],
    "map/plain_python_function": [1, 2],
    "map/non_ascii_str": ["a!", "é!"],
    "select/key_above_max_key": ValueError,
    "secure_select/key_above_max_key": ValueError,
    "secure_sum/negative": ValueError,
    "secure_sum/overflow": OverflowError,
    "secure_sum_bitwidth/negative": ValueError,
    "sequence_map/unplaced": [2, 3, 4],
    "sequence_map/dataset_input": [2, 3, 4],
    "sequence_map/clients": [[2, 3], [4]],
    "sequence_map/server": [2, 3],
    "sequence_map/empty": [],
    "sequence_sum/unplaced": 6,
    "sequence_sum/dataset_input": 6,
    "sequence_sum/clients": [3, 3],
    "sequence_sum/server": 3,
    "sequence_sum/empty": 0,
    "sequence_reduce/clients_unplaced_zero": [912, 93],
    "sequence_reduce/clients_placed_zero": [912, 93],
    "call/dict_keys_in_other_order": {"a": 1, "b": 2.0},
    "call/dict_keys_in_other_order_same_dtype": {"a": 1, "b": 2},
    "call/dict_with_other_keys": TypeError,
}
# These break the rule that `zero` is neutral and `merge` agrees with `accumulate`. They give TFF's
# value where nothing is merged, and this one where every client is a shard.
WHEN_MERGED = {"aggregate/nonneutral_zero": 307, "aggregate/order_and_merge": -1}
INPUTS = {
    "map/plain_python_function": [[1, 2]],
    "map/non_ascii_bytes": [[b"a", "é".encode()]],
    "sequence_reduce/clients_unplaced_zero": [[[1, 2], [3]]],
}
STRIPPED = {
    "identity": "(x0 -> x0)",
    "nothing_placed": "(x0 -> x0)",
    "map_clients": "(x0 -> x0)",
    "map_server": "(x0 -> (let v1=lambda(x0) in v1))",
    "zip": "(x0 -> <x0[0],x0[1]>)",
    "value": "(x0 -> x0)",
    "eval": "( -> (let v0=lambda() in v0))",
    "sequence_sum": "(x0 -> (let v1=sequence_sum(x0) in v1))",
}


@pytest.fixture(scope="module")
def records(shared):
    text = (shared / "reference/tff_core.json").read_text(encoding="utf-8")
    listed = json.loads(re.sub(r'"(NaN|-?Infinity)"', r"\1", text))
    return {r["name"]: r for r in listed if not r["name"].startswith(TESTED_ELSEWHERE)}


def error_of(record):
    values = ("ValueError", "_InactiveRpcError")
    return ValueError if record["error"] in values else TypeError


def test_every_record_has_a_case(records):
    assignable = {name for name in records if name.startswith("assignable/")}
    assert records.keys() == BODIES.keys() | {f"type/{name}" for name in TYPES} | assignable
    assert OURS.keys() <= BODIES.keys()


@pytest.mark.parametrize("name", TYPES)
def test_type(records, name):
    record = records[f"type/{name}"]
    if "error" in record:
        with pytest.raises(error_of(record)):
            TYPES[name]()
    else:
        assert str(TYPES[name]()) == record["type_signature"]
        assert covey.to_type(record["type_signature"]) == TYPES[name]()


def test_assignability(records):
    for name, record in records.items():
        if name.startswith("assignable/"):
            a, b = map(covey.to_type, record["input"])
            found = {"a_accepts_b": a.is_assignable_from(b), "b_accepts_a": b.is_assignable_from(a)}
            assert found == record["output"], name


@pytest.mark.parametrize("runtime", ["reference", "local"])
@pytest.mark.parametrize("name", [name for name in BODIES if not name.startswith("strip")])
def test_program(records, name, runtime):
    record = records[name]
    if record.get("error_stage") == "define" and name not in OURS:
        with pytest.raises(covey.FederatedTypeError):
            covey.federated_computation(*BODIES[name])
        return
    program = covey.federated_computation(*BODIES[name])
    assert str(program.type_signature) == record.get("type_signature", str(program.type_signature))
    arguments = INPUTS.get(name, record.get("input"))
    if name.endswith("dataset_input"):  # test_tensorflow passes a tf.data.Dataset
        arguments = [covey.Dataset.from_tensor_slices(*arguments)]
    expected = OURS.get(name, record["output"] if "output" in record else error_of(record))
    if runtime == "local":
        expected = WHEN_MERGED.get(name, expected)
    with RUNTIMES[runtime](num_clients=record.get("default_num_clients")):
        if isinstance(expected, type):
            with pytest.raises(expected):
                program(*arguments)
            return
        result = program(*arguments)
    np.testing.assert_equal(plain(result), expected)
    if name not in OURS:
        assert type(result).__name__ == record["output_python_type"].replace("OrderedD", "d")


@pytest.mark.parametrize("name", [name for name in BODIES if name.startswith("strip")])
def test_strip_placement(records, name):
    record, program = records[name], covey.federated_computation(*BODIES[name])
    assert str(program.type_signature) == record["type_signature"]
    if compact := STRIPPED.get(name.partition("/")[2]):
        stripped = covey.compiler.strip_placement(program)
        assert str(stripped.node) == compact
        assert str(stripped.type_signature) == record.get("output", record)["type_signature"]
    else:
        with pytest.raises(error_of(record)):
            covey.compiler.strip_placement(program)
