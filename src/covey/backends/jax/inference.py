"""Finds the result type of JAX code by tracing it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.backends.jax.packing import Layout, Packed
from covey.backends.jax.traced_dataset import MAX_SIZES
from covey.backends.jax.values import Needs64Bits, jax_scope, to_jax, with_sizes
from covey.backends.snapshot import constants
from covey.compiler.fusion import has_64_bits
from covey.core import structs
from covey.core.computation import Function
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import row_type_of
from covey.core.errors import FederatedTypeError
from covey.core.kernel import Untraceable
from covey.core.types import STRING, SequenceType, StructType, TensorType, Type, join
from covey.core.values import type_of

# Unknown sizes are tried with these until two work. A size that then differs is unknown too. One
# is small and the others divisible, so that `x[:30]` and `x.reshape(-1, 4)` both come out right.
_SIZES = (3, 840, 1680, 2)


@dataclass
class Findings:
    result: Type
    x64: bool
    pure: bool = True
    obstacle: str | None = None
    caveat: str | None = None
    jaxpr: Any = None  # kept where it is valid for every argument


def examine(function: Function) -> Findings:
    parameter = StructType(function.types)
    if text := [leaf for leaf in parameter.tensors if leaf.dtype == STRING]:
        raise FederatedTypeError(
            f"{function.name} is JAX code, which cannot take {text[0]} (in {function.parameter}). "
            "Use a python_computation for text, or pass only the numbers."
        )
    if not has_64_bits(parameter) and not any(map(_would_wrap, constants(function.python))):
        try:
            with warnings.catch_warnings():  # JAX would narrow what was asked for, and warn
                warnings.filterwarnings("error", "Explicitly requested dtype")
                return _examine(function, x64=False)
        except Needs64Bits:
            pass
        except UserWarning as warning:
            if "Explicitly requested dtype" not in str(warning):
                raise
    return _examine(function, x64=True)


def _would_wrap(constant: Any) -> bool:
    """JAX's 32-bit mode turns NumPy's 2**40 + 5 into 5 without a word."""
    if not isinstance(constant, np.ndarray | np.generic) or constant.dtype.char not in "lLqQ":
        return False
    limits = np.iinfo(np.int32 if constant.dtype.kind == "i" else np.uint32)
    return bool(constant.size and (constant.min() < limits.min or constant.max() > limits.max))


def _examine(function: Function, x64: bool) -> Findings:
    findings = Findings(StructType([]), x64)
    parameter = function.parameter or StructType([])
    rows = [_rows(leaf) for leaf in parameter.leaves]
    sizes = _SIZES[:1] if parameter.is_static else _SIZES
    with jax_scope(x64) as scope:
        try:
            if not all(row.is_static for row in rows if row):
                raise Untraceable("the elements of its dataset differ in shape")
            tensors = (leaf for leaf in parameter.leaves if isinstance(leaf, TensorType))
            once = all(leaf.is_static for leaf in tensors)
            attempt = functools.partial(_traced, function, findings)
            results = _try_sizes(attempt, sizes, 1 if once else 2)
        except Untraceable as obstacle:
            findings.obstacle, findings.jaxpr = str(obstacle), None
            results = _try_sizes(functools.partial(_eager, function), sizes, min(len(sizes), 2))
    findings.pure = scope.pure
    findings.result = _in_given_order(functools.reduce(join, results), parameter)
    if any(leaf.dtype == STRING for leaf in findings.result.tensors):
        raise FederatedTypeError(
            f"{function.name} is JAX code, which cannot return text. Use a python_computation."
        )
    if has_64_bits(findings.result) and not x64:
        raise Needs64Bits
    return findings


def _try_sizes(attempt: Callable[[int], Type], sizes: Sequence[int], wanted: int) -> list[Type]:
    results, errors = [], []
    for size in sizes:
        try:
            results.append(attempt(size))
        except Untraceable:
            raise
        except (TypeError, ValueError, IndexError) as error:
            errors.append(error)
        if len(results) == wanted:
            return results
    raise errors[0]


def _rows(leaf: Type) -> Type | None:
    return (row_type_of(leaf.element) or leaf.element) if isinstance(leaf, SequenceType) else None


def _traced(function: Function, findings: Findings, size: int) -> Type:
    parameter = function.parameter or StructType([])
    found: list[Type] = []

    def exact_sizes() -> None:
        findings.caveat = (
            f"gets batches of over {MAX_SIZES} rows: it reduces over exact sizes, so it is then "
            "compiled for each size of last batch, and called for each client"
        )

    def stand_in(leaf: Type) -> Any:
        if (rows := _rows(leaf)) is None:
            filled = with_sizes(leaf, size).tensors[0]
            return jax.ShapeDtypeStruct(filled.dims, filled.dtype)
        columns = [jax.ShapeDtypeStruct((size, *t.dims), t.dtype) for t in rows.tensors]
        layout = Layout(size, size, (size,)) if row_type_of(leaf.parts[0]) else Layout(None)
        return Packed(columns, jax.ShapeDtypeStruct((1, 4), np.int32), None, layout)

    def flat(*arrays: Any) -> list[Any]:
        pairs = zip(arrays, parameter.leaves, strict=True)
        leaves = [a.dataset(0, t.parts[0], exact_sizes) if t.parts else a for a, t in pairs]
        result = function(structs.unflatten(leaves, parameter), to_jax)
        found.append(type_of(function.returned(result)))
        return result_leaves(result, _in_given_order(found[0], parameter))

    jaxpr = jax.make_jaxpr(flat)(*map(stand_in, parameter.leaves))
    findings.jaxpr = jaxpr if parameter.is_static else None
    return found[0]


def _eager(function: Function, size: int) -> Type:
    def zeros(type_: Type) -> Any:
        filled = with_sizes(type_, size).tensors
        return structs.build((np.zeros(leaf.dims, leaf.dtype) for leaf in filled), type_)

    def stand_in(leaf: Type) -> Any:
        if not isinstance(leaf, SequenceType):
            return zeros(leaf)
        return Dataset.from_elements([zeros(leaf.element)] * (2 + size % 2), leaf.element)

    parameter = function.parameter or StructType([])
    argument = structs.unflatten(map(stand_in, parameter.leaves), parameter)
    return type_of(function.returned(function(argument, to_jax)))


def result_leaves(result: Any, type_: Type) -> list[Any]:
    """The arrays of a traced result, with the dtypes of its type."""
    if type_.contains(SequenceType):
        raise Untraceable("it returns a dataset")
    pairs = zip(structs.leaves_of(result, type_), type_.tensors, strict=True)
    return [jnp.asarray(leaf, dtype=tensor.dtype) for leaf, tensor in pairs]


def _in_given_order(result: Type, parameter: Type) -> Type:
    """JAX sorts a dict's keys. Those that came in as an argument get their order back."""
    if not isinstance(result, StructType):
        return result
    result = result.with_members(_in_given_order(member, parameter) for member in result)
    keys = result.container.keys
    if result.container.kind is dict and keys and None not in result.names:
        for given in parameter.walk():
            if isinstance(given, StructType) and given.container.kind is dict:
                if given.names == result.names:
                    return result
                if sorted(map(str, given.names)) == list(result.names):
                    return given.with_members(result[str(name)] for name in given.names)
    return result
