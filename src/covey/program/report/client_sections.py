"""The report's sections about clients: a row for each if they are few, else distributions."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.data.skew import skew
from covey.formats import records
from covey.program.report import charts, markup
from covey.program.report.markup import Markup, counted, note, number, section, tag, tiles

_FEW, _WORST, _COLOURS, _MOST_METRICS = 20, 10, 10, 8
_RANKINGS = {"accuracy": 1, "loss": -1}  # the sign of what is better
_QUANTILES = {"lowest": 0, "10%": 0.1, "median": 0.5, "90%": 0.9, "highest": 1}
_SKEW = (
    "Skew is the share of a client's examples that would need another label for its mix to be "
    "that of all the data: 0 is the same mix."
)


def results(by_client: Mapping[str, Mapping[str, Any]]) -> Markup | None:
    """The spread of each metric, and the clients that the model serves worst."""
    every = {name: records.numbers(records.lenient(found)) for name, found in by_client.items()}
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
        drawn = markup.bar([(min(share, 1), "c1", "")])
        return [tag("bdi", client_id), drawn, *(number(row.get(name)) for name in columns)]

    order = "highest" if _RANKINGS.get(ranked_by, 1) < 0 else "lowest"
    heading = f"Each client, {order} {ranked_by} first"
    return section(
        "Results by client",
        None if few else _spread(values),
        tag("h3", heading if few else f"The {_WORST} clients with the {order} {ranked_by}"),
        markup.table(["client", "", *columns], map(cells, listed)),
        note(f"Left out for want of examples: {counted(empty, 'client')}.")
        if (empty := len(every) - len(rows))
        else None,
    )


def _spread(values: Mapping[str, list[float]]) -> list[Markup | None]:
    rows = []
    for name, found in values.items():
        if finite := [value for value in found if math.isfinite(value)]:
            quantiles = np.quantile(finite, list(_QUANTILES.values()))
            rows.append([name, number(len(finite)), *map(number, quantiles)])
    return [
        markup.grid(
            charts.histogram(f"clients by {name}", name, found) for name, found in values.items()
        ),
        markup.table(["metric", "clients", *_QUANTILES], rows),
    ]


def data(sizes: Mapping[str, int], labels: Mapping[str, Mapping[str, int]]) -> Markup | None:
    if not sizes:
        return None
    pooled: Counter[str] = Counter()
    for counts in labels.values():
        pooled.update(counts)
    everything = pooled.total()
    mix = {label: count / everything for label, count in pooled.most_common() if count}
    skews = {name: skew(counts, mix) for name, counts in labels.items() if any(counts.values())}
    frequent = sorted(list(mix)[:_COLOURS], key=lambda x: (x.isdecimal() * len(x), x))
    colours = {label: f"c{place}" for place, label in enumerate(frequent)}
    largest = max(sizes.values())

    def cells(name: str) -> list[Any]:
        row = [tag("bdi", name), markup.bar([(sizes[name] / (largest or 1), "grey", "")])]
        skewed = f"{skews[name]:.2f}" if name in skews else None
        mixed = [_mix(labels.get(name, {}), colours), skewed] if mix else []
        return [*row, number(sizes[name]), *mixed]

    listed, figures = sorted(sizes, key=sizes.__getitem__, reverse=True), []
    heading = "Each client, largest first"
    if len(sizes) > _FEW:
        filled = [size for size in sizes.values() if size]  # a log scale has no place for 0
        empty = len(sizes) - len(filled)
        remark = f"Left out for want of examples: {counted(empty, 'client')}." * (empty > 0)
        figures.append(charts.histogram("clients by size", "examples", filled, remark))
        figures.append(charts.histogram("clients by label skew", "skew", list(skews.values())))
        listed = [listed[i] for i in np.linspace(0, len(listed) - 1, _WORST).round().astype(int)]
        heading = f"{_WORST} clients at even steps from the largest to the smallest"
    rows = list(map(cells, listed))
    if mix:
        rows.append([tag("em", "all clients"), "", number(sum(sizes.values()))])
        rows[-1] += [_mix(pooled, colours), ""]
    facts = [("clients", number(len(sizes))), ("examples", number(sum(sizes.values())))]
    facts.append(("median client", number(round(np.median(list(sizes.values()))))))
    if skews:
        facts.append(("labels", number(len(mix))))
        facts.append(("mean label skew", f"{np.mean(list(skews.values())):.2f}"))
    others = [(f"{len(mix) - len(colours):,} others", "grey")] * (len(mix) > len(colours))
    return section(
        "Sizes and label skew" if mix else "Sizes",
        tiles(facts),
        markup.grid(figures),
        tag("h3", heading),
        markup.table(["client", "", "examples", *["labels", "skew"] * bool(mix)], rows),
        [note(markup.legend([*colours.items(), *others])), note(_SKEW)] if mix else None,
    )


def _mix(counts: Mapping[str, int], colours: Mapping[str, str]) -> Markup:
    size = sum(counts.values()) or 1
    parts = [(counts.get(label, 0), colour, label) for label, colour in colours.items()]
    parts.append((sum(counts.values()) - sum(part[0] for part in parts), "grey", "others"))
    return markup.bar(
        (count / size, colour, f"{label}: {count:,}") for count, colour, label in parts
    )
