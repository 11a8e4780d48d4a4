"""How well a model of a table predicts, from the results that its training stored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from covey.formats import records
from covey.program.report import charts
from covey.program.report.markup import Markup, counted, grid, join, note, number, table, tag
from covey.program.run import Run
from covey.program.store.folder import Folder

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
_UNIT = charts.linear(0, 1)


def results_of(folder: Folder, run: Run) -> Json:
    """Empty if there are none, or if further training has changed the weights."""
    found = records.lenient(folder.read_note("results"))
    return found if found.get("rounds") == run.weights_round and "intervals" in found else {}


def prediction(results: Json) -> Markup | None:
    if not results:
        return None
    spans, rows = results["intervals"], results["overall"]["num_examples"]
    lines = [[name, span(spans[key], results)] for key, name in MEASURES.items() if key in spans]
    return join(
        tag("p", f"The model was tested on {SCORED[results['scored']]}: {counted(rows, 'row')}."),
        None
        if results["better_than_baseline"]
        else tag(
            "p", tag("b", "As far as these rows can tell, it is no better than one answer for all.")
        ),
        grid([_roc(results), _calibration(results)]),
        table(["measure", "estimate (95% CI)"], lines),
        note(
            f"A row counts as positive ({results['label']}: {results['positive']}) from a "
            f"predicted chance of {results['threshold']:g}."
        )
        if "positive" in results
        else None,
    )


def span(values: Sequence[float], results: Json) -> str:
    """An estimate with its interval, as far as they exist."""
    estimate, low, high = (
        f"{x:.2f}" if "classes" in results and math.isfinite(x) else number(x) for x in values
    )
    return f"{estimate} ({low} to {high})" if all(map(math.isfinite, values)) else estimate


def _roc(results: Json) -> Markup | None:
    if not (roc := results.get("roc")):
        return None
    line = charts.points(_UNIT.x(roc["false_positive_rate"]), _UNIT.y(roc["sensitivity"]))
    marks = [_diagonal(_UNIT), tag("polyline", points=line, class_="c0")]
    remark = "Sensitivity at each threshold. The dashed line is chance."
    return charts.figure("ROC curve", _UNIT, _UNIT, "1 - specificity", marks, remark=remark)


def _calibration(results: Json) -> Markup | None:
    groups = [(g["predicted"], *g["observed"]) for g in results.get("calibration", ())]
    if not (groups := [group for group in groups if all(map(math.isfinite, group))]):
        return None
    chances = "classes" in results
    scale = charts.linear(0 if chances else min(map(min, groups)), max(map(max, groups)))
    marks = []
    for predicted, *observed in groups:
        x, (y, low, high) = float(scale.x(predicted)), scale.y(observed).tolist()
        marks += [tag("line", x1=x, x2=x, y1=low, y2=high), tag("circle", cx=x, cy=y, r=3.5)]
    return charts.figure(
        "Calibration",
        scale,
        scale,
        "predicted chance" if chances else f"predicted {results['label']}",
        [_diagonal(scale), tag("g", marks, class_="c0 spans")],
        remark="Observed (95% CI), in groups of like predictions. The dashed line is ideal.",
    )


def _diagonal(scale: charts.Scale) -> Markup:
    (x1, x2), (y1, y2) = (to([scale.low, scale.high]).tolist() for to in (scale.x, scale.y))
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_="marked")
