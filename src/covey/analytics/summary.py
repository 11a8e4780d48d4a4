"""Summary statistics of all columns of a table, in two or three passes over the clients.

Its uploads are sparse, so they cannot be masked. Clients that hold a policy answer `by_sums`, which
takes far longer where they are many.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from covey import Dataset, Type, Value, federated_broadcast, queries
from covey.analytics import by_sums, quantile_sketch, variance
from covey.analytics.columns import Column, Groups, distinct
from covey.analytics.query import Clients, apply, ask
from covey.frame.summaries import NumberSummary, Summary, TextSummary, bin_edges
from covey.queries import keyed as sparse

_PART = 1 << 20  # a large client works through about this many cells at a time


_Cells = Iterator[tuple[tuple[str, Column], NumberSummary | TextSummary]]  # by group and column


def summarize(
    clients: Clients, *, by: str | None = None, exact: bool = False, min_rows: int | None = None
) -> Any:
    """The `Summary` of all columns, or a dict of it for each value of the column `by`.

    It is not private. The entries of a column of vectors or lists are pooled. A quartile is a
    value that occurs, within 0.1%. With `exact`, a third pass finds the quartiles that R and pandas
    give, and shows the server the values near them.
    """
    restricted = by_sums.restricted(clients, min_rows)
    if restricted is not None:
        return queries.run(by_sums.summarize(restricted, by, exact))
    steps: _Summarizer

    def summary(data: Value) -> Any:
        nonlocal steps
        steps = _Summarizer(data, by)
        numbers = f"<str,float64[?,{len(steps.numbers)},{variance.WIDTH}]>"
        sizes = sparse.aggregate_by_key(apply("sizes", steps.sizes, "<str,int64[?,2]>", data))
        texts = sparse.aggregate_by_key(apply("texts", steps.texts, sparse.COUNTS, data))
        if not steps.numbers:
            return sizes, texts
        moments = sparse.aggregate_by_key(
            apply("moments", steps.moments, numbers, data), variance.merge
        )

        def sketched(*known: Value) -> Value:
            sent = map(federated_broadcast, known)
            sketches = apply("sketch", steps.sketch, quantile_sketch.TYPE, data, *sent)
            return sparse.aggregate_by_key(sketches, quantile_sketch.merge)

        rough = sketched(moments)
        if not exact:
            return sizes, texts, moments, rough
        bins = apply("deciding_bins", steps.deciding_bins, "int64[?]", moments, rough)
        return sizes, texts, moments, rough, sketched(moments, bins)

    def present(totals: Any) -> Any:
        summaries = steps.finish(*totals)
        return summaries[None] if by is None else summaries

    return ask(clients, summary, present)


class _Summarizer:
    """What the clients send for `summarize`, and how the totals are read.

    A cell is one column of numbers in one group, and is numbered `group * columns + column`.
    """

    def __init__(self, data: Value | Type, by: str | None) -> None:
        self.groups = Groups(data, by)
        self.columns = [column.checked() for column in Column.all_of(data) if column.name != by]
        self.numbers = [column for column in self.columns if column.kind == "numbers"]
        self.text = [column for column in self.columns if column.kind == "text"]

    def sizes(self, dataset: Dataset) -> sparse.Keyed:
        keys, codes = self.groups.split(dataset)
        rows = np.bincount(codes, minlength=len(keys))
        return sparse.pack(keys), np.column_stack([rows > 0, rows])

    def texts(self, dataset: Dataset) -> sparse.Keyed:
        """Counts each text. Its key is its group's, the column's position and itself, in JSON."""
        groups, codes = self.groups.split(dataset)
        quoted, keys = list(map(json.dumps, groups)), []
        counts = [np.zeros(0, np.int64)]
        for position, cells in enumerate(Column.read_each(self.text, dataset)):
            values, places = distinct(cells)
            pairs = self.text[position].repeat(dataset, codes) * len(values) + places
            pairs, tally = np.unique(pairs, return_counts=True)
            for group, value in (divmod(pair, len(values)) for pair in pairs.tolist()):
                keys.append(f"{quoted[group]},{position},{json.dumps(values[value])}")
            counts.append(tally)
        return sparse.pack(keys), np.concatenate(counts)

    def moments(self, dataset: Dataset) -> sparse.Keyed:
        def measure(keys: list[str], cells: np.ndarray, values: list[np.ndarray]) -> sparse.Keyed:
            rows = np.concatenate(list(map(variance.partials, values)))
            merged = variance.merge(cells, len(keys) * len(values), rows)
            return sparse.pack(keys), merged.reshape(len(keys), len(values), variance.WIDTH)

        return self._in_parts(dataset, measure, variance.merge)

    def sketch(
        self, dataset: Dataset, moments: sparse.Keyed, only: np.ndarray | None = None
    ) -> sparse.Keyed:
        places = {key: place for place, key in enumerate(sparse.unpack(moments[0]))}
        width, ranges = len(self.numbers), moments[1].reshape(-1, variance.WIDTH)

        def measure(keys: list[str], cells: np.ndarray, values: list[np.ndarray]) -> sparse.Keyed:
            groups = np.array([places[key] for key in keys], np.intp)
            cells = groups[cells // width] * width + cells % width
            floats = np.concatenate([column.astype(np.float64) for column in values])
            least, most = ranges[:, [variance.LEAST, variance.GREATEST]].T
            return quantile_sketch.of(floats, cells, least, most, only)

        return self._in_parts(dataset, measure, quantile_sketch.merge)

    def deciding_bins(self, moments: sparse.Keyed, sketch: sparse.Keyed) -> np.ndarray:
        return quantile_sketch.deciding_bins(sketch, len(moments[1]) * len(self.numbers))

    def _in_parts(
        self, dataset: Dataset, measure: Callable[..., sparse.Keyed], reduce: sparse.Reducer
    ) -> sparse.Keyed:
        """Calls `measure(the groups' keys, each value's cell, each column's values)`."""
        rows = dataset if dataset.batch_size is None else dataset.unbatch()
        step = 1 + _PART // max(sum(_entries(column) for column in self.numbers), 1)
        parts = []
        for start in range(0, max(len(rows), 1), step):
            part = rows.skip(start).take(step)
            keys, codes = self.groups.split(part)
            cells = [
                column.repeat(part, codes) * len(self.numbers) + position
                for position, column in enumerate(self.numbers)
            ]
            parts.append(measure(keys, np.concatenate(cells), Column.read_each(self.numbers, part)))
        if len(parts) == 1:
            return parts[0]
        packed, values = zip(*parts, strict=True)
        return sparse.combine("".join(packed), np.concatenate(values), reduce)

    def finish(
        self, sizes: sparse.Keyed, texts: sparse.Keyed, *numbers: sparse.Keyed
    ) -> dict[Any, Summary]:
        """Each group's summary, from the totals at the server."""
        counted = dict(zip(sparse.unpack(sizes[0]), sizes[1].tolist(), strict=True))
        by_cell = dict(self._text_summaries(texts))
        by_cell.update(self._number_summaries(*numbers) if numbers else ())
        summaries = {}
        for key in self.groups.in_order(counted):
            columns = {c.name: by_cell.get((key, c)) or _empty(c) for c in self.columns}
            clients, rows = counted.get(key, (0, 0))
            summaries[self.groups.label(json.loads(key))] = Summary(clients, rows, columns)
        return summaries

    def _text_summaries(self, texts: sparse.Keyed) -> _Cells:
        cells: dict[tuple[str, int], list[tuple[int, str]]] = {}
        flat = json.loads(f"[{','.join(sparse.unpack(texts[0]))}]")
        for at, count in enumerate(texts[1].tolist()):
            group, position, value = flat[3 * at : 3 * at + 3]
            cells.setdefault((group, position), []).append((-count, value))
        for (group, position), pairs in cells.items():
            counts = {value: -count for count, value in sorted(pairs)}
            missing = counts.pop("", 0)
            yield (group, self.text[position]), TextSummary(sum(counts.values()), missing, counts)

    def _number_summaries(
        self, moments: sparse.Keyed, sketches: sparse.Keyed, listed: sparse.Keyed | None = None
    ) -> _Cells:
        keys, rows = sparse.unpack(moments[0]), moments[1].reshape(-1, variance.WIDTH)
        for cell, (quartiles, histogram) in enumerate(
            quantile_sketch.read(sketches, len(rows), listed)
        ):
            group, position = divmod(cell, len(self.numbers))
            finished = variance.finish(rows[cell])
            edges = bin_edges(finished.min, finished.max)
            summary = NumberSummary(*finished, quartiles, histogram if edges else [], edges)
            yield (keys[group], self.numbers[position]), summary


def _empty(column: Column) -> NumberSummary | TextSummary:
    if column.kind == "text":
        return TextSummary(0, 0, {})
    return NumberSummary(0, 0, 0.0, math.nan, math.nan, math.nan, math.nan, [math.nan] * 3, [], [])


def _entries(column: Column) -> int:
    return math.prod(column.type.dims) if column.type.has_known_shape else 1
