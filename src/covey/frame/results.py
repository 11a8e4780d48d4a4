"""What the result of every analysis says of its rows, and of what left the clients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from covey import report
from covey.frame.cohort import MISSING, Flow
from covey.report import Block, Disclosure, FlowStep, Inclusion, Note, Paragraph
from covey.report.wording import count, counted, listed

_COLUMNS = "The names and types of the columns"


@dataclass(frozen=True)
class Limits:
    """The policy that held: at real sites, or in a simulation of them."""

    min_rows: int
    by_site: bool
    simulated: bool | None = None


@dataclass(kw_only=True)
class Findings(report.Result):
    """The base of an analysis's result. A subclass gives `subject` and `body`.

    `sent` says what was asked of the clients, and whether it was masked. `labels` has what to call
    each variable, `study` the limits of the policy, and `heading` a title that the user gave.
    """

    flow: Flow
    notes: list[str] = field(default_factory=list)
    sent: dict[str, bool] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    study: Limits | None = None
    heading: str | None = None

    def subject(self) -> str:
        """Its title, unless the user gave one."""
        raise NotImplementedError

    def body(self) -> Sequence[Block | None]:
        """Its tables and figures, and what a reader of them must know."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        return self.heading or self.subject()

    @property
    def min_rows(self) -> int:
        return self.study.min_rows if self.study else 0

    def label(self, column: str) -> str:
        """As the schema describes it, if there is one."""
        return self.labels.get(column, column)

    def blocks(self) -> list[Block | None]:
        flow = self.flow
        people = f" of {flow.people:,} people" if flow.people else ""
        size = f"{flow.analysed:,} of {counted(flow.rows, 'row')}{people}"
        lines = [f"{size}, at {counted(flow.contributing, 'client')}.", *self.exclusions()]
        notes = (Note(note, only="page") for note in self.notes)
        return [*(Paragraph(line, only="terminal") for line in lines), *self.body(), *notes]

    def exclusions(self, conditions: bool = True) -> list[str]:
        flow = self.flow
        lines = [f"Without {listed(flow.absent)}, which did not answer."] if flow.absent else []
        for step in (flow.steps or ()) if conditions else ():
            lines.append(
                f"Left out before, for not meeting {step.condition}: {count(step.left_out)}."
            )
        gaps = ", ".join(f"{self.label(name)}: {rows:,}" for name, rows in flow.missing.items())
        for reason, rows in flow.left_out.items():
            lines.append(
                f"Left out for {reason}: {rows:,}{f' ({gaps})' if reason == MISSING else ''}."
            )
        return lines

    def included(self) -> Inclusion:
        flow = self.flow
        sites = flow.clients + len(flow.absent or ())
        notes = self.exclusions(conditions=False)  # the diagram has those
        return Inclusion(flow.rows, flow.analysed, sites, flow.contributing, notes, self._diagram())

    def disclosure(self) -> Disclosure:
        totals = [what for what, masked in self.sent.items() if masked]
        separate = [what for what, masked in self.sent.items() if not masked]
        at_sites = self.study is not None and not self.study.simulated
        by_site = self.study is None or self.study.by_site
        return Disclosure(at_sites, totals, [*separate, _COLUMNS], by_site)

    def methods(self) -> list[str]:
        if self.min_rows > 1:
            return [f"Results that rest on fewer than {self.min_rows} people were withheld."]
        return []

    def _diagram(self) -> report.Flow | None:
        flow = self.flow
        if not flow.steps:
            return None
        boxes = [FlowStep("All rows", flow.steps[0].before)]
        remaining = [*(step.before for step in flow.steps[1:]), flow.rows]
        for step, rows in zip(flow.steps, remaining, strict=True):
            reasons = [("Not met", step.left_out)] if step.left_out or math.isnan(rows) else []
            boxes.append(FlowStep(step.condition, rows, reasons))
        if flow.left_out:
            reasons = [(f"For {reason}", rows) for reason, rows in flow.left_out.items()]
            boxes.append(FlowStep("Analysed", flow.analysed, reasons))
        return report.Flow(boxes)
