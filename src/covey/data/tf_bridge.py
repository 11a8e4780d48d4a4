"""Datasets and their types, as TensorFlow has them."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from covey.core import structs
from covey.core.checks import require
from covey.core.types import STRING, Type


def dtypes(element: Type) -> Any:
    return structs.build((spec.dtype for spec in _specs(element)), element)


def shapes(element: Type) -> Any:
    return structs.build((spec.shape for spec in _specs(element)), element)


def dataset(elements: Callable[[], Iterable[Any]], element: Type) -> Any:
    """A `tf.data.Dataset` that calls `elements` anew for each pass."""
    signature = structs.build(_specs(element), element)
    return _tensorflow().data.Dataset.from_generator(elements, output_signature=signature)


def _specs(element: Type) -> list[Any]:
    tf = _tensorflow()
    return [
        tf.TensorSpec(leaf.shape, tf.string if leaf.dtype == STRING else leaf.dtype)
        for leaf in element.tensors
    ]


def _tensorflow() -> ModuleType:
    return require("tensorflow", extra="tensorflow")
