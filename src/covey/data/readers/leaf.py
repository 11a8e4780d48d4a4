"""Reads the JSON files of the LEAF benchmark (Caldas et al., 2018)."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.datasets import elements
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table, stack
from covey.core.errors import InputError, add_context
from covey.core.representation.tensors import infer_tensor, to_tensor
from covey.core.types import StructType, TensorType, Type, join
from covey.data.client_data import ClientData
from covey.data.in_memory import FromTensorSlicesClientData
from covey.data.readers.limits import MAX_JSON_BYTES, MAX_NESTING

_TOO_DEEP = f"Values are nested deeper than the limit of {MAX_NESTING} levels."


def read_leaf(path: str | os.PathLike[str]) -> ClientData:
    """The users in a LEAF file, or in a folder of them such as `data/train`, held in memory.

    An element has the fields `x` and `y`. Numbers are int32 or float32, and a length that varies
    between examples is `?`. A field that holds objects has their keys as its own fields.
    """
    path = Path(path).expanduser()
    files = [path]
    if path.is_dir():
        files = sorted(
            f for f in path.iterdir() if f.suffix.lower() == ".json" and f.name[0] != "."
        )
    users: dict[str, Dataset] = {}
    for file in files:
        for user, dataset in _read_file(file):
            if user in users:
                raise InputError(f"{file}: the user {user!r} occurs a second time.")
            users[user] = dataset
    filled = [dataset.element_type for dataset in users.values() if len(dataset)]
    if not filled:
        raise InputError(f"{path} has no LEAF users with data. Pass a .json file or their folder.")
    common = functools.reduce(_widened, dict.fromkeys(filled))
    for user, dataset in users.items():
        try:
            users[user] = Dataset(
                dataset._table.converted(common) if len(dataset) else Table.empty(common)
            )
        except TypeError as error:
            add_context(error, f"  in the data of user {user!r} in {path}")
            raise
    return FromTensorSlicesClientData(users)


def _read_file(file: Path) -> Iterator[tuple[str, Dataset]]:
    if file.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_JSON_BYTES >> 30} GB. Split it.")
    try:
        document = json.loads(file.read_bytes())
    except RecursionError:
        raise InputError(f"{file}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None
    match document:
        case {"users": list(users), "user_data": dict(data)}:
            counts = document.get("num_samples", [None] * len(users))
        case _:
            raise InputError(f"{file} is not a LEAF file: it needs 'users' and 'user_data'.")
    if not isinstance(counts, list) or len(counts) != len(users):
        raise InputError(f"{file}: 'num_samples' needs one number for each of 'users'.")
    for user, count in zip(map(str, users), counts, strict=True):
        try:
            yield user, _rows(data.get(user), count)
        except (TypeError, ValueError) as error:
            add_context(error, f"  in the data of user {user!r} in {file}")
            raise


def _rows(data: Any, count: Any) -> Dataset:
    match data:
        case {"x": list(x), "y": list(y)}:
            if len(x) != len(y) or count not in (None, len(x)):
                raise InputError(
                    f"x has {len(x)} values, y {len(y)}, and num_samples says {count!r}."
                )
        case _:
            raise InputError("'user_data' needs the lists 'x' and 'y' for every user.")
    columns: list[Any] = []
    row_type = StructType({"x": _collect(x, columns, 0), "y": _collect(y, columns, 0)})
    return Dataset(Table(columns, row_type))


def _collect(values: list[Any], columns: list[Any], depth: int) -> Type:
    """Appends the columns of a field, and returns its type."""
    if depth > MAX_NESTING:
        raise InputError(_TOO_DEEP)
    if values and isinstance(first := values[0], dict):
        if not all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
            raise InputError(f"The examples do not all have the keys {list(first)}.")
        return StructType({k: _collect([v[k] for v in values], columns, depth + 1) for k in first})
    if len({len(value) for value in values if isinstance(value, list)}) < 2:
        columns.append(column := infer_tensor(values))
        return TensorType(column.dtype, column.shape[1:])
    leaf = elements.infer(values).tensors[0]
    columns.append(stack([np.asarray(to_tensor(value, leaf)) for value in values], leaf))
    return leaf


def _widened(a: Type, b: Type) -> Type:
    """The type that holds both, where JSON wrote 1.0 as 1 or lengths differ between users."""
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        dtypes = [np.dtype(name) for name in ("float32", "int64", "int32")]
        dtype = next((dtype for dtype in dtypes if dtype in (a.dtype, b.dtype)), a.dtype)
        return join(TensorType(dtype, a.shape), b)
    if isinstance(a, StructType) and isinstance(b, StructType) and set(a.names) == set(b.names):
        return a.with_members(_widened(member, b[str(name)]) for name, member in a.items())
    return a
