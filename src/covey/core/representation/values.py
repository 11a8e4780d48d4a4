"""Values as the runtimes hold them, and their conversion to and from users' Python values.

A tensor is a NumPy or JAX array (a `str` if it is one string), a struct is a tuple, a sequence is
a Dataset, a value at the server or equal at all clients is its member, and any other value at
the clients is a sequence with one member for each client.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from covey.core.datasets import from_pytorch
from covey.core.datasets.cohort import Cohort
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.opaque import OpaqueDataset, is_opaque
from covey.core.datasets.table import read_only, row_type_of
from covey.core.datasets.views import Views
from covey.core.errors import FederatedTypeError, InputError, add_context
from covey.core.representation import resident, structs
from covey.core.representation.containers import split
from covey.core.representation.tensors import Tensor, infer_tensor, is_jax_array, to_tensor
from covey.core.types import (
    CLIENTS,
    FederatedType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    varies_by_client,
)

# What the module's docstring describes. Its covey type, which mypy cannot see, says which form.
RuntimeValue = Any


class LazyClients(Sequence[Any]):
    """A cohort's datasets, checked against their type as they are read."""

    def __init__(self, cohort: Cohort, member: Type) -> None:
        if is_opaque(getattr(member, "element", None)) and hasattr(cohort.source, "_as_objects"):
            cohort = Cohort(cohort.source._as_objects(), cohort.client_ids)
        self.cohort = cohort
        self.member = member

    def __len__(self) -> int:
        return len(self.cohort)

    def __iter__(self) -> Iterator[Any]:
        datasets = iter(self.cohort)
        checked = table = None  # a table and a kind of cuts that fit, and what the table became
        for client_id in self.cohort.client_ids:
            try:
                given = next(datasets)
                form = None
                if not given.is_lazy:
                    form = given._table, type(given._cuts), given._start < given._stop
                if table and form == checked:
                    value = Dataset(table, given._start, given._stop, given._cuts, given._owner)
                else:
                    value = from_python(given, self.member)
                    if form and form[2] and self._keeps_rows(given):
                        checked, table = form, value._table
            except Exception as error:
                if repr(client_id) not in str(error):
                    add_context(error, f"  in the data of client {client_id!r}")
                raise
            yield value

    def views(self) -> Views | None:
        """All the datasets at once, if their source has them so and they fit the type."""
        views = self.cohort.source._views(self.cohort.client_ids)
        if not views or not self._keeps_rows(views[0]):
            return None
        try:
            return replace(views, table=views.table.converted(self.member.parts[0]))
        except FederatedTypeError:
            return None  # reading them one by one finds the client at fault

    def _keeps_rows(self, dataset: Dataset) -> bool:
        """Whether giving a dataset the type changes nothing but its table."""
        if not isinstance(self.member, SequenceType) or type(dataset) is not Dataset:
            return False
        return (row_type_of(self.member.element) is None) == (dataset._cuts is None)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyClients(self.cohort[index], self.member)
        return from_python(self.cohort[index], self.member)


def type_of(value: Any) -> Type:
    """The type of a Python value. Python's numbers are int32 and float32, lists are structs."""
    if hasattr(value, "type_signature"):  # a computation, or a traced value
        return value.type_signature
    if hasattr(value, "element_type") and hasattr(value, "reduce"):
        return SequenceType(value.element_type)
    if hasattr(value, "element_spec"):
        return SequenceType(value.element_spec)
    if isinstance(value, Cohort) and value.runtime:
        return FederatedType(SequenceType(value.source.element_type), CLIENTS)  # type: ignore[attr-defined]
    if isinstance(value, Cohort) and len(value):
        return FederatedType(type_of(value[0]), CLIENTS)
    if parts := split(value):
        return StructType.of(parts[0], map(type_of, parts[1]))
    is_tensorflow = hasattr(getattr(value, "dtype", None), "as_numpy_dtype")
    array = value if is_jax_array(value) or is_tensorflow else infer_tensor(value)
    return TensorType(array.dtype, array.shape)


def from_python(value: object, type_: Type) -> RuntimeValue:
    """Checks a user's value against its type, and returns it as the runtimes hold it."""
    if isinstance(type_, TensorType):
        return to_tensor(value, type_)
    if isinstance(type_, SequenceType):
        return to_dataset(value, type_.element)
    if isinstance(type_, StructType):
        parts = enumerate(zip(type_.names, structs.children(value, type_), type_, strict=True))
        return tuple([_part(child, t, "the field", name or i) for i, (name, child, t) in parts])
    if varies_by_client(type_):
        return _from_clients(value, type_)
    if isinstance(type_, FederatedType):
        return from_python(value, type_.member)
    raise FederatedTypeError(f"Expected a computation of type {type_} but got {value!r}.")


def to_dataset(value: Any, element_type: Type | None = None) -> Dataset:
    """Takes a Dataset, a `tf.data.Dataset`, PyTorch's, or any other iterable of elements."""
    if is_opaque(element_type):
        return OpaqueDataset.of(value)
    if isinstance(value, OpaqueDataset) and element_type is not None:
        dataset = to_dataset(value.value, element_type)
        return dataset if value._owner is None else dataset._owned_by(value._owner)
    if from_pytorch.is_pytorch_data(value):
        value = from_pytorch.dataset_of(value)
    if hasattr(value, "_as"):
        return value if element_type is None else value._as(element_type)
    if hasattr(value, "element_spec"):
        own_type = SequenceType(value.element_spec).element
        return to_dataset(Dataset.from_elements(value.as_numpy_iterator(), own_type), element_type)
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise FederatedTypeError(
            f"Expected a sequence {element_type or ''}* but got a {type(value).__name__}. "
            "Pass a list of elements, or columns as Dataset.from_tensor_slices(columns)."
        )
    return Dataset.from_elements(value, element_type)


def _from_clients(value: Any, type_: FederatedType) -> Sequence[Any] | np.ndarray:
    member = type_.member
    if isinstance(value, Cohort):
        return LazyClients(value, member)
    is_array = hasattr(value, "__array__") and np.ndim(value) > 0
    is_one = isinstance(value, str | bytes | Mapping | Dataset) or hasattr(value, "element_spec")
    if is_one or not (is_array or isinstance(value, Iterable)):
        cure = "clients.datasets(ids)" if hasattr(value, "datasets") else "a list"
        raise FederatedTypeError(
            f"Expected {type_}, one value for each client, but got one {type(value).__name__}. "
            f"Pass {cure}."
        )
    value = np.asanyarray(value) if is_array else list(value)
    if isinstance(member, TensorType) and member.is_static and (is_array or not member.shape):
        try:
            return np.asarray(to_tensor(value, TensorType(member.dtype, (None, *member.dims))))
        except FederatedTypeError:
            pass  # the loop below finds the client at fault
    members = (_part(x, member, "the value of client", i) for i, x in enumerate(value))
    return [structs.apply(partial(_owned, i), each) for i, each in enumerate(members)]


def _part(value: object, type_: Type, where: str, key: str | int) -> RuntimeValue:
    """`from_python`, with errors that say which part was at fault."""
    try:
        return from_python(value, type_)
    except FederatedTypeError as error:
        add_context(error, f"  in {where} {key!r}")
        raise


def _owned(position: int, leaf: RuntimeValue) -> RuntimeValue:
    """Gives a dataset that has no client id its client's position in its place."""
    anonymous = isinstance(leaf, Dataset) and not isinstance(leaf._owner, str)
    return leaf._owned_by(position) if anonymous else leaf


def to_python(value: RuntimeValue, type_: Type, tensor: Callable[[Tensor], object]) -> Any:
    """Puts a value into the user's containers, with `tensor` applied to each tensor."""
    if isinstance(type_, TensorType):
        return tensor(value)
    if isinstance(type_, StructType):
        pairs = zip(value, type_.members, strict=True)
        return type_.container.build([to_python(child, t, tensor) for child, t in pairs])
    if isinstance(type_, SequenceType):
        return value._as(type_.element)
    assert isinstance(type_, FederatedType)
    if varies_by_client(type_):
        return [to_python(member, type_.member, tensor) for member in value]
    return to_python(value, type_.member, tensor)


def borrowed(tensor: Tensor) -> Tensor:
    """A NumPy value that others may be reading too, and so is read-only."""
    if isinstance(tensor, str | bytes | np.generic):
        return tensor
    array = np.asarray(tensor)
    return read_only(array) if array.ndim else array[()]


def owned(tensor: Tensor) -> Tensor:
    """A NumPy value that the caller may change, unless it is resident."""
    if (array := resident.held(tensor)) is not None:
        return array
    tensor = borrowed(tensor)
    return tensor.copy() if isinstance(tensor, np.ndarray) else tensor


def count_clients(value: RuntimeValue, type_: Type | None, default: int | None) -> int | None:
    """The number of clients in an argument, or `default` if it holds no value of theirs."""
    leaves = zip(structs.flatten(value, type_), type_.leaves, strict=True) if type_ else ()
    counts = {len(leaf) for leaf, leaf_type in leaves if varies_by_client(leaf_type)}
    if len(counts) > 1:
        raise InputError(
            f"The arguments hold values for different numbers of clients: {sorted(counts)}. "
            "Each value at CLIENTS needs one entry for every client."
        )
    return counts.pop() if counts else default


def require_clients(count: int | None) -> int:
    if count is None:
        raise InputError(
            "The number of clients is unknown, because no argument has a value for each client. "
            "State it: `with covey.runtime.local(num_clients=3): ...`."
        )
    return count
