"""Proves that a function treats each row of a batch on its own, so that padding cannot show.

The function is traced with a symbolic number of rows, and every primitive that touches that axis
must be known to leave it alone. Whatever is not proved gets batches of their exact sizes.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from covey.core import structs
from covey.core.types import Type
from covey.learning.trees import Weights

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2
    logistic lt lt_to max min mul name ne neg nextafter not or polygamma population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square stop_gradient sub tan tanh xor bitcast_convert_type device_put
"""

# These keep the rows apart if the axis survives and no parameter names it.
_ALONG_OTHER_AXES = """
    argmax argmin broadcast_in_dim concatenate cumlogsumexp cummax cummin cumprod cumsum dot_general
    dynamic_slice iota random_bits random_fold_in random_split random_unwrap random_wrap reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum rev slice sort split squeeze top_k
    transpose
"""

# These add or remove an axis, and the shapes alone show whether that is the rows'.
_BY_SHAPE = "stack unstack tile"

# Only these may bring the axis into being: they fill all rows alike, or at random.
_SOURCES = ("broadcast_in_dim", "iota", "random_bits", "random_split")

# Not custom_vjp, whose backward pass is out of sight and might mix the rows.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "remat2", "checkpoint", "scan", "while", "cond")


def treats_rows_alone(
    function: Callable[[Any, Any], Any], weights: Weights, batch_type: Type
) -> bool:
    """Whether each row of `function(weights, batch)` depends on that row of the batch alone."""
    (rows,) = jax.export.symbolic_shape("rows")
    columns = [jax.ShapeDtypeStruct((rows, *t.dims[1:]), t.dtype) for t in batch_type.tensors]
    outline = structs.outline(weights)

    def flat(leaves: list[Any], columns: list[Any]) -> list[Any]:
        result = function(structs.build(leaves, outline), structs.build(columns, batch_type))
        return structs.leaves_of(result, structs.outline(result))

    try:
        return _all_alone(jax.make_jaxpr(flat)(structs.leaves_of(weights, outline), columns).jaxpr)
    except Exception:  # it needs the number of rows; a real fault shows when it is traced in full
        return False


def _all_alone(jaxpr: Any) -> bool:
    return all(map(_alone, jaxpr.eqns))


def _row_axes(variable: Any) -> list[int]:
    shape = getattr(variable.aval, "shape", ())
    return [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]


def _alone(equation: Any) -> bool:
    name, params = equation.primitive.name, equation.params
    variables = [*equation.invars, *equation.outvars]
    if name == "dim_as_value" or any(len(_row_axes(v)) > 1 for v in variables):
        return False
    if name in _CALLS:
        inner = all(map(_all_alone, jaxprs_in_params(params)))
        return inner and not jax.export.is_symbolic_dim(params.get("length", 0))
    if not any(map(_row_axes, variables)):  # such as a call that reads the number of rows
        return all(map(_all_alone, jaxprs_in_params(params)))
    if not all(map(_row_axes, equation.outvars)):
        return False
    if name not in _SOURCES and not any(map(_row_axes, equation.invars)):
        return False
    first, result = variables[0], equation.outvars[0]
    axes = _row_axes(first)  # empty where the rows come in through another operand
    shape, out = first.aval.shape, result.aval.shape
    if name == "reshape":
        same_place = math.prod(shape[: axes[0]]) == math.prod(out[: _row_axes(result)[0]])
        return same_place and params["dimensions"] is None
    if len({v.aval.shape[axis] for v in variables for axis in _row_axes(v)}) > 1:
        return False
    if name == "gather":
        numbers = params["dimension_numbers"]
        rows_in_indices = bool(_row_axes(variables[1]))
        return all(
            axis in numbers.operand_batching_dims
            or (axis not in numbers.start_index_map and not rows_in_indices)
            for axis in axes
        )
    if name == "conv_general_dilated":
        batch_axis = [params["dimension_numbers"].lhs_spec[0]]
        return axes == batch_axis and not _row_axes(variables[1])
    if name.startswith("reduce_window"):
        windows = [(params["window_dimensions"][axis], *params["padding"][axis]) for axis in axes]
        return windows == [(1, 0, 0)]
    if name == "pad":
        return all(tuple(params["padding_config"][axis]) == (0, 0, 0) for axis in axes)
    if name == "dynamic_update_slice":
        return axes == _row_axes(variables[1])
    if name in _ALONG_OTHER_AXES.split():
        named = [params.get(key, ()) for key in ("axis", "axes", "dimension", "dimensions")]
        listed = [axis for each in named for axis in np.ravel(each)]
        return not set(listed) & set(axes)
    return name in _ELEMENTWISE.split() + _BY_SHAPE.split()
