"""Hands values to a TensorFlow graph. A dataset goes in as tensors, from which the graph makes a
`tf.data.Dataset`, so no Python runs for each element."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.core import structs
from covey.core.checks import require
from covey.core.types import STRING, StructType, TensorType, Type

tf: Any = require("tensorflow", extra="tensorflow")

__all__ = ["as_arrays", "from_tensors", "specs_of", "tf"]


def specs_of(leaf: Type) -> Any:
    """What stands for a tensor or a sequence in a graph's signature.

    A sequence of one shape is its columns. Otherwise each column is all its values and all its
    shapes, each joined into a vector, with the offsets at which the elements start.
    """
    if isinstance(leaf, TensorType):
        return _spec(leaf, leaf.shape)
    if _has_one_shape(leaf):
        return [_spec(each, (None, *each.dims)) for each in leaf.tensors]
    sizes = tf.TensorSpec([None], tf.int64)
    return [[_spec(each, (None,)), sizes, sizes, sizes] for each in leaf.tensors]


def as_arrays(value: Any, leaf: Type) -> Any:
    """The value of `specs_of(leaf)`."""
    if isinstance(leaf, TensorType):
        return _tensor(value, leaf)
    dataset = value._as(leaf.parts[0])
    if _has_one_shape(leaf):
        return list(map(_tensor, dataset._table.read(dataset._start, dataset._stop), leaf.tensors))
    elements = [structs.leaves_of(element, leaf.parts[0]) for element in dataset]
    return [
        _ragged([element[index] for element in elements], each)
        for index, each in enumerate(leaf.tensors)
    ]


def from_tensors(given: Any, leaf: Type) -> Any:
    """The inverse of `as_arrays`, inside the graph."""
    if isinstance(leaf, TensorType):
        return given
    element = _for_tf_data(leaf.parts[0])
    if _has_one_shape(leaf):
        return tf.data.Dataset.from_tensor_slices(structs.build(given, element))

    def read(index: Any) -> Any:
        def part(joined: Any, offsets: Any) -> Any:
            return joined[offsets[index] : offsets[index + 1]]

        tensors = (tf.reshape(part(*column[:2]), part(*column[2:])) for column in given)
        shaped = map(tf.ensure_shape, tensors, (each.shape for each in leaf.tensors))
        return structs.build(shaped, element)

    count = tf.size(given[0][1], tf.int64) - 1
    return tf.data.Dataset.range(count).map(tf.autograph.experimental.do_not_convert(read))


def _has_one_shape(sequence: Type) -> bool:
    return all(each.has_known_shape for each in sequence.tensors)


def _spec(leaf: TensorType, shape: Any) -> Any:
    return tf.TensorSpec(shape, tf.string if leaf.dtype == STRING else leaf.dtype)


def _array(value: Any, leaf: TensorType) -> np.ndarray:
    return np.asarray(value, object if leaf.dtype == STRING else leaf.dtype)


def _tensor(value: Any, leaf: TensorType) -> Any:
    return tf.convert_to_tensor(_array(value, leaf), _spec(leaf, None).dtype)


def _ragged(values: Sequence[Any], leaf: TensorType) -> list[Any]:
    def joined(parts: list[np.ndarray], type_: TensorType) -> list[Any]:
        whole = np.concatenate([_array([], type_), *parts])
        return [_tensor(whole, type_), tf.constant(np.cumsum([0, *map(len, parts)]), tf.int64)]

    arrays = [_array(value, leaf) for value in values]
    shapes = [np.array(array.shape, np.int64) for array in arrays]
    return joined([a.ravel() for a in arrays], leaf) + joined(shapes, TensorType(np.int64))


def _for_tf_data(type_: Type) -> Type:
    """`tf.data` knows only tuples and dicts, so other containers become those."""
    if not isinstance(type_, StructType):
        return type_
    kind = type_.container.kind
    known = isinstance(kind, type) and issubclass(kind, tuple | dict)
    members = zip(type_.names, map(_for_tf_data, type_), strict=True)
    return StructType(members, type_.container if known else None)
