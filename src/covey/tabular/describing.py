"""What a table holds: its clients, the statistics of its columns, and its commonest words."""

import itertools
import math
import statistics
from collections import Counter
from typing import Any

from covey import analytics
from covey.core.errors import InputError, option
from covey.data import ClientData
from covey.data.skew import skew
from covey.tabular import features, profile, reading, values
from covey.tabular.label import Amount, choose
from covey.tabular.options import Budget, Columns, Format, Target, with_keywords
from covey.tabular.results import Inspection, Statistics, TopWords

_COMMONEST = 10
_VOTES = 10  # words for each client: more of them reach rarer words, but need more noise


@with_keywords
def inspect(
    data: reading.Data,
    *,
    client: str | None = None,
    label: str | None = None,
    target: Target,
    form: Format,
    columns: Columns,
) -> Inspection:
    """The clients, their sizes and the columns; with a `label`, how that differs by client."""
    if label is None and target != Target():
        given = f"{option('task')} and {option('one_vs_rest')}"
        raise InputError(f"{given} describe the label. Name it with {option('label')}.")
    clients = reading.read(data, client, form, columns, needed=[label] if label else [])
    names = list(reading.column_types(clients))
    name = label and reading.spelled(names, label)
    wanted, described = reading.asked_for(clients, columns), {}
    for column in profile.of_columns(clients, names, exact=True):
        described[column.name] = _column(column)
        use = None if column.name == name else features.feature_for(column, column.name in wanted)
        if isinstance(use, str):
            described[column.name]["left_out"] = use
    sizes = dict(zip(clients.client_ids, map(len, clients.datasets()), strict=True))
    counts = sizes.values()
    result = Inspection(
        rows=sum(counts),
        sizes={"min": min(counts), "median": statistics.median(counts), "max": max(counts)},
        clients={client_id: {"rows": size} for client_id, size in sizes.items()},
        columns=described,
    )
    if name:
        result["label"] = _label(clients, name, target, result["clients"])
    return result


@with_keywords
def stats(
    data: reading.Data,
    *,
    client: str | None = None,
    by: str | None = None,
    form: Format,
    columns: Columns,
) -> Statistics:
    """Each column's counts, mean, quartiles or commonest values, perhaps for each value of `by`."""
    clients = reading.read(data, client, form, columns, needed=[by] if by else [])
    by = reading.spelled(reading.column_types(clients), by) if by else None
    names = [name for name in reading.column_types(clients) if name != by]
    found = profile.of_groups(clients, names, by, exact=True)
    groups = {
        group: {"clients": holders, "rows": rows, "columns": {p.name: _column(p) for p in profiles}}
        for group, (holders, rows, profiles) in found.items()
    }
    return Statistics(groups[None] if by is None else {"by": by, "groups": groups})


@with_keywords
def top_words(
    data: reading.Data,
    *,
    text: str,
    client: str | None = None,
    k: int = 30,
    budget: Budget,
    form: Format,
) -> TopWords:
    """The `k` commonest words in the column `text`: exact, or private with an `epsilon`."""
    clients = reading.read(data, client, form, Columns(select=[text], categorical=[text]))
    if budget.epsilon is None or budget.delta is None:
        return TopWords(analytics.top_k_words(clients, k))
    privacy = analytics.Privacy(epsilon=budget.epsilon, delta=budget.delta, per_client=_VOTES)
    found = analytics.private_heavy_hitters(clients, k, privacy=privacy)
    words = TopWords(found.words)
    words.guarantee = (
        f"epsilon {budget.epsilon:g} at delta {budget.delta:g}, for each client, each time this "
        f"is run. A count is the number of clients that have the word among their {_VOTES} "
        f"commonest, with noise of deviation {found.stddev:.3g}. Only words above "
        f"{found.threshold:.0f} are shown. Messages about the file are not covered."
    )
    return words


def _column(column: profile.Profile) -> dict[str, Any]:
    found: dict[str, Any] = {"kind": column.kind, "count": column.count, "missing": column.missing}
    if numbers := column.numbers:
        deviation, count = math.sqrt(numbers.variance), numbers.count
        of_sample = deviation * math.sqrt(count / (count - 1)) if count > 1 else math.nan
        found |= {"mean": numbers.mean, "sd": of_sample, "deviation": deviation}
        copied = ("sum", "min", "quartiles", "max", "histogram", "edges")
        return found | {name: getattr(numbers, name) for name in copied}
    if column.kind == "text":
        commonest = dict(itertools.islice(column.categories.items(), _COMMONEST))
        return found | {"distinct": column.distinct, "commonest": commonest}
    return {"kind": column.kind}


def _label(clients: ClientData, name: str, target: Target, each: dict[str, Any]) -> dict[str, Any]:
    """Adds each client's labels, and how they differ from everyone's, to `each`."""
    column = profile.of_label(clients, name)
    chosen = choose(column, target)
    held = (values.labelled(rows, name).columns()[name] for rows in clients.datasets())
    labels = {key: y for key, y in zip(clients.client_ids, held, strict=True) if len(y)}
    found = {"name": name, "missing": column.missing}
    if isinstance(chosen, Amount):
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
