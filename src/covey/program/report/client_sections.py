"""The report's sections about clients: a row for each if they are few, else distributions."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.data.skew import skew
from covey.formats import records
from covey.report import Bar, Block, Facts, Grid, Heading, Histogram, Legend, Note, Section, Table
from covey.report.wording import counted, number

_FEW, _WORST, _COLOURS, _MOST_METRICS = 20, 10, 10, 8
_RANKINGS = {"accuracy": 1, "loss": -1}  # the sign of what is better
_QUANTILES = {"lowest": 0, "10%": 0.1, "median": 0.5, "90%": 0.9, "highest": 1}
_SKEW = (
    "Skew is the share of a client's examples that would need another label for its mix to be "
    "that of all the data: 0 is the same mix."
)


def results(by_client: Mapping[str, Mapping[str, Any]]) -> Section | None:
    """The spread of each metric, and the clients that the model serves worst."""
    every = {name: records.numbers(records.lenient(scores)) for name, scores in by_client.items()}
    rows = {name: row for name, row in every.items() if row and row.get("num_examples") != 0}
    columns = list(dict.fromkeys(metric for row in rows.values() for metric in row))
    metrics = [name for name in columns if name != "num_examples"][:_MOST_METRICS]
    if not metrics:
        return None
    values = {name: [row.get(name, math.nan) for row in rows.values()] for name in metrics}
    ranked_by = next((name for name in _RANKINGS if name in metrics), metrics[0])
    counts = [name for name in columns if name == "num_examples"]
    columns = list(dict.fromkeys([ranked_by, *metrics, *counts]))

    def worst_first(client_id: str) -> tuple[float, float]:
        value = rows[client_id].get(ranked_by, math.nan) * _RANKINGS.get(ranked_by, 1)
        return -math.inf if math.isnan(value) else value, -rows[client_id].get("num_examples", 0)

    few = len(rows) <= _FEW
    listed = sorted(rows, key=worst_first)[: _FEW if few else _WORST]
    longest = max((abs(x) for x in values[ranked_by] if math.isfinite(x)), default=0)

    def cells(client_id: str) -> list[Any]:
        row = rows[client_id]
        share = row.get(ranked_by, 0) / (1 if ranked_by == "accuracy" else longest or 1)
        numbers = [number(row.get(name), padded=True) for name in columns]
        return [client_id, Bar([(min(share, 1), 1, "")]), *numbers]

    order = "highest" if _RANKINGS.get(ranked_by, 1) < 0 else "lowest"
    if few:
        blocks: list[Block] = [Heading(f"Each client, {order} {ranked_by} first")]
    else:
        blocks = [*_spread(values), Heading(f"The {_WORST} clients with the {order} {ranked_by}")]
    unrounded = [{"client": name, **row} for name, row in rows.items()]
    blocks.append(Table(["client", "", *columns], list(map(cells, listed)), records=unrounded))
    blocks.append(Note(_without_examples(len(every) - len(rows))))
    return Section("Results by client", blocks)


def _without_examples(clients: int) -> str:
    return f"Left out for want of examples: {counted(clients, 'client')}." if clients else ""


def _spread(values: Mapping[str, list[float]]) -> list[Block]:
    histograms, rows = [], []
    for name, scores in values.items():
        histograms.append(Histogram.of(f"clients by {name}", scores, name, unit="client"))
        finite = [score for score in scores if math.isfinite(score)]
        if finite:
            quantiles = np.quantile(finite, list(_QUANTILES.values()))
            rows.append([name, len(finite), *(number(x, padded=True) for x in quantiles)])
    return [Grid(histograms), Table(["metric", "clients", *_QUANTILES], rows, name="spread")]


def data(sizes: Mapping[str, int], labels: Mapping[str, Mapping[str, int]]) -> Section | None:
    if not sizes:
        return None
    pooled: Counter[str] = Counter()
    for counts in labels.values():
        pooled.update(counts)
    everything = pooled.total()
    mix = {label: count / everything for label, count in pooled.most_common() if count}
    skews = {name: skew(counts, mix) for name, counts in labels.items() if any(counts.values())}
    frequent = sorted(list(mix)[:_COLOURS], key=lambda x: (len(x) if x.isdecimal() else 0, x))
    colours = {label: place for place, label in enumerate(frequent)}
    largest, total = max(sizes.values()), sum(sizes.values())

    def cells(name: str) -> list[Any]:
        row = [name, Bar([(sizes[name] / (largest or 1), None, "")]), sizes[name]]
        if mix:
            row += [
                _mix(labels.get(name, {}), colours),
                f"{skews[name]:.2f}" if name in skews else "",
            ]
        return row

    facts: list[tuple[str, Any]] = [("clients", len(sizes)), ("examples", total)]
    facts.append(("median client", round(np.median(list(sizes.values())))))
    if skews:
        facts += [("labels", len(mix)), ("mean label skew", f"{np.mean(list(skews.values())):.2f}")]
    blocks: list[Block] = [Facts(facts)]
    listed = sorted(sizes, key=sizes.__getitem__, reverse=True)
    if len(sizes) <= _FEW:
        blocks.append(Heading("Each client, largest first"))
    else:
        listed = [listed[i] for i in np.linspace(0, len(listed) - 1, _WORST).round().astype(int)]
        blocks.append(_distributions(list(sizes.values()), list(skews.values())))
        blocks.append(Heading(f"{_WORST} clients at even steps from the largest to the smallest"))
    header, rows = ["client", "", "examples"], list(map(cells, listed))
    if not mix:
        return Section("Sizes", [*blocks, Table(header, rows)])
    rows.append(["(all clients)", "", total, _mix(pooled, colours), ""])
    legend: list[tuple[str, int | None]] = list(colours.items())
    if len(mix) > len(colours):
        legend.append((f"{len(mix) - len(colours):,} others", None))
    blocks += [Table([*header, "labels", "skew"], rows), Legend(legend), Note(_SKEW)]
    return Section("Sizes and label skew", blocks)


def _distributions(sizes: list[int], skews: list[float]) -> Grid:
    filled = [size for size in sizes if size]  # a log scale has no place for 0
    note = _without_examples(len(sizes) - len(filled))
    by_size = Histogram.of("clients by size", filled, "examples", unit="client", note=note)
    return Grid([by_size, Histogram.of("clients by label skew", skews, "skew", unit="client")])


def _mix(counts: Mapping[str, int], colours: Mapping[str, int]) -> Bar:
    size = sum(counts.values())
    parts: list[tuple[int, int | None, str]] = [
        (counts.get(label, 0), colour, label) for label, colour in colours.items()
    ]
    parts.append((size - sum(part[0] for part in parts), None, "others"))
    return Bar([(n / (size or 1), colour, f"{label}: {n:,}") for n, colour, label in parts])
