"""Runs a function of a batch on a padded batch, with the result that it has on the real rows.

The function is traced once, with a symbolic number of rows. That trace is then replayed on a batch
of a fixed width: every sum over rows leaves out the padding, and the number of rows is a traced
value. So one compiled step serves all sizes of batch, even where rows interact, as in BatchNorm.
A function with an operation that is not known here gets batches of their exact sizes.

An axis of `k * rows` entries has its real ones first. The padding repeats the last real row, so it
is finite wherever the real rows are.
"""

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from covey.backends.jax import control_flow
from covey.backends.jax.xla import equations
from covey.core.representation import structs
from covey.core.types import Type
from covey.learning.trees import Batch, Tree

# These treat each entry alone, or only move or add whole axes.
_ENTRYWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2
    logistic lt lt_to max min mul name ne neg nextafter not or polygamma population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square stop_gradient sub tan tanh xor bitcast_convert_type device_put
    one_minus_square optimization_barrier broadcast_in_dim transpose squeeze stack empty empty2
    random_fold_in random_seed random_split random_unwrap random_wrap
""".split()  # noqa: SIM905
# These keep the rows apart if every array has them in the same sizes, and no parameter names them.
_ALONG_OTHER_AXES = """
    argmax argmin concatenate cumlogsumexp cummax cummin cumprod cumsum dynamic_slice
    dynamic_update_slice rev slice sort split tile top_k unstack
""".split()  # noqa: SIM905
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_LIBRARIES = ("jax", "numpy", "flax", "keras", "optax", "covey")
(ROWS,) = jax.export.symbolic_shape("rows")  # the same in all traces, for the sake of JAX's caches
_ONE_TRACE = threading.RLock()


class Unmaskable(Exception):
    """The function mixes rows in a way that padding would change."""


def masked(
    function: Callable[[Tree, Batch], Tree], given: Tree, batch_type: Type
) -> Callable[[Array, Tree, Batch], Tree] | None:
    """`function(given, batch)` as a function of `(real rows, given, padded batch)`, if it can be.

    Its result must have no axis of rows. Differentiate inside it, and not around it.
    """
    outline, results = structs.outline(given), []

    def flat(leaves: list[Array], columns: list[Array]) -> list[Array]:
        result = function(structs.build(leaves, outline), structs.build(columns, batch_type))
        results.append(jax.tree.structure(result))
        return jax.tree.leaves(result)

    @functools.partial(jax.jit, inline=True)  # so that the CPU's rules see the whole step
    def replay(count: Array, leaves: list[Array], columns: list[Array]) -> list[Array]:
        return _Replay(len(columns[0]), count).run(traced, [*leaves, *columns])

    def padded(count: Array, given: Tree, batch: Batch) -> Tree:
        leaves = structs.leaves_of(given, outline), structs.leaves_of(batch, batch_type)
        return jax.tree.unflatten(results[0], replay(count, *leaves))

    columns = [jax.ShapeDtypeStruct((ROWS, *t.dims[1:]), t.dtype) for t in batch_type.tensors]
    try:
        with _refusing_comparisons(type(ROWS)):
            traced = jax.make_jaxpr(flat)(structs.leaves_of(given, outline), columns)
        for equation in equations(traced.jaxpr):
            _check(equation)
        batch = [jax.ShapeDtypeStruct((3, *each.shape[1:]), each.dtype) for each in columns]
        jax.eval_shape(replay, np.int32(1), structs.leaves_of(given, outline), batch)
    except Exception:  # a real fault shows again when it is traced with exact sizes
        return None
    return None if any(map(_row_axes, traced.jaxpr.outvars)) else padded


@contextlib.contextmanager
def _refusing_comparisons(size: Any) -> Iterator[None]:
    """JAX answers `x.shape[0] == 1` with False for a symbolic size, and has no setting for that."""
    thread = threading.get_ident()

    def compare(left: Any, right: Any) -> bool:
        if isinstance(right, int | np.integer) and right > 0 and threading.get_ident() == thread:
            caller = sys._getframe(1)
            caller = caller.f_back or caller if caller.f_code.co_name == "__ne__" else caller
            if caller.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                asked.append(right)
        return equal(left, right)

    with _ONE_TRACE:
        equal, asked = size.__eq__, list[Any]()
        size.__eq__ = compare
        try:
            yield
        finally:
            size.__eq__ = equal
    if asked:
        raise Unmaskable


def _row_axes(variable: Any) -> list[int]:
    shape = getattr(variable.aval, "shape", ())
    return [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]


def _row_sizes(variable: Any) -> list[Any]:
    return [variable.aval.shape[axis] for axis in _row_axes(variable)]


@functools.cache
def _per_row(size: Any) -> int:
    times, more = divmod(size, ROWS)
    if more != 0 or jax.export.is_symbolic_dim(times):
        raise Unmaskable
    return times


def _at(size: Any, count: Any) -> Any:
    """A polynomial in `ROWS`, at `count`."""
    if not jax.export.is_symbolic_dim(size):
        return size
    times, more = divmod(size, ROWS)
    if jax.export.is_symbolic_dim(more):
        raise Unmaskable
    return _at(times, count) * count + more


def _check(equation: core.JaxprEqn) -> None:
    """Raises unless `_Replay` gets this equation right."""
    name, params = equation.primitive.name, equation.params
    variables = [*equation.invars, *equation.outvars]
    for size in (size for variable in variables for size in _row_sizes(variable)):
        _per_row(size)
    if name in (*_CALLS, *control_flow.NAMES):
        fits = not jax.export.is_symbolic_dim(params.get("length", 0))
    elif not any(map(_row_axes, variables)):
        inner = (e for each in core.jaxprs_in_params(params) for e in equations(each))
        fits = all(e.primitive.name != "dim_as_value" for e in inner)
    else:
        fits = name in _ENTRYWISE or _keeps_rows_apart(name, params, variables)
    if not fits:
        raise Unmaskable


def _keeps_rows_apart(name: str, params: dict[str, Any], variables: list[Any]) -> bool:
    axes = _row_axes(variables[0])
    if name in _ALONG_OTHER_AXES:
        named = [params.get(key, ()) for key in ("axis", "axes", "dimension", "dimensions")]
        arrays = [_row_sizes(v) for v in variables if v.aval.shape]
        listed = {axis for each in named for axis in np.ravel(each)}
        return all(sizes == arrays[0] for sizes in arrays) and not listed & set(axes)
    if name == "reshape":
        return params["dimensions"] is None and len(axes) == len(_row_axes(variables[1])) == 1
    if name == "pad":
        return all(tuple(params["padding_config"][axis]) == (0, 0, 0) for axis in axes)
    if name.startswith("reduce_window") or name == "select_and_scatter_add":
        steps = params["window_dimensions"], params["window_strides"]
        windows = [(*(each[axis] for each in steps), *params["padding"][axis]) for axis in axes]
        return name != "reduce_window" and windows == [(1, 1, 0, 0)]
    if name == "conv_general_dilated":  # rows are the batch, or in a kernel's gradient are summed
        image, kernel, _ = params["dimension_numbers"]
        found = axes, _row_axes(variables[1])
        if found == ([image[0]], []):
            return params["batch_group_count"] == 1
        return found == ([image[1]], [kernel[1]]) and params["feature_group_count"] == 1
    if name == "gather":  # an index past the last row must find the copy of that row
        numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
        picks = params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
        return all(
            axis in numbers.operand_batching_dims
            or sizes[axis] == variables[0].aval.shape[axis]
            or (picks and sizes[axis] == 1)
            for axis in axes
        )
    if name.startswith("scatter"):
        adds = name == "scatter-add" and not (axes and params["mode"] == lax.GatherScatterMode.CLIP)
        return adds or not _scatters_across_rows(params, variables)
    if name == "random_bits":
        return len(_row_axes(variables[-1])) == 1
    return name in ("dot_general", "iota", *_NEUTRAL)


def _scatters_across_rows(params: dict[str, Any], variables: Sequence[Any]) -> bool:
    numbers = params["dimension_numbers"]
    indexed = {*numbers.scatter_dims_to_operand_dims, *numbers.inserted_window_dims}
    batched = set(_row_axes(variables[1])) <= set(numbers.scatter_indices_batching_dims)
    return not batched or bool(set(_row_axes(variables[0])) & indexed)


# For each reduction, what a row that changes nothing holds. None stands for a copy of the first.
_NEUTRAL = {"reduce_sum": 0, "reduce_or": 0, "reduce_prod": 1, "reduce_and": None}
_NEUTRAL |= {"reduce_max": None, "reduce_min": None}


@dataclass(frozen=True)
class _Replay:
    """Evaluates a trace on `width` rows of which `count` are real."""

    width: int
    count: Array

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            values.update(
                zip(equation.outvars, self._step(equation, read(equation.invars)), strict=True)
            )
        return read(jaxpr.outvars)

    def _step(self, equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, params, taken = equation.primitive.name, equation.params, list[Any](equation.invars)
        result: Any = equation.outvars[0] if equation.outvars else None
        if name in _CALLS:
            if params.get("differentiated"):  # a checkpoint, which XLA must not see through
                operands = lax.optimization_barrier(operands)
            return self.run(params.get("jaxpr") or params["call_jaxpr"], operands)
        if name in control_flow.NAMES:
            return control_flow.replayed(name, params, operands, self.run)
        if name == "dim_as_value":
            size = _at(params["dim"], self.count)
            return [lax.convert_element_type(size, result.aval.dtype)]
        if not any(map(_row_axes, [*taken, *equation.outvars])):
            found = equation.primitive.bind(*operands, **params)
            return found if equation.primitive.multiple_results else [found]
        params = {key: self._fixed(value) for key, value in params.items()}
        params |= dict.fromkeys(params.keys() & {"unique_indices", "indices_are_sorted"}, False)
        if name == "reshape":
            return [self._reshaped(operands[0], taken[0].aval.shape, result.aval.shape)]
        across = name.startswith("scatter") and _scatters_across_rows(params, taken)
        if across:
            operands[2] = self._hidden(operands[2], _row_axes(taken[2]), 0)
        elif name in _NEUTRAL:
            axes = [axis for axis in _row_axes(taken[0]) if axis in params["axes"]]
            operands[0] = self._hidden(operands[0], axes, _NEUTRAL[name])
        elif name in ("dot_general", "conv_general_dilated"):
            side, numbers = int(operands[1].size < operands[0].size), params["dimension_numbers"]
            summed = numbers[0][side] if name == "dot_general" else numbers[side][1:2]
            axes = [axis for axis in _row_axes(taken[side]) if axis in summed]
            operands[side] = self._hidden(operands[side], axes, 0)
        found = equation.primitive.bind(*operands, **params)
        found = found if equation.primitive.multiple_results else [found]
        if name == "random_bits" and not _row_axes(taken[0]):  # they are drawn in flat order
            shape = result.aval.shape
            return [self._reshaped(bits, (math.prod(shape),), shape) for bits in found]
        for axis in _row_axes(result):
            if across or (name == "iota" and axis == params["dimension"]):
                found = [
                    jnp.take(x, self._sources(x.shape[axis]), axis, mode="clip") for x in found
                ]
        return found

    def _fixed(self, value: Any) -> Any:
        """A parameter, with `width` for the number of rows."""
        if type(value) is tuple:
            return tuple(map(self._fixed, value))
        return _per_row(value) * self.width if jax.export.is_symbolic_dim(value) else value

    def _hidden(self, x: Array, axes: Sequence[int], neutral: int | None) -> Array:
        for axis in axes:
            real = lax.broadcasted_iota(np.int32, x.shape, axis) < self._real(x.shape[axis])
            fill = lax.slice_in_dim(x, 0, 1, axis=axis) if neutral is None else neutral
            x = lax.select(real, x, jnp.full(x.shape, fill, x.dtype))
        return x

    def _real(self, size: int) -> Array:
        return self.count * (size // self.width)

    def _sources(self, size: int) -> Array:
        """For each entry of an axis of rows, itself if it is real, or else the one it repeats."""
        entries, each = jnp.arange(size, dtype=np.int32), size // self.width
        return jnp.minimum(entries, self._real(size) - each + entries % each)

    def _reshaped(self, x: Array, old: tuple[Any, ...], new: tuple[Any, ...]) -> Array:
        """Where another axis is merged in before the rows, or split off, the real entries move."""

        def sides(shape: tuple[Any, ...]) -> tuple[int, int, int]:
            axis = list(map(jax.export.is_symbolic_dim, shape)).index(True)
            return math.prod(shape[:axis]), self._fixed(shape[axis]), math.prod(shape[axis + 1 :])

        (before, size, after), (outer, length, inner) = sides(old), sides(new)
        if before != outer:
            run = math.gcd(after, inner)  # so many entries stay together
            blocks = jnp.arange(outer)[:, None] * self._real(length) + self._sources(length)
            flat = blocks[..., None] * (inner // run) + jnp.arange(inner // run)
            block, within = jnp.divmod(flat, self._real(size) * (after // run))
            x = jnp.take(x.reshape(-1, run), block * (size * after // run) + within, 0, mode="clip")
        return x.reshape(self._fixed(new))
