"""A plain gradient step on a table of embeddings, which touches only the rows that were looked up.

JAX gives the gradient as a whole table, with a few rows added into zeros. Scaling that and adding
it to the weights takes three passes over the table in every step. The result is the same, but
that a rate which is not finite spoils only the rows that were looked up.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from covey.backends.jax.cpu_rules.slices import CACHED

Makers = Mapping[Any, core.JaxprEqn]  # for each variable, the operation that gives it

_FEWER = 4  # times as many rows in the table as are looked up, at least


def match(eqn: core.JaxprEqn, makers: Makers) -> tuple[Callable[..., Any], list[Any]] | None:
    """If this is `table + rate * gradient`, a faster function for it, with its operands."""
    for table, change in _either_way(eqn.invars if eqn.primitive is lax.add_p else ()):
        for rate, gradient in _either_way(_operands(change, lax.mul_p, makers)):
            scattered = _operands(gradient, lax.scatter_add_p, makers)
            if not scattered or rate.aval.shape or table.aval.shape != gradient.aval.shape:
                continue
            (start, index, rows), settings = scattered, makers[gradient].params
            fill = _operands(start, lax.broadcast_in_dim_p, makers)
            is_zero = len(fill) == 1 and isinstance(fill[0], core.Literal) and fill[0].val == 0
            if is_zero and _adds_few_rows(table.aval, index.aval, settings["dimension_numbers"]):
                return functools.partial(_step, settings["mode"]), [table, rate, index, rows]
    return None


def _either_way(pair: Sequence[Any]) -> Iterator[Sequence[Any]]:
    if pair:
        yield from (pair, pair[::-1])


def _operands(variable: Any, primitive: core.Primitive, makers: Makers) -> Sequence[Any]:
    """Those of the operation that gives the variable, if that is of this kind."""
    maker = None if isinstance(variable, core.Literal) else makers.get(variable)
    return maker.invars if maker and maker.primitive is primitive else ()


def _adds_few_rows(table: Any, index: Any, axes: lax.ScatterDimensionNumbers) -> bool:
    whole_rows = lax.ScatterDimensionNumbers((index.ndim - 1,), (0,), (0,))
    if table.ndim != 2 or axes != whole_rows or index.dtype != jnp.int32:
        return False
    return table.size > CACHED and 0 < _FEWER * index.size <= table.shape[0]


def _step(
    mode: lax.GatherScatterMode,
    table: jax.Array,
    rate: jax.Array,
    index: jax.Array,
    rows: jax.Array,
) -> jax.Array | None:
    """A row that occurs several times has its parts added up first, at one of its places. Added
    to the weights one by one, each would be rounded."""
    if rows.shape[-1] != table.shape[1]:
        return None
    index, rows = index.ravel(), rows.reshape(index.size, -1)
    options: dict[str, Any] = {"mode": mode, "wrap_negative_indices": False}
    numbers = jnp.arange(index.size, dtype=jnp.int32)
    places = jnp.zeros(len(table), jnp.int32).at[index].max(numbers, **options)
    place = places.at[index].get(fill_value=index.size, **options)
    sums = jnp.zeros_like(rows).at[place].add(rows, mode="drop")
    return table.at[index].add(rate * sums, **options)
