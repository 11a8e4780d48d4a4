"""Programs of any size and depth work, at a cost in proportion to their size."""

import sys

import pytest

import covey
from covey import federated_map

INTS = "{int32}@CLIENTS"
step = covey.jax_computation("int32")(lambda x: x + 1)
keep = covey.jax_computation("int32", "int32")(lambda x, total: total - x)


def chain(size, type_=INTS, then=lambda x: x):
    def body(x):
        for _ in range(size):
            x = federated_map(step, x)
        return then(x)

    return covey.federated_computation(body, type_)


def at_clients(size):
    return chain(size), [0, 1], [size, size + 1]


def at_the_server(size):
    return chain(size, "int32@SERVER"), 0, size


def two_long_bodies(size):
    return chain(size // 2, then=chain(size // 2)), [0], [size]


def nested_calls(size):
    program = chain(0)
    for _ in range(size // 2):
        program = chain(1, then=program)
    return program, [0], [size // 2]


def many_aggregations(size):
    def body(x):
        return [covey.federated_sum(x := federated_map(step, x)) for _ in range(size // 2)]

    return covey.federated_computation(body, INTS), [0, 0], list(range(2, size + 1, 2))


def many_stages(size):
    def body(x):
        for _ in range(size // 4):  # each stage swaps the two clients' values, and adds one
            total = covey.federated_broadcast(covey.federated_sum(x))
            x = federated_map(step, federated_map(keep, (x, total)))
        return x

    expected = [size // 4, size // 4 + 9][:: -1 if size // 4 % 2 else 1]
    return covey.federated_computation(body, INTS), [0, 9], expected


SHAPES = [at_clients, at_the_server, two_long_bodies, nested_calls, many_aggregations, many_stages]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_ten_thousand_operators(shape):
    program, argument, expected = shape(10_000)
    assert str(program.node).count("federated_") >= 5000
    assert shape is at_the_server or "too long to compile" in covey.explain(program)
    assert program(argument) == expected
    with covey.runtime.reference():
        assert program(argument) == expected


def lines_run(function):
    """A measure of cost that does not depend on the machine."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1
        return note

    previous = sys.gettrace()
    sys.settrace(note)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("shape", SHAPES)
def test_tracing_compiling_and_printing_take_linear_work(shape):
    def cost(size):
        return lines_run(lambda: (covey.explain(program := shape(size)[0]), str(program.node)))

    cost(4)
    assert cost(160) < 4.2 * cost(40)
