"""Draws well-typed programs, and arguments for them, from a seed.

Every local function hashes all that it gets into a small integer, and makes its result from that.
So a value that reaches the wrong place, client or position changes the program's result.
"""

import os
import random

import jax.numpy as jnp
import numpy as np
import pytest

import covey
from covey import CLIENTS, SERVER, FederatedType, SequenceType, StructType, TensorType
from covey.core.representation import structs
from covey.core.types import is_at, unplaced

PRIME = 97
DTYPES = ["int32", "int32", "float32", "float32", "int64", "float64", "uint16"]


def random_member(rng, depth=2):
    if not depth or rng.random() < 0.6:
        return TensorType(rng.choice(DTYPES), rng.choice([(), (), (2,)]))
    names = rng.sample("abc", rng.randint(1, 3)) if rng.random() < 0.5 else [None] * 2
    return StructType((name, random_member(rng, depth - 1)) for name in names)


def random_value(rng, type_, clients):
    if isinstance(type_, FederatedType):
        own = [random_value(rng, type_.member, 0) for _ in range(1 if type_.all_equal else clients)]
        return own[0] if type_.all_equal else own
    if isinstance(type_, SequenceType):
        return [random_value(rng, type_.element, 0) for _ in range(rng.choice([0, 1, 3]))]
    if isinstance(type_, StructType):
        return type_.container.build([random_value(rng, part, clients) for part in type_])
    return made(np, type_, rng.randrange(PRIME))


def digest(xp, value, seed):
    if hasattr(value, "element_type"):
        return value.reduce(xp.int32(seed), lambda state, item: digest(xp, item, state))
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, tuple | list):
        for child in value:
            seed = digest(xp, child, seed)
        return xp.int32(seed)
    whole = xp.floor(xp.asarray(value, "float32") + 0.3183).astype("int32")  # far from any mean
    whole = whole[0] + 3 * whole[1] if whole.ndim else whole
    return xp.int32((seed * 5 + whole) % PRIME)


def made(xp, type_, number):
    leaves = (
        ((number + index + np.arange(2, dtype="int32") * 7) % PRIME)[... if leaf.shape else 0]
        for index, leaf in enumerate(type_.tensors)
    )
    pairs = zip(leaves, type_.tensors, strict=True)
    return structs.build((xp.asarray(x).astype(leaf.dtype) for x, leaf in pairs), type_)


class Body:
    """Applies random operators to the values at hand. `allowed` names the moves to draw from."""

    def __init__(self, rng, values, allowed, python, depth=0):
        self.rng, self.values, self.allowed = rng, list(values), allowed
        self.python, self.depth = python, depth

    def grow(self, steps):
        for _ in range(steps):
            try:
                self.values.append(getattr(self, self.rng.choice(self.allowed))())
            except LookupError as missing:
                if missing.args != ("no such value",):
                    raise
        return self

    def pick(self, wanted):
        found = [value for value in self.values if wanted(value.type_signature)]
        if not found:
            raise LookupError("no such value")
        return self.rng.choice(found[-3:] if self.rng.random() < 0.6 else found)

    def at(self, place, wanted=lambda member: True):
        return self.pick(lambda t: is_at(t, place) and wanted(t.member))

    def placed(self, wanted=lambda member: True):
        return self.pick(lambda t: isinstance(t, FederatedType) and wanted(t.member))

    def function(self, result=None):
        """A local function of any arguments: JAX, Python, or a closure over an unplaced value."""
        result, salt = result or random_member(self.rng), self.rng.randrange(PRIME)
        if self.rng.random() < self.python:
            local = covey.python_computation(returns=result)(
                lambda *args: made(np, result, digest(np, args, salt))
            )
        else:
            local = covey.jax_computation(lambda *args: made(jnp, result, digest(jnp, args, salt)))
        free = [v for v in self.values if not v.type_signature.contains(FederatedType)]
        if free and self.rng.random() < 0.3:
            captured = self.rng.choice(free)
            return covey.federated_computation(lambda *args: local(captured, *args))
        return local

    def map(self):
        first = self.placed()
        others = [self.at(first.type_signature.placement) for _ in range(self.rng.randrange(3))]
        return covey.federated_map(self.function(), (first, *others))

    def call(self):
        return self.function()(self.pick(lambda t: not t.contains(FederatedType)))

    def zip(self):
        first = self.placed(lambda member: len(member.leaves) < 5)
        second = self.at(first.type_signature.placement, lambda member: len(member.leaves) < 5)
        return covey.federated_zip(self.rng.choice([(first, second), {"z": first, "y": (second,)}]))

    def element(self):
        value = self.pick(lambda t: isinstance(unplaced(t), StructType))
        index = self.rng.randrange(len(value))
        return value[index:] if self.rng.random() < 0.2 else value[index]

    def constant(self):
        place = self.placed().type_signature.placement
        if self.rng.random() < 0.3:
            return covey.federated_value(self.pick(lambda t: t.is_static), place)
        value = random_value(self.rng, random_member(self.rng), 0)
        if self.rng.random() < 0.5:
            return covey.federated_eval(lambda: value, place)
        return covey.federated_value(value, place)

    def nested(self):
        """Calls a computation that is defined here, and that can use this one's values."""
        given = self.pick(lambda t: True)
        type_ = given.type_signature
        if is_at(type_, CLIENTS):
            type_ = FederatedType(type_.member, CLIENTS)
        if self.depth > 1:
            return given

        def body(x):
            inner = Body(self.rng, [*self.values, x], self.allowed, self.python, self.depth + 1)
            return inner.grow(3).values[-1]

        inner = covey.federated_computation(body, type_)
        if self.rng.random() < 0.5:
            return inner(given)
        return covey.federated_computation(lambda f, x: f(x), inner.type_signature, type_)(
            inner, given
        )

    def sequence(self):
        value = self.pick(lambda t: isinstance(unplaced(t), SequenceType))
        match self.rng.randrange(3):
            case 0:
                return covey.sequence_map(self.function(), value)
            case 1:
                return covey.sequence_sum(value)
        state = random_member(self.rng)
        return covey.sequence_reduce(value, made(np, state, 1), self.function(state))

    def broadcast(self):
        return covey.federated_broadcast(self.at(SERVER))

    def index(self):
        return covey.federated_index()

    def reduction(self):
        operator = self.rng.choice([covey.federated_sum, covey.federated_sum, covey.federated_max])
        return operator(covey.federated_map(self.function(), self.at(CLIENTS)))

    def extreme(self):
        value = self.at(CLIENTS, lambda member: member.is_static)
        return self.rng.choice([covey.federated_min, covey.federated_max])(value)

    def mean(self):
        floats = covey.to_type(self.rng.choice(["float32[2]", "<b=float32,a=float64>"]))
        value = covey.federated_map(self.function(floats), self.at(CLIENTS))
        weight = covey.federated_map(self.function(TensorType("int32")), self.at(CLIENTS))
        weight = covey.federated_map(lambda w: w % 3 + 1, weight)
        return covey.federated_mean(value, self.rng.choice([weight, None]))

    def secure_sum(self):
        integers = covey.to_type("<int32[2],int64>")
        value = covey.federated_map(self.function(integers), self.at(CLIENTS))
        if self.rng.random() < 0.5:
            return covey.federated_secure_sum(value, PRIME)
        return covey.federated_secure_sum_bitwidth(value, (7, 8))

    def aggregate(self):
        """Composes affine maps, which is associative but depends on the order."""

        def compose(a, b):
            return (a[0] * b[1] + b[0]) % PRIME, a[1] * b[1] % PRIME

        code = self.function(TensorType("int32"))
        merge = covey.jax_computation(compose)
        if self.rng.random() < self.python:
            merge = covey.python_computation(returns="<int32,int32>")(compose)
        accumulate = covey.federated_computation(lambda state, x: merge(state, (code(x), 5)))
        value = self.at(CLIENTS)
        return covey.federated_aggregate(value, (0, 1), accumulate, merge, self.function())

    def select(self):
        keys = covey.federated_map(self.function(TensorType("int32", [2])), self.at(CLIENTS))
        operator = self.rng.choice([covey.federated_select, covey.federated_secure_select])
        return operator(keys, PRIME, self.at(SERVER), self.function())

    def round_trip(self):
        total = covey.federated_broadcast(self.rng.choice([self.reduction, self.aggregate])())
        return covey.federated_map(self.function(), (self.at(CLIENTS), total))


ONE_PLACE = ["map", "map", "call", "zip", "element", "element", "constant", "nested", "sequence"]
UPWARD = ["reduction", "extreme", "mean", "secure_sum", "aggregate"]
ANY = [*ONE_PLACE, *UPWARD, "broadcast", "broadcast", "index", "select", "round_trip", "round_trip"]


def draw(seed, allowed=ANY, places=(CLIENTS, SERVER)):
    """Returns a program, and a function from a number of clients to an argument."""
    rng = random.Random(seed)
    types = [random_member(rng)]
    for place in places:
        members = [random_member(rng), SequenceType(random_member(rng, 1))]
        types += [FederatedType(member, place) for member in members]

    def body(argument):
        values = Body(rng, argument, allowed, python=rng.choice([0, 0, 0.4])).grow(10).values
        return values[-1], {"others": rng.sample(values, 3), "last": values[-3:]}

    parameter = StructType(types)
    return covey.federated_computation(body, parameter), lambda n: random_value(rng, parameter, n)


def assert_close(found, expected):
    """The same containers, keys and dtypes, and the same numbers but for rounding."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = tuple(found.values()), tuple(expected.values())
    if isinstance(expected, tuple | list | covey.Dataset):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def seeds(quick, total):
    """The first `total` seeds, slow from `quick` on, or those that `make fuzz` asks for."""
    if count := os.environ.get("COVEY_FUZZ_SEEDS"):
        first = int(os.environ.get("COVEY_FUZZ_FROM", "0"))
        return [pytest.param(n, marks=pytest.mark.fuzz) for n in range(first, first + int(count))]
    return [pytest.param(n, marks=[pytest.mark.slow] if n >= quick else []) for n in range(total)]
