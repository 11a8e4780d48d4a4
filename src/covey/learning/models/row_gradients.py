"""The sum of the rows' gradients, each clipped on its own, for any JAX code.

The gradient of one row is traced and mapped over the rows, so no row can affect another's. Where
that trace ends in a matrix product or in a table's look-up, the gradient itself is never made: its
norm follows from the two factors, and the sum over rows is one product (Goodfellow, "Efficient
per-example gradient computations", 2015; Li et al., "Large language models can be strong
differentially private learners", 2022).
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from covey.backends import jax_computation
from covey.backends.jax.values import traced_once
from covey.core.representation import structs
from covey.core.representation.values import type_of
from covey.core.traversal import kernels
from covey.core.types import Type
from covey.learning.models.base import ROUNDING, Parts
from covey.learning.trees import Batch, widened

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_MOVES = ("transpose", "reshape", "squeeze", "broadcast_in_dim", "rev", "copy")
_BYTES = 64 << 20  # of the rows' factors and gradients in one call
_WIDTHS = 32, 256  # the rows in one call; each is compiled when it is first needed
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factors:
    """A row's gradient, as the sum over `t` of the outer products of `left[t]` and `right[t]`, in
    a `shape`, and then rearranged by the `moves`. An integer in `left` stands for a unit vector."""

    left: Array
    right: Array
    shape: tuple[int, ...] = field(metadata=_STATIC)
    moves: tuple[Callable[[Array], Array], ...] = field(default=(), metadata=_STATIC)

    @classmethod
    def whole(cls, gradient: Array) -> Self:
        right = widened(gradient).reshape(1, -1)
        return cls(jnp.ones((1, 1), right.dtype), right, gradient.shape)

    def squared_norm(self) -> Array:
        return jnp.sum(_gram(self.left) * _gram(self.right))

    def total(self, scales: Array) -> Array:
        """Over a first axis of rows. One whose scale is zero may hold anything."""

        def terms(x: Array, scale: Array | int = 1) -> Array:
            return jnp.where(scales[:, None, None] > 0, x * scale, 0).reshape(-1, x.shape[2])

        right = terms(self.right, scales[:, None, None].astype(self.right.dtype))
        if self.left.ndim == 2:
            found = jnp.zeros(self.shape, right.dtype).reshape(-1, right.shape[1])
            found = found.at[self.left.reshape(-1)].add(right)
        else:
            found = terms(self.left).T @ right
        return functools.reduce(lambda x, move: move(x), self.moves, found.reshape(self.shape))


def _gram(x: Array) -> Array:
    """The products of all pairs of terms. Its diagonal is raised by what rounding and underflow
    can have taken away, so that a norm is not too small even where the terms cancel."""
    if x.ndim == 1:
        return (x[:, None] == x) + len(x) * 2.0**-22 * jnp.eye(len(x), dtype=np.float32)
    info, terms = jnp.finfo(x.dtype), len(x)
    squares = jnp.sum(x * x, axis=1)
    slack = terms * (2 * info.eps * squares + x.shape[1] * info.tiny)
    return (squares[None] if terms == 1 else x @ x.T) + jnp.diag(slack)


def _product(equation: core.JaxprEqn, *operands: Array) -> Factors | None:
    summed, batched = equation.params["dimension_numbers"]
    terms = math.prod(operands[0].shape[axis] for axis in summed[0])
    if batched[0] or not terms:
        return None
    left, right = (
        jnp.moveaxis(widened(x), axes, range(len(axes))).reshape(terms, -1)
        for x, axes in zip(operands, summed, strict=True)
    )
    return Factors(left, right, _shape(equation))


def _look_up(equation: core.JaxprEqn, table: Array, index: Array, rows: Array) -> Factors | None:
    """The gradient of `table[index]`, given that `table` is zeros."""
    along_rows = lax.ScatterDimensionNumbers((rows.ndim - 1,), (0,), (0,))
    if equation.params["dimension_numbers"] != along_rows or rows.shape[-1:] != table.shape[1:]:
        return None
    index, rows = index.reshape(-1), widened(rows).reshape(-1, table.shape[1])
    inside = jnp.clip(index, 0, len(table) - 1)
    counts = (index == inside) | (equation.params["mode"] == lax.GatherScatterMode.CLIP)
    return Factors(inside, jnp.where(counts[:, None], rows, 0), table.shape)


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _factored(traced: core.ClosedJaxpr, *arguments: Array) -> list[Factors]:
    """Evaluates a row's gradient. Of each result it gives the factors, where those cost less."""
    known: dict[int, tuple[Array, Factors | None]] = {}  # None stands for zeros

    def note(equation: core.JaxprEqn, operands: list[Any], result: Array) -> None:
        name, found = equation.primitive.name, None
        before = known.get(id(operands[0]))
        if name == "dot_general":
            found = _product(equation, *operands)
        elif name == "scatter-add" and before and before[1] is None:
            found = _look_up(equation, *operands)
        elif before and before[1] and name == "convert_element_type":
            found = before[1]
        elif before and before[1] and name in _MOVES and result.size == operands[0].size:
            move = functools.partial(equation.primitive.bind, **equation.params)
            found = replace(before[1], moves=(*before[1].moves, move))
        elif name == "broadcast_in_dim" and isinstance(equation.invars[0], core.Literal):
            known.update({} if np.any(operands[0]) else {id(result): (result, None)})
        if found and found.left.size + found.right.size + 2 * len(found.left) ** 2 < result.size:
            known[id(result)] = result, found

    def run(closed: Any, arguments: Sequence[Any]) -> list[Any]:
        consts, jaxpr = getattr(closed, "consts", ()), getattr(closed, "jaxpr", closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            operands, params = read(equation.invars), equation.params
            if equation.primitive.name in _CALLS:
                found = run(params.get("jaxpr") or params["call_jaxpr"], operands)
            else:
                found = equation.primitive.bind(*operands, **params)
                found = found if equation.primitive.multiple_results else [found]
                if operands and found and jnp.issubdtype(found[0].dtype, jnp.floating):
                    note(equation, operands, found[0])
            values.update(zip(equation.outvars, found, strict=True))
        return read(jaxpr.outvars)

    results = map(jnp.asarray, run(traced, arguments))
    return [known.get(id(x), (x, None))[1] or Factors.whole(x) for x in results]


class JaxClipper:
    """A `Clipper` for `loss(parts, batch, key)`, which it calls on batches of one row."""

    def __init__(
        self, loss: Callable[[Parts, Batch, Array], Array], like: Parts, spec: Type, clip: float
    ) -> None:
        tree, sizes = jax.tree.structure(like), []

        def gradient(weights: Sequence[Array], row: Sequence[Array], words: Array) -> list[Array]:
            parts = jax.tree.unflatten(tree, weights)
            batch = structs.build((x[None] for x in row), spec)
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            found = jax.grad(lambda w: loss(parts._replace(trainable=w), batch, key))
            return jax.tree.leaves(found(parts.trainable))

        def add_clipped(totals: Any, weights: Any, columns: Any, words: Any, count: Any) -> Any:
            first = weights, [column[0] for column in columns], words[0]
            traced = traced_once("a row", lambda: jax.make_jaxpr(gradient)(*first))
            each = jax.vmap(lambda *row: _factored(traced, *weights, *row))(*columns, words)
            sizes.append(
                sum(x.size * x.dtype.itemsize // len(words) for x in jax.tree.leaves(each))
            )
            norms = jnp.sqrt(sum(jax.vmap(Factors.squared_norm)(one) for one in each)) * ROUNDING
            real, finite = jnp.arange(len(norms)) < count, jnp.isfinite(norms)
            scales = jnp.where(real & finite, jnp.minimum(1, clip / norms), 0)
            terms = *(one.total(scales) for one in each), jnp.sum(real & ~finite)
            return tuple(a + b.astype(a.dtype) for a, b in zip(totals, terms, strict=True))

        zeros = sums_like(like)
        types = type_of(tuple(zeros)), type_of(tuple(jax.tree.leaves(like))), tuple(spec.tensors)
        (self._kernel,) = kernels(jax_computation(*types, "uint32[?,2]", "int32")(add_clipped).node)
        self._widths = [max(1, min(width, _BYTES // sizes[0])) for width in _WIDTHS]

    def __call__(
        self, totals: Sequence[Any], parts: Parts, columns: Sequence[Any], rows: Any, words: Any
    ) -> Sequence[Any]:
        weights, totals, widths = tuple(jax.tree.leaves(parts)), tuple(totals), self._widths
        while len(rows):
            width = max(widths[0], *(each * (len(rows) > each // 3) for each in widths))
            count = np.int32(min(width, len(rows)))
            slots = np.minimum(np.arange(width), count - 1)
            batch = tuple(column[rows[slots]] for column in columns)
            totals = self._kernel.run((totals, weights, batch, words[slots], count))
            rows, words = rows[width:], words[width:]
        return totals

    def untraced_code(self) -> Any:
        return self._kernel


def sums_like(parts: Parts) -> list[np.ndarray]:
    """A `Clipper`'s first totals, in at least 32 bits."""
    leaves = *jax.tree.leaves(parts.trainable), np.float32(0)
    return [np.zeros(x.shape, jnp.promote_types(x.dtype, np.float32)) for x in leaves]
