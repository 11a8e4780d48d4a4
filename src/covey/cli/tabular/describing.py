"""`covey inspect` and `covey stats`: what a table holds."""

import itertools
import math
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from covey.cli import reading
from covey.cli.options import Columns, Format, Target
from covey.cli.tabular import examples, features, label, profile
from covey.core.errors import InputError
from covey.data import ClientData
from covey.program.report.over_clients import skew

_COMMONEST = 10


def inspect(
    path: Path, client: str | None, name: str | None, target: Target, form: Format, columns: Columns
) -> dict[str, Any]:
    if name is None and target != Target():
        raise InputError("--task and --one-vs-rest describe the label. Name it with --label.")
    clients = reading.read(path, client, form, columns, needed=[name] if name else [])
    name = name and reading.spelled(clients, [name])[0]
    wanted, described = reading.asked_for(clients, columns), {}
    for column in profile.of_columns(clients, reading.column_names(clients)):
        use = None if column.name == name else features.feature_for(column, column.name in wanted)
        described[column.name] = _column(column) | (
            {"left_out": use} if isinstance(use, str) else {}
        )
    sizes = dict(zip(clients.client_ids, map(len, clients.datasets()), strict=True))
    result = {
        "rows": sum(sizes.values()),
        "sizes": {
            "min": min(sizes.values()),
            "median": statistics.median(sizes.values()),
            "max": max(sizes.values()),
        },
        "clients": {client_id: {"rows": size} for client_id, size in sizes.items()},
        "columns": described,
    }
    if name:
        result["label"] = _label(clients, name, target, result["clients"])
    return result


def stats(
    path: Path, client: str | None, by: str | None, form: Format, columns: Columns
) -> dict[str, Any]:
    clients = reading.read(path, client, form, columns, needed=[by] if by else [])
    by = reading.spelled(clients, [by])[0] if by else None
    names = [name for name in reading.column_names(clients) if name != by]
    groups = {
        group: {"clients": holders, "rows": rows, "columns": {p.name: _column(p) for p in profiles}}
        for group, (holders, rows, profiles) in profile.of_groups(clients, names, by).items()
    }
    return groups[None] if by is None else {"by": by, "groups": groups}


def _column(column: profile.Profile) -> dict[str, Any]:
    found: dict[str, Any] = {"kind": column.kind, "count": column.count, "missing": column.missing}
    if numbers := column.numbers:
        found |= {"mean": numbers.mean, "deviation": math.sqrt(numbers.variance)}
        copied = ("sum", "min", "quartiles", "max", "histogram", "edges")
        return found | {name: getattr(numbers, name) for name in copied}
    if column.kind == "text":
        commonest = dict(itertools.islice(column.categories.items(), _COMMONEST))
        return found | {"distinct": column.distinct, "commonest": commonest}
    return {"kind": column.kind}


def _label(clients: ClientData, name: str, target: Target, each: Any) -> dict[str, Any]:
    """Adds each client's labels, and how they differ from everyone's, to `each`."""
    column = profile.of_label(clients, name)
    chosen = label.choose(column, target)
    held = (examples.labelled(rows, name).columns()[name] for rows in clients.datasets())
    labels = {key: y for key, y in zip(clients.client_ids, held, strict=True) if len(y)}
    found = {"name": name, "missing": column.missing}
    if isinstance(chosen, label.Amount):
        for client_id, y in labels.items():
            gap = abs(y.mean() - chosen.mean) / chosen.deviation
            each[client_id] |= {"mean": y.mean(), "skew": gap}
        return found | {"task": "numbers", "mean": chosen.mean}
    counts = {client_id: chosen.count(chosen.encode(y)) for client_id, y in labels.items()}
    pooled = Counter(dict.fromkeys(chosen.classes, 0))
    for own in counts.values():
        pooled.update(own)
    mix = {value: count / column.count for value, count in pooled.items()}
    for client_id, own in counts.items():
        each[client_id] |= {"labels": own, "skew": skew(own, mix)}
    return found | {"task": "classes", "counts": dict(pooled)}
