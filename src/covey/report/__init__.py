"""Results and reports: blocks as data, rendered as text, HTML, CSV, LaTeX, Word and SVG.

A result is a dataclass that says how it is shown:

>>> from dataclasses import dataclass
>>> @dataclass
... class Mean(Result):
...     column: str
...     mean: float
...     rows: int
...
...     @property
...     def title(self):
...         return f"The mean of {self.column}"
...
...     def blocks(self):
...         return [Table(["mean", "rows"], [[self.mean, self.rows]]), Note("Of complete rows.")]
...
>>> result = Mean("age", 62.5, 228)
>>> result == {"column": "age", "mean": 62.5, "rows": 228}
True
>>> write(result, out="report.html", csv="tables").name
'report.html'

The blocks of text are `Heading`, `Paragraph`, `Note`, `Bullets`, `Facts` and `Table`. `Section` and
`Grid` hold others. The figures are `Chart`, `Histogram`, `Forest`, `Survival` and `Flow`, which a
terminal leaves out. Any block takes `only="page"` or `only="terminal"`.

`write` makes a study's report from results, and gathers what their hooks say: see `Reportable`.
`save` writes any blocks, and `text` gives them as a terminal shows them. `wording` has numbers as a
reader sees them. Users' text stays text in every rendering.
"""

from typing import Any

from covey.report import sheets, wording
from covey.report.blocks import (
    Bar,
    Block,
    Bullets,
    Facts,
    Grid,
    Heading,
    Legend,
    Note,
    Paragraph,
    Section,
    Table,
)
from covey.report.figures import (
    Axis,
    Band,
    Chart,
    Curve,
    Flow,
    FlowStep,
    Forest,
    ForestRow,
    Histogram,
    Line,
    Points,
    Reference,
    Survival,
)
from covey.report.result import Disclosure, Inclusion, Reportable, Result, text
from covey.report.writing import save, write


def progress_bar(what: str) -> Any:
    """A context in which a terminal shows that something is going on."""
    from covey.report import terminal

    return terminal.progress_bar(what)


__all__ = [
    "Axis",
    "Band",
    "Bar",
    "Block",
    "Bullets",
    "Chart",
    "Curve",
    "Disclosure",
    "Facts",
    "Flow",
    "FlowStep",
    "Forest",
    "ForestRow",
    "Grid",
    "Heading",
    "Histogram",
    "Inclusion",
    "Legend",
    "Line",
    "Note",
    "Paragraph",
    "Points",
    "Reference",
    "Reportable",
    "Result",
    "Section",
    "Survival",
    "Table",
    "progress_bar",
    "save",
    "sheets",
    "text",
    "wording",
    "write",
]
