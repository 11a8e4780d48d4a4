"""What a table holds: its clients, the statistics of its columns, and its commonest words."""

import itertools
import math
import os
import statistics
from collections.abc import Iterable
from typing import Any

from covey import analytics
from covey.core.errors import InputError, Refusal, option
from covey.data import ClientData
from covey.data.readers.tables.missing import Codes
from covey.data.remote import RemoteClients
from covey.data.skew import skew
from covey.frame.options import Columns, Format, with_keywords
from covey.tabular import comparing, drafting, features, preprocessing, profile, reading
from covey.tabular.label import Amount, Classes, Label, choose
from covey.tabular.options import Budget, Target
from covey.tabular.results import Inspection, Statistics, TopWords

_COMMONEST = 10
_VOTES = 10  # words for each client: more of them reach rarer words, but need more noise


@with_keywords
def inspect(
    data: reading.Data,
    *,
    client: str | None = None,
    label: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    target: Target,
    form: Format,
    columns: Columns,
) -> Inspection:
    """The clients, their sizes, the columns and where the clients disagree on them; with a `label`,
    how that differs by client. `draft` is a new file, which gets a schema of these columns."""
    if draft is not None:
        drafting.check_new(draft)
    if label is None and target != Target():
        given = f"{option('task')} and {option('one_vs_rest')}"
        raise InputError(f"{given} describe the label. Name it with {option('label')}.")
    clients = reading.read(data, client, form, columns, needed=[label] if label else [])
    names = list(reading.column_types(clients))
    name = label and reading.spelled(names, label)
    _, rows, profiles = profile.of_groups(clients, names, None, exact=True)[None]
    others, agreed = [p for p in profiles if p.name != name], reading.variables(clients)
    uses = features.uses(clients, others, agreed, reading.asked_for(clients, columns))
    left_out = {column: why for column, why in uses.items() if isinstance(why, str)}
    described = {p.name: _column(p) for p in profiles}
    for column, why in left_out.items():
        described[column]["left_out"] = why
    ids = (features.IDS, features.FREE_TEXT)
    compared = [p for p in profiles if not left_out.get(p.name, "").startswith(ids)]
    disagreements = comparing.disagreements(clients, compared)
    labels, levels = profile.of_label(clients, name) if name else None, reading.levels(clients)
    chosen = choose(labels, target, levels.get(labels.name, ())) if labels else None
    if draft is not None:
        codes = Codes.parse(columns.missing or ())
        missing = {n: [c for c in codes.of(n, names) if "=" not in c] for n in names}
        classes = {name: labels} if name and labels and chosen and chosen.classes else {}
        drafting.write(draft, profiles, classes, left_out, disagreements, missing)
    if isinstance(chosen, Classes) and chosen.rest:
        comparing.check_one_vs_rest(clients, chosen)
    each = preprocessing.held(clients, chosen)
    result = Inspection(rows=rows)
    if len(sizes := [own["rows"] for own in each.values() if "rows" in own]) == len(each):
        result["sizes"] = {"min": min(sizes), "median": statistics.median(sizes), "max": max(sizes)}
    for own in each.values():
        own.pop("examples", None)
    result |= {"clients": each, "columns": described, "disagreements": disagreements}
    if labels and chosen:
        result["label"] = _label(clients, labels, chosen, each.values())
    return Inspection(result | reading.withheld(clients))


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
    result = groups[None] if by is None else {"by": by, "groups": groups}
    return Statistics(result | reading.withheld(clients, by_client=False))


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
    if budget.epsilon is not None and isinstance(data, RemoteClients):
        raise Refusal(
            f"{option('epsilon')} hides whole clients, and shows a word only if about a hundred "
            "have it. Leave it out: sites withhold their rare words anyway."
        )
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
        if column.withheld:
            return found | {"distinct": None, "commonest": commonest, "withheld": column.withheld}
        return found | {"distinct": column.distinct, "commonest": commonest}
    return {"kind": column.kind}


def _label(
    clients: ClientData, column: profile.Profile, chosen: Label, each: Iterable[dict[str, Any]]
) -> dict[str, Any]:
    """Adds to `each` client how its labels differ from everyone's."""
    found = {"name": column.name, "missing": column.missing}
    if isinstance(chosen, Amount):
        for own in filter(lambda own: "mean" in own, each):
            own["skew"] = abs(own["mean"] - chosen.mean) / chosen.deviation
        return found | {"task": "numbers", "mean": chosen.mean}
    counts = preprocessing.count(clients, chosen).classes
    mix = {value: count / sum(counts.values()) for value, count in counts.items()}
    for own in filter(lambda own: "labels" in own, each):
        own["skew"] = skew(own["labels"], mix)
    return found | {"task": "classes", "counts": counts}
