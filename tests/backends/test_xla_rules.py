"""Each CPU rule against the operation it replaces, with the gradients that operation gives.

Inputs are small integers, so sums are exact in any order and ties are common.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from covey.backends.jax import cpu_rules, gpu_rules
from covey.backends.jax.xla import rewritten, tuned_jit


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


def integers(rng, shape, dtype=np.float32):
    return rng.integers(-2, 3, shape).astype(dtype)


def assert_same(fn, *args):
    # Left on, XLA's simplifier aborts the process on some of these layouts.
    expected = jax.jit(fn, compiler_options={"xla_disable_hlo_passes": "algsimp"})(*args)
    found = tuned_jit(fn)(*args)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), found, expected)


def assert_same_with_gradients(rng, fn, *args):
    def both(cotangent, *args):
        value, pull_back = jax.vjp(fn, *args)
        return value, pull_back(cotangent)

    result = jax.eval_shape(fn, *args)
    assert_same(both, integers(rng, result.shape, result.dtype), *args)


def random_convolution(rng, rank, kind):
    """Returns the function and its operands' shapes, with their axes in a random order."""
    groups = 1 if kind in ("dense", "grey") else 3
    inputs = 1 if kind in ("depthwise", "grey") else 2
    features, batches = (1, groups) if kind == "batch groups" else (groups, 1)
    window, strides, spread, dilation = rng.integers(1, [[4], [4], [3], [3]], (4, rank)).tolist()
    space = [k * d + int(rng.integers(2, 4)) for k, d in zip(window, dilation, strict=True)]
    layout = lax.ConvDimensionNumbers(*(tuple(rng.permutation(rank + 2).tolist()) for _ in "xky"))
    fn = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=[tuple(pair) for pair in rng.integers(-1, 3, (rank, 2)).tolist()],
        lhs_dilation=spread,
        rhs_dilation=dilation,
        dimension_numbers=layout,
        feature_group_count=features,
        batch_group_count=batches,
    )
    x = np.array([rng.integers(1, 4) * batches, inputs * features, *space])
    kernel = np.array([rng.integers(1, 3) * groups, inputs, *window])
    return fn, x[np.argsort(layout.lhs_spec)], kernel[np.argsort(layout.rhs_spec)]


@pytest.mark.parametrize("seed", seeds(1, 9))
@pytest.mark.parametrize("kind", ["dense", "grey", "depthwise", "feature groups", "batch groups"])
def test_convolution(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    fn, *shapes = random_convolution(rng, 1 + (seed + 1) % 3, kind)
    assert_same_with_gradients(rng, fn, *(integers(rng, shape) for shape in shapes))


@pytest.mark.parametrize("seed", seeds(1, 4))
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_convolution_under_vmap(axes, seed):
    rng = np.random.default_rng(seed)
    fn, *shapes = random_convolution(rng, 1, ["dense", "depthwise"][seed % 2])
    shapes = [s if axis is None else (2, *s) for s, axis in zip(shapes, axes, strict=True)]
    assert_same_with_gradients(rng, jax.vmap(fn, axes), *(integers(rng, s) for s in shapes))


@pytest.mark.parametrize(
    ("dtype", "result", "unit"),
    [
        (jnp.bfloat16, None, 1),
        (jnp.bfloat16, np.float32, 1),
        (np.float64, None, 2**30 + 1),
        (np.int32, None, 2**24 + 1),
        (np.complex64, None, 1 + 1j),
    ],
)
def test_convolution_keeps_types_and_their_precision(dtype, result, unit):
    rng = np.random.default_rng(0)
    x, kernel = integers(rng, (2, 2, 6), dtype) * dtype(unit), integers(rng, (3, 2, 3), dtype)
    with jax.enable_x64(True):
        assert_same(lambda x, k: lax.conv(x, k, (1,), "SAME", None, result), x, kernel)


@pytest.mark.parametrize(
    ("shape", "kernel", "strides", "padding"),
    [
        ((8, 3, 30, 29), (6, 3, 5, 5), (1, 1), [(0, 0), (0, 0)]),
        ((8, 10, 16, 17), (9, 10, 2, 7), (2, 1), [(1, 0), (3, -2)]),
        ((8, 16, 12, 13), (24, 16, 3, 3), (1, 1), [(1, 1), (1, 1)]),
        ((40, 8, 65), (2, 8, 2), (1,), [(-1, 4)]),
    ],
)
def test_convolution_of_few_channels(shape, kernel, strides, padding):
    rng = np.random.default_rng(0)
    convolve = functools.partial(lax.conv_general_dilated, window_strides=strides, padding=padding)
    assert_same_with_gradients(rng, convolve, integers(rng, shape), integers(rng, kernel))


@pytest.mark.parametrize("shape", [(0, 2, 6), (2, 2, 1), (2, 2, 3)])
def test_convolution_of_no_rows_or_of_less_than_a_window(shape):
    rng = np.random.default_rng(0)
    x, kernel = integers(rng, shape), integers(rng, (3, 2, 4))
    assert_same_with_gradients(rng, lambda x, k: lax.conv(x, k, (2,), "SAME"), x, kernel)


POOLS = {"max": (-math.inf, lax.max), "min": (math.inf, lax.min), "sum": (0.0, lax.add)}


def random_pool(rng, kind):
    rank = int(rng.integers(1, 4))
    window, strides = rng.integers(1, 4, (2, rank)).tolist()
    padding = [tuple(rng.integers(0, n, 2).tolist()) for n in window]

    def pool(x, **dilations):
        return lax.reduce_window(x, *POOLS[kind], window, strides, padding, **dilations)

    return pool, integers(rng, rng.integers(5, 9, rank))


@pytest.mark.parametrize("seed", seeds(2, 12))
@pytest.mark.parametrize("kind", POOLS)
def test_pooling_and_its_ties(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    assert_same_with_gradients(rng, *random_pool(rng, kind))


@pytest.mark.parametrize("seed", seeds(1, 4))
@pytest.mark.parametrize("kind", POOLS)
def test_dilated_pooling(kind, seed):
    rng = np.random.default_rng(seed)
    pool, x = random_pool(rng, kind)
    base, window = rng.integers(1, 3, (2, x.ndim)).tolist()
    assert_same(functools.partial(pool, base_dilation=base, window_dilation=window), x)


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_pooling_of_infinities_and_nan(seed):
    rng = np.random.default_rng(seed)
    pool, x = random_pool(rng, "max")
    x = rng.choice(np.float32([-np.inf, -np.inf, 0, 1, np.inf, np.nan]), x.shape)
    assert_same_with_gradients(rng, pool, x)


@pytest.mark.parametrize("seed", seeds(3, 12))
def test_dense_layer(seed):
    rng = np.random.default_rng(seed)
    rows, inputs, outputs = rng.integers([1, 100, 2], [36, 600, 300])
    operands = (integers(rng, shape) for shape in [(rows, inputs), (inputs, outputs), outputs])
    assert_same_with_gradients(rng, lambda x, w, b: x @ w + b, *operands)


@pytest.mark.parametrize("rows", [(11, 13), (143,)])
@pytest.mark.parametrize(("inputs", "outputs"), [(70, 60), (9, 70), (70, 9)])
def test_dense_layer_over_many_rows(rows, inputs, outputs):
    rng = np.random.default_rng(0)
    operands = (integers(rng, shape) for shape in [(*rows, inputs), (inputs, outputs), outputs])
    assert_same_with_gradients(rng, lambda x, w, b: x @ w + b, *operands)


@pytest.mark.parametrize("right", ["bhkd", "bhdk", "bkhd"])
def test_stacks_of_products(right):
    rng, sizes = np.random.default_rng(0), {"b": 9, "h": 4, "k": 17, "q": 15, "d": 6}
    operands = (integers(rng, [sizes[axis] for axis in axes]) for axes in ("bhkq", right))
    assert_same_with_gradients(rng, functools.partial(jnp.einsum, f"bhkq,{right}->bhqd"), *operands)


def test_a_sum_over_tokens():
    assert_same(lambda x: x.sum(1), integers(np.random.default_rng(0), (20, 21, 22)))


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_a_plain_step_on_embeddings_touches_only_their_rows(mode):
    rng = np.random.default_rng(0)
    table, slopes = integers(rng, (900, 20)), integers(rng, (8, 5, 20))
    tokens = rng.choice(np.int32([-950, -1, 0, 3, 7, 899, 900]), (8, 5))

    def step(table, rate):
        def loss(table):
            return (table.at[tokens].get(mode=mode, fill_value=0) * slopes).sum()

        return table + rate * jax.grad(loss)(table)

    assert_same(step, table, np.float32(-0.5))
    assert_same(step, table + 2**24, np.float32(0.25))  # each part alone would be rounded away
    assert "scatter-max" in str(jax.make_jaxpr(rewritten(step, cpu_rules.RULES))(table, -0.5))


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1), (0, 1), (0, 1, 2, 3)])
def test_sums(axes):
    assert_same(lambda x: x.sum(axes), integers(np.random.default_rng(0), (7, 9, 11, 13)))


@pytest.mark.parametrize("shape", [(40_003,), (203, 200), (7, 5000)])
def test_totals_of_large_arrays(shape):
    assert_same(lambda x: (x * 2).sum(), integers(np.random.default_rng(0), shape))


@pytest.mark.parametrize("axes", [(1,), (3,), (3, 1), (4,)])
def test_sums_of_few_terms(axes):
    assert_same(lambda x: x.sum(axes), integers(np.random.default_rng(0), (70, 2, 80, 2, 1)))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_barrier_passes_its_values_on(shape):
    x = integers(np.random.default_rng(0), shape)
    assert_same(lambda x: lax.optimization_barrier((x.sum() > 0, x + 1)), x)


def test_long_sums_stay_accurate():
    found = tuned_jit(lambda x: x.sum(0))(np.full((10**6, 2), 0.1, np.float32))
    np.testing.assert_allclose(found, 1e5, rtol=1e-5)


@pytest.mark.parametrize("seed", seeds(1, 9))
@pytest.mark.parametrize("kind", ["dense", "grey", "depthwise"])
def test_convolution_for_lanes(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    fn, *shapes = random_convolution(rng, 1 + (seed + 1) % 3, kind)
    args = [integers(rng, shape) for shape in shapes]
    cotangent = integers(rng, jax.eval_shape(fn, *args).shape)

    def both(*args):
        value, pull_back = jax.vjp(fn, *args)
        return value, *pull_back(cotangent)

    patched = rewritten(both, gpu_rules.LANES)
    assert ("conv_general" in str(jax.make_jaxpr(patched)(*args))) == (kind == "depthwise")
    for found, expected in zip(jax.jit(patched)(*args), tuned_jit(both)(*args), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_product_by_a_transpose_and_a_large_kernel_gradient():
    rng = np.random.default_rng(0)
    assert_same(jnp.inner, integers(rng, (7, 130)), integers(rng, (150, 130)))
    layout = ("NHWC", "HWIO", "NHWC")
    convolve = functools.partial(
        lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=layout
    )
    operands = integers(rng, (9, 16, 15, 8)), integers(rng, (3, 3, 8, 5))
    assert_same_with_gradients(rng, convolve, *operands)
