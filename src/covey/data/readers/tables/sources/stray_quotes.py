"""Two stray quotes in a file that never quotes make one cell of all the rows between them."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from covey.data.readers.tables.columns import cells
from covey.data.readers.tables.columns.cells import Kind


def find_swallowed_rows(batch: pa.RecordBatch, separator: str) -> tuple[int, int] | None:
    """The row and column of the first cell whose lines would also be rows of this table."""
    gap = re.compile(r"[ \t]+" if separator == " " else re.escape(separator))
    numeric: list[int] | None = None
    for index, column in enumerate(batch.columns):
        several = pc.indices_nonzero(pc.match_substring(column, "\n"))
        suspects = []
        for at, text in zip(several.to_pylist(), column.take(several).to_pylist(), strict=True):
            if rows := _as_rows(text, gap, index, batch.num_columns):
                numeric = _numeric_columns(batch) if numeric is None else numeric
                if _has_numbers(rows, [place for place in numeric if place != index]):
                    suspects.append(at)
        if not suspects:
            continue
        # Much prose would pass for rows of a narrow CSV file. There most cells in quotes must.
        if separator in (",", ";") and batch.num_columns < 3:
            quoted = pc.match_substring_regex(column, f"[\n{separator}]").true_count
            if 2 * len(suspects) < quoted:
                continue
        return suspects[0], index
    return None


def _as_rows(text: str, gap: re.Pattern[str], index: int, width: int) -> list[dict[int, str]]:
    """The lines of a cell in the column `index`, each as its cells by column. There are none
    unless all lines fit the table, or most of those between the first and the last."""
    first, *middle, last = text.split("\n")
    between = [gap.split(line) for line in middle if line.strip()]
    whole = [dict(enumerate(row)) for row in between if len(row) == width]
    head, tail = gap.split(first), gap.split(last)
    if len(head) == width - index and len(tail) == index + 1 and 2 * len(whole) >= len(between):
        return [dict(enumerate(head, index)), *whole, dict(enumerate(tail))]
    return whole if len(whole) >= 2 and 2 * len(whole) > len(between) else []


def _numeric_columns(batch: pa.RecordBatch) -> list[int]:
    kinds = (_kinds(column[:1000].drop_null().to_pylist()) for column in batch.columns)
    return [
        index
        for index, seen in enumerate(kinds)
        if Kind.WORD not in seen and set(seen) - {Kind.MISSING}
    ]


def _has_numbers(rows: list[dict[int, str]], numeric: list[int]) -> bool:
    """Whether at least half of the rows' cells in these columns are no words."""
    kinds = _kinds([row[index] for row in rows for index in numeric if index in row])
    return 2 * kinds.count(Kind.WORD) <= len(kinds)


def _kinds(texts: list[str]) -> list[int]:
    stripped = pa.array([text.strip() for text in texts], pa.large_string())
    return list(cells.classify(stripped, ()))
