"""Takes Python containers apart and puts them together again, in the order they were written.

JAX's own pytrees sort the keys of a dict and see an unregistered dataclass as a leaf, so covey
keeps the structure itself and gives JAX flat leaves.
"""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_NEVER_CONTAINERS = (np.ndarray, np.generic, str, bytes, int, float, type)


@dataclasses.dataclass(frozen=True)
class Container:
    """How to rebuild one level of a nested value."""

    kind: Any  # a class, or the tree definition of a node registered with JAX
    keys: tuple[Any, ...] | None = None

    def names(self, count: int) -> tuple[str | None, ...]:
        return (None,) * count if self.keys is None else tuple(map(str, self.keys))

    def build(self, children: Iterable[Any]) -> Any:
        kind = self.kind
        if kind is tuple or kind is list:
            return kind(children)
        if kind is dict or kind is OrderedDict:
            return kind(zip(self.keys or (), children, strict=True))
        if kind is type(None):
            return None
        if not isinstance(kind, type):
            return kind.unflatten(children)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, children)
        record: Any = object.__new__(kind)  # its __init__ has run once, and may not be idempotent
        for key, child in zip(self.keys or (), children, strict=True):
            object.__setattr__(record, key, child)
        return record


TUPLE = Container(tuple)


def split(value: Any) -> tuple[Container, list[Any]] | None:
    """Returns a container's recipe and children, or None for a leaf."""
    kind = type(value)
    if kind is dict or kind is OrderedDict:
        return Container(kind, tuple(value)), list(value.values())
    if kind is tuple or kind is list:
        return Container(kind), list(value)
    if value is None:
        return Container(kind), []
    if isinstance(value, _NEVER_CONTAINERS):
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Container(kind, tuple(value._fields)), list(value)
    if node := _split_pytree(value):
        return node
    if isinstance(value, Mapping):
        return split(dict(value))
    if dataclasses.is_dataclass(value):
        keys = tuple(field.name for field in dataclasses.fields(value))
        return Container(kind, keys), [getattr(value, key) for key in keys]
    return None


def holds(value: object, kinds: tuple[type, ...]) -> bool:
    """Whether the class of some leaf of `value` is exactly one of `kinds`."""
    parts = split(value)
    return any(holds(child, kinds) for child in parts[1]) if parts else type(value) in kinds


def _split_pytree(value: Any) -> tuple[Container, list[Any]] | None:
    trees = sys.modules.get("jax.tree_util")  # nothing is registered before JAX is imported
    if trees is None or trees.all_leaves([value]):
        return None
    children, tree = trees.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)
    keys = tuple(getattr(path[0], "name", getattr(path[0], "key", None)) for path, _ in children)
    named = all(isinstance(key, str) for key in keys)
    return Container(tree, keys if named else None), [child for _, child in children]
