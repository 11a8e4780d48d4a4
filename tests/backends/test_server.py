import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations

import covey
from covey.backends import server


def names_compiled(program, *arguments):
    with compilations() as found:
        result = program(*arguments)
    return result, [each["fun_name"] for each in found]


def test_consecutive_jax_steps_are_one_call_across_the_reports():
    @covey.federated_computation("{float32}@CLIENTS", "{int32}@CLIENTS", "int64@SERVER")
    def program(x, n, large):
        half = covey.federated_map(lambda total: total / 2, covey.federated_sum(x))
        both = covey.federated_map(lambda a, b: a + b, (half, covey.federated_sum(n)))
        return both, covey.federated_map(lambda k, b: k + (b > 0), (large, both)), half

    result, compiled = names_compiled(program, [1.0, 2.0], [3, 4], 2**40)
    assert result == (8.5, 2**40 + 1, 1.5)
    assert [value.dtype for value in result] == [np.float32, np.int64, np.float32]
    assert compiled.count("jit(server)") == 1
    assert "jit(lambda)" not in compiled
    with pytest.raises(covey.core.errors.RangeError):
        program([1.0, 2.0], [2**31 - 1, 4], 0)


def test_python_between_jax_steps_gets_their_values():
    text = covey.python_computation("float32", returns="str")(str)
    length = covey.python_computation("str", returns="float32")(len)

    @covey.federated_computation("<float32,str>")
    def program(given):
        doubled = covey.jax_computation(lambda x: x * 2)(given[0])
        root = covey.jax_computation(lambda x: jnp.sqrt(x))(doubled)
        size = covey.jax_computation(lambda x: x + 1)(length(text(root)))
        return covey.jax_computation(lambda a, b: a * b)(size, root), given[1]

    assert program((72.0, "kept")) == ((len("12.0") + 1) * 12, "kept")


def test_a_repeated_step_is_compiled_once(monkeypatch):
    monkeypatch.setattr(server, "MAX_RUN", 2)

    @covey.jax_computation("int32")
    def following(x):
        return x + 1

    @covey.federated_computation("int32")
    def program(x):
        for _ in range(20):
            x = following(x)
        for factor in range(2, 7):
            x = covey.jax_computation(lambda x, factor=factor: x * factor, "int32")(x)
        return x

    result, compiled = names_compiled(program, 0)
    assert result == 20 * 720
    assert (compiled.count("jit(following)"), compiled.count("jit(server)")) == (1, 2)
