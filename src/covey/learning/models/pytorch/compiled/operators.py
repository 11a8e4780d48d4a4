"""PyTorch's tensor operators in JAX: arithmetic, reductions, shapes and indexing.

`RULES` has them by ATen's names. A rule gets all of its operator's positional arguments, and its
result is cast to PyTorch's dtype. Where a function has a kink, the rule has PyTorch's slope there.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Rule = Callable[..., Any]
Dims = int | Sequence[int] | None


def poisoned(x: Array, valid: Array) -> Array:
    """Compiled code cannot raise PyTorch's IndexError. It gives NaN, and PyTorch then runs
    that client itself."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(valid, x, -1 if x.dtype != bool else False)
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def absolute(x: Array) -> Array:
    return x * lax.stop_gradient(jnp.sign(x))


def clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def root(x: Array, power: float = 2) -> Array:
    """With a slope of zero at zero, as in PyTorch's norms."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / power))


def norm(x: Array, order: float | None = 2, dims: Dims = None, keep: bool = False) -> Array:
    order = 2 if order is None else order
    if order == math.inf:
        return _reducing(jnp.max)(absolute(x), dims, keep)
    if order <= 0:
        raise NotImplementedError(f"a norm of order {order}")
    return root(_reducing(jnp.sum)(absolute(x) ** order, dims, keep), order)


def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    dim %= x.ndim
    x = x[tuple(slice(None) if a == dim else slice(n) for a, n in enumerate(index.shape))]
    found = jnp.take_along_axis(x, index, dim, mode="clip")
    return poisoned(found, (index >= 0) & (index < x.shape[dim]))


def index_select(x: Array, dim: int, index: Array) -> Array:
    valid = (index >= 0) & (index < x.shape[dim])
    valid = valid.reshape(*index.shape, *[1] * (x.ndim - 1 - dim % x.ndim))
    return poisoned(jnp.take(x, index, dim, mode="clip"), valid)


def _index(x: Array, indices: Sequence[Array | None]) -> Array:
    given = [(i, n) for i, n in zip(indices, x.shape, strict=False) if i is not None]
    valid = functools.reduce(operator.and_, (((i >= -n) & (i < n)).all() for i, n in given))
    return poisoned(x[tuple(slice(None) if i is None else i for i in indices)], valid)


def _reducing(function: Callable[..., Array]) -> Rule:
    def rule(x: Array, dims: Dims = None, keep: bool = False) -> Array:
        return function(x, axis=None if dims == () or not x.ndim else dims, keepdims=keep)

    return rule


def _extreme(whole: Rule, pair: Rule, place: Rule) -> Rule:
    def rule(x: Array, other: Any = None, keep: bool = False) -> Any:
        if not isinstance(other, int):
            return whole(x) if other is None else pair(x, other)
        index = place(x, other, keepdims=True)
        found = jnp.take_along_axis(x, index, other, mode="clip"), index
        return found if keep else tuple(each.squeeze(other) for each in found)

    return rule


def _variance(
    x: Array, *args: Any, correction: float | None = None, keepdim: bool = False
) -> Array:
    if len(args) == 1 and isinstance(args[0], bool):
        args = None, args[0], False
    dims, ddof, keep = args if len(args) == 3 else (args[0], correction, keepdim)
    lost: Any = 1 if ddof is None else 1 * ddof
    return _reducing(functools.partial(jnp.var, ddof=lost))(x, dims, keep)


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "trunc":
        return jnp.round((x - jnp.fmod(x, y)) / y) if x.dtype.kind == "f" else lax.div(x, x * 0 + y)
    return x // y if rounding_mode else x / y


def _slice(x: Array, dim: int, start: Any, end: Any, step: int = 1) -> Array:
    end = None if isinstance(end, int) and end >= 2**62 else end
    return x[(slice(None),) * (dim % x.ndim) + (slice(start or None, end, step),)]


def _flatten(x: Array, first: int, last: int) -> Array:
    shape = x.shape or (1,)
    first, last = first % len(shape), last % len(shape) + 1
    return x.reshape(*shape[:first], math.prod(shape[first:last]), *shape[last:])


def _squeeze(x: Array, dims: Dims = None) -> Array:
    axes = range(x.ndim) if dims is None else np.ravel(dims).tolist()
    return x.squeeze([axis for axis in axes if x.ndim and x.shape[axis] == 1])


def _expand(x: Array, sizes: Sequence[int], *, implicit: bool = False) -> Array:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, sizes, strict=True)])


def _split(x: Array, sizes: Any, dim: int) -> Sequence[Array]:
    if not isinstance(sizes, tuple):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return lax.split(x, sizes, dim % x.ndim)


def _concatenate(parts: Sequence[Array], dim: int) -> Array:
    return jnp.concatenate([x for x in parts if x.shape != (0,)] or parts[:1], dim)


def pad(x: Array, amounts: Sequence[int], mode: str = "constant", value: Any = None) -> Array:
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2)
    pairs += zip(amounts[-2::-2], amounts[::-2], strict=True)
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value or 0, x.dtype), [(*pair, 0) for pair in pairs])
    return jnp.pad(x, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def _top(x: Array, count: int, dim: int, largest: bool, _: bool) -> tuple[Array, Array]:
    last = jnp.moveaxis(x, dim, -1)
    index = jnp.moveaxis(
        lax.top_k(lax.stop_gradient(last if largest else -last), count)[1], -1, dim
    )
    return jnp.take_along_axis(x, index, dim, mode="clip"), index


def _one_hot(index: Array, classes: int) -> Array:
    if classes < 0:
        raise NotImplementedError("one_hot without a number of classes")
    return index[..., None] == jnp.arange(classes)


def _first(x: Array, *_: Any) -> Array:
    return x


_SAME_NAME = """
    acos asin atan atan2 ceil cos cosh exp expm1 floor log log10 log1p log2 reciprocal sign sin sinh
    sqrt square tan tanh maximum minimum remainder fmod floor_divide matmul outer
"""
_ARITHMETIC: dict[str, Rule] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("mul", "neg", "pow")},
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), jnp.matmul),
    "add": lambda x, y, *, alpha=1: x + (y if alpha == 1 else alpha * y),
    "sub": lambda x, y, *, alpha=1: x - (y if alpha == 1 else alpha * y),
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "div": _divide,
    "abs": absolute,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "lerp": lambda x, y, share: x + share * (y - x),
    "addmm": lambda c, a, b, *, beta=1, alpha=1: beta * c + alpha * (a @ b),
    "baddbmm": lambda c, a, b, *, beta=1, alpha=1: beta * c + alpha * (a @ b),
    "einsum": lambda equation, operands, *, path=None: jnp.einsum(equation, *operands),
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "sum": _reducing(jnp.sum),
    "mean": _reducing(jnp.mean),
    "prod": _reducing(jnp.prod),
    "logsumexp": _reducing(jax.nn.logsumexp),
    "cumsum": lambda x, dim: jnp.cumsum(x, dim),
    "diff": jnp.diff,
    "cat": _concatenate,
    "stack": lambda parts, dim: jnp.stack(parts, dim),
}
# These first cast their tensors to the dtype of the result.
PROMOTING = frozenset(_ARITHMETIC)

_COMPARISONS = "eq ne lt le gt ge getitem floordiv truediv mod"
_LOGIC = (
    "logical_and logical_not logical_or bitwise_and bitwise_not bitwise_or isnan isinf isfinite"
)
_COPIES = "alias clone contiguous lift_fresh_copy to _to_copy type_as"
RULES: dict[str, Rule] = {
    **_ARITHMETIC,
    **{name: getattr(operator, name) for name in _COMPARISONS.split()},
    **{name: getattr(jnp, name) for name in (*_LOGIC.split(), "where", "tril", "triu")},
    **dict.fromkeys(_COPIES.split(), _first),
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), jnp.reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: x.reshape(other.shape)),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **{name: _reducing(getattr(jnp, name)) for name in ("all", "any", "argmax", "argmin")},
    "and": operator.and_,
    "or": operator.or_,
    "amax": _reducing(jnp.max),
    "amin": _reducing(jnp.min),
    "max": _extreme(jnp.max, jnp.maximum, jnp.argmax),
    "min": _extreme(jnp.min, jnp.minimum, jnp.argmin),
    "var": _variance,
    "std": lambda *args, **options: root(_variance(*args, **options)),
    "norm": norm,
    "linalg_vector_norm": norm,
    "topk": _top,
    "round": lambda x: jnp.round(x),
    "detach": lax.stop_gradient,
    "copy": lambda x, source, *_: jnp.broadcast_to(source, x.shape),
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x),
    "sym_size": lambda x, dim: x.shape[dim],
    "flatten": _flatten,
    "unflatten": lambda x, d, sizes: x.reshape(*x.shape[:d], *sizes, *x.shape[d % x.ndim + 1 :]),
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "permute": jnp.transpose,
    "transpose": jnp.swapaxes,
    "t": jnp.transpose,
    "numpy_T": jnp.transpose,
    "expand": _expand,
    "expand_as": lambda x, other: jnp.broadcast_to(x, other.shape),
    "repeat": jnp.tile,
    "flip": jnp.flip,
    "roll": lambda x, shifts, dims: jnp.roll(x, shifts, dims or None),
    "eye": lambda n, m=None: jnp.arange(n)[:, None] == jnp.arange(n if m is None else m),
    "nan_to_num": lambda x, nan, high, low: jnp.nan_to_num(
        x, nan=nan or 0, posinf=high, neginf=low
    ),
    "pad": pad,
    "constant_pad_nd": lambda x, amounts, value: pad(x, amounts, "constant", value),
    "slice": _slice,
    "narrow": lambda x, dim, start, length: _slice(_slice(x, dim, start, None), dim, 0, length),
    "select": lambda x, dim, index: lax.index_in_dim(x, index, dim % x.ndim, keepdims=False),
    "chunk": lambda x, count, dim: _split(x, -(-x.shape[dim] // count), dim),
    "unbind": lambda x, dim: jnp.unstack(x, axis=dim),
    "index": _index,
    "index_select": index_select,
    "gather": gather,
    "one_hot": _one_hot,
    "arange": jnp.arange,
    "scalar_tensor": _first,
    "full": lambda size, value: jnp.full(size, value),
    "zeros": jnp.zeros,
    "ones": jnp.ones,
    "full_like": lambda x, value: jnp.full(x.shape, value),
    "zeros_like": jnp.zeros_like,
    "ones_like": jnp.ones_like,
    "new_zeros": lambda _, size: jnp.zeros(size),
    "new_ones": lambda _, size: jnp.ones(size),
}


def _within(x: Array, low: Any, high: Any) -> Array:
    return ((x >= low) & (x <= high)).all()


def _selects(x: Array, dim: int, index: Array) -> Array:
    return _within(index, 0, jnp.asarray(x.shape[dim]) - 1)


def _indexes(x: Array, indices: Sequence[Array | None]) -> Array:
    pairs = ((i, jnp.asarray(n)) for i, n in zip(indices, x.shape, strict=False) if i is not None)
    return functools.reduce(operator.and_, (_within(i, -n, n - 1) for i, n in pairs))


# What PyTorch demands of the values of these operators' arguments, even if no float shows it.
REQUIRES: dict[str, Rule] = {
    "gather": _selects,
    "index_select": _selects,
    "index": _indexes,
    "one_hot": lambda index, classes: _within(index, 0, classes - 1),
    "binary_cross_entropy": lambda p, label, *_: _within(p, 0, 1) & _within(label, 0, 1),
}
