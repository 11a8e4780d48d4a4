"""The bytes of a data source's iterator: a list of byte strings, and a dataset.

A list is written as TensorFlow Federated writes it: the whole, and each item, after its length in
8 bytes. A dataset is a safetensors file of its columns, with its row type and its batches.
"""

from collections.abc import Iterable

import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table, stack
from covey.core.errors import InputError, InputTypeError
from covey.core.types import to_type
from covey.program.store import tensor_file


def pack(items: Iterable[bytes]) -> bytes:
    body = b"".join(len(item).to_bytes(8) + item for item in items)
    return len(body).to_bytes(8) + body


def unpack(buffer: bytes) -> tuple[list[bytes], bytes]:
    """The items, and whatever follows the list."""
    if not isinstance(buffer, bytes | bytearray | memoryview):
        raise InputTypeError(f"Expected bytes from to_bytes(), but got a {type(buffer).__name__}.")
    buffer = bytes(buffer)
    end, position, items = _end_of(buffer, 0, len(buffer)), 8, []
    while position < end:
        start, position = position + 8, _end_of(buffer, position, end)
        items.append(buffer[start:position])
    return items, buffer[end:]


def _end_of(buffer: bytes, position: int, limit: int) -> int:
    end = position + 8 + int.from_bytes(buffer[position : position + 8])
    if end > limit:
        raise InputError(
            f"The bytes are cut or corrupt: the part at byte {position} ends at byte {end}, "
            f"but only {limit} are there."
        )
    return end


def dump_dataset(dataset: Dataset) -> bytes:
    table = dataset._table
    columns = {str(i): part for i, part in enumerate(table.read(dataset._start, dataset._stop))}
    cuts = None if dataset._cuts is None else np.asarray(dataset._cuts).tolist()
    header = {"row_type": str(table.row_type), "cuts": cuts, "owner": dataset._owner}
    if table.multiplied:
        header["multiplied"] = True
    return tensor_file.dump(columns, header)


def load_dataset(buffer: bytes) -> Dataset:
    values, header = tensor_file.load(buffer)
    row_type, cuts = to_type(header["row_type"]), header["cuts"]
    columns = []
    for index, leaf in enumerate(row_type.tensors):
        column = values[str(index)]
        columns.append(stack(list(column), leaf) if column.dtype == object else column)
    cuts = np.array(cuts) if isinstance(cuts, list) else cuts
    table = Table(columns, row_type, multiplied=header.get("multiplied", False))
    return Dataset(table, cuts=cuts, owner=header["owner"])
