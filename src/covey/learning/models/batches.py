"""What a model's batches hold, and how their inputs reach a framework's module."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.lazy import LazyDataset
from covey.core.datasets.table import row_type_of
from covey.core.errors import FederatedTypeError, warn
from covey.core.representation import structs
from covey.core.representation.containers import TUPLE, split
from covey.core.types import StructType, Type, to_type
from covey.learning.metrics.sums import one_per_example
from covey.learning.trees import Array, Batch, Tree, leaves

_LABELS = ("y", "labels", "label", "target", "targets")
TRIAL_ROWS = 3
_UNKNOWN_SIZE = 8  # of a made-up batch, along an axis such as a sequence's length


class Examples(NamedTuple):
    """A batch by the roles of its fields. `weight` multiplies each example's loss."""

    x: Tree
    y: Tree
    weight: Any = None


def batch_spec(input_spec: object, *, named_inputs: bool = False) -> StructType:
    """The type of a batch, if it has fields that a model can use."""
    spec: Type = to_type(input_spec)
    names = spec.names if isinstance(spec, StructType) else ()
    paired = {"x", "y"} <= set(names) or names in ((None, None), (None, None, None))
    by_name = named_inputs and names and all(names)
    has_rows = all(leaf.shape and leaf.shape[0] is None for leaf in spec.tensors)
    if not isinstance(spec, StructType) or not (paired or by_name) or not has_rows:
        raise FederatedTypeError(
            "input_spec is the type of a batch: x and y, by name or as a pair, with '?' for the "
            f"number of rows, as in '<x=float32[?,784],y=int32[?]>'. Got {spec}."
        )
    for name in set(names) - {None, "sample_weight"} if paired else ():
        if "weight" in str(name).lower() or "mask" in str(name).lower() or name == "w":
            warn(
                f"The model does not use the field {name!r}. To weigh each example's loss, name "
                "it sample_weight. To hand it to the model, put it in x."
            )
    return spec


def roles(batch: Batch) -> Examples:
    """Without fields x and y, every field but the label and `sample_weight` is an input."""
    if isinstance(batch, tuple | list) and not hasattr(batch, "_fields"):
        return Examples(*batch)
    container, children = split(batch) or (TUPLE, [])
    fields = dict(zip(container.names(len(children)), children, strict=True))
    weight = fields.pop("sample_weight", None)
    if "x" in fields and "y" in fields:
        return Examples(fields["x"], fields["y"], weight)
    label = fields.pop(label_name(fields), None)
    return Examples(fields, label, weight)


def with_roles(batch: Batch, **new: Tree) -> Batch:
    """A batch with another `x` or `y`, as `roles` finds them."""
    outline = structs.outline(batch)
    assert isinstance(outline, StructType)
    names = Examples._fields if None in outline.names else outline.names
    fields = dict(zip(names, structs.children(batch, outline), strict=False))
    if not {"x", "y"} <= fields.keys():
        new = new.get("x", {}) | ({label_name(fields): new["y"]} if "y" in new else {})
    return outline.container.build(new.get(str(name), old) for name, old in fields.items())


def label_name(names: Any) -> str | None:
    return next((name for name in _LABELS if name in names), None)


def weighted(losses: Any, weight: Any) -> Any:
    """As in Keras, a batch's loss is then the mean of these over its rows."""
    if weight is None:
        return losses
    if weight.shape[1:] not in ((), (1,)):
        raise FederatedTypeError(
            f"sample_weight needs one number for each example, not the shape {list(weight.shape)}."
        )
    return losses * weight.reshape(-1)


def row_losses(values: Any, batch: Examples) -> Any:
    """A loss for each example. One that is reduced over the batch already stands for each row."""
    rows = rows_in(batch.x)
    if np.ndim(values):
        return weighted(one_per_example("The loss", values, rows), batch.weight)
    if batch.weight is not None:
        raise FederatedTypeError(
            "sample_weight needs a loss for each example, but this one is reduced over the batch. "
            'Leave out the mean, as with reduction="none".'
        )
    return values.expand(rows) if hasattr(values, "expand") else jnp.full(rows, values)


def call_with(
    module: Callable[..., Tree], signature: inspect.Signature, x: Tree, **more: Any
) -> Tree:
    """`module(x)`, or with `x` spread if it holds the module's several arguments."""
    parameters = signature.parameters
    named = [
        p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in more
    ]
    if isinstance(x, Mapping) and len(parameters) - len(more) > 1 and set(x) <= set(parameters):
        return module(**x, **more)
    if isinstance(x, tuple | list) and 1 < sum(p.default is p.empty for p in named) <= len(x):
        return module(*x, **more)
    return module(x, **more)


def example_batch(input_spec: Type) -> Batch:
    """Three rows of ones, on which a model is tried to find the types of its results."""
    shapes = (
        [_UNKNOWN_SIZE if size is None else size for size in (leaf.shape or ())[1:]]
        for leaf in input_spec.tensors
    )
    columns = (np.ones((3, *s), t.dtype) for s, t in zip(shapes, input_spec.tensors, strict=True))
    return structs.build(columns, input_spec)


def trial_batch(input_spec: Type, seed: int = 0) -> Batch:
    """Fractions, and zeros and ones that suit any label, index or mask."""
    random, columns = np.random.default_rng(seed), []
    for leaf in structs.leaves_of(example_batch(input_spec), input_spec):
        column: np.ndarray = random.uniform(0.05, 0.95, (TRIAL_ROWS, *leaf.shape[1:]))
        if leaf.dtype.kind in "iub":
            column = column > 0.4
            column[(slice(None), 0) if column.ndim > 1 else 0] = True
        columns.append(column.astype(leaf.dtype))
    return structs.build(columns, input_spec)


def count_rows(data: Dataset) -> int:
    """The number of examples. A dataset holds batches of unlike widths as single elements."""
    if not isinstance(data, LazyDataset) and row_type_of(data.element_type) is None:
        return sum(len(leaves(batch)[0]) for batch in data)
    return data.num_examples


def rows_in(batch: Batch) -> int:
    first: Array = batch if hasattr(batch, "ndim") else leaves(batch)[0]
    return first.shape[0]
