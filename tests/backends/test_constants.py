"""What JAX code takes from Python while it is traced: wide integers, draws, and what changes."""

import collections
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covey
from covey.core.errors import InputError

BIG = 2**40 + 5
WIDE = np.int64(BIG)


def _holding(value, read):
    return lambda x: x + read(value)


@pytest.mark.parametrize(
    "function",
    [
        _holding({"offset": WIDE}, lambda held: held["offset"]),
        _holding([(np.array([BIG, 1]),)], lambda held: jnp.asarray(held[0][0])[0]),
        _holding(types.SimpleNamespace(offset=WIDE), lambda held: held.offset),
        _holding(collections.ChainMap({"offset": WIDE}), lambda held: held["offset"]),
        _holding(np.int64(2**20), lambda held: held * held + 5),
        lambda x: x + np.array([BIG])[0],
        lambda x, offset=WIDE: x + offset,
        jax.jit(lambda x: x + WIDE),
    ],
    ids=["dict", "list", "object", "library", "product", "literal", "default", "jit"],
)
def test_a_wide_integer_keeps_its_value(function):
    assert covey.jax_computation("int32")(function)(0) == BIG


def test_a_python_integer_that_does_not_fit_is_refused():
    with pytest.raises(OverflowError):
        covey.jax_computation("int32")(lambda x: x + BIG)


def test_a_wide_integer_keeps_its_value_as_a_float():
    held = {"scale": np.array([2**40])}
    assert covey.jax_computation("float32")(lambda x: x * held["scale"])(1) == [2**40]


def test_a_wide_integer_that_is_not_used_changes_no_dtype():
    held = {"ids": np.array([BIG]), "rates": np.array([2.0])}
    code = covey.jax_computation("float32[3]")(lambda x: (x * held["rates"], x.argmin()))
    assert [each.dtype for each in code([1, 2, 3])] == [np.float32, np.int32]


def test_a_float64_array_keeps_its_digits_in_code_that_asks_for_them():
    third = np.array([1 / 3])
    code = covey.jax_computation("float32")(lambda x: (x * third).astype(jnp.float64))
    assert code(1) == [1 / 3]


_NUMPY, _PYTHON = np.random.default_rng(0), random.Random(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: _NUMPY.normal(),
        lambda: _NUMPY.random() < 2,
        lambda: np.random.normal(),
        lambda: np.random.default_rng().normal(),
        lambda: random.random() < 2,
        lambda: _PYTHON.gauss(),
    ],
)
def test_a_draw_that_would_be_made_once_is_refused(draw):
    with pytest.raises(InputError, match=r"draws random numbers.* `key`"):
        covey.jax_computation("float32")(lambda x: x + draw())


def test_a_seeded_constant_and_first_weights_may_be_drawn():
    def projected(x):
        return x * np.random.default_rng(3).normal()

    assert covey.jax_computation("float32")(projected)(1) == np.float32(projected(1))
    rng = np.random.default_rng(3)
    assert covey.jax_computation(lambda: np.float32(rng.normal()))().dtype == np.float32


def test_a_change_in_what_cannot_be_copied_is_refused_if_it_matters():
    held = collections.UserList([2.0, 0])
    total = covey.jax_computation("float32[?]")(lambda x: held[0] * x.sum())
    held[1] = 1
    assert total([1, 1]) == 4
    held[0] = 3.0
    with pytest.raises(InputError, match="has changed since it was built"):
        total([1, 1, 1, 1])


@pytest.mark.parametrize("type_", ["int32[1]", "int32[?]"])
def test_a_change_in_an_array_that_is_too_large_to_copy_is_not_used(type_):
    table = np.ones(9 << 20, np.float32)
    look_up = covey.jax_computation(type_)(lambda i: jnp.asarray(table)[i])
    table[5] = 2
    try:
        assert look_up([5]) == [1]
    except InputError as error:
        assert "has changed since it was built" in str(error)
