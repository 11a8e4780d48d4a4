"""Hashes of data, by which a resumed run notices that its data has changed."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.datasets import from_pytorch
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.opaque import OpaqueDataset
from covey.core.representation import resident
from covey.core.representation.containers import split

_WHOLE_FILE = 256 * 2**20  # bytes; of a larger file, 64 evenly spaced megabytes are read


def of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def fingerprint(value: Any) -> str:
    """32 digits that name some settings, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def of_dataset(dataset: Dataset) -> str:
    """Covers the rows and how they are batched. Of a lazy dataset it reads the first elements."""
    if isinstance(dataset, OpaqueDataset):
        return _of_object(dataset.value)
    if dataset.is_lazy:
        return _of_object([len(dataset), dataset.num_examples, *itertools.islice(dataset, 2)])
    hasher = hashlib.sha256(dataset._bounds().astype(np.int64).tobytes())
    for column in dataset._table.columns:
        rows = column[dataset._start : dataset._stop]
        if isinstance(rows, np.ndarray) and rows.dtype != object:
            hasher.update(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
            continue
        for start in range(0, len(rows), 4096):
            values = rows[start : start + 4096].tolist()
            hasher.update(
                ascii([v.tolist() if hasattr(v, "tolist") else v for v in values]).encode()
            )
    return hasher.hexdigest()


def _of_object(value: Any) -> str:
    """Covers datasets, arrays, numbers and texts. Anything else counts by its class and length."""
    if from_pytorch.is_pytorch_data(value):
        return _of_object(from_pytorch.sample_of(value))
    if isinstance(value, Dataset):
        return of_dataset(value)
    if (parts := split(value)) is not None:
        return of_json([ascii(parts[0].keys), *map(_of_object, parts[1])])
    if isinstance(value, str | bytes | int | float):
        return of_json(ascii(value))
    if not hasattr(value, "__array__"):
        return of_json([type(value).__name__, len(value) if isinstance(value, Sized) else None])
    array = np.asarray(value)
    return of_json(ascii(array.tolist())) if array.dtype.hasobject else resident.digest(array).hex()


def of_files(paths: Iterable[Path]) -> str:
    """Covers sizes and contents, and neither names nor dates, so files may be moved or copied."""
    hasher = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        hasher.update(size.to_bytes(8))
        with path.open("rb") as file:
            pieces = np.linspace(0, size - 2**20, 64, dtype=np.int64)
            for start in pieces if size > _WHOLE_FILE else range(0, size, 2**20):
                file.seek(start)
                hasher.update(file.read(2**20))
    return hasher.hexdigest()
