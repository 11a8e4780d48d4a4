import re

import jax.numpy as jnp
import numpy as np
import pytest
from runtime.conformance import variance_program

import covey


def test_explain_shows_the_stages_and_what_leaves_a_client():
    lines = [" ".join(line.split()) for line in covey.explain(variance_program()).splitlines()]
    assert [line for line in lines if line.startswith(("stage", "upload", "broadcast"))] == [
        "stage 1 of 2",
        "upload float32, 4 bytes per client, to federated_mean",
        "stage 2 of 2",
        "broadcast float32, 4 bytes",
        "upload float32, 4 bytes per client, to federated_mean",
    ]
    assert sum(line.startswith("fast path") for line in lines) == 2


def test_independent_aggregations_share_a_stage():
    program = covey.federated_computation("{float32}@CLIENTS")(
        lambda x: (covey.federated_max(x), variance_program()(x), covey.federated_sum(x))
    )
    assert covey.explain(program).count("\nstage ") == 2


def count(ds):
    return len(ds)


def loop(ds):
    return sum(ds)


def large(ds):
    return ds.batch(100).reduce(0, lambda state, batch: state + batch.sum())


@pytest.mark.parametrize(
    ("function", "member", "reason"),
    [
        (count, "int32*", "count cannot be compiled: it calls len"),
        (loop, "int32*", "loop cannot be compiled: it loops over a dataset in Python"),
        (large, "int32*", "large cannot be compiled: .* use reduce_padded"),
        (covey.python_computation(returns=int)(count), "str*", "count .* python_computation"),
        (jnp.sum, "int32[?]", r"int32\[\?\] holds text or unknown sizes"),
    ],
)
def test_explain_says_where_and_why_a_program_leaves_the_fast_path(function, member, reason):
    program = covey.federated_computation(f"{{{member}}}@CLIENTS")(
        lambda x: covey.federated_sum(covey.federated_map(function, x))
    )
    assert re.search(f"slow path .*{reason}", covey.explain(program))
    assert "fast path" not in covey.explain(program)


def test_explain_warns_of_a_state_that_grows():
    @covey.federated_computation("{int32}@CLIENTS")
    def gather(x):
        return covey.federated_aggregate(x, np.zeros(0, "i4"), append, append, lambda a: a)

    assert "can grow until it holds all uploads" in covey.explain(gather)
    assert "its state, int32[?], has no fixed size" in covey.explain(gather)


def append(a, b):
    return jnp.append(a, b)
