"""A dataset as bytes: its columns, its row type in the usual notation, and its batches."""

import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table, stack
from covey.core.types import to_type
from covey.program.store import tensor_file


def dump(dataset: Dataset) -> bytes:
    table = dataset._table
    columns = {str(i): part for i, part in enumerate(table.read(dataset._start, dataset._stop))}
    cuts = None if dataset._cuts is None else np.asarray(dataset._cuts).tolist()
    header = {"row_type": str(table.row_type), "cuts": cuts, "owner": dataset._owner}
    return tensor_file.dump(columns, header)


def load(buffer: bytes) -> Dataset:
    values, header = tensor_file.load(buffer)
    row_type, cuts = to_type(header["row_type"]), header["cuts"]
    columns = []
    for index, leaf in enumerate(row_type.tensors):
        column = values[str(index)]
        columns.append(stack(list(column), leaf) if column.dtype == object else column)
    cuts = np.array(cuts) if isinstance(cuts, list) else cuts
    return Dataset(Table(columns, row_type), cuts=cuts, owner=header["owner"])
