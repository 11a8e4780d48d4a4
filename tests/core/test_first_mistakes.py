"""A beginner's mistakes name their cure."""

import jax.numpy as jnp
import numpy as np
import pytest

import covey
from covey import federated_map


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        (lambda x: federated_map(lambda v: v if v > 0 else -v, x), "jnp.where.*python_computation"),
        (lambda x: federated_map(lambda v: np.sqrt(v), x), "jnp.sqrt.*python_computation"),
        (lambda x: jnp.mean(x), "federated_mean or federated_sum"),
        (lambda x: jnp.sum(x), "federated_mean or federated_sum"),
        (lambda x: np.mean(x), "federated_mean or federated_sum"),
        (lambda x: sum(x), "federated_mean or federated_sum"),
        (lambda x: len(x), "federated_mean or federated_sum"),
        (lambda x: federated_map(x, lambda v: v), "function comes first"),
        (lambda x: covey.sequence_map(x, lambda v: v), "function comes first"),
    ],
)
def test_the_error_names_the_cure(body, cure):
    with pytest.raises(TypeError, match=cure):
        covey.federated_computation("{float32}@CLIENTS")(body)


def test_keys_for_an_unnamed_type_name_both_cures():
    first = covey.jax_computation("<int32,int32>*")(lambda data: data.size)
    with pytest.raises(TypeError, match=r"Pass a tuple, or give .*input_spec\) these names"):
        first(covey.Dataset.from_tensor_slices({"x": [1], "y": [2]}))
