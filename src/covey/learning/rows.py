"""Proves that a function treats each row of a batch on its own, so that padding cannot show.

The function is traced with a symbolic number of rows, and every primitive that touches that axis
must be known to leave it alone. Whatever is not proved gets batches of their exact sizes.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from covey.core import structs
from covey.core.types import Type

# Parameters that do not make a primitive any less elementwise.
_INCIDENTAL = {"accuracy", "impl", "new_dtype", "out_dtype", "rounding_method", "sharding", "y"}
_INCIDENTAL |= {"exponent_bits", "mantissa_bits", "name", "weak_type", "out_sharding"}

# These keep the rows apart if the axis survives and no parameter names it.
_ALONG_OTHER_AXES = (
    *("argm", "broadcast_in_dim", "concatenate", "cum", "dot_general", "dynamic_slice", "iota"),
    *("random_", "reduce_and", "reduce_m", "reduce_or", "reduce_prod", "reduce_sum", "rev"),
    *("slice", "sort", "split", "squeeze", "top_k", "transpose", "dynamic_update_slice"),
)
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp", "custom_vjp", "remat", "checkpoint")


def treats_rows_alone(function: Callable[[Any, Any], Any], weights: Any, batch_type: Type) -> bool:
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
    if name.startswith((*_CALLS, "scan", "while", "cond")):
        inner = all(map(_all_alone, jaxprs_in_params(params)))
        return inner and not jax.export.is_symbolic_dim(params.get("length", 0))
    if not any(map(_row_axes, variables)):
        return True
    if not all(map(_row_axes, equation.outvars)):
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
        return all(params["window_dimensions"][axis] == 1 for axis in axes)
    if name == "pad":
        return all(tuple(params["padding_config"][axis]) == (0, 0, 0) for axis in axes)
    if name.startswith(_ALONG_OTHER_AXES):
        named = [params.get(key, ()) for key in ("axis", "axes", "dimension", "dimensions")]
        listed = [axis for each in named for axis in ([each] if isinstance(each, int) else each)]
        return not set(listed) & set(axes)
    return params.keys() <= _INCIDENTAL and all(v.aval.ndim in (0, len(out)) for v in variables)
