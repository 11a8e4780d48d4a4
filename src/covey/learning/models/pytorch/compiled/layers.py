"""PyTorch's layers, activations and losses in JAX, as rules of the kind that `operators` has."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from covey.learning.models.pytorch.compiled.operators import (
    Rule,
    absolute,
    clamp,
    gather,
    index_select,
)

Sizes = Sequence[int]


class Draws:
    """A step's random numbers. Without a key nothing is dropped and all noise is a half, so that a
    trial can be compared with PyTorch's."""

    def __init__(self, key: Array | None) -> None:
        self._key, self._numbers = key, itertools.count()

    def sample(self, kind: Callable[..., Array], shape: Sizes, dtype: Any) -> Array:
        if self._key is None:
            return jnp.full(shape, 0.5, dtype)
        return kind(jax.random.fold_in(self._key, next(self._numbers)), shape, dtype)

    def dropout(self, x: Array, rate: float, train: bool, shape: Sizes | None = None) -> Array:
        if not train or rate in (0, 1):
            return x * 0 if train and rate else x
        if self._key is None:
            return x / (1 - rate)
        kept = self._bits(shape or x.shape) >= np.uint32(min(rate * 2**32, 2**32 - 1))
        return x * jnp.where(kept, 1 / (1 - rate), 0).astype(x.dtype)

    def _bits(self, shape: Sizes) -> Array:
        """A keyed hash of each position. It fuses with the code that uses it, where JAX's generator
        takes a third of a small transformer's step."""
        assert self._key is not None
        first, second = jax.random.key_data(self._key)
        position = jnp.zeros((), np.uint32)
        for axis, size in enumerate(shape):
            index = lax.broadcasted_iota(np.uint32, shape, axis)
            position = position * jnp.asarray(size).astype(np.uint32) + index
        number = np.uint32(next(self._numbers))
        return _mixed(_mixed(position ^ _mixed(first + number)) + _mixed(second ^ number))


def _mixed(x: Array) -> Array:
    """The finaliser of MurmurHash3, in which each bit of the input flips half of the output's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    found = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return found if bias is None else found + bias


def _embedding(table: Array, index: Array, padding: int, by_frequency: bool, sparse: bool) -> Array:
    if by_frequency or sparse:
        raise NotImplementedError("an embedding with sparse or scaled gradients")
    found = index_select(table, 0, index)
    return jnp.where((index == padding)[..., None], lax.stop_gradient(found), found)


def _attention(
    draws: Draws,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    rate: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    mask = jnp.tril(jnp.ones(scores.shape[-2:], bool)) if causal else mask
    if mask is None:
        return draws.dropout(jax.nn.softmax(scores), rate, True) @ value
    scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    blind = (scores == -jnp.inf).all(-1, keepdims=True)  # such a query gets zeros
    shares = jnp.where(blind, 0, jax.nn.softmax(jnp.where(blind, 0, scores)))
    return draws.dropout(shares, rate, True) @ value


# Convolutions and pooling. XLA's CPU kernels want the channels last.


def _each(sizes: Sizes, count: int) -> tuple[int, ...]:
    return tuple(sizes) * (count // len(sizes))


def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Any,
    gaps: Sizes,
    groups: int,
) -> Array:
    count = weight.ndim - 2
    padding = (
        padding.upper() if isinstance(padding, str) else [(p, p) for p in _each(padding, count)]
    )
    last = (0, count + 1, *range(1, count + 1))
    found = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1),
        weight,
        _each(stride, count),
        padding,
        rhs_dilation=_each(gaps, count),
        dimension_numbers=lax.ConvDimensionNumbers(last, tuple(range(count + 2)), last),
        feature_group_count=groups,
    )
    return jnp.moveaxis(found if bias is None else found + bias, -1, 1)


def _transposed_convolution(x: Array, weight: Array, bias: Array | None, *settings: Any) -> Array:
    count, groups = weight.ndim - 2, settings[3]
    stride, padding, extra, gaps = (_each(settings[i], count) for i in (0, 1, 2, 4))
    if groups == 1 and weight.shape[2:] == stride and not any(padding + extra) and max(gaps) == 1:
        # The windows do not overlap, so each entry becomes one block of the result.
        blocks = jnp.tensordot(jnp.moveaxis(x, 1, -1), jnp.moveaxis(weight, 1, -1), 1)
        paired = [axis for i in range(1, count + 1) for axis in (i, count + i)]
        sizes = np.multiply(x.shape[2:], stride).tolist()
        found = blocks.transpose(0, *paired, -1).reshape(x.shape[0], *sizes, weight.shape[1])
    else:
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), range(2, count + 2))
        reach = np.subtract(weight.shape[2:], 1) * gaps - padding
        last = (0, count + 1, *range(1, count + 1))
        found = lax.conv_general_dilated(
            jnp.moveaxis(x, 1, -1),
            kernel,
            (1,) * count,
            list(zip(reach.tolist(), (reach + extra).tolist(), strict=True)),
            stride,
            gaps,
            lax.ConvDimensionNumbers(last, tuple(range(count + 2)), last),
            groups,
        )
    return jnp.moveaxis(found if bias is None else found + bias, -1, 1)


def _resized(x: Array, sizes: Any, factors: Any, mixing: Callable[..., np.ndarray]) -> Array:
    """`mixing(old size, new size, step)` is the matrix that resamples one axis."""
    x = jnp.moveaxis(x, 1, -1)
    for axis, old in enumerate(x.shape[1:-1], 1):
        new = sizes[axis - 1] if sizes else math.floor(old * factors[axis - 1])
        matrix = mixing(old, new, np.float32(old / new if sizes else 1 / factors[axis - 1]))
        if np.array_equal(matrix, np.repeat(np.eye(old), new // old, 0)):
            x = jnp.repeat(x, new // old, axis)
        else:
            x = jnp.moveaxis(jnp.tensordot(matrix.astype(x.dtype), x, (1, axis)), 0, axis)
    return jnp.moveaxis(x, -1, 1)


def _nearest(shift: float, x: Array, sizes: Any, factors: Any) -> Array:
    def mixing(old: int, new: int, step: np.float32) -> np.ndarray:
        places = (np.arange(new, dtype=np.float32) + shift) * step
        return np.eye(old)[np.minimum(places.astype(int), old - 1)]

    return _resized(x, sizes, factors, mixing)


def _interpolated(x: Array, sizes: Any, aligns_corners: bool, factors: Any) -> Array:
    def mixing(old: int, new: int, step: np.float32) -> np.ndarray:
        centres = (
            np.linspace(0, old - 1, new) if aligns_corners else (np.arange(new) + 0.5) * step - 0.5
        )
        return np.maximum(1 - abs(centres.clip(0, old - 1)[:, None] - np.arange(old)), 0)

    return _resized(x, sizes, factors, mixing)


def _pixel_shuffle(x: Array, factor: int) -> Array:
    rows, channels, height, width = x.shape
    blocks = x.reshape(rows, channels // factor**2, factor, factor, height, width)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(rows, -1, height * factor, width * factor)


def _pool(
    count: int, x: Array, size: Sizes, stride: Sizes, padding: Sizes, start: float, op: Rule
) -> Array:
    size, stride = _each(size, count), _each(stride or size, count)
    margins = [(0, 0), *((p, p) for p in _each(padding, count)), (0, 0)]
    pooled = lax.reduce_window(
        jnp.moveaxis(x, 1, -1), start, op, (1, *size, 1), (1, *stride, 1), margins
    )
    return jnp.moveaxis(pooled, -1, 1)


def _max_pool(count: int, x: Array, *settings: Any) -> Array:
    size, stride, padding, gaps, rounds_up = settings
    if rounds_up or set(gaps) != {1}:
        raise NotImplementedError("pooling with ceil_mode or dilation")
    return _pool(count, x, size, stride, padding, -np.inf, lax.max)


def _mean_pool(count: int, x: Array, *settings: Any) -> Array:
    size, stride, padding, rounds_up, counts_padding, *divisor = settings
    if rounds_up or any(divisor) or (any(padding) and not counts_padding):
        raise NotImplementedError("pooling with ceil_mode or a divisor of its own")
    return _pool(count, x, size, stride, padding, 0.0, lax.add) / math.prod(_each(size, count))


def _adaptive_mean(x: Array, sizes: Sizes) -> Array:
    channels = -len(sizes) - 1
    x = jnp.moveaxis(x, channels, -1)
    for axis, size in enumerate(sizes, channels):
        steps = np.arange(size + 1) * x.shape[axis] / size
        parts = (
            lax.slice_in_dim(x, int(a), math.ceil(b), axis=axis)
            for a, b in itertools.pairwise(steps)
        )
        x = jnp.concatenate([part.mean(axis, keepdims=True) for part in parts], axis)
    return jnp.moveaxis(x, -1, channels)


# Normalisation. It keeps the channels last, where the convolutions around it have them.


def _standardized(x: Array, axes: Sizes, epsilon: float) -> tuple[Array, Array, Array]:
    mean = x.mean(axes, keepdims=True)
    variance = jnp.square(x - mean).mean(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + epsilon), mean, variance


def _scaled(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Array) -> Sizes:
    return (-1,) + (1,) * (x.ndim - 2)


def _layer_norm(x: Array, shape: Sizes, weight: Any, bias: Any, epsilon: float, _: bool) -> Array:
    return _scaled(_standardized(x, range(-len(shape), 0), epsilon)[0], weight, bias)


def _rms_norm(x: Array, shape: Sizes, weight: Any, epsilon: float | None) -> Array:
    power = jnp.square(x).mean(range(-len(shape), 0), keepdims=True)
    power += float(jnp.finfo(x.dtype).eps) if epsilon is None else epsilon
    return _scaled(x * lax.rsqrt(power), weight, None)


def _group_norm(x: Array, groups: int, weight: Any, bias: Any, epsilon: float, _: bool) -> Array:
    x, space = jnp.moveaxis(x, 1, -1), range(1, x.ndim - 1)

    def group_means(values: Array) -> Array:
        """One for each channel, so that the large array need not be reshaped."""
        means = values.mean(space, keepdims=True)
        grouped = means.reshape(x.shape[0], groups, x.shape[-1] // groups)
        return jnp.broadcast_to(grouped.mean(2, keepdims=True), grouped.shape).reshape(means.shape)

    centred = x - group_means(x)
    found = centred * lax.rsqrt(group_means(jnp.square(centred)) + epsilon)
    return jnp.moveaxis(_scaled(found, weight, bias), -1, 1)


def _batch_norm(x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *more: Any) -> Any:
    """Also gives the running statistics, if it changes them."""
    (train, momentum, epsilon, _), x, running = more, jnp.moveaxis(x, 1, -1), []
    if train:
        found, own_mean, own_variance = _standardized(x, range(x.ndim - 1), epsilon)
        count = jnp.asarray(x.size // x.shape[-1], x.dtype)
        pairs = (mean, own_mean), (variance, own_variance * (count / (count - 1)))
        running = [a + momentum * (b.ravel() - a) for a, b in pairs if a is not None]
    else:
        found = (x - mean) * lax.rsqrt(variance + epsilon)
    return jnp.moveaxis(_scaled(found, weight, bias), -1, 1), *lax.stop_gradient(running)


def _instance_norm(x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *more: Any) -> Any:
    """Like `_batch_norm`, with each row's own statistics."""
    own_statistics, momentum, epsilon, _ = more
    if not own_statistics:
        return _batch_norm(x, weight, bias, mean, variance, *more)
    found, means, variances = _standardized(jnp.moveaxis(x, 1, -1), range(1, x.ndim - 1), epsilon)
    count = math.prod(x.shape[2:])
    pairs = (mean, means), (variance, variances * (count / (count - 1)))
    running = [a + momentum * (b.mean(0).ravel() - a) for a, b in pairs if a is not None]
    return jnp.moveaxis(_scaled(found, weight, bias), -1, 1), *lax.stop_gradient(running)


# Recurrent layers. A cell takes its state, and the products of its input and of its state.

Cell = Callable[[Sequence[Array], Array, Array], tuple[Array, ...]]


def _lstm_cell(state: Sequence[Array], given: Array, own: Array) -> tuple[Array, ...]:
    admit, keep, new, show = jnp.split(given + own, 4, -1)
    memory = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(new)
    return jax.nn.sigmoid(show) * jnp.tanh(memory), memory


def _gru_cell(state: Sequence[Array], given: Array, own: Array) -> tuple[Array, ...]:
    (r1, z1, n1), (r2, z2, n2) = jnp.split(given, 3, -1), jnp.split(own, 3, -1)
    new = jnp.tanh(n1 + jax.nn.sigmoid(r1 + r2) * n2)
    return (new + jax.nn.sigmoid(z1 + z2) * (state[0] - new),)


def _recurrent(cell: Cell, draws: Draws, x: Array, first: Any, weights: Any, *more: Any) -> Any:
    biased, depth, rate, train, both_ways, batch_first = more
    ways, count, ends = 1 + both_ways, 4 if biased else 2, []
    if len(weights) != depth * ways * count:
        raise NotImplementedError("an LSTM with projections")

    def run(x: Array, number: int) -> Array:
        own = weights[number * count :][:count]

        def step(state: Any, given: Array) -> tuple[Any, Array]:
            state = cell(state, given, linear(state[0], *own[1::2]))
            return state, state[0]

        start = tuple(each[number] for each in jax.tree.leaves(first))
        end, found = lax.scan(step, start, linear(x, *own[::2]), reverse=number % ways == 1)
        ends.append(end)
        return found

    x = x.swapaxes(0, 1) if batch_first else x
    for layer in range(depth):
        x = draws.dropout(x, rate, train and layer > 0)
        x = jnp.concatenate([run(x, layer * ways + way) for way in range(ways)], -1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*ends, strict=True))


# Losses. `reduction` is 0 for none, 1 for the mean and 2 for the sum.


def _reduced(losses: Array, reduction: int, divisor: Any = None) -> Array:
    if reduction == 1:
        return losses.mean() if divisor is None else losses.sum() / divisor
    return losses.sum() if reduction else losses


def _cross_entropy(scores: Array, *more: Any) -> Array:
    return _likelihood(jax.nn.log_softmax(scores, 1), *more)


def _likelihood(
    logs: Array, label: Array, weight: Any, reduction: int, ignored: int, smoothing: float = 0
) -> Array:
    logs = jnp.moveaxis(logs, 1, -1)
    weighted = logs if weight is None else logs * weight
    spread = -smoothing * weighted.mean(-1) if smoothing else 0
    if label.ndim == logs.ndim:  # probabilities
        losses = -(weighted * jnp.moveaxis(label, 1, -1)).sum(-1)
        return _reduced((1 - smoothing) * losses + spread, reduction)
    counts, label = label != ignored, jnp.where(label == ignored, 0, label)
    losses = -gather(weighted, -1, label[..., None])[..., 0]
    shares = counts.astype(logs.dtype) * (1 if weight is None else weight[label])
    return _reduced(
        jnp.where(counts, (1 - smoothing) * losses + spread, 0), reduction, shares.sum()
    )


def _logit_entropy(x: Array, label: Array, weight: Any, positive: Any, reduction: int) -> Array:
    losses = (1 - label) * x - jax.nn.log_sigmoid(x) * (
        1 if positive is None else 1 + (positive - 1) * label
    )
    return _reduced(losses if weight is None else losses * weight, reduction)


def _binary_entropy(p: Array, label: Array, weight: Any, reduction: int) -> Array:
    """PyTorch bounds the logarithms at -100, and the slope's divisor at 1e-12."""
    fixed = lax.stop_gradient(p)
    logs = (clamp(each, -100) for each in (jnp.log(fixed), jnp.log1p(-fixed)))
    losses = -label * next(logs) - (1 - label) * next(logs)
    losses += (p - fixed) * lax.stop_gradient((p - label) / clamp(p * (1 - p), 1e-12))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _huber(x: Array, label: Array, reduction: int, width: float) -> Array:
    gap = absolute(x - label)
    return _reduced(jnp.where(gap < width, gap**2 / 2, width * (gap - width / 2)), reduction)


def _divergence(logs: Array, label: Array, reduction: int, *, log_target: bool = False) -> Array:
    if log_target:
        return _reduced(jnp.exp(label) * (label - logs), reduction)
    return _reduced(jax.scipy.special.xlogy(label, label) - label * logs, reduction)


def _between(x: Array, low: float, high: float) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


# These get the step's `Draws` first.
RANDOM: dict[str, Rule] = {
    "dropout": Draws.dropout,
    "feature_dropout": lambda d, x, *how: d.dropout(x, *how, x.shape[:2] + (1,) * (x.ndim - 2)),
    "rand_like": lambda draws, x: draws.sample(jax.random.uniform, x.shape, x.dtype),
    "randn_like": lambda draws, x: draws.sample(jax.random.normal, x.shape, x.dtype),
    "scaled_dot_product_attention": _attention,
    "lstm": functools.partial(_recurrent, _lstm_cell),
    "gru": functools.partial(_recurrent, _gru_cell),
    "rnn_tanh": functools.partial(_recurrent, lambda _, given, own: (jnp.tanh(given + own),)),
}
# These also give new values for the arguments in these places.
WRITES = {"batch_norm": (3, 4), "instance_norm": (3, 4)}

RULES: dict[str, Rule] = {
    **RANDOM,
    **{f"conv{n}d": _convolution for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _transposed_convolution for n in (1, 2, 3)},
    **{f"upsample_nearest{n}d": functools.partial(_nearest, 0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": functools.partial(_nearest, 0.5) for n in (1, 2, 3)},
    **{f"upsample_{name}": _interpolated for name in ("linear1d", "bilinear2d", "trilinear3d")},
    **{f"max_pool{n}d": functools.partial(_max_pool, n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": functools.partial(_mean_pool, n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": _adaptive_mean for n in (1, 2, 3)},
    **{n: getattr(jax.nn, n) for n in ("relu", "sigmoid", "silu", "mish", "log_sigmoid", "glu")},
    **dict.fromkeys(("nll_loss", "nll_loss_nd"), _likelihood),
    "linear": linear,
    "embedding": _embedding,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "pixel_shuffle": _pixel_shuffle,
    "gelu": lambda x, *, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "prelu": lambda x, slope: jnp.where(x > 0, x, slope.reshape(_by_channel(x)) * x),
    "elu": _elu,
    "hardtanh": _between,
    "relu6": lambda x: _between(x, 0, 6),
    "hardsigmoid": lambda x: _between(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _between(x + 3, 0, 6) / 6,
    "softplus": lambda x, beta, top: jnp.where(x * beta > top, x, jax.nn.softplus(x * beta) / beta),
    "softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "cross_entropy_loss": _cross_entropy,
    "binary_cross_entropy_with_logits": _logit_entropy,
    "binary_cross_entropy": _binary_entropy,
    "kl_div": _divergence,
    "mse_loss": lambda x, label, reduction: _reduced(jnp.square(x - label), reduction),
    "l1_loss": lambda x, label, reduction: _reduced(absolute(x - label), reduction),
    "huber_loss": _huber,
    "smooth_l1_loss": lambda x, label, reduction, beta: _huber(x, label, reduction, beta) / beta,
    "broadcast_tensors": lambda tensors: jnp.broadcast_arrays(*tensors),
}
