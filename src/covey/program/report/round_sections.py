"""The report's sections about rounds: curves, participation and privacy."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.formats import records
from covey.privacy.guarantees import Guarantee
from covey.program.comparison import USUAL_METRICS
from covey.program.report import curves
from covey.program.report.curves import COSTS, Series
from covey.report import Bullets, Facts, Grid, Heading, Note, Paragraph, Section
from covey.report.wording import byte_size, counted, number

BYTES = "aggregator/bytes_uploaded"
_MOST_CHARTS = 12
_SHOWN_ELSEWHERE = {"round", "epsilon", "skipped", BYTES, "eval/num_examples", *COSTS}
_ABOUT_ROUNDS = (
    "cohort_size",
    "dropped",
    "rejected",
    "train/num_examples",
    "aggregator/",
    "staleness/",
)
_ABOUT_ATTACKS = ("attackers", "attack/", "backdoor/")


def series_of(history: Sequence[records.Record]) -> dict[str, Series]:
    series = defaultdict(list)
    for record in history:
        for name, value in records.numbers(record).items():
            series[name].append((record["round"], value))
    return dict(series)


def total(series: Mapping[str, Series], name: str) -> float:
    return sum(value for _, value in series.get(name, ()) if math.isfinite(value))


def learning(series: Mapping[str, Series], kept: int | None) -> Section | None:
    """One chart for each metric, with its training and evaluation values together."""
    by_metric: dict[str, dict[str, Series]] = defaultdict(dict)
    for name, values in series.items():
        if name not in _SHOWN_ELSEWHERE and not name.startswith(_ABOUT_ROUNDS + _ABOUT_ATTACKS):
            kind, _, metric = name.partition("/")
            kind, metric = (kind, metric) if kind in ("train", "eval") and metric else ("", name)
            by_metric[metric][kind] = values
    names = list(by_metric)
    charts = [curves.by_round(name, by_metric[name], kept) for name in names[:_MOST_CHARTS]]
    more = len(names) - _MOST_CHARTS
    note = Note(f"{counted(more, 'more metric')}: see metrics.jsonl.") if more > 0 else None
    return Section("Curves", [Grid(charts), note])


def participation(series: Mapping[str, Series], rounds: int) -> Section | None:
    """Charts of what varies between rounds. What does not is in the tiles or the settings."""
    joined, sent = total(series, "cohort_size"), total(series, BYTES)
    if not joined:
        return None
    facts = [("clients a round", f"{joined / rounds:,.1f}".removesuffix(".0"))]
    if sent:
        facts += [
            ("uploaded in all", byte_size(sent)),
            ("a round", byte_size(sent / rounds)),
            ("by one client in a round", byte_size(sent / joined)),
        ]
    troubles = {"dropped": "dropouts", "rejected": "rejected updates", "skipped": "skipped rounds"}
    facts += [(text, number(n)) for name, text in troubles.items() if (n := total(series, name))]
    varying = [
        name
        for name, values in series.items()
        if name.startswith(_ABOUT_ROUNDS) and len({value for _, value in values}) > 1
    ]
    figures = [curves.by_round(name, {"": series[name]}) for name in varying[:_MOST_CHARTS]]
    title = "Participation and bytes sent" if sent else "Participation"
    return Section(title, [Facts(facts), Grid(figures)])


def costs(series: Mapping[str, Series]) -> Section | None:
    """The main metric against the simulated clock."""
    if not all(name in series for name in COSTS):
        return None
    seconds, sent = (series[name][-1][1] for name in COSTS)
    facts = [("simulated seconds", number(seconds)), ("sent either way", byte_size(sent))]
    figures = []
    for metric in [name for name in USUAL_METRICS if name in series][:1]:
        for name in COSTS:
            cost = dict(series[name])
            x, y = np.array([(cost[at], value) for at, value in series[metric]], float).T
            figures.append(
                curves.over_runs(metric, name.removeprefix("clock/"), {"": (x[None], y[None])})
            )
    return Section("Time and bytes", [Facts(facts), Grid(figures)])


def attack(settings: Mapping[str, Any] | None, series: Mapping[str, Series]) -> Section | None:
    if not settings or not (joined := total(series, "cohort_size")):
        return None
    facts = [("attackers", number(settings["attackers"]))]
    facts += [("of all updates", f"{total(series, 'attackers') / joined:.1%}")]
    if shifts := [value for _, value in series.get("attack/shift", ()) if not math.isnan(value)]:
        facts += [("median shift", number(float(np.median(shifts))))]
    if success := series.get("backdoor/accuracy"):
        facts += [("the backdoor's success", f"{success[-1][1]:.1%}")]
    names = [name for name in series if name.startswith(_ABOUT_ATTACKS) and "/num_" not in name]
    charts = [curves.by_round(name, {"": series[name]}) for name in names[:_MOST_CHARTS]]
    note = Note(
        "The shift is the distance from a round's aggregate to the honest clients' mean, over the "
        "length of that mean. For the cost in accuracy, report this run together with one that "
        "has no attack."
    )
    return Section("Attack", [Paragraph(settings["name"]), Facts(facts), Grid(charts), note])


def privacy(
    spent: Guarantee | None, budget: Any, series: Mapping[str, Series], shows_clients: bool
) -> Section | None:
    if spent is None:
        return None
    facts = [("epsilon spent", number(spent.epsilon)), ("delta", f"{spent.delta:g}")]
    if budget is not None:
        facts.insert(1, ("budget", f"{float(budget):g}"))
    left_out = [*spent.unprotected, "the settings in this report, with any seed among them"]
    if shows_clients:
        left_out.append("all that this report shows about clients and their data")
    text = [
        Paragraph(f"It hides whether {spent.neighbours}. The bound is the {spent.bound}."),
        Heading("The guarantee leaves out"),
        Bullets(left_out),
    ]
    curve = curves.by_round("epsilon", {"": series.get("epsilon", [])})
    return Section("Privacy", [Facts(facts), Grid([Section("", text), curve])])
