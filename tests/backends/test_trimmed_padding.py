import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import covey
from covey.backends.jax import traced_dataset


def convolved(batch):
    return jnp.convolve(jnp.pad(batch, (0, 1)), jnp.array([0.0, 1.0]), "valid")


def recurrent(batch):
    return lax.scan(lambda x, _: (x @ jnp.ones((1, 1)), None), batch[:, None], length=2)[0][:, 0]


def dense(batch):
    return batch[:, None] @ jnp.full((1, 2), 0.5) @ jnp.ones(2)


TRIMMED = [5, 5, 5, 9, 9, 14, 23]


@pytest.mark.parametrize(
    ("layer", "slow", "padded"),
    [
        (convolved, 18, TRIMMED),
        (convolved, 19, None),
        (recurrent, 18, TRIMMED),
        (recurrent, 19, None),
        (dense, 18, None),
    ],
)
def test_trimming_changes_only_the_padding(layer, slow, padded, monkeypatch):
    monkeypatch.setattr(traced_dataset, "_SLOW_STEP", slow)  # 9 rows take 18 multiplications

    def step(state, batch, mask):
        return state[0] + jnp.sum(layer(batch), where=mask), state[1] + len(mask)

    @covey.federated_computation("{float32[?]*}@CLIENTS")
    def totals(data):
        return covey.federated_map(lambda ds: ds.reduce_padded((0.0, 0), step, trim=True), data)

    sizes = [1, 3, 4, 7, 9, 10, 23]
    clients = [covey.Dataset.from_tensor_slices(np.arange(n) + 1.0).batch(9) for n in sizes]
    sums, rows = zip(*totals(clients), strict=True)
    assert list(sums) == [n * (n + 1) / 2 for n in sizes]
    assert list(rows) == (padded or [-(-n // 9) * 9 for n in sizes])
