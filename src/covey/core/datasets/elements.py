"""Stores a list of elements as columns. Elements that are batches of rows are joined."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.core.datasets.table import Table, concatenate, row_type_of, stack
from covey.core.errors import FederatedTypeError
from covey.core.representation import structs
from covey.core.representation.containers import split
from covey.core.representation.tensors import infer_tensor, to_tensor
from covey.core.types import STRING, StructType, TensorType, Type, join

# How rows form elements: None for a row each, an int for batches of that size (the last may be
# short), or the row at which each batch starts followed by the number of rows.
Cuts = int | np.ndarray | None


def store(elements: Sequence[Any], element_type: Type) -> tuple[Table, Cuts]:
    """Checks the elements against their type, and makes their table."""
    row_type = row_type_of(element_type)
    if not len(elements):
        return Table.empty(row_type or element_type), np.zeros(1, np.intp) if row_type else None
    leaves = element_type.tensors
    columns = list(zip(*(structs.leaves_of(e, element_type) for e in elements), strict=True))
    if element_type.leaves == leaves and all(leaf.has_known_shape for leaf in leaves):
        wholes = (TensorType(leaf.dtype, (len(elements), *leaf.dims)) for leaf in leaves)
        return Table(map(to_tensor, map(list, columns), wholes), element_type), None
    checked = [
        [np.asarray(to_tensor(v, leaf), object if leaf.dtype == STRING else None) for v in column]
        for column, leaf in zip(columns, leaves, strict=True)
    ]
    sizes = {tuple(map(len, column)) for column in checked} if row_type else set()
    if row_type and len(sizes) == 1 and all(lengths := sizes.pop()):
        return Table(map(concatenate, checked), row_type), cuts_for(lengths)
    return Table(map(stack, checked, leaves), element_type), None


def cuts_for(sizes: Sequence[int] | np.ndarray) -> int | np.ndarray:
    """The simplest description of batches that have these sizes."""
    lengths = np.asarray(sizes, np.intp)
    if len(lengths) > 1 and (lengths[:-1] == lengths[0]).all() and lengths[-1] <= lengths[0]:
        return int(lengths[0])
    return np.concatenate([[0], np.cumsum(lengths)])


def infer(elements: Sequence[Any]) -> Type:
    """The type that holds all these elements. Lists count as tensors."""
    first = elements[0]
    if not isinstance(first, list) and (parts := split(first)):
        outline = StructType.of(parts[0], [StructType([])] * len(parts[1]))
        columns = zip(*(structs.children(element, outline) for element in elements), strict=True)
        return outline.with_members(map(infer, columns))
    if all(isinstance(element, str | bytes | int | float | np.generic) for element in elements):
        return TensorType(infer_tensor(list(elements)).dtype)
    arrays = list(map(infer_tensor, elements))
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    if len(dtypes) > 1 and np.dtype(object) in dtypes:
        raise FederatedTypeError("Some elements hold text where others hold numbers.")
    dtype = np.result_type(*dtypes)
    result: Type = TensorType(dtype, arrays[0].shape)
    for shape in {array.shape for array in arrays}:
        result = join(result, TensorType(dtype, shape))
    return result
