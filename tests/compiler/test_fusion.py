import numpy as np

import covey


def test_jax_after_python_is_one_call_with_the_same_result():
    lengths = covey.python_computation("str", returns="float32")(len)

    @covey.federated_computation("{<str,float32>}@CLIENTS", "float32@SERVER")
    def program(data, scale):
        length = covey.federated_map(lengths, data[0])
        given = (length, data[1], covey.federated_broadcast(scale))
        scaled = covey.federated_map(lambda n, x, s: (n + x) * s, given)
        squared = covey.federated_map(lambda x: x * x, scaled)
        return covey.federated_sum(squared), covey.federated_max(length), scaled

    assert "one compiled call for lambda" in covey.explain(program)
    data = [("é" * n, n / 2) for n in range(40)]
    total, longest, scaled = program(data, 2.0)
    assert scaled == [3 * n for n in range(40)]
    assert (total, longest) == (np.sum(np.square(scaled)), 39)
