"""Hashes of data, by which a resumed run notices that its data has changed."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.datasets.dataset import Dataset

_WHOLE_FILE = 256 * 2**20  # bytes; of a larger file, 64 evenly spaced megabytes are read


def of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def of_dataset(dataset: Dataset) -> str:
    """Covers the rows and how they are batched."""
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
