"""The sections of a study's report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from covey import report
from covey.program.report import model_sections
from covey.report import Block, Disclosure, Forest, ForestRow, Inclusion, Note, Table
from covey.report.wording import count, interval, p_value
from covey.stats.reporting import methods
from covey.stats.results import Analysis, Curves, Fit

Model = Mapping[str, Any]  # the results of `tabular.train`

_MOST_TERMS, _MOST_SITES = 12, 40
_MEANINGS = {
    "difference": "Above 0, the outcome is higher",
    "odds ratio": "Above 1, the event is more likely",
    "risk ratio": "Above 1, the event is more likely",
    "rate ratio": "Above 1, events are more frequent",
    "hazard ratio": "Above 1, the event comes sooner",
}


_COLUMNS = "The names and types of the columns"


class OfAnalysis(report.Reportable):
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis

    @property
    def title(self) -> str:
        return self._analysis.title

    def file_stem(self) -> str:
        return self._analysis["name"]

    def blocks(self) -> list[Block]:
        each = self._analysis
        blocks: list[Block] = [
            Table([], [], name=name, records=rows, only="csv")
            for name, rows in each.sheets().items()
        ]
        if isinstance(each, Curves):
            blocks.append(_survival(each))
        blocks += (
            _regression(each) if isinstance(each, Fit) else [Table(*each.table(), only="page")]
        )
        return [*blocks, *map(Note, dict.fromkeys([*each.remarks(), *each["notes"]]))]

    def methods(self) -> list[str]:
        return methods.sentences([self._analysis], [])

    def included(self) -> Inclusion:
        flow, notes = self._analysis["flow"], self._analysis.exclusions()
        return Inclusion(
            flow["rows"], flow["analysed"], flow["clients"], flow["contributing"], notes
        )

    def between_sites(self) -> list[Block]:
        each = self._analysis
        return list(_sites_of_fit(each)) if isinstance(each, Fit) and "sites" in each else []

    def disclosure(self) -> Disclosure:
        sent, study = self._analysis["sent"], self._analysis.get("study")
        totals = [what for what, masked in sent.items() if masked]
        separate = [what for what, masked in sent.items() if not masked]
        return Disclosure(bool(study), totals, [*separate, _COLUMNS], not study or study["by_site"])


class OfModel(report.Reportable):
    def __init__(self, model: Model) -> None:
        self._model = model

    @property
    def title(self) -> str:
        return f"Prediction of {self._model['label']} ({self._model['settings']['model']})"

    def file_stem(self) -> str:
        return "prediction"

    def blocks(self) -> list[Block]:
        return model_sections.prediction(self._model)

    def methods(self) -> list[str]:
        return methods.sentences([], [self._model])

    def included(self) -> Inclusion:
        rows = self._model["rows"]
        used, gone = rows["train"] + rows["test"], rows["without_label"]
        notes = [f"Left out for a missing outcome: {gone:,}."] if gone else []
        return Inclusion(used + gone, used, self._model["settings"]["clients"], notes=notes)

    def between_sites(self) -> list[Block]:
        return model_sections.between_sites(self._model)

    def disclosure(self) -> Disclosure:
        model = self._model
        totals, separate = ["Sums that describe the model's columns, and that score it"], []
        robust = model["settings"]["aggregator"] in ("median", "trimmed-mean", "krum")
        if robust or model["scored"] == "left out":
            separate.append("Each site's own updates of the model, or totals that show them")
        else:
            totals.append("Updates of the model, in each round")
        if model["clients"]:
            separate.append("Each site's size, outcomes and scores")
        return Disclosure("withheld" in model, totals, [*separate, _COLUMNS])


def _survival(curves: Curves) -> report.Survival:
    by = f"{curves.label(curves['by'])}: " if "by" in curves else ""
    drawn = [
        report.Curve(
            f"{by}{name}",
            group["time"],
            group["survival"],
            end=group["end"],
            low=group["low"],
            high=group["high"],
            at_risk=group["marked"],
            withheld=math.isnan(group["events"]),
        )
        for name, group in curves["groups"].items()
    ]
    time = curves.label(curves["time"])
    return report.Survival("Share without the event", drawn, time_label=time, marks=curves["marks"])


def _regression(fit: Fit) -> list[Block]:
    terms = {name: term for name, term in fit["terms"].items() if name != "Intercept"}
    rows = [
        _row(fit, term["title"], (term["estimate"], term["se"]), p_value(term["p"]))
        for term in (terms or fit["terms"]).values()
    ]
    meaning = (
        f"{_MEANINGS[fit.measure]}. Each estimate is for one unit more, or against the level "
        "named, with the other terms held fixed."
    )
    if any(term["interaction"] for term in terms.values()):
        meaning += " A term that is part of an interaction (\N{MULTIPLICATION SIGN}) applies "
        meaning += "where the other part is 0 or at its reference level."
    return [_forest(fit, "term", "p", rows), Note(meaning if terms else "")]


def _row(
    fit: Fit, label: str, pair: Sequence[float], more: str, summary: bool = False
) -> ForestRow:
    estimate, low, high = fit.effect(*pair)
    return ForestRow(label, estimate, low, high, [interval(estimate, low, high), more], summary)


def _forest(fit: Fit, first: str, last: str, rows: list[ForestRow], title: str = "") -> Forest:
    ratio, header = fit.measure != "difference", [first, f"{fit.measure} (95% CI)", last]
    return Forest(header, rows, null=float(ratio), log=ratio, title=title)


def _sites_of_fit(fit: Fit) -> Iterator[Block]:
    summaries = fit["random_effects"]
    if summaries:
        yield Table(*fit.between_sites(), only="page")
        yield Note("I² is the share of the sites' differences that is beyond chance.")
    yield from map(Note, fit.unfitted())
    for name, summary in list(summaries.items())[:_MOST_TERMS]:
        rows = [
            _row(fit, site, own["terms"][name], count(own["rows"]))
            for site, own in fit["sites"].items()
            if name in own["terms"] and summary["sites"] <= _MOST_SITES
        ]
        label = f"Random effects, I² {summary['i2']:.0%}"
        rows.append(_row(fit, label, (summary["estimate"], summary["se"]), "", summary=True))
        yield _forest(fit, "site", "rows", rows, fit["terms"][name]["title"])
    if len(summaries) > _MOST_TERMS or any(s["sites"] > _MOST_SITES for s in summaries.values()):
        yield Note("There are too many to draw them all. The tables in CSV have the rest.")
