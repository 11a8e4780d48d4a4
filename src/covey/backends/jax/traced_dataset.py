"""`TracedDataset`: what stands for a `Dataset` while JAX code is traced.

Its size is not known until the code runs, so it holds no rows: only a traced size, and a function
from a position to that row. `take`, `shuffle` and the like wrap that function, and `reduce` calls
it in a compiled loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, jaxpr_as_fun, jaxprs_in_params

from covey.core.checks import check_integer
from covey.core.datasets import permutation
from covey.core.datasets.dataset import not_batched
from covey.core.datasets.table import batch_type, row_type_of
from covey.core.errors import FederatedTypeError
from covey.core.kernel import PLATFORM, Untraceable
from covey.core.representation import structs
from covey.core.representation.values import type_of
from covey.core.types import Type, join

# `reduce` compiles its step once for each size that a batch may have, up to this many.
MAX_SIZES = 32
_FEW_PRODUCTS = 8  # three layers, with their gradients
_SLOW_STEP = 10**8  # multiplications, which take some milliseconds
_MOST = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Batches:
    """How a traced dataset's rows are grouped into batches."""

    span: Callable[[Array], tuple[Array, Array]]  # a batch's first row, and its number of rows
    width: int  # no batch has more rows
    batch_size: int | None  # as the user gave it, if the same for all clients
    sizes: tuple[int, ...] | None  # the sizes that occur, where known
    rows: Array | None  # their total, if the batches cover the rows in order
    finish: Callable[[list[Array]], list[Array]] | None = None  # what `map` does to a batch


@dataclass(frozen=True, eq=False)
class TracedDataset:
    """The compilable part of `Dataset`'s interface."""

    element_type: Type
    size: Array
    client_seed: Array
    row: Callable[[Array], list[Array]]
    batches: Batches | None
    observer: Callable[[], None] | None = None  # set when only types are wanted; see `reduce`

    @property
    def num_examples(self) -> Array:
        if self.batches is None:
            return self.size
        if self.batches.finish:
            raise Untraceable("it counts the rows of batches that it has mapped; count them first")
        if self.batches.rows is not None:
            return self.batches.rows
        span = self.batches.span
        return lax.fori_loop(_int(0), self.size, lambda i, total: total + span(i)[1], _int(0))

    @property
    def batch_size(self) -> int | None:
        if self.batches and self.batches.batch_size is None:
            raise Untraceable("it reads batch_size, which differs between clients")
        if self.batches and (self.batches.finish or self.batches.rows is None):
            raise Untraceable("it reads batch_size after batches were mapped, skipped or shuffled")
        return self.batches.batch_size if self.batches else None

    def batch(self, size: int, *, drop_remainder: bool = False) -> TracedDataset:
        size, rows = check_integer("The batch size", size, least=1), self.size
        if self.batches:
            raise Untraceable("it makes batches of batches")
        rows, sizes = (rows - rows % size, (size,)) if drop_remainder else (rows, None)
        batches = Batches(regular_span(size, rows), size, size, sizes, rows)
        count = -(-rows // size)
        return replace(
            self, element_type=batch_type(self.element_type), size=count, batches=batches
        )

    def unbatch(self) -> TracedDataset:
        batches = self._batches("unbatch")
        row_type = row_type_of(self.element_type)
        if batches.rows is None or batches.finish or row_type is None:
            raise Untraceable("it unbatches batches that were mapped, skipped or shuffled")
        return replace(self, element_type=row_type, size=batches.rows, batches=None)

    def take(self, count: Any) -> TracedDataset:
        size, batches = jnp.minimum(self.size, _count(count)), self.batches
        if batches and batches.rows is not None:
            rows = jnp.where(size < self.size, batches.span(size)[0], batches.rows)
            batches = replace(batches, rows=rows)
        return replace(self, size=size, batches=batches)

    def skip(self, count: Any) -> TracedDataset:
        count = jnp.minimum(self.size, _count(count))
        return self._reindexed(self.size - count, lambda index: index + count)

    def shuffle(self, *, seed: Any = 0) -> TracedDataset:
        key = _key(seed)
        return self._reindexed(self.size, lambda index: _shuffled(index, self.size, key, _int(0)))

    def repeat(self, count: Any, *, reshuffle: Any = None) -> TracedDataset:
        if isinstance(count, int) and count == 1 and reshuffle is None:
            return self
        batches, period = self.batches, jnp.maximum(self.size, 1)
        longest = period if not batches or batches.rows is None else jnp.maximum(batches.rows, 1)
        # `repeat(10**9).take(n)` must not wrap.
        count = jnp.minimum(_count(count), _MOST // longest)
        if batches and (batches.rows is None or batches.finish):
            if reshuffle is not None:
                raise Untraceable("it reshuffles batches that were mapped, skipped or shuffled")
            return self._reindexed(self.size * count, lambda index: index % period)
        rows = jnp.maximum(self.num_examples, 1)
        key = None if reshuffle is None else _key(reshuffle)

        def row(position: Array) -> list[Array]:
            epoch, within = lax.div(position, rows), lax.rem(position, rows)
            return self.row(within if key is None else _shuffled(within, rows, key, epoch))

        def span(index: Array) -> tuple[Array, Array]:
            start, length = self._batches("repeat").span(lax.rem(index, period))
            return start + lax.div(index, period) * rows, length

        batches = batches and replace(batches, span=span, rows=self.num_examples * count)
        return replace(self, size=self.size * count, row=row, batches=batches)

    def map(self, function: Callable[[Any], Any]) -> TracedDataset:
        types: list[Type] = []

        def apply(leaves: list[Array]) -> list[Array]:
            result = function(structs.build(leaves, self.element_type))
            outline = structs.outline(result)
            arrays = [jnp.asarray(leaf) for leaf in structs.leaves_of(result, outline)]
            types.append(type_of(structs.build(arrays, outline)))
            return arrays

        if self.batches is None:
            jax.eval_shape(lambda: apply(self.row(_int(0))))
            return replace(self, element_type=types[0], row=lambda index: apply(self.row(index)))
        for size in (self.batches.width, self.batches.width + 1):
            jax.eval_shape(lambda size=size: apply(self._read(jnp.zeros(size, jnp.int32))))
        before = self.batches.finish or list
        batches = replace(self.batches, finish=lambda leaves: apply(before(leaves)))
        return replace(self, element_type=join(*types[:2]), batches=batches)

    def reduce(self, state: Any, function: Callable[[Any, Any], Any]) -> Any:
        batches = self.batches
        if batches is None:
            return self._loop(state, {0: lambda s, i: function(s, self._element(self.row(i)))})
        if batches.sizes is None and batches.width > MAX_SIZES:
            raise Untraceable(
                f"it reduces over batches of more than {MAX_SIZES} rows that it makes itself; "
                "batch the data beforehand, or use reduce_padded"
            )
        sizes = batches.sizes or tuple(range(batches.width, 0, -1))
        if self.observer:
            self.observer()
            sizes = sizes[:1]

        def step(size: int, state: Any, index: Array) -> Any:
            positions = batches.span(index)[0] + jnp.arange(size, dtype=jnp.int32)
            return function(state, self._element(self._read(positions)))

        return self._loop(state, {size: partial(step, size) for size in sizes})

    def reduce_padded(
        self, state: Any, function: Callable[[Any, Any, Any], Any], *, trim: bool = False
    ) -> Any:
        batches = self._batches("reduce_padded")
        if batches.finish:
            raise Untraceable("it pads batches that it has mapped; map inside the step instead")

        def step(size: int, state: Any, index: Array) -> Any:
            start, length = batches.span(index)
            slots = jnp.arange(size, dtype=jnp.int32)
            batch = self._read(start + jnp.minimum(slots, length - 1))
            return function(state, self._element(batch), slots < length)

        def loop(*sizes: int) -> Any:
            return self._loop(state, {size: partial(step, size) for size in sizes})

        if not trim or PLATFORM.get() != "cpu":  # lanes would all run the step of each size
            return loop(batches.width)
        if self.observer:  # the types are the same for any width, so one trace of the step serves
            return loop(min(batches.width, 3))
        outline = structs.outline(state)
        whole = jax.make_jaxpr(lambda: structs.leaves_of(loop(batches.width), outline))()
        # Where the cost is in the rows, less padding is worth compiling the step twice, if that is
        # short and slow.
        found = list(_products_by_row(whole.jaxpr))
        if len(found) <= _FEW_PRODUCTS and sum(found) >= _SLOW_STEP:
            return loop(batches.width, -(-batches.width // 2))
        return structs.build(jaxpr_as_fun(whole)(), outline)

    def _loop(self, state: Any, steps: dict[int, Callable[[Any, Array], Any]]) -> Any:
        """Runs over the elements, each with the step of the least size that holds it."""
        outline = structs.outline(state)

        def run(step: Any, index: Array, leaves: list[Array]) -> list[Array]:
            result = structs.leaves_of(step(structs.build(leaves, outline), index), outline)
            if list(map(jnp.shape, result)) != list(map(jnp.shape, leaves)):
                raise Untraceable("the state of its reduce changes shape from step to step")
            return result

        leaves = [jnp.asarray(leaf) for leaf in structs.leaves_of(state, outline)]
        first = partial(run, next(iter(steps.values())))
        if len(steps) == 1:
            return structs.build(lax.fori_loop(_int(0), self.size, first, leaves), outline)
        if any(leaf.weak_type for leaf in leaves):  # settle Python numbers once, not in each loop
            settled = jax.eval_shape(first, _int(0), leaves)
            pairs = zip(leaves, settled, strict=True)
            leaves = [old.astype(new.dtype) if old.weak_type else old for old, new in pairs]
        span = self._batches("reduce").span

        def suits(size: int, carry: Any) -> Array:
            smaller = max((other for other in steps if other < size), default=0)
            length = span(carry[0])[1]
            return (carry[0] < self.size) & (smaller < length) & (length <= size)

        def advance(step: Any, carry: Any) -> Any:
            return carry[0] + 1, run(step, *carry)

        def each_size(carry: Any) -> Any:
            # Loops rather than a switch, because XLA updates a loop's state in place.
            for size, step in steps.items():
                carry = lax.while_loop(partial(suits, size), partial(advance, step), carry)
            return carry

        _, leaves = lax.while_loop(lambda c: c[0] < self.size, each_size, (_int(0), leaves))
        return structs.build(leaves, outline)

    def _read(self, positions: Array) -> list[Array]:
        leaves = jax.vmap(self.row)(positions)
        return self.batches.finish(leaves) if self.batches and self.batches.finish else leaves

    def _element(self, leaves: list[Array]) -> Any:
        return structs.build(leaves, self.element_type)

    def _reindexed(self, size: Array, source: Callable[[Array], Array]) -> TracedDataset:
        old = self.batches
        if old is None:
            return replace(self, size=size, row=lambda index: self.row(source(index)))
        batches = replace(old, span=lambda index: old.span(source(index)), rows=None)
        return replace(self, size=size, batches=batches)

    def _batches(self, method: str) -> Batches:
        if self.batches is None:
            raise not_batched(method, self.element_type)
        return self.batches

    def _as(self, element_type: Type) -> TracedDataset:
        if self.batches is None and row_type_of(element_type):
            raise Untraceable("it passes on rows of one size as batches")
        if not element_type.is_assignable_from(self.element_type):
            raise FederatedTypeError(f"Expected {element_type}* but got {self.element_type}*.")
        return replace(self, element_type=element_type)

    def __len__(self) -> NoReturn:
        raise Untraceable("it calls len() on a dataset; use its `size` instead")

    def __iter__(self) -> NoReturn:
        raise Untraceable("it loops over a dataset in Python; use `reduce` instead")

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("columns", "filter", "flat_map", "unique"):
            raise Untraceable(f"it uses Dataset.{name}; do that in `preprocess` instead")
        raise AttributeError(f"A Dataset has no attribute {name!r}.")


def _products_by_row(jaxpr: Jaxpr, times: int = 1) -> Iterator[int]:
    """The multiplications of each product that uses its weights many times for a row: over an
    image, or over a sequence. The cost of a plain dense layer is in reading its weights."""
    for each in jaxpr.eqns:
        operands: list[Any] = [variable.aval for variable in (*each.invars, *each.outvars)]
        if each.primitive is lax.conv_general_dilated_p:
            _, kernel, result = operands
            channels = kernel.shape[each.params["dimension_numbers"].rhs_spec[0]]
            yield times * result.size * kernel.size // max(channels, 1)
        elif each.primitive is lax.dot_general_p and (times > 1 or operands[0].ndim > 2):
            left, _, result = operands
            (summed, _), _ = each.params["dimension_numbers"]
            yield times * result.size * math.prod(left.shape[axis] for axis in summed)
        steps = each.params["length"] if each.primitive is lax.scan_p else 1
        for inner in jaxprs_in_params(each.params):
            yield from _products_by_row(inner, times * steps)


def regular_span(size: int, rows: Array) -> Callable[[Array], tuple[Array, Array]]:
    return lambda index: (index * size, jnp.minimum(size, rows - index * size))


def _int(value: Any) -> Array:
    return jnp.asarray(value, jnp.int32)


def _count(count: Any) -> Array:
    if isinstance(count, Array):
        return jnp.maximum(_int(count), 0)
    return _int(min(check_integer("The count", count), _MOST))


def key_data(seed: Any) -> Any:
    is_key = isinstance(seed, Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(seed) if is_key else seed


def _key(seed: Any) -> Array:
    return jnp.asarray(permutation.to_key(key_data(seed)))


def _shuffled(position: Array, size: Array, key: Array, epoch: Array) -> Array:
    key, size = permutation.subkey(key, epoch.astype(jnp.uint32)), size.astype(jnp.uint32)

    def swap(number: Array, at: Array) -> Array:
        return permutation.swap(jnp, at, size, permutation.subkey(key, number))

    rounds = np.uint32(0), np.uint32(permutation.ROUNDS)
    return _int(lax.fori_loop(*rounds, swap, position.astype(jnp.uint32)))
