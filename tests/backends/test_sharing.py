import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covey.backends.jax.sharing import sharing
from covey.backends.jax.xla import tuned_jit


@pytest.mark.parametrize("x64", [False, True])
def test_shared_code_computes_the_same_in_loops_and_branches(x64):
    def function(x, count):
        step = jax.jit(lambda y: jax.lax.cond(y.sum() > 0.3, lambda: y * 0.7, lambda: y + 0.2))
        looped = jax.lax.fori_loop(0, count, lambda _, y: step(y) - 0.01, x)
        last, each = jax.lax.scan(
            lambda c, y: (0.9 * c + y, c**1.5), 0.25, abs(looped), reverse=True
        )
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(3), np.uint32(7)), x.shape)
        return {
            "a": jax.grad(lambda y: jax.nn.relu(y - 0.1).sum())(looped),
            "b": (last, each, noise),
        }

    with jax.enable_x64(x64), sharing():
        given = jnp.linspace(-0.2, 0.9, 5), np.int32(6)
        found, expected = tuned_jit(function)(*given), function(*given)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, strict=True), found, expected)
