"""How well a model of a table predicts, from the results that its training stored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from covey.formats import records
from covey.program.run import Run
from covey.report import (
    Axis,
    Block,
    Chart,
    Forest,
    ForestRow,
    Grid,
    Line,
    Note,
    Paragraph,
    Points,
    Reference,
    Table,
)
from covey.report.wording import count, counted, number

Json = Mapping[str, Any]

MEASURES = {
    "auc": "Area under the ROC curve (0.5 is chance)",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "brier": "Brier score (0 is best)",
    "rmse": "Root mean square error",
    "mae": "Mean absolute error",
    "calibration_slope": "Calibration slope (1 is best)",
    "calibration_intercept": "Calibration intercept (0 is best)",
}
SCORED = {
    "held-out": "rows that it was not trained on",
    "left out": "each site's rows in turn, after training without that site",
    "trained on": "the rows that it was trained on, so the results are too good",
}
_MOST_SITES = 40


def results_of(run: Run) -> Json:
    """Empty if there are none, or if further training has changed the weights."""
    results = records.lenient(run._read_note("results"))
    return results if results.get("rounds") == run.weights_round else {}


def without_ids(results: Json, run: Run) -> dict[str, Any]:
    """The results, which name no client if the run hides clients."""
    clients, intervals = run._without_ids(results["clients"], results["client_intervals"])
    return {**results, "clients": clients, "client_intervals": intervals}


def prediction(results: Json) -> list[Block]:
    if not results:
        return []
    rows = counted(results["overall"]["num_examples"], "row")
    blocks: list[Block] = [
        Paragraph(f"The model was tested on {SCORED[results['scored']]}: {rows}.")
    ]
    if not results["better_than_baseline"]:
        doubt = "As far as these rows can tell, it is no better than one answer for all."
        blocks.append(Paragraph(doubt, "strong"))
    blocks += [Grid([_roc(results), _calibration(results)]), _measures(results)]
    blocks += _data_of_charts(results)
    if "positive" in results:
        blocks.append(
            Note(
                f"A row counts as positive ({results['label']}: {results['positive']}) from a "
                f"predicted chance of {results['threshold']:g}."
            )
        )
    return blocks


def between_sites(results: Json) -> list[Block]:
    """A forest plot of the main measure, if the sites gave their own."""
    if not results["client_intervals"]:
        return []
    spans = results["intervals"]
    key = next(key for key in ("auc", "accuracy", "rmse") if key in spans)

    def row(name: str, ends: Sequence[float], scores: Json, summary: bool = False) -> ForestRow:
        cells = [_span(ends, results), count(scores["num_examples"])]
        return ForestRow(name, ends[0], ends[1], ends[2], cells, summary)

    rows = [
        row(site, intervals[key], results["clients"][site])
        for site, intervals in results["client_intervals"].items()
        if math.isfinite(intervals[key][0])
    ]
    whole = row("All sites", spans[key], results["overall"], summary=True)
    header = ["site", f"{key if key == 'accuracy' else key.upper()} (95% CI)", "rows"]
    null = 0.5 if key == "auc" else spans[key][0]
    blocks: list[Block] = [Forest(header, [*rows[:_MOST_SITES], whole], null=null, name="by-site")]
    if lacking := len(results["client_intervals"]) - len(rows):
        blocks.append(Note(f"With too few rows to tell: {counted(lacking, 'site')}."))
    if len(rows) > _MOST_SITES:
        blocks.append(Note(f"Only the first {_MOST_SITES} are drawn."))
    return blocks


def _measures(results: Json) -> Table:
    spans = results["intervals"]
    rows = [[name, _span(spans[key], results)] for key, name in MEASURES.items() if key in spans]
    unrounded = [
        {"site": site, "measure": key} | _ends(ends)
        for site, intervals in [("(all)", spans), *results["client_intervals"].items()]
        for key, ends in intervals.items()
    ]
    return Table(["measure", "estimate (95% CI)"], rows, records=unrounded)


def _data_of_charts(results: Json) -> list[Table]:
    groups = [
        {"rows": group["rows"], "predicted": group["predicted"]} | _ends(group["observed"])
        for group in results.get("calibration", ())
    ]
    tables = [Table([], [], name="calibration", records=groups, only="csv")]
    if roc := results.get("roc"):
        tables.append(
            Table(list(roc), list(zip(*roc.values(), strict=True)), name="roc", only="csv")
        )
    return tables


def _ends(span: Sequence[float]) -> dict[str, float]:
    return dict(zip(("estimate", "low", "high"), span, strict=True))


def _span(values: Sequence[float], results: Json) -> str:
    """An estimate with its interval, as far as they exist."""
    estimate, low, high = (
        f"{x:.2f}" if "classes" in results and math.isfinite(x) else number(x, padded=True)
        for x in values
    )
    return f"{estimate} ({low} to {high})" if all(map(math.isfinite, values)) else estimate


def _roc(results: Json) -> Chart | None:
    if not (roc := results.get("roc")):
        return None
    return Chart(
        "ROC curve",
        [Reference(diagonal=True), Line(roc["false_positive_rate"], roc["sensitivity"])],
        Axis("1 - specificity", low=0, high=1),
        Axis("sensitivity", low=0, high=1),
        note="Sensitivity at each threshold. The dashed line is chance.",
    )


def _calibration(results: Json) -> Chart | None:
    groups = [(group["predicted"], *group["observed"]) for group in results.get("calibration", ())]
    groups = [group for group in groups if all(map(math.isfinite, group))]
    if not groups:
        return None
    predicted, observed, low, high = zip(*groups, strict=True)
    what, start = ("chance", 0) if "classes" in results else (results["label"], None)
    return Chart(
        "Calibration",
        [Reference(diagonal=True), Points(predicted, observed, low=low, high=high)],
        Axis(f"predicted {what}", low=start),
        Axis("observed", low=start),
        note="Observed (95% CI), in groups of like predictions. The dashed line is ideal.",
    )
