"""The report on several runs: their table, and their curves on one chart for each metric."""

import numpy as np

from covey.program.comparison import USUAL_METRICS, Comparison
from covey.program.report import charts, markup
from covey.program.report.markup import Markup, counted, note, section, tag

_MOST_CURVES, _MOST_METRICS = 10, 4


def sections(runs: Comparison) -> Markup:
    shared = runs._metrics
    first = next(filter(shared.__contains__, [*USUAL_METRICS, "epsilon"]), "round")
    measured = (
        n for n in shared if n.startswith(("eval/", "backdoor/", "attack/")) and "/num_" not in n
    )
    also = filter(shared.__contains__, ["train/loss", "epsilon"])
    metrics = list(dict.fromkeys([first, *measured, *also]))
    table = runs.table(*metrics)
    head, *rows = table._texts()
    ends = np.array([row[first] for row in table.rows]) * (1 if first.endswith("loss") else -1)
    shown = sorted(np.argsort(ends, kind="stable")[:_MOST_CURVES])

    def figure(metric: str, against: str) -> Markup | None:
        every = list(runs.curves(metric, against).items())
        return charts.bands(metric, against.removeprefix("clock/"), dict(every[i] for i in shown))

    figures = [figure(metric, "round") for metric in metrics[:_MOST_METRICS]]
    figures += [figure(first, name) for name in charts.COSTS if name in shared]
    best = f" These are the {len(shown)} best settings by {first}." * (len(shown) < len(rows))
    return markup.join(
        tag("p", f"{counted(len(runs.directories), 'run')} of {counted(len(rows), 'setting')}."),
        section(
            "Results",
            markup.table(head, rows),
            note(f"At the weights that each run kept. {table.note}"),
        ),
        section(
            "Curves",
            markup.grid(figures),
            note(f"Line: the mean over seeds. Band: their range.{best}"),
        ),
    )
