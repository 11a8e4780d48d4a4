import jax.numpy as jnp
import numpy as np
import pytest

import covey
from covey.backends.jax import traced_dataset


@pytest.mark.parametrize(
    ("convolves", "slow", "padded"),
    [(True, 18, [5, 5, 5, 9, 9, 14, 23]), (True, 19, None), (False, 18, None)],
)
def test_trimming_changes_only_the_padding(convolves, slow, padded, monkeypatch):
    monkeypatch.setattr(traced_dataset, "_SLOW_STEP", slow)  # 9 rows take 18 multiplications

    def step(state, batch, mask):
        rows = jnp.pad(batch, (0, 1))
        values = jnp.convolve(rows, jnp.array([0.0, 1.0]), "valid") if convolves else batch
        return state[0] + jnp.sum(values, where=mask), state[1] + len(mask)

    @covey.federated_computation("{float32[?]*}@CLIENTS")
    def totals(data):
        return covey.federated_map(lambda ds: ds.reduce_padded((0.0, 0), step, trim=True), data)

    sizes = [1, 3, 4, 7, 9, 10, 23]
    clients = [covey.Dataset.from_tensor_slices(np.arange(n) + 1.0).batch(9) for n in sizes]
    sums, rows = zip(*totals(clients), strict=True)
    assert list(sums) == [n * (n + 1) / 2 for n in sizes]
    assert list(rows) == (padded or [-(-n // 9) * 9 for n in sizes])
