import random

import numpy as np
import pytest

import covey
from covey import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    to_type,
)
from covey.core.types import DTYPES, join

NAMES = [None, None, "a", "b", "int32", "0", "", "a b", 'q"\\', "é", "x=<y>,", "\n", "SERVER", "->"]


def random_type(rng, depth, kinds=("sequence", "placed", "function")):
    kind = rng.choice(["tensor", "struct", *kinds]) if depth else "tensor"
    if kind == "tensor":
        shape = [rng.choice([None, 0, 1, 784]) for _ in range(rng.randrange(3))]
        return TensorType(rng.choice(list(DTYPES)), None if rng.random() < 0.1 else shape)
    if kind == "struct":
        names = rng.sample(NAMES, rng.randrange(4))
        return StructType((name, random_type(rng, depth - 1, kinds)) for name in names)
    if kind == "sequence":
        return SequenceType(random_type(rng, depth - 1, ()))
    if kind == "placed":
        member = random_type(rng, depth - 1, ("sequence",))
        return FederatedType(member, rng.choice([SERVER, CLIENTS]), rng.random() < 0.5)
    parameter = random_type(rng, depth - 1) if rng.random() < 0.8 else None
    return FunctionType(parameter, random_type(rng, depth - 1))


def narrowed(rng, type_, narrow=True):
    """A type that `type_` accepts, or with `narrow` false one that accepts it."""
    match type_:
        case TensorType(dtype, shape) if narrow:
            shape = shape if shape is not None else rng.choice([None, (2,), ()])
            return TensorType(dtype, shape and [n if n is not None else 2 for n in shape])
        case TensorType(dtype, shape):
            return TensorType(dtype, shape and [rng.choice([None, n]) for n in shape])
        case StructType():
            names = [None if narrow and rng.random() < 0.3 else name for name in type_.names]
            return StructType(zip(names, (narrowed(rng, t, narrow) for t in type_), strict=True))
        case SequenceType(element):
            return SequenceType(narrowed(rng, element, narrow))
        case FederatedType(member, place, same):
            same = rng.choice([same, narrow])
            return FederatedType(narrowed(rng, member, narrow), place, same)
        case FunctionType(parameter, result):
            parameter = parameter and narrowed(rng, parameter, not narrow)
            return FunctionType(parameter, narrowed(rng, result, narrow))


def test_the_notation_is_read_back_exactly():
    rng = random.Random(0)
    for _ in range(1000):
        type_ = random_type(rng, 4)
        again = to_type(str(type_))
        assert again == type_ and hash(again) == hash(type_) and str(again) == str(type_)


def test_junk_is_a_value_error_or_a_type():
    rng, refused = random.Random(1), 0
    for _ in range(3000):
        text = list(str(random_type(rng, 3)))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.randrange(3)] = rng.choice([*"<>{}()[]*@=,?'\"\\ -²٣\0", "->", ""])
        try:
            type_ = to_type("".join(text))
        except ValueError as error:
            assert type(error) is covey.InputError
            refused += 1
        else:
            assert to_type(str(type_)) == type_
    assert 2000 < refused < 3000


@pytest.mark.parametrize("text", ["", "<" * 10**5, "{" * 10**5, "int32" + "*" * 10**5, "float"])
def test_hopeless_text_is_refused(text):
    with pytest.raises(ValueError, match=r"Cannot read the type|A sequence holds"):
        to_type(text)


def test_the_parser_points_at_the_fault():
    with pytest.raises(ValueError, match="SERVER or CLIENTS at column 9, found 'CLIENT'"):
        to_type("{int32}@CLIENT")


def test_assignability_is_a_partial_order():
    rng = random.Random(2)
    for _ in range(500):
        a = random_type(rng, 3)
        b = narrowed(rng, a)
        c = narrowed(rng, b)
        assert a.is_assignable_from(to_type(str(a)))
        assert a.is_assignable_from(b) and b.is_assignable_from(c) and a.is_assignable_from(c)
        assert b.is_assignable_from(a) == (a == b)


def test_a_join_accepts_both_types():
    rng = random.Random(3)
    for _ in range(300):
        general = random_type(rng, 3, ("sequence",))
        a, b = narrowed(rng, general, narrow=False), narrowed(rng, general)
        assert join(a, b).is_assignable_from(a) and join(a, b).is_assignable_from(b)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (int, "int32"),
        ((np.float64, [None, 2]), "float64[?,2]"),
        (("int32", "float32"), "<int32,float32>"),
        ([("a", int), ("b", (str, [3]))], "<a=int32,b=str[3]>"),
        (np.zeros((2, 0), np.uint8), "uint8[2,0]"),
        ({"y": "int32*", "x": ()}, "<y=int32*,x=<>>"),
    ],
)
def test_other_ways_to_write_a_type(spec, text):
    assert str(to_type(spec)) == text
