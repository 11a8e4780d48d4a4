"""A site's rows as they were at its first visit. All of a plan's analyses are of those."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from covey.core.datasets.table import Table
from covey.formats import Format, files
from covey.plans.plan import Plan
from covey.sites.keys import sha256

_FORMAT = Format(
    "covey snapshot",
    1,
    dict,
    cure="Restore it, or delete it to take a new one, on which unfinished analyses start again.",
)


def snapshot(plan: Plan, folder: Path, read: Callable[[], Table]) -> Table:
    """The file is a line of JSON, and then the table as an Arrow stream. An amendment that changes
    the variables gets a new one."""
    path = folder / f"snapshot-{plan.rows_digest}.arrow"
    if not path.exists():
        table = pa.table(list(read().columns), list(plan.codebook.variables))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        rows = sink.getvalue().to_pybytes()
        files.write(path, _FORMAT.dumps({"sha256": sha256(rows)}) + b"\n" + rows, private=True)
        for earlier in set(folder.glob("snapshot-*.arrow")) - {path}:
            earlier.unlink()
    header, _, rows = path.read_bytes().partition(b"\n")
    if _FORMAT.loads(header, path).get("sha256") != sha256(rows):
        raise _FORMAT.damaged(path, "its rows are not those that were saved")
    columns = (column.combine_chunks() for column in pa.ipc.open_stream(rows).read_all().columns)
    return Table((np.asarray(c) if c.type == pa.float64() else c for c in columns), plan.row_type)
