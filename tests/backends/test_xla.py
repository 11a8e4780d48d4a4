"""`tuned_jit` behaves like `jax.jit`, and reaches operations wherever they are nested."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from covey.backends.jax import xla
from covey.backends.jax.xla import rewritten, tuned_jit


def test_takes_and_returns_pytrees_and_traces_once():
    traces = []

    def fn(tree, *, scale):
        traces.append(tree)
        return {"sum": (tree["a"] + tree["b"][0]) * scale + np.arange(2), "nothing": None}

    tuned = tuned_jit(fn)
    for scale in (2, 3):
        result = tuned({"a": np.ones(2, np.float32), "b": (1.0, None)}, scale=scale)
        assert result["sum"].tolist() == [2 * scale, 2 * scale + 1]
        assert result["nothing"] is None
    assert len(traces) == 1


def test_keeps_64_bits():
    with jax.enable_x64(True):
        assert int(tuned_jit(lambda x: x + 1)(np.int64(2**40))) == 2**40 + 1


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_compiles_for_each_platform(platform):
    assert tuned_jit(jnp.add, platform=platform)(jnp.ones(2), jnp.ones(2)).tolist() == [2, 2]


def test_keeps_random_keys_and_callbacks():
    seen = []

    def fn(key):
        jax.debug.callback(seen.append, 7)
        return jax.random.split(key)[0]

    key = jax.random.key(0)
    assert tuned_jit(fn)(key) == jax.random.split(key)[0]
    jax.effects_barrier()
    assert seen == [7]


def test_drops_only_the_options_that_xla_does_not_know(monkeypatch):
    known = {"xla_cpu_enable_fast_math": False}
    monkeypatch.setattr(xla, "_CPU_OPTIONS", {"xla_cpu_not_in_this_release": True, **known})
    assert xla._cpu_options.__wrapped__(quick=False) == known


def with_custom_jvp(x):
    fn = jax.custom_jvp(lax.sin)
    fn.defjvps(lambda tangent, _, x: tangent * lax.cos(x))
    return fn(x)


def with_custom_vjp(x):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, x), lambda x, _: (lax.sin(x),))
    return jax.grad(fn)(x)


@pytest.mark.parametrize(
    "sine",
    [
        lax.sin,
        jax.jit(lax.sin),
        jax.checkpoint(lax.sin),
        jax.grad(lambda x: -lax.cos(x)),
        with_custom_jvp,
        with_custom_vjp,
        lambda x: lax.cond(x > 0, lax.sin, lax.neg, x),
        lambda x: lax.map(jax.jit(lax.sin), x[None])[0],
        lambda x: lax.while_loop(lambda x: x > 2, lax.sin, x),
    ],
)
def test_rules_reach_nested_code_and_leave_the_original_alone(sine):
    rules = {lax.sin_p: lambda x, **_: x - 2}
    assert jax.jit(rewritten(sine, rules))(np.float32(3)) == 1
    assert jax.jit(sine)(np.float32(3)) == pytest.approx(np.sin(3))


def test_a_rule_may_decline():
    fn = rewritten(lax.sin, {lax.sin_p: lambda x, **_: None})
    assert jax.jit(fn)(3.0) == pytest.approx(np.sin(3))


def test_trains_a_cnn_like_jit_and_identically_on_every_thread():
    rng = np.random.default_rng(0)
    shapes = [(4, 1, 3, 3), (8, 4, 3, 3), (72, 3)]
    weights = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]
    images = rng.normal(size=(3, 5, 1, 10, 10)).astype(np.float32)

    def loss(weights, x):
        for kernel in weights[:2]:
            x = jax.nn.relu(lax.conv(x, kernel, (1, 1), "VALID"))
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return jnp.mean((x.reshape(len(x), -1) @ weights[2]) ** 2)

    def train(weights):
        def step(weights, x):
            return jax.tree.map(lambda w, g: w - 0.01 * g, weights, jax.grad(loss)(weights, x)), ()

        return jnp.concatenate([w.ravel() for w in lax.scan(step, weights, images)[0]])

    tuned = tuned_jit(train)
    alone = tuned(weights)
    np.testing.assert_allclose(alone, jax.jit(train)(weights), atol=1e-5)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda _: np.asarray(tuned(weights)), range(8)):
            np.testing.assert_array_equal(result, alone)


@pytest.mark.parametrize(("side", "stride", "groups"), [(8, 1, 1), (8, 2, 2), (2, 1, 1)])
def test_convolutions_in_a_loop_reach_the_fast_kernel(side, stride, groups):
    def loss(x, kernel):
        y = lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", feature_group_count=groups)
        return jnp.sum(y**2)

    def gradients(*stacks):
        return lax.map(lambda pair: jax.grad(loss, (0, 1))(*pair), stacks)

    stacks = jnp.ones((3, 5, 4 * groups, side, side)), jnp.ones((3, 8, 4, 3, 3))
    compiled = tuned_jit(gradients).__wrapped__.lower(*stacks).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", compiled)) == {"b01f_01io->b01f"}
