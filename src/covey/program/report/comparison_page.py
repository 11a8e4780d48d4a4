"""The report on several runs: their table, and their curves on one chart for each metric."""

import numpy as np

from covey.program.comparison import USUAL_METRICS, Comparison
from covey.program.report import curves
from covey.report import Block, Chart, Grid, Note, Paragraph, Section
from covey.report.wording import counted

_MOST_CURVES, _MOST_METRICS = 10, 4


def blocks(runs: Comparison) -> list[Block]:
    shared = runs._metrics
    first = next((name for name in (*USUAL_METRICS, "epsilon") if name in shared), "round")
    measured = [
        name
        for name in shared
        if name.startswith(("eval/", "backdoor/", "attack/")) and "/num_" not in name
    ]
    also = [name for name in ("train/loss", "epsilon") if name in shared]
    metrics = list(dict.fromkeys([first, *measured, *also]))
    table = runs.table(*metrics)
    ends = np.array([row[first] for row in table.rows]) * (1 if first.endswith("loss") else -1)
    shown = sorted(np.argsort(ends, kind="stable")[:_MOST_CURVES])

    def chart(metric: str, against: str) -> Chart | None:
        every = list(runs.curves(metric, against).items())
        return curves.over_runs(
            metric, against.removeprefix("clock/"), dict(every[i] for i in shown)
        )

    charts = [chart(metric, "round") for metric in metrics[:_MOST_METRICS]]
    charts += [chart(first, name) for name in curves.COSTS if name in shared]
    note = "Line: the mean over seeds. Band: their range."
    if len(shown) < len(ends):
        note += f" These are the {len(shown)} best settings by {first}."
    return [
        Paragraph(f"{counted(len(runs.directories), 'run')} of {counted(len(ends), 'setting')}."),
        Section(
            "Results", [table._block(), Note(f"At the weights that each run kept. {table.note}")]
        ),
        Section("Curves", [Grid(charts), Note(note)]),
    ]
